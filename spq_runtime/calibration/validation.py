"""Checks that a float model must pass before calibration, and a quantized model after it."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spq_kernels.torch_compat import tree_leaves
from spq_runtime.calibration.fake_quant_model import FakeQuantModel
from spq_runtime.config import Config
from spq_runtime.errors import UnsupportedModelError
from spq_runtime.models.adapter import Reader, make_unsupported_error, unwrap_model
from spq_runtime.specs.architecture import Architecture, format_validation_error
from spq_runtime.specs.formats import assign_formats

_MAX_RELATIVE_ERROR = 2e-3
# At W8A8, pretrained models have errors below 0.1 and patch cosines above 0.99.
_MAX_W8A8_ERROR = 0.3
_MIN_W8A8_PATCH_COSINE = 0.95


def check_weights(model: nn.Module) -> None:
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise UnsupportedModelError(f"{name} has no values, as on the meta device; load the model's weights first")
    for name, parameter in model.named_parameters():
        if not parameter.detach().isfinite().all():
            raise UnsupportedModelError(f"{name} has NaN or infinite weights; load a checkpoint with finite weights")


def check_limits(architecture: Architecture, config: Config) -> None:
    """Raise `UnsupportedModelError` if the architecture exceeds a limit that `load` enforces on model files."""
    try:
        assign_formats(architecture, config).check()
    except ValueError as error:
        raise make_unsupported_error(f"this model ({format_validation_error(error)})") from error


def check_scores(scores: dict[str, float | None], config: Config) -> None:
    """Raise `UnsupportedModelError` if the default method gave a W8A8 model that is far from the float model.

    Fewer bits, the published methods and just-in-time scales are trade-offs or baselines, and have no such limit.
    """
    min_bits = min(config.weight_bits, config.activation_bits, config.attention_bits)
    if min_bits < 8 or config.method != "fast" or config.measures_scales:
        return
    error, patch_cosine = scores["error"], scores["patch_cosine"]
    if error is not None and error > _MAX_W8A8_ERROR:
        failure = f"its relative error is {error:.2f}, above {_MAX_W8A8_ERROR}"
    elif patch_cosine is not None and patch_cosine < _MIN_W8A8_PATCH_COSINE:
        failure = f"its patch_cosine is {patch_cosine:.2f}, below {_MIN_W8A8_PATCH_COSINE}"
    else:
        return
    raise UnsupportedModelError(
        f"the model would be inaccurate at W8A8: {failure}; "
        "check the preprocessing, calibrate on more images of one kind, or look for extreme weights and activations"
    )


class _TensorUseRecorder(TorchFunctionMode):
    """Records the id of every argument that is passed to a PyTorch function."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return function(*args, **kwargs or {})


def check_equivalence(family: type[Reader], float_model: nn.Module, network: FakeQuantModel, images: Tensor) -> None:
    """Raise `UnsupportedModelError` unless `network` reproduces `float_model` on `images`.

    This detects any setting or added tensor that the `family` adapter did not read.
    """
    try:
        with _TensorUseRecorder() as recorder:
            expected = float_model(images)
    except RuntimeError as error:
        raise UnsupportedModelError(f"the float model fails without its hooks ({error}); check its head") from error
    for name, tensor in unwrap_model(float_model).state_dict(keep_vars=True).items():
        unused = id(tensor) not in recorder.ids and not name.endswith(".num_batches_tracked")
        if "." in name and family.is_in_body(name) and unused:
            raise UnsupportedModelError(
                f"{name} would be lost with the module that holds it; move it to the model itself"
            )
    features, batch = network.architecture.features, network.run_layers(network.embedding(images))
    if features is None:
        actual = network.apply_head(batch)
    else:
        expected = features.to_tokens(expected[-1])
        actual = network.apply_head(batch) if features.norm else network.restore_residual(batch)
        actual = actual[:, network.embedding.spec.prefix_tokens :]
    if not isinstance(expected, Tensor):
        raise make_unsupported_error(f"a head that returns a {type(expected).__name__}")
    if not expected.isfinite().all():
        raise UnsupportedModelError("the float model gives NaN or infinity; check its weights and the preprocessing")
    expected, actual = expected.double(), actual.cpu().double()
    hint = "undo any change to the settings of its modules"
    if expected.shape != actual.shape:
        raise UnsupportedModelError(
            f"the model does not compute what its modules describe: the output shape is {list(expected.shape)}, "
            f"not {list(actual.shape)}; {hint}"
        )
    if not (actual - expected).norm() <= _MAX_RELATIVE_ERROR * expected.norm():
        raise UnsupportedModelError(
            "the model does not compute what its modules describe: the relative error is "
            f"{(actual - expected).norm() / expected.norm():.2g}, above {_MAX_RELATIVE_ERROR}; {hint}"
        )
