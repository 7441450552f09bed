"""The operands of FP8 GEMMs: bringing them into the form that a backend takes."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jax_gemm._src.backends import xla
from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.backends.xla.decoding import float32_scales
from jax_gemm._src.core.formats import Block, Format, scales_shape
from jax_gemm._src.core.operands import Operand
from jax_gemm._src.ops.operation import has_leaves

PER_CHANNEL = (1, None)
# With this many rows a matrix, transposing w in a GEMM costs more than storing its transpose.
_ROWS_TO_TRANSPOSE = 768


def quantized(
    a: Operand,
    block: Block,
    backend: Backend,
    *,
    is_gradient: bool = False,
    transposes: bool = False,
) -> Operand:
    """`a` on one device, in `block` and with float32 scales. Other blocks are quantised again."""
    if a.format and all(
        own in (side, None) for own, side in zip(a.format.block, block, strict=True)
    ):
        scales = jnp.broadcast_to(float32_scales(a), scales_shape(a.shape, block))
        return Operand(a.values, scales, format=Format("fp8", block), transposed=a.transposed)
    values = xla.dequantize(a)
    return (backend if backend.can_quantize(values, block) else xla).quantize(
        values, block, is_gradient=is_gradient, transposes=transposes
    )


def is_worth_transposing(w: Operand, rows: int) -> bool:
    """Whether to store w's transpose as it is quantised, for a GEMM of `rows` in all."""
    matrices = math.prod(w.shape[:-2])
    return isinstance(rows * matrices, int) and rows >= _ROWS_TO_TRANSPOSE * matrices


def with_float32_row_scales(a: Operand) -> Operand:
    """If `a` is quantised, as an FP8 GEMM's x: in blocks of (1, 64) or (1, 128)."""
    return quantized(a, (1, a.format.block[1] or 128), xla) if a.format else a


def without_channel_scales(w: Operand) -> tuple[Operand, Array]:
    """A w with a scale for each row, as one with a scale of 1, and those scales `[..., N]`."""
    ones = jnp.ones((*w.shape[:-2], 1, 1), jnp.float32)
    return Operand(w.values, ones, format=Format("fp8", (None, None))), float32_scales(w)[..., 0]


def refuse_tangent(where: str, *, is_packed: bool = False) -> NoReturn:
    kind = "PackedWeight" if is_packed else "BlockScaled"
    raise TypeError(
        f"a tangent reached a {kind} ({where}), which has no derivative. Keep frozen weights "
        "out of the differentiated tree, or under jax.lax.stop_gradient. To train one, pass the "
        "unquantised array instead: fp8_gemm and grouped_fp8_gemm quantise it inside and give it a "
        "straight-through gradient, and so does moe with fp8=True."
    )


def refuse_quantized_tangents(call: str, operands: Any, tangents: Any) -> None:
    """Raises if a quantised operand has a tangent."""
    for name, operand, tangent in zip(operands._fields, operands, tangents, strict=True):
        parts = jax.tree.leaves(operand, lambda a: isinstance(a, Operand))
        frozen = [a for a in parts if isinstance(a, Operand) and a.source is None]
        formats = [a.format for a in frozen if a.format]
        if formats and has_leaves(tangent):
            refuse_tangent(f"the {name} of {call}", is_packed=formats[0].is_packed)
