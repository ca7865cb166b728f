"""The manual's Ray Data example, on a local cluster that stays on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import spq_runtime as spq
from spq_runtime.data.samples import PREDICTION_PHOTOGRAPHS, get_photograph_path
from spq_runtime.metrics import compute_logits
from tests.small_models import make_vit, quantize_with_random_images

ROOT = Path(__file__).parents[1]
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")]),
}
START_CLUSTER_SCRIPT = """
import ray
from ray._private.node import Node

# With the dashboard and usage statistics off, Ray still starts this server, which probes cloud metadata addresses.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *arguments, **keywords: None
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100_000_000)
assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
"""


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")
def test_ray_example_matches_single_process_predictions(tmp_path):
    import pandas  # installed with Ray

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/batch-inference.md").read_text(), re.S)
    model, paths = (
        quantize_with_random_images(make_vit()),
        [tmp_path / "photos" / name for name in PREDICTION_PHOTOGRAPHS],
    )
    spq.save(model, tmp_path / "deit_s.safetensors")
    (tmp_path / "photos").mkdir()
    for path in paths:
        path.write_bytes(get_photograph_path(path.name).read_bytes())
    subprocess.run(
        [sys.executable, "-c", START_CLUSTER_SCRIPT + example],
        cwd=tmp_path,
        env=os.environ | RAY_ENVIRONMENT,
        check=True,
    )
    rows = pandas.read_parquet(tmp_path / "results").sort_values("path")
    probabilities, indices = compute_logits(model, paths).softmax(1).max(1)
    assert rows["path"].tolist() == list(map(str, paths))
    assert rows["index"].tolist() == indices.tolist()
    assert rows["probability"].tolist() == pytest.approx(probabilities.tolist(), rel=1e-5)
