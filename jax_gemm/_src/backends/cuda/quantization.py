"""The custom calls that quantise to FP8."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jax_gemm._src.backends.cuda import launch
from jax_gemm._src.backends.cuda.padding import pad_axis, round_up, trim_axis
from jax_gemm._src.core import target
from jax_gemm._src.core.formats import FP8, WGRAD_BLOCK, Block, Format, scales_shape
from jax_gemm._src.core.operands import Operand
from jax_gemm._src.jit import source


def can_quantize(a: Array, block: Block) -> bool:
    return (
        target.current().has_fp8
        and a.dtype.name in ("bfloat16", "float16", "float32")
        and block[0] in (1, 64, 128)
        and block[1] in (64, 128)
        and a.ndim >= 2
        and a.size > 0
    )


def quantize(a: Array, block: Block, *, is_gradient: bool = False) -> Operand:
    rows, columns = block
    assert rows and columns
    padded = pad_axis(a, -1, round_up(a.shape[-1], 16))
    results = [
        jax.ShapeDtypeStruct(padded.shape, FP8),
        jax.ShapeDtypeStruct(scales_shape(a.shape, block), jnp.float32),
    ]
    kernel = source.quantize(a.dtype, (rows, columns), is_gradient=is_gradient)
    values, scales = launch.call("quantize", kernel, results, [padded])
    return Operand(trim_axis(values, -1, a.shape[-1]), scales, format=Format("fp8", block))


def quantize_columns(a: Operand, rows: Array) -> Operand:
    columns = a.shape[1]
    shape = (round_up(columns, 8), len(rows))
    results = [
        jax.ShapeDtypeStruct(shape, FP8),
        jax.ShapeDtypeStruct(scales_shape(shape, WGRAD_BLOCK), jnp.float32),
    ]
    if 0 in (*a.shape, len(rows)):
        written = [jnp.zeros(result.shape, result.dtype) for result in results]
    else:
        kernel = source.quantize_columns(a.dtype, (a.format and a.format.block[1]) or 0)
        arguments = jax.tree.leaves([pad_axis(a.values, 1, shape[0]), rows, a.scales])
        written = launch.call("quantize_columns", kernel, results, arguments)
    values, scales = (trim_axis(each, 0, columns) for each in written)
    return Operand(values, scales, format=Format("fp8", WGRAD_BLOCK))
