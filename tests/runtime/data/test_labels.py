from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spq_runtime import ConfigError, DataError
from spq_runtime.data.labels import check_label_order, infer_directory_labels


def infer_labels(directories, class_count, **pretrained_cfg):
    model = SimpleNamespace(num_classes=class_count, pretrained_cfg=pretrained_cfg)
    return infer_directory_labels("root", [Path("root", directory, "a.png") for directory in directories], model)


@pytest.mark.parametrize(
    "directories, class_count, expected",
    [
        (["n01440764", "n02123045", "n15075141"], 1000, [0, 281, 999]),
        (["val/n02123045/images", "val/n01443537"], 1000, [281, 1]),
        (["n02123045", "n01443537"], 2, [1, 0]),
        (["Dog", "Ant", "Cat", "Ant"], 3, [2, 0, 1, 0]),
        (["cat", "cat/2019 trip", "dog", "dog", "dog/old/phone"], 2, [0, 0, 1, 1, 1]),
        (sorted(map(str, range(1000))), 1000, sorted(range(1000), key=str)),
        ([f"{i:03}" for i in range(1000)], 1000, list(range(1000))),
    ],
)
def test_directories_map_to_class_indices(directories, class_count, expected):
    assert infer_labels(directories, class_count).tolist() == expected


def test_declared_names_determine_class_order():
    assert infer_labels(["ant", "zebra"], 3, label_names=["zebra", "cat", "ant"]).tolist() == [2, 0]


def test_flat_directory_has_no_labels():
    assert infer_labels(["", ""], 1000) is None


@pytest.mark.parametrize(
    "directories, class_count, message",
    [
        (["cat", "dog"], 1000, "by synset"),
        ([f"animal{i}" for i in range(1000)], 1000, "by synset"),
        (["n01440764", "extras"], 1000, "extras is not"),
        (["n01440764", "n00000001"], 1000, "n00000001 is not"),
        (["cat", "dog"], 3, "2 class directories"),
        (["cat", "dog", ""], 2, "exactly one class directory"),
        (["train/cat", "val/dog"], 2, "exactly one class directory"),
        (["train", "train/cat", "train/dog", "val", "val/cat", "val/dog"], 2, "exactly one class directory"),
        (["cat", "Cat"], 2, "no order"),
        (["ant", "Bee", "cat", "Dog"], 4, "is ambiguous; pass --class-map"),
        (["class10", "class2"], 2, "is ambiguous"),
    ],
)
def test_ambiguous_mapping_is_rejected_with_reason(directories, class_count, message):
    with pytest.raises(DataError, match=message):
        infer_labels(directories, class_count)


def test_timm_training_order_applies_without_class_map():
    assert infer_labels(["class10", "class2", "Dog", "class2"], 3, class_map="").tolist() == [1, 0, 2, 0]
    with pytest.raises(DataError, match="trained with the class map mine.txt"):
        infer_labels(["0", "1"], 2, class_map="mine.txt")


def test_class_map_determines_class_order(tmp_path):
    model, paths = SimpleNamespace(num_classes=3), [Path("root/ant/a.png"), Path("root/Bee/a.png")]
    (tmp_path / "map").write_text("Bee\r\ncat\r\nant\r\n\r\n")
    assert infer_directory_labels("root", paths, model, tmp_path / "map").tolist() == [2, 0]
    (tmp_path / "map").write_text("Bee\nant\nant")
    with pytest.raises(ConfigError, match="2 different names on 3 lines"):
        infer_directory_labels("root", paths, model, tmp_path / "map")
    with pytest.raises(ConfigError, match="cannot read the class map"):
        infer_directory_labels("root", paths, model, tmp_path / "absent")


def make_predictions(accuracy, class_count):
    """Return 250 labels, and predictions of which about the fraction `accuracy` is right and the rest is random."""
    generator, labels = torch.Generator().manual_seed(0), torch.arange(250) % class_count
    guesses = torch.randint(class_count, (250,), generator=generator)
    return labels, torch.where(torch.rand(250, generator=generator) < accuracy, labels, guesses)


@pytest.mark.parametrize("accuracy", [1, 0.5])
def test_permuted_labels_are_detected(accuracy):
    labels, predictions = make_predictions(accuracy, 3)
    check_label_order(labels, predictions)
    check_label_order(labels, 0 * predictions)
    with pytest.raises(DataError, match=f"but {(labels == predictions).sum()} with the classes in another order"):
        check_label_order(torch.tensor([1, 0, 2])[labels], predictions)


@pytest.mark.parametrize("accuracy", [1, 0.7, 0.1])
def test_one_based_labels_are_detected_at_any_accuracy(accuracy):
    labels, predictions = make_predictions(accuracy, 1000)
    check_label_order(labels + 1, predictions + 1)  # class 0 is merely absent
    with pytest.raises(DataError, match=f"but {(labels == predictions).sum()} with the classes numbered from 1"):
        check_label_order(labels + 1, predictions)
