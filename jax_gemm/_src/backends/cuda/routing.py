"""The custom calls that route tokens to rows, and combine rows into tokens."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.backends.cuda import launch
from jax_gemm._src.backends.cuda.padding import pad_axis, round_up, trim_axis
from jax_gemm._src.core import target
from jax_gemm._src.core.operands import Routing
from jax_gemm._src.jit import source

# Elements of a result that give every SM its fill of threads, at four chunks of 8 each.
_FILLS_THE_GPU = 2**22
# From this many on, each CTA of `route` counts only its own pairs, in a kernel of its own.
_MANY_PAIRS = 2**15
_ROUTE_THREADS = 1024  # The handler checks it against the kernel's.


def route(expert_ids: Array, experts: int) -> Routing:
    shapes = [(experts + 1,), (expert_ids.size,), (expert_ids.size,), expert_ids.shape]
    if expert_ids.size == 0:
        return Routing(*(jnp.zeros(shape, jnp.int32) for shape in shapes))
    counts_first = expert_ids.size >= _MANY_PAIRS and experts < _ROUTE_THREADS
    if counts_first:
        ctas = min(expert_ids.size // _ROUTE_THREADS, target.current().multiprocessors)
        shapes.append((ctas, _ROUTE_THREADS))
    results = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    kernel = source.route(counts_first=counts_first)
    offsets, pairs, tokens, rows, *_ = launch.call("route", kernel, results, [expert_ids])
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
