"""Parallel compilation of launches for a target. It needs no GPU."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.runtime.cache import get_cache_manager

from spq_kernels.backends import DeviceError
from spq_kernels.plans.targets import Target
from spq_kernels.progress import track_progress
from spq_kernels.runtime.launch import ALIGNMENT, Launch, TensorMap
from spq_kernels.runtime.mma_rewriting import rewrite_mma_to_int4, rewrite_mma_to_unsigned
from spq_kernels.runtime.specialization import Binary, KernelSpecialization, Parameter, specialize_launch

_REWRITTEN_FILE_NAME = "rewritten.cubin"  # in Triton's cache
_BINARY_CACHE: dict[KernelSpecialization, Binary] = {}


def _format_descriptor_type(pointer: Parameter, box: tuple[int, int]) -> str:
    """Return Triton's type of a TMA descriptor, with the widest swizzle that a row of `box` allows."""
    if pointer.multiple_of != ALIGNMENT:
        raise ValueError(
            f"TMA requires an address that is a multiple of {ALIGNMENT} bytes; "
            f"got an unaligned {pointer.type} with box={box}"
        )
    element_type = pointer.type.removeprefix("*")
    layout = NVMMASharedLayout.get_default_for(list(box), tl.str_to_ty(element_type, None))
    return f"tensordesc<{element_type}{list(box)},{layout!r}>"


def _compile_kernel(specialization: KernelSpecialization) -> Binary:
    constants: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}

    def declare_argument(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, TensorMap):
            return _format_descriptor_type(*value)
        if isinstance(value, tuple):
            types = [declare_argument(item, (*path, index)) for index, item in enumerate(value)]
            return type(value)(*types) if hasattr(value, "_fields") else tuple(types)
        if isinstance(value, Parameter):
            hints[path] = [["tt.divisibility", value.multiple_of]] if value.multiple_of > 1 else []
            return value.type
        constants[path] = value if callable(value) else tl.constexpr(value)  # Triton hashes a bare function's source
        return "constexpr"

    kernel, arguments, plan, capability, is_attention = specialization
    signature = dict(zip(kernel.arg_names, declare_argument(arguments, ()), strict=True))
    options: dict[str, Any] = {
        "num_warps": plan.tile.num_warps,
        "num_stages": plan.tile.num_stages,
        "maxnreg": plan.tile.max_registers,
        "enable_fp_fusion": True,  # rounding by `x * inverse + zero_point` must be one FMA
    }
    source_class = GluonASTSource if kernel.is_gluon() else ASTSource
    ast_source, target = source_class(kernel, signature, constants, hints), GPUTarget("cuda", capability, 32)
    # Only `mma.sync` and `wgmma` can be rewritten. Later GPUs still run `mma.sync`, and emulate its int4 form.
    if plan.mma_bits == 4 or (is_attention and capability > 90):
        options["arch"] = f"sm{min(capability, 89)}"
    compiled = triton.compile(ast_source, target, options)
    rewrite_mma = rewrite_mma_to_int4 if plan.mma_bits == 4 else rewrite_mma_to_unsigned
    ptx = rewrite_mma(compiled.asm["ptx"])
    if ptx == compiled.asm["ptx"]:
        return Binary(compiled.hash, compiled.metadata, {"ptx": ptx, "cubin": compiled.asm["cubin"]})
    key, backend = hashlib.sha256((compiled.hash + ptx).encode()).hexdigest(), make_backend(target)
    cache = get_cache_manager(key)
    path = cache.get_file(_REWRITTEN_FILE_NAME) or cache.put(
        backend.make_cubin(ptx, {}, backend.parse_options(options), capability), _REWRITTEN_FILE_NAME
    )
    return Binary(key, compiled.metadata, {"ptx": ptx, "cubin": Path(path).read_bytes()})


def compile_launches(launches: Sequence[Launch], target: Target) -> list[Binary]:
    """Return one binary for each launch, compiled for `target`.

    Triton caches binaries on disk, and releases the GIL while it compiles, so threads use all cores.

    Raises:
        DeviceError: Under TRITON_INTERPRET=1, or if the MMAs in the generated PTX cannot be rewritten.
        ValueError: If an operand has an unsupported dtype, or a TMA operand is unaligned.
    """
    if not all(isinstance(launch.kernel, triton.JITFunction) for launch in launches):
        raise DeviceError("kernels cannot be compiled under TRITON_INTERPRET=1; unset it")
    specializations = [specialize_launch(launch, target) for launch in launches]
    if uncompiled := [key for key in dict.fromkeys(specializations) if key not in _BINARY_CACHE]:
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            binaries = track_progress(pool.map(_compile_kernel, uncompiled), "Compiling kernels", len(uncompiled))
            _BINARY_CACHE.update(zip(uncompiled, binaries, strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
    return [_BINARY_CACHE[specialization] for specialization in specializations]
