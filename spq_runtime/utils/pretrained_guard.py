"""Stop transformers from saving a model that does not know that it holds a quantized backbone."""

import inspect
import sys
import traceback

from spq_runtime.errors import UnsupportedModelError


def check_not_saved_as_float() -> None:
    """Raise UnsupportedModelError if the caller runs under `save_pretrained` of a model with no quantizer.

    That happens when only a submodule was quantized. The directory would load as a float model with random blocks. A
    module has no reference to its parent, so only the call stack can reveal this.
    """
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "save_pretrained" and frame.f_globals is vars(modeling):
            model = frame.f_locals["self"]
            if getattr(model, "hf_quantizer", None) is None:
                raise UnsupportedModelError(
                    f"only a submodule of this {type(model).__name__} was quantized, so save_pretrained cannot store "
                    "it; pass the whole model to spq.quantize, or use spq.save"
                )
