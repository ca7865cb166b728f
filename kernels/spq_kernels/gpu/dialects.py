"""Builtins that hide the differences between Triton and Gluon, so that both share the epilogues and the softmax.

Triton infers the layout of a tensor, which assigns its elements to threads. In Gluon the layout is part of the type.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia import ampere


def _is_gluon(semantic: Any) -> bool:
    return isinstance(semantic, GluonSemantic)


def _make_builtin(function: Any) -> Any:
    """Make `function` a Triton builtin. The interpreter calls it directly, without `_semantic`."""
    return function if triton.knobs.runtime.interpret else tl.core.builtin(function)


@_make_builtin
def arange(size: tl.constexpr, _semantic: Any = None) -> tl.tensor:
    """Return `tl.arange(0, size)`. In Gluon its layout is inferred from its use."""
    if _is_gluon(_semantic):
        return gl.arange(0, size, _semantic=_semantic)
    return tl.arange(0, size, _semantic=_semantic)


@_make_builtin
def get_layout(tile: tl.tensor, _semantic: Any = None) -> Any:
    return tile.type.layout if _is_gluon(_semantic) else None


@_make_builtin
def match_layout(values: Any, tile: tl.tensor, _semantic: Any = None) -> Any:
    """Convert per-row `values` to the layout of `tile`, which changes when columns are split or joined."""
    if _is_gluon(_semantic) and isinstance(values, gl.tensor) and values.type.is_block():
        return gl.convert_layout(values, tile.type.layout, _semantic=_semantic)
    return values


@_make_builtin
def convert_layout(x: tl.tensor, layout: Any, _semantic: Any = None) -> tl.tensor:
    """In Gluon, convert x to `layout`. Triton ignores it."""
    return gl.convert_layout(x, layout, _semantic=_semantic) if _is_gluon(_semantic) else x


@_make_builtin
def dot_fp16(a: tl.tensor, b: tl.tensor, NUM_WARPS: tl.constexpr, _semantic: Any = None) -> tl.tensor:
    """Return a @ b in fp32. In Gluon this is `mma.sync` on registers, with 16 rows of `a` per warp."""
    if not _is_gluon(_semantic):
        return tl.dot(a, b, _semantic=_semantic)
    layout = gl.NVMMADistributedLayout([2, 0], [NUM_WARPS.value, 1], [16, 8])
    a = gl.convert_layout(a, gl.DotOperandLayout(0, layout, 2), assert_trivial=True, _semantic=_semantic)
    b = gl.set_auto_layout(b, gl.DotOperandLayout(1, layout, 2), _semantic=_semantic)
    zeros = gl.full([a.shape[0], b.shape[1]], 0, gl.float32, layout, _semantic=_semantic)
    return ampere.mma_v2(a, b, zeros, _semantic=_semantic)
