"""Differentiating an FP8 GEMM: its operands are quantised once, for both passes."""

from __future__ import annotations

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_gemm._src.backends import xla
from jax_gemm._src.core.config import Config, for_gradient
from jax_gemm._src.core.formats import Block, Format
from jax_gemm._src.core.operands import Operand
from jax_gemm._src.ops.quantize import Quantize, Unquantized
from jax_gemm._src.ops.rules import bind


def kept(
    a: Operand, block: Block, config: Config, *, fp8_gradients: bool, transposes: bool = False
) -> Operand:
    """`a` as both passes read it. `block` is along its stored axes.

    A 16-bit backward pass can be differentiated again, by way of the result's `source`.
    """
    if a.format:
        return a
    frozen = _first_order(a.values) if fp8_gradients else lax.stop_gradient(a.values)
    quantize = Quantize(block=block, transposes=transposes, config=for_gradient(config))
    values, scales, *again = bind(quantize, Unquantized(frozen))
    source, transposed = None if fp8_gradients else a.values, again[0].mT if again else None
    return Operand(
        values, scales, format=Format("fp8", block), source=source, transposed=transposed
    )


def in_bfloat16(a: Operand) -> Array:
    """What `a` is worth. A tangent of its `source` passes straight through."""
    worth = xla.dequantize(a).astype(jnp.bfloat16)
    return worth if a.source is None else _with_tangent_of(a.source, worth)


@jax.custom_jvp
def _with_tangent_of(source: Array, worth: Array) -> Array:
    return worth


@_with_tangent_of.defjvp
def _with_tangent_of_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _with_tangent_of(*primals), tangents[0].astype(jnp.bfloat16)


@jax.custom_jvp
def _first_order(a: Array) -> Array:
    return a


@_first_order.defjvp
def _first_order_jvp(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "a GEMM with FP8 gradients has first derivatives only, since it keeps its operands in FP8. "
        "For higher ones, use fp8_gemm or grouped_fp8_gemm without fp8_gradients."
    )
