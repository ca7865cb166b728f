from pathlib import Path
from types import SimpleNamespace

import pytest

from spq_runtime import DataError
from spq_runtime.data.label_files import read_labels
from spq_runtime.data.labels import get_class_names, resolve_file_labels

PATHS = [Path("val/a.jpg"), Path("val/my b.PNG")]
IMAGENET = SimpleNamespace(num_classes=1000, pretrained_cfg={})


@pytest.fixture
def parse_labels(tmp_path):
    def run(text, paths=PATHS, model=IMAGENET, column_name=None, directory="val", class_map=None):
        (tmp_path / "labels").write_bytes(text.encode())
        labels = read_labels(tmp_path / "labels", Path(directory), paths, column_name)
        return resolve_file_labels(list(labels.values()), model, class_map)[0].tolist()

    return run


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg 281\nmy b.PNG   1",
        "\ufeffMy labels;\r\n;\r\nFile;Class\r\nmy b.PNG;1,0\r\na.jpg;281,0\r\n\r\n",
        '# by hand\nn02123045\t"a.jpg"\n# and one more\nn01443537\t"my b.PNG"',
        ",id,size,label\n0,a,7,281\n1,my b,9,001",
        'C:\\old\\val\\A.JPG, "tabby, tabby cat"\n./my b.png, Goldfish',
        "| image | class | fold |\n|---|---|---|\n| a.jpg | 281 | 0 |\n| my b.PNG | 1 | 1 |",
        "a.jpg tabby, tabby cat\nmy b.PNG goldfish",
        "281 a.jpg\n1 my b.PNG",
        "a.jpg\t281\nmy b.PNG\t1\n",
        "time,image,label\n2024-01-02 12:30,a.jpg,281\n2024-01-02 12:31,my b.PNG,1",
        'image,note,label\na.jpg,"two\nlines",281\nmy b.PNG,,1',
        "dataset/val/a.jpg,281\n../val/my b.PNG,1",
        "a.jpg: tabby\nmy b.PNG: goldfish",
        "train/a.jpg,5\nval/a.jpg,281\nval/my b.PNG,1\nval/c.jpg,2",
        "image,label,fold\nc.jpg,2,0\na.jpg,281,0\nmy b.PNG,1,1",
    ],
)
def test_common_table_formats_are_parsed(parse_labels, text):
    assert parse_labels(text) == [281, 1]


def test_index_column_is_not_mistaken_for_numbered_images(parse_labels):
    paths = [Path("val/0.png"), Path("val/1.png")]
    assert parse_labels("Batch 1\n,image,label\n0,1.png,5\n1,0.png,7", paths) == [7, 5]
    with pytest.raises(DataError, match="more than one column"):
        parse_labels("0,1\n1,0", paths)


def test_column_name_selects_label_column(parse_labels):
    text = "image,truth,guess\na.jpg,1,2\nmy b.PNG,3,4"
    with pytest.raises(DataError, match="--label-column .*truth"):
        parse_labels(text)
    assert parse_labels(text, column_name="Guess") == [2, 4]


def test_unlisted_images_are_skipped_with_notice(parse_labels, capsys):
    assert parse_labels("a.jpg,3") == [3]
    assert "left out: 1, such as val/my b.PNG" in capsys.readouterr().err


def test_labels_match_declared_class_names(parse_labels):
    model = SimpleNamespace(num_classes=3, pretrained_cfg={"label_names": ["sea lion", "cat", "ant"]})
    assert parse_labels("a.jpg Ant\nmy b.PNG sea_lion", model=model) == [2, 0]
    assert get_class_names(model) == ["sea lion", "cat", "ant"] and get_class_names(IMAGENET)[1].startswith("goldfish")


@pytest.mark.parametrize(
    "text, message",
    [
        ("val/a.jpg,1\ntrain/my b.PNG,2", "line 2, names no image"),
        ("image,label,fold\na.jpg,,0", "line 2: a.jpg has no class"),
        ("train/a.jpg,1\ntrain/my b.PNG,2", "line 1: train/a.jpg is not in val"),
        ("name,path,label\na.jpg,train/a.jpg,1\nmy b.PNG,train/my b.PNG,2", "line 2: train/a.jpg is not in val"),
        ("b.jpg,1\nmy b.PNG,2", "line 1, names no image"),
        ("281\n1", "no line .* has both"),
        ("a.jpg,1\nmy c.PNG,2", "line 2, names no image .*my b.PNG has no label"),
        ("a.jpg,1\nmy b.PNG,", "line 2: my b.PNG has no class"),
        ("a.jpg,1\nmy b.PNG,2\na.jpg,3", "line 3: a.jpg is 3, but 1"),
        ("a.jpg,1\nmy b.PNG,1000", "line 2: '1000' .* numbered from 1: .* from 0 to 999"),
        ("a.jpg,tabby\nmy b.PNG,crane", "line 2: 'crane'"),  # a bird and a machine
    ],
)
def test_error_reports_line_number(parse_labels, text, message):
    with pytest.raises(DataError, match=message):
        parse_labels(text)


def test_duplicate_file_name_requires_directory(parse_labels):
    paths = [Path("val/x/a.jpg"), Path("val/y/a.jpg")]
    assert parse_labels("y/a.jpg,2\nx/a.jpg,1", paths) == [1, 2]
    with pytest.raises(DataError, match="could be val/x/a.jpg or val/y/a.jpg"):
        parse_labels("a.jpg,1", paths)


@pytest.mark.parametrize(
    "name, directory",
    [("train/cat/a.jpg", "val"), ("/data/train/images/cat/a.jpg", "val/images"), ("1/images/cat/a.jpg", "2/images")],
)
def test_path_in_another_directory_is_rejected(parse_labels, tmp_path, name, directory):
    paths = [tmp_path / directory / "cat/a.jpg"]
    for path in (*paths, tmp_path / "1/images/cat/a.jpg"):
        path.parent.mkdir(parents=True)
        path.touch()
    assert parse_labels(f"/moved/{directory}/cat/a.jpg,3", paths, directory=tmp_path / directory) == [3]
    with pytest.raises(DataError, match=f"{name} is not in"):
        parse_labels(f"{name},3", paths, directory=tmp_path / directory)


def test_numbers_are_indices_only_if_none_is_a_class_name(parse_labels, tmp_path):
    options = {"model": SimpleNamespace(num_classes=5), "class_map": tmp_path / "map"}
    (tmp_path / "map").write_text("1\n2\n3\n4\nother\n")
    assert parse_labels("a.jpg,1\nmy b.PNG,4", **options) == [0, 3]
    assert parse_labels("a.jpg,2.0\nmy b.PNG,other", **options) == [1, 4]
    with pytest.raises(DataError, match="'0' does not name"):
        parse_labels("a.jpg,0\nmy b.PNG,4", **options)
    (tmp_path / "map").write_text("a\nb\nc\nd\nother\n")
    assert parse_labels("a.jpg,1\nmy b.PNG,4", **options) == [1, 4]
