"""Routing tokens to rows, and combining rows into tokens."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Routing


def route(expert_ids: Array, experts: int) -> Routing:
    valid = (expert_ids >= 0) & (expert_ids < experts)
    keys = jnp.where(valid, expert_ids, experts).reshape(-1)
    pairs = jnp.argsort(keys, stable=True).astype(jnp.int32)
    offsets = jnp.searchsorted(keys[pairs], jnp.arange(experts + 1, dtype=jnp.int32))
    rows = jnp.argsort(pairs).astype(jnp.int32).reshape(expert_ids.shape)
    tokens = pairs // max(expert_ids.shape[1], 1)
    return Routing(offsets.astype(jnp.int32), tokens, pairs, jnp.where(valid, rows, -1))


def combine(y: Array, rows: Array, weights: Array | None, out_dtype: np.dtype) -> Array:
    terms = pick(y, rows).astype(jnp.float32)
    if weights is not None:
        terms *= jnp.where(rows >= 0, weights, 0)[..., None]
    # Term by term, since XLA may reorder a reduction.
    zeros = jnp.zeros((len(rows), y.shape[1]), jnp.float32)
    return sum(jnp.unstack(terms, axis=1), zeros).astype(out_dtype)
