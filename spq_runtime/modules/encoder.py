"""The quantized encoder, which maps images to the last block's output."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

import spq_kernels as ops
from spq_kernels.operands import MAX_KEY_COUNT, Pixels, cdiv
from spq_runtime.config import Config
from spq_runtime.errors import DataError, UnsupportedModelError
from spq_runtime.modules.averaging_guard import AveragingGuard
from spq_runtime.modules.block_hooks import has_forward_hooks, run_with_hooks
from spq_runtime.modules.blocks import EncoderState, QuantizedBlock, QuantizedLayer, QuantizedMerge
from spq_runtime.modules.embedding import EncoderEmbedding
from spq_runtime.modules.grid_tables import GridTableCache, GridTables
from spq_runtime.modules.internal import InternalModule
from spq_runtime.modules.precompiled import PrecompiledKernels
from spq_runtime.modules.quantized_layers import update_buffer
from spq_runtime.modules.replay import ReplayCache
from spq_runtime.modules.replayable import Replayable
from spq_runtime.specs.architecture import Architecture, ResidualBasis
from spq_runtime.specs.rotation import make_residual_rotation
from spq_runtime.utils.torch_modes import use_default_dtype_and_device

_REFERENCE_CHUNK_ELEMENTS = 2**18  # residual elements per chunk on the reference backend


class InverseRotation(InternalModule, Replayable):
    """Rotates one stage's residual back to the float model's basis."""

    def __init__(self, width: int, basis: ResidualBasis) -> None:
        super().__init__()
        self.width, self.basis = width, basis
        self.matrix: Tensor = nn.Buffer(torch.empty(width, width, dtype=torch.float16), persistent=False)

    def update_derived_buffers(self, device: torch.device) -> None:
        with use_default_dtype_and_device():
            matrix = make_residual_rotation(self.width, self.basis) / self.basis.gain
        self.matrix = update_buffer(self.matrix, matrix.to(device, torch.float16))

    def forward(self, residual: Tensor, ranges: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the fp16 `residual` [B, T, C] in the original basis, as `dtype`.

        The result is all NaN for a non-finite image, which is identified by NaN in `ranges` [B, 1].
        """
        return ops.dense(residual.view(-1, 1, self.width), (self.matrix,), (), dtype, ranges).view(residual.shape)


class QuantizedLayerList(nn.ModuleList, Replayable):
    """A list of quantized layers, which may be removed or reordered.

    Any other module is rejected, because it would receive the residual in a rotated basis.
    """

    def _check_layer(self, layer: object) -> None:
        if not isinstance(layer, QuantizedLayer):
            raise UnsupportedModelError(
                f"a quantized model's blocks must all be quantized, got {type(layer).__name__}; "
                "remove a block with `del`, or make the change before quantize"
            )
        if len(self) and layer.encoder_settings != self[0].encoder_settings:
            raise UnsupportedModelError(
                "the block was quantized differently: its embedding, residual bases, weight_bits and scales must "
                "equal those of the other blocks; move blocks before quantize"
            )

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check_layer(module)
        super().add_module(name, module)

    def insert(self, index: int, module: nn.Module) -> None:
        self._check_layer(module)
        super().insert(index, module)

    def __setitem__(self, index: int, module: nn.Module) -> None:
        self._check_layer(module)
        super().__setitem__(index, module)


