"""A fusion's inputs and results, between their logical shapes and the kernel's buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_gemm._src.backends.cuda.padding import pad_parts, round_up, trim_parts
from jax_gemm._src.epilogue.fusion import Fusion, Input
from jax_gemm._src.jit.source import InputPort
from jax_gemm._src.tuning.plan import ceil_div


class InputBuffer(NamedTuple):
    buffer: Array  # a matrix
    port: InputPort
    repeat: int  # how many consecutive rows of the result read the same row of it


def input_buffer(a: Array, read: Input, rows: Sequence[int], columns: int) -> InputBuffer:
    """An input of a result whose axes are `rows`, then `columns` as the kernel counts them."""
    parts = read.parts
    by_column = a.shape[-1] > parts
    if by_column:
        a = pad_parts(a, parts, round_up(columns, 2))
    if read.per_group:
        return InputBuffer(a, InputPort(a.dtype, "kGroup", by_column, parts), 1)

    varying = [axis for axis, size in enumerate(a.shape[:-1]) if size > 1]
    if not varying:
        return InputBuffer(a.reshape(1, -1), InputPort(a.dtype, "kOnly", by_column, parts), 1)
    # The kernel follows one run of axes, so a broadcast inside that run is written out.
    first, end = varying[0], varying[-1] + 1
    a = jnp.broadcast_to(a, (*a.shape[:first], *rows[first:end], *a.shape[end:]))
    a = a.reshape(-1, a.shape[-1])
    port = InputPort(
        a.dtype, "kSame" if len(a) == math.prod(rows) else "kPeriodic", by_column, parts
    )
    return InputBuffer(a, port, math.prod(rows[end:]))


def result_buffers(fusion: Fusion, rows: Sequence[int], columns: int) -> list[jax.ShapeDtypeStruct]:
    """What the kernel writes: rows padded to 8 elements, and a float32 for each row block."""
    buffers = []
    for result in fusion.results:
        if result.kind != "row_sum":
            width = result.parts * round_up(columns, 8)
            buffers.append(jax.ShapeDtypeStruct((*rows, width), result.dtype))
        if result.kind in ("row_sum", "quantized"):
            blocks = ceil_div(columns, result.row_block)
            buffers.append(jax.ShapeDtypeStruct((*rows, blocks), jnp.float32))
    return buffers


def from_buffers(fusion: Fusion, buffers: Sequence[Array], columns: int) -> list[Array]:
    """The results, without their padding."""
    remaining, results = iter(buffers), []
    for result in fusion.results:
        if result.kind == "row_sum":
            results.append(next(remaining).sum(-1, keepdims=True))
        else:
            results.append(trim_parts(next(remaining), result.parts, columns))
        if result.kind == "quantized":
            results.append(next(remaining))
    return results
