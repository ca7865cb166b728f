"""The base class that runs a quantized model's encoder. It does not depend on timm's model classes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels.plans.cache import use_runtime_shapes
from spq_kernels.runtime.bundle import use_bundle
from spq_runtime.errors import UnsupportedModelError
from spq_runtime.models.heads import is_plain_norm, to_norm_operand
from spq_runtime.modules import outputs
from spq_runtime.modules.embedding import check_tensor
from spq_runtime.modules.encoder import Encoder
from spq_runtime.modules.input_normalization import get_input_normalization
from spq_runtime.modules.outputs import FeatureTap, FusedHead
from spq_runtime.modules.precompiled import fit_images_to_bundle
from spq_runtime.modules.replay import run_with_replay


class EncoderRunner(nn.Module):
    anchor: nn.Parameter  # first among the parameters, so that `next(model.parameters())` gives the device and dtype
    encoder: Encoder
    in_chans: int

    def _run_encoder(self, function: Callable[..., Any], images: Tensor, output_spec: Any) -> Any:
        check_tensor(images)
        if images.requires_grad and torch.is_grad_enabled():
            raise UnsupportedModelError(
                "a quantized model has no gradients, but the images have requires_grad=True; "
                "detach them, freeze the modules that produce them, or use no_grad"
            )
        if torch.jit.is_tracing():  # torch.onnx.export(dynamo=False)
            raise UnsupportedModelError("spq does not support ONNX, which has none of its ops; use torch.export")
        encoder, pixels, tables = self.encoder, get_input_normalization(self, images, self.in_chans), None
        embedding, dtype = encoder.embedding, self.anchor.dtype
        if torch.compiler.is_compiling():
            images, pixels = embedding.apply_stem(images, pixels)
            return function(encoder, images, output_spec, dtype, pixels)
        encoder.averaging_guard.check()
        with ExitStack() as stack:
            if encoder.kernels is not None:
                embedding.check_input(images, pixels)
                bundle = encoder.kernels.get_bundle(images.device)
                images = fit_images_to_bundle(images, bundle, embedding.img_size)
                stack.enter_context(use_bundle(bundle))
            if images.shape[2:] != embedding.img_size:
                tables = encoder.get_grid_tables(images, pixels)
                stack.enter_context(use_runtime_shapes())
            elif embedding.spec.position_grid is not None:  # positions are resampled at the calibrated size too
                tables = encoder.get_grid_tables(images, pixels)
            images, pixels = embedding.apply_stem(images, pixels)
            return run_with_replay(function, encoder, images, output_spec, dtype, pixels, tables)

    def _needs_pytorch(self, norm: nn.Module) -> bool:
        """Return whether `norm` must be called as a module: kernels replace only a plain norm that is not training."""
        return not is_plain_norm(norm) or (
            self.training and any(parameter.requires_grad for parameter in norm.parameters())
        )

    def _compute_features(self, images: Tensor, taps: Sequence[tuple[int, nn.Module | None]]) -> list[Tensor]:
        """Return, for each (layer index, norm) in `taps`, the normalized output [B, T, C] in the original basis."""
        pytorch_norms = [norm if norm is not None and self._needs_pytorch(norm) else None for _, norm in taps]
        fused_taps = tuple(
            FeatureTap(
                layer,
                self.encoder.get_stage_index(layer),
                None if norm is None or norm is pytorch_norm else to_norm_operand(norm),
            )
            for (layer, norm), pytorch_norm in zip(taps, pytorch_norms, strict=True)
        )
        features = self._run_encoder(outputs.compute_features, images, fused_taps)
        return [x if norm is None else norm(x) for x, norm in zip(features, pytorch_norms, strict=True)]

    def _compute_logits(
        self, images: Tensor, pool: Any, first_token: int, norms: Sequence[Any], heads: Sequence[Any]
    ) -> Tensor:
        """Run the encoder and the head on the kernels. `pool` and `first_token` are as in `FusedHead`.

        `norms` are the modules before and after the pooling, and must satisfy `is_plain_norm`. `heads` must satisfy
        `is_plain_linear`.
        """
        linears = [head for head in heads if type(head) is nn.Linear]
        weights = tuple(head.weight for head in linears)
        biases = tuple(head.bias for head in linears if head.bias is not None)
        return self._run_encoder(
            outputs.compute_logits,
            images,
            FusedHead(to_norm_operand(norms[0]), pool, first_token, to_norm_operand(norms[1]), weights, biases),
        )
