import json
import os
import subprocess
import sys

import pytest

import spq_runtime as spq
from tests.small_models import make_vit, quantize_with_random_images

SCRIPT = """
import sys
from spq_runtime.cli import main
sys.exit(main([*sys.argv[1:], "--json"]) or main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_json_lists_launches_in_order_and_table_groups_duplicates(tmp_path):
    model_kwargs = {"depth": 3, "img_size": 32, "embed_dim": 32, "num_heads": 1}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": model_kwargs, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))  # and no weights
    command = [sys.executable, "-c", SCRIPT, "kernels", f"local-dir:{tmp_path}", "--arch", "sm_86"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results, _, table = process.stdout.partition("\n")
    launches, host = (json.loads(results)[key] for key in ("launches", "host"))
    assert host["milliseconds"] > 0 and host["timm_milliseconds"] > 0

    names = [launch["name"] for launch in launches]
    assert names[:2] == ["embed_patches", "robust_range"] and names[-1] == "dense" and names.count("fc1") == 3
    qkv = launches[names.index("qkv")]
    assert [launch["operand_bits"] for launch in (*launches[:2], qkv)] == [16, None, 8]
    assert 16 < qkv["registers"] <= 255 and qkv["spill_bytes"] == 0 and 0 < qkv["shared_bytes"] <= 101376
    assert qkv["loop_instructions"] > 0 and 0 < qkv["occupancy"] <= 1 and qkv["roofline_microseconds"] > 0
    assert [line.split()[0] for line in table.splitlines() if " qkv " in line] == ["1", "2"]  # the first has a prologue
    assert f"{len(launches)} launches" in table and "calculated, not measured" in table


@pytest.mark.slow
def test_image_size_applies_to_saved_model(tmp_path):
    path = tmp_path / "model.safetensors"
    spq.save(quantize_with_random_images(make_vit(depth=1, embed_dim=32, num_heads=1, dynamic_img_size=True)), path)
    command = [sys.executable, "-c", SCRIPT, "kernels", path, "--arch", "sm_86", "--batch-size", "1"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([*command, "--image-size", "64"], env=environment, text=True)
    embedding = json.loads(output.partition("\n")[0])["launches"][0]
    assert (embedding["programs"], embedding["tile"]["rows"]) == (5, 16)  # 65 tokens


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["vit_tiny_patch16_224"], "--arch"),
        (["vit_tiny_patch16_224", "--arch", "sm_75"], "sm_86"),
        (["vit_tiny_patch16_224", "--arch", "sm_86", "--bits", "w9a8"], "weight_bits"),
        (["saved.safetensors", "--arch", "sm_86", "--scales", "token"], "its own"),
        (["resnet18", "--arch", "sm_86"], "ResNet"),
    ],
)
def test_kernels_rejects_invalid_arguments(run_cli_expecting_error, arguments, message):
    assert message in run_cli_expecting_error("kernels", *arguments)


def test_kernels_rejects_triton_interpreter(run_cli_expecting_error, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "unset" in run_cli_expecting_error("kernels", "vit_tiny_patch16_224", "--arch", "sm_86")
