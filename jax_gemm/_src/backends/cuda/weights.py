"""A quantised w, as its kernel reads it. `WeightScales` in abi.h has the layouts."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gemm._src.backends.cuda.padding import SCOPE, pad_axis, pad_parts, round_up
from jax_gemm._src.core.formats import E8M0, Format, scales_shape
from jax_gemm._src.core.operands import Operand

_PACKED_SCALE_COLUMNS = 16
_MAX_SCALE_WORD_COLUMNS = 128


def fp8_from_kn(w: Operand, *, in_kernel: bool) -> Operand:
    """An FP8 GEMM's `[..., K, N]` with its scales by N, and unless `in_kernel`, its values too."""
    assert w.format
    with jax.named_scope(SCOPE):
        values = w.values if in_kernel else w.values.mT if w.transposed is None else w.transposed
    return Operand(values, w.scales.mT, format=Format("fp8", w.format.block[::-1]))


def unquantized_if_empty(w: Operand, dtype: np.dtype) -> Operand:
    """A kernel needs some weight to read, and zeros are simplest to pad."""
    return Operand(jnp.zeros(w.shape, dtype)) if w.format and 0 in w.shape else w


def aligned(w: Operand, parts: int) -> Operand:
    """With the rows of each array a multiple of 16 bytes. Packed codes always are."""
    assert w.format
    is_packed = w.format.is_packed
    if w.scales.dtype == E8M0:
        w = _with_scales(w, lax.bitcast_convert_type(w.scales, np.uint8))
    if not is_packed:
        return _aligned_fp8(w)
    width = round_up(w.shape[-2] // parts, _PACKED_SCALE_COLUMNS)
    padded = jax.tree.map(lambda a: pad_parts(a, parts, width), w.but(values=None))
    return padded.but(values=w.values)


def _aligned_fp8(w: Operand) -> Operand:
    """cp.async copies no less than four bytes, so narrow scales must come several to a tile."""
    assert w.format
    values = pad_axis(w.values, -1, round_up(w.shape[-1], 16))
    is_fine = 0 < w.format.scale_word_columns <= _MAX_SCALE_WORD_COLUMNS
    scales = w.scales if is_fine else _widened(w.scales)
    blocks = round_up(scales_shape(values.shape, w.format.block)[-1], 4 // scales.dtype.itemsize)
    return _with_scales(w.but(values=values), pad_axis(scales, -1, blocks))


def _with_scales(w: Operand, scales: Array) -> Operand:
    assert w.format
    return w.but(scales=scales, format=dataclasses.replace(w.format, scale_dtype=scales.dtype))


def _widened(scales: Array) -> Array:
    if scales.dtype == np.uint8:
        scales = lax.bitcast_convert_type(scales, E8M0)
    with jax.named_scope(SCOPE):
        return scales.astype(np.float32)
