"""Blockwise FP8 quantisation."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jax_gemm._src.backends.xla.blocks import from_blocks, per_block, to_blocks
from jax_gemm._src.backends.xla.decoding import dequantize
from jax_gemm._src.core.formats import BLOCK_ROWS, FP8, WGRAD_BLOCK, Block, Format
from jax_gemm._src.core.indexing import pick, through
from jax_gemm._src.core.operands import Operand

LARGEST_FP8 = 448.0
SMALLEST_AMAX = 1e-4
# A loss that is a mean over millions of tokens has cotangents far below 1e-4.
SMALLEST_GRADIENT_AMAX = 1e-30


def can_quantize(a: Array, block: Block) -> bool:
    return True


def quantize(
    a: Array, block: Block, *, is_gradient: bool = False, transposes: bool = False
) -> Operand:
    smallest_amax = SMALLEST_GRADIENT_AMAX if is_gradient else SMALLEST_AMAX
    blocks = to_blocks(a.astype(jnp.float32), block)
    amax = jnp.max(jnp.abs(blocks), axis=(-3, -1), initial=smallest_amax)
    # Asked separately, because XLA:CPU's max can drop a NaN.
    finite = jnp.all(jnp.isfinite(blocks), axis=(-3, -1))
    # XLA would turn a division by a bare constant into a multiply by its rounded reciprocal.
    scales = amax / jnp.where(finite, jnp.float32(LARGEST_FP8), jnp.nan)
    values = jnp.clip(blocks / per_block(scales), -LARGEST_FP8, LARGEST_FP8)
    # XLA:GPU would remove a cast to FP8 and back.
    values = lax.optimization_barrier(from_blocks(values.astype(FP8), a.shape))
    transposed = values.mT if transposes else None
    return Operand(values, scales, format=Format("fp8", block), transposed=transposed)


def quantize_columns(a: Operand, rows: Array, gather: Array | None) -> Operand:
    padded = pick(dequantize(a), through(gather, rows))
    blocks = padded.reshape(len(rows) // BLOCK_ROWS, BLOCK_ROWS, a.shape[1])
    return quantize(blocks.mT, WGRAD_BLOCK, is_gradient=True)


def quantize_both_ways(a: Array, rows: Array, gather: Array | None) -> tuple[Operand, Operand]:
    by_row = quantize(a if gather is None else pick(a, gather), WGRAD_BLOCK, is_gradient=True)
    return by_row, quantize_columns(Operand(a), rows, gather)