class Encoder(InternalModule, Replayable):
    """The patch embedding and the quantized layers. Tensors are uninitialized until a state dict is loaded."""

    def __init__(self, architecture: Architecture, config: Config) -> None:
        super().__init__()
        token_count = architecture.embedding.token_count
        self.replay_cache: ReplayCache | None = None
        self.table_cache = GridTableCache()
        self.kernels: PrecompiledKernels | None = None  # set by `load`
        self.has_global_attention = any(spec.kind == "block" and not spec.window for spec in architecture.layers)
        self.measures_scales = config.measures_scales
        self.embedding = EncoderEmbedding(architecture.embedding, config)
        self.layers: Any = QuantizedLayerList(
            QuantizedBlock(spec, config, token_count) if spec.kind == "block" else QuantizedMerge(spec, config)
            for spec in architecture.layers
        )
        self._set_bases(architecture, config)
        self._merge_indices = [index for index, spec in enumerate(architecture.layers) if spec.kind == "merge"]
        self.averaging_guard = AveragingGuard()
        self.register_load_state_dict_post_hook(_update_derived_tensors_after_load)

    def state_dict(self, *arguments: Any, prefix: str = "", keep_vars: bool = False, **keywords: Any) -> Any:
        """Return copies of the tensors, unless `keep_vars` is set.

        timm's `ModelEmaV2` writes averages into a state dict, which would truncate the weight codes.
        """
        state = super().state_dict(*arguments, prefix=prefix, keep_vars=keep_vars, **keywords)
        if not keep_vars:
            self.averaging_guard.check()
            state.update({key: tensor.clone() for key, tensor in state.items() if key.startswith(prefix)})
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        if state_dict.keys() >= self.state_dict(prefix=prefix, keep_vars=True).keys():
            is_assigned = arguments[0].get("assign_to_params_buffers")  # from the load's `local_metadata`
            weight = state_dict[f"{prefix}embedding.weight"] if is_assigned else self.embedding.weight
            self.averaging_guard.reset(weight.device)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _set_bases(self, architecture: Architecture, config: Config) -> None:
        for layer in self.layers:
            layer.encoder_settings = architecture.embedding, architecture.bases, config.weight_bits, config.scales
        self.restores: Any = nn.ModuleList(map(InverseRotation, architecture.stage_widths, architecture.bases))

    def apply_formats(self, architecture: Architecture, config: Config) -> None:
        """Switch to the formats and bases of `architecture`, which must not change any tensor's shape.

        A complete state dict must be loaded afterward.
        """
        self._set_bases(architecture, config)
        for layer, spec in zip(self.layers, architecture.layers, strict=True):
            layer.apply_formats(spec)

    def get_stage_index(self, layer_index: int) -> int:
        """Return the index of the stage to which the output of layer `layer_index` belongs."""
        return len([merge_index for merge_index in self._merge_indices if merge_index <= layer_index])

    def get_grid_tables(self, images: Tensor, pixels: Pixels | None) -> GridTables:
        """Return the position tables for `images`, which have not passed the stem. Raises DataError if invalid."""
        embedding = self.embedding
        embedding.check_input(images, pixels)
        grid = embedding.spec.get_image_grid(*images.shape[2:])
        token_count = embedding.spec.prefix_tokens + math.prod(grid)
        if token_count > MAX_KEY_COUNT and self.has_global_attention:
            raise DataError(
                f"{images.shape[2]}x{images.shape[3]} images have {token_count} tokens, and attention takes at most "
                f"{MAX_KEY_COUNT}; resize them"
            )
        return self.table_cache.get_tables(self, grid, images.device)

    def migrate_rotary_frequencies(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Make `state_dict` have rotary frequencies where this encoder does. Those of format 3 have only the tables.

        The encoder's own frequencies are right if its table is equal. Otherwise they are unknown, which NaN denotes.
        """
        for index, layer in enumerate(self.layers):
            table, key = state_dict.get(f"{prefix}layers.{index}.rope"), f"{prefix}layers.{index}.rope_frequencies"
            if not hasattr(layer, "rope_frequencies"):
                state_dict.pop(key, None)
            elif table is not None and key not in state_dict:
                is_known = not (table.is_meta or layer.rope.is_meta) and table.to(layer.rope).equal(layer.rope)
                unknown = torch.full_like(layer.rope_frequencies, math.nan, device=table.device)
                state_dict[key] = layer.rope_frequencies if is_known else unknown

    def forward(
        self,
        images: Tensor,
        layer_indices: Sequence[int],
        query_count: int | None = None,
        pixels: Pixels | None = None,
        tables: GridTables | None = None,
    ) -> list[EncoderState]:
        """Return the state after each layer in `layer_indices`.

        Args:
            images: [B, C, H, W], floating-point or uint8. For a hybrid model, the result of `apply_stem`.
            layer_indices: Indices into `self.layers`, in ascending order. -1 denotes the embedding.
            query_count: If given, the last state may hold only this many leading tokens.
            pixels: The normalization of uint8 images.
            tables: The result of `get_grid_tables`. Without it, any tables that the images need are computed.

        Raises:
            DataError: `images` have an unsupported shape, dtype or device.
            UnsupportedModelError: The encoder has no layers.
        """
        if not self.layers:
            raise UnsupportedModelError("the model has 0 blocks; keep at least 1")
        if (
            torch.compiler.is_compiling()
            or images.ndim != 4
            or ops.backend(images.device) != "reference"
            or self._has_block_hooks()
        ):
            return self._run_chunk(images, layer_indices, query_count, pixels, tables)
        # The reference backend makes many passes over each activation, so it runs on chunks that fit the CPU cache.
        spec = self.embedding.spec
        chunk_size = cdiv(_REFERENCE_CHUNK_ELEMENTS, spec.token_count * spec.width)
        chunk_states = [
            self._run_chunk(chunk, layer_indices, query_count, pixels, tables) for chunk in images.split(chunk_size)
        ]
        with torch.autocast("cpu", enabled=False):  # bf16 autocast refuses to concatenate fp16 tensors
            return [
                EncoderState(
                    torch.cat([chunk.residual for chunk in states]),
                    None,
                    torch.cat([chunk.ranges for chunk in states]),
                    states[0].grid,
                )
                for states in zip(*chunk_states, strict=True)
            ]

    def _run_chunk(
        self,
        images: Tensor,
        layer_indices: Sequence[int],
        query_count: int | None,
        pixels: Pixels | None,
        tables: GridTables | None,
    ) -> list[EncoderState]:
        outputs: list[EncoderState] = []
        layers, can_fuse = list(self.layers)[: layer_indices[-1] + 1], not self._has_block_hooks()
        # A measured scale depends on every token, so none can be dropped.
        query_count = query_count if can_fuse and not self.measures_scales else None

        def run_layers(state: EncoderState) -> EncoderState:
            for index, layer in enumerate(layers):
                next_layer = layers[index + 1] if index < layer_indices[-1] else None
                consumer = next_layer.sites["attn_in"] if isinstance(next_layer, QuantizedBlock) and can_fuse else None
                if has_forward_hooks(layer):
                    rotations = (self.restores[self.get_stage_index(layer_index)] for layer_index in (index - 1, index))
                    state = run_with_hooks(
                        layer, partial(layer.forward, consumer=None, rope=ropes.get(layer)), state, *rotations
                    )
                else:
                    state = layer(state, consumer, query_count if next_layer is None else None, ropes.get(layer))
                if index in layer_indices:
                    outputs.append(EncoderState(state.residual, None, state.ranges, state.grid))
            return state

        embedded = self.embedding(images, pixels, tables and tables.positions)
        ropes = tables.split_ropes(self, embedded.residual.shape[1]) if tables else {}
        if layer_indices[0] < 0:
            outputs.append(embedded)
        if has_forward_hooks(self.layers) and len(layers) == len(self.layers):
            outputs[-1] = run_with_hooks(self.layers, run_layers, embedded, self.restores[0], self.restores[-1])
        else:
            run_layers(embedded)
        return outputs

    def _has_block_hooks(self) -> bool:
        return any(has_forward_hooks(module) for module in (self.layers, *self.layers))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply a change of device, but never of dtype: `.half()` would round the scales."""

        def move(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        self.replay_cache, self.table_cache = None, GridTableCache()  # these would keep the old tensors alive
        return super()._apply(move, recurse)


def _update_derived_tensors_after_load(encoder: Encoder, _: Any) -> None:
    encoder.table_cache = GridTableCache()
    for rotation in encoder.restores:
        rotation.update_derived_buffers(encoder.embedding.weight.device)
