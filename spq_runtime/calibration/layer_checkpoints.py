"""Per-layer checkpoints, from which an interrupted calibration resumes."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from spq_runtime.config import Config
from spq_runtime.errors import ModelFileError
from spq_runtime.specs.architecture import Architecture
from spq_runtime.utils.files import RESUME_FILE_SUFFIX, compute_checksum, save_tensors_atomically


def compute_run_hash(
    float_model: nn.Module, architecture: Architecture, images: Iterable[Tensor], config: Config | None
) -> str:
    """Return a checksum of every input that affects calibration: weights, structure, images and `config`."""
    tensors = dict(float_model.named_parameters()) | dict(float_model.named_buffers())
    tensors |= {f"{index} {list(image.shape)}": image for index, image in enumerate(images)}
    scales = [
        (module.scale, getattr(module, "fused_attn", None))
        for module in float_model.modules()
        if isinstance(getattr(module, "scale", None), float)
    ]
    return compute_checksum(f"{config} {architecture} {float_model} {scales} {list(tensors)}", tensors)


@dataclass
class LayerCheckpoints:
    directory: Path | None  # None disables checkpoints
    run_hash: str  # from `compute_run_hash`
    prefix: str = ""  # distinguishes the files of different backbones

    def _compute_checksum(self, pass_name: str, index: int, tensors: dict[str, Tensor]) -> str:
        return compute_checksum(f"{self.run_hash} {pass_name} {index}", tensors)

    def _get_path(self, pass_name: str, index: int) -> Path:
        assert self.directory is not None
        return self.directory / f"{self.prefix}{pass_name.lower().replace(' ', '-')}-{index}{RESUME_FILE_SUFFIX}"

    def restore(self, pass_name: str, index: int, layer: nn.Module) -> bool:
        """Load `layer` from its checkpoint. Return False if the file is missing, corrupt or from another run."""
        if self.directory is None:
            return False
        try:
            with safe_open(self._get_path(pass_name, index), "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                is_valid = (file.metadata() or {}).get("checksum") == self._compute_checksum(pass_name, index, tensors)
        except (OSError, SafetensorError):
            return False
        if is_valid:
            layer.load_state_dict(tensors)
        return is_valid

    def store(self, pass_name: str, index: int, layer: nn.Module) -> None:
        if self.directory is None:
            return
        try:
            self.directory.mkdir(exist_ok=True)
        except OSError as error:
            raise ModelFileError(
                f"cannot create the resume directory {self.directory}: {error}; choose a writable path"
            ) from error
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in layer.state_dict().items()}
        metadata = {"checksum": self._compute_checksum(pass_name, index, tensors)}
        save_tensors_atomically(tensors, metadata, self._get_path(pass_name, index))
