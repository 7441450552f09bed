"""The custom calls that route tokens to rows, and combine rows into tokens."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.backends.cuda import launch
from jax_gemm._src.backends.cuda.padding import pad_axis, round_up, trim_axis
from jax_gemm._src.core.operands import Routing
from jax_gemm._src.jit import source

# Elements of a result that give every SM its fill of threads, at four chunks of 8 each.
_FILLS_THE_GPU = 2**22


def route(expert_ids: Array, experts: int) -> Routing:
    shapes = [(experts + 1,), (expert_ids.size,), (expert_ids.size,), expert_ids.shape]
    if expert_ids.size == 0:
        return Routing(*(jnp.zeros(shape, jnp.int32) for shape in shapes))
    results = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    offsets, pairs, tokens, rows = launch.call("route", source.route(), results, [expert_ids])
    return Routing(offsets, tokens, pairs, rows)


def combine(y: Array, rows: Array, weights: Array | None, out_dtype: np.dtype) -> Array:
    tokens, columns = len(rows), y.shape[1]
    if y.size == 0 or rows.size == 0:
        return jnp.zeros((tokens, columns), out_dtype)
    y = pad_axis(y, 1, round_up(columns, 8))
    [combined] = launch.call(
        "combine",
        source.combine(y.dtype, out_dtype, 4 if tokens * columns >= _FILLS_THE_GPU else 1),
        [jax.ShapeDtypeStruct((tokens, y.shape[1]), out_dtype)],
        [y, rows] if weights is None else [y, rows, weights],
    )
    return trim_axis(combined, 1, columns)
