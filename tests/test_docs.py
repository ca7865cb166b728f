"""Run the manual's Python examples and the guide's commands, and check the manual's links."""

import re
import shlex
from pathlib import Path

import pytest
import timm
import torch

from spq_runtime.cli import main
from spq_runtime.data.samples import CALIBRATION_PHOTOGRAPHS, PREDICTION_PHOTOGRAPHS, get_photograph_path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
del EXAMPLES["batch-inference.md"]  # test_ray.py runs it, on a cluster of its own


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Create the image directories that the examples use, and make timm return one-block models with random weights."""
    for directory, names in {"photos": CALIBRATION_PHOTOGRAPHS, "val": PREDICTION_PHOTOGRAPHS}.items():
        (tmp_path / directory).mkdir()
        for name in names:
            (tmp_path / directory / name).symlink_to(get_photograph_path(name))
    monkeypatch.chdir(tmp_path)
    create_model = timm.create_model

    def create_one_block_model(name, pretrained=False, **options):
        torch.manual_seed(0)  # like pretrained weights, these are equal in every call
        return create_model(name, **options | {"depth": 1})

    monkeypatch.setattr(timm, "create_model", create_one_block_model)


def save_transformers_models():
    """Save small random models in directories that are named like the examples' repositories, and so shadow them."""
    transformers = pytest.importorskip("transformers")
    from bench.small_library_models import make_transformers_model

    class_names = {"facebook/dinov2-small": "Dinov2Model", "google/vit-base-patch16-224": "ViTForImageClassification"}
    for repository, class_name in class_names.items():
        make_transformers_model(class_name).save_pretrained(repository)
        transformers.ViTImageProcessor(size=32).save_pretrained(repository)


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_python_examples_run(page, example_directory):
    if any("transformers" in block for block in EXAMPLES[page]):
        save_transformers_models()
    for block in EXAMPLES[page]:
        if "spq.compile(" not in block:
            exec(block, {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.compiled
def test_serving_example_runs(example_directory):
    (block,) = [block for blocks in EXAMPLES.values() for block in blocks if "spq.compile(" in block]
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "sm_86"
    exec(block.replace("sm_86", arch), {"__name__": "example"})


# Later options win, so these shorten a command. The kernels' own tests cover `spq tune`, which needs a GPU.
FAST_OPTIONS = {
    "compare": "--iterations 1 --seeds 1 --count 4",
    "bench": "--batch-size 1 --rounds 5 --contender predicted",
}


def test_guide_commands_run(example_directory, capsys):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.S)
    commands = [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines()]
    for program, *arguments in commands:
        if program == "spq" and arguments[0] != "tune":
            assert main(arguments + FAST_OPTIONS.get(arguments[0], "").split()) == 0, capsys.readouterr().err
    assert {path.suffix for path in Path().glob("*.*")} == {".safetensors", ".npz", ".png"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / target if target else page
        assert linked_page.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_page.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
