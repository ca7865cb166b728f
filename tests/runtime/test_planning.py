import pytest
import timm

from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.runtime.recorder import record_launches
from spq_kernels.testing.fake_device import DryRunExecutor
from spq_runtime import Config
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, list_launches, make_meta_images


@pytest.mark.parametrize(
    "name", ["deit_tiny_distilled_patch16_224", "vit_base_patch16_224", "swin_tiny_patch4_window7_224"]
)
@pytest.mark.parametrize("batch_size", [1, 64])
def test_predicted_and_token_scales_add_no_launches(name, batch_size):
    model = timm.create_model(name, device="meta")
    static, predicted, token = (
        [launch.name for launch in list_launches(model, batch_size, TARGETS["sm_86"], Config(scales=scales))]
        for scales in ("static", "predicted", "token")
    )
    assert static == predicted == token


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deit_tiny_distilled_patch16_224", {}),
        ("vit_tiny_patch16_224", {"norm_layer": "rmsnorm", "global_pool": "avg"}),
        ("swin_tiny_patch4_window7_224", {"img_size": 200}),  # its windows are padded
    ],
)
def test_forward_pass_has_no_pytorch_compute_steps(name, options):
    model, target = build_meta_model(timm.create_model(name, device="meta", **options)), TARGETS["sm_86"]
    with override_executor(DryRunExecutor(target)):
        recording = record_launches(model, [make_meta_images(model, 8)], model.anchor.device, target)
    assert recording.launches == recording.steps != []


def test_launches_are_listed_despite_pytorch_step():
    """With measured scales the last block computes every token, and PyTorch copies out the pooled one."""
    model = timm.create_model("vit_tiny_patch16_224", depth=1, device="meta")
    assert "maximum" in {launch.name for launch in list_launches(model, 2, TARGETS["sm_86"], Config(scales="minmax"))}
