"""The custom calls that quantise to FP8."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.backends.cuda import launch
from jax_gemm._src.backends.cuda.padding import pad_axis, round_up, trim_axis
from jax_gemm._src.core import target
from jax_gemm._src.core.formats import (
    BLOCK_ROWS,
    FP8,
    TRAINING_BLOCK,
    WGRAD_BLOCK,
    Block,
    Format,
    scales_shape,
)
from jax_gemm._src.core.indexing import through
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


def quantize(
    a: Array, block: Block, *, is_gradient: bool = False, transposes: bool = False
) -> Operand:
    rows, columns = block
    assert rows and columns
    padded = pad_axis(a, -1, round_up(a.shape[-1], 16))
    results = _quantized_types(padded.shape, block)
    is_fused = transposes and block == TRAINING_BLOCK and a.shape[-2] % 16 == a.shape[-1] % 16 == 0
    if is_fused:
        results.append(jax.ShapeDtypeStruct((*a.shape[:-2], *a.shape[:-3:-1]), FP8))
    kernel = source.quantize(a.dtype, (rows, columns), is_gradient=is_gradient, transposes=is_fused)
    values, scales, *others = launch.call("quantize", kernel, results, [padded])
    values = trim_axis(values, -1, a.shape[-1])
    transposed = others[0] if is_fused else values.mT if transposes else None
    return Operand(values, scales, format=Format("fp8", block), transposed=transposed)


def quantize_columns(a: Operand, rows: Array, gather: Array | None) -> Operand:
    return _quantize_tiles(a, rows, gather, also_rows=False)[0]


def quantize_both_ways(a: Array, rows: Array, gather: Array | None) -> tuple[Operand, Operand]:
    by_column, (values, scales) = _quantize_tiles(Operand(a), rows, gather, also_rows=True)
    return Operand(trim_axis(values, 1, a.shape[1]), scales, format=by_column.format), by_column


def _quantize_tiles(
    a: Operand, rows: Array, gather: Array | None, *, also_rows: bool
) -> tuple[Operand, list[Array]]:
    """The columns' scales are `[blocks, columns]` and stay padded for `grouped_wgrad`."""
    columns = round_up(a.shape[1], 16)
    shape = (len(rows) // BLOCK_ROWS, columns, BLOCK_ROWS)
    results = [jax.ShapeDtypeStruct(shape, FP8), jax.ShapeDtypeStruct(shape[:2], jnp.float32)]
    sources = through(gather, rows)
    arguments = [pad_axis(a.values, 1, columns), sources, a.scales]
    if also_rows:
        gathered_rows = len(a.values if gather is None else gather)
        results += _quantized_types((gathered_rows, columns), WGRAD_BLOCK)
        arguments.append(rows)
    is_ordered = gather is not None
    if is_ordered:
        # A group's tokens ascend, so in this order the blocks that share a token find it in L2.
        arguments.append(jnp.argsort(sources[::BLOCK_ROWS]).astype(jnp.int32))
    if a.values.size == 0 or any(result.size == 0 for result in results):
        written = [jnp.zeros(result.shape, result.dtype) for result in results]
    else:
        input_block = (a.format and a.format.block[1]) or 0
        kernel = source.quantize_columns(a.dtype, input_block, also_rows=also_rows)
        written = launch.call(
            "quantize_columns",
            kernel,
            results,
            jax.tree.leaves(arguments),
            is_ordered=np.bool_(is_ordered),
        )
    by_column = trim_axis(written[0], 1, a.shape[1])
    return Operand(by_column, written[1], format=Format("fp8", WGRAD_BLOCK)), written[2:]


def _quantized_types(shape: tuple[int, ...], block: Block) -> list[jax.ShapeDtypeStruct]:
    scales = jax.ShapeDtypeStruct(scales_shape(shape, block), jnp.float32)
    return [jax.ShapeDtypeStruct(shape, FP8), scales]
