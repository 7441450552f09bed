"""Indexing by run-time rows, in which one that is out of range stands for no row."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array


def pick(table: Array, indices: Array) -> Array:
    """`table[indices]`, with zeros for an index outside the table."""
    if table.shape[0] == 0:
        return jnp.zeros((*indices.shape, *table.shape[1:]), table.dtype)
    return table.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def through(gather: Array | None, rows: Array) -> Array:
    """These rows of `a[gather]`, as rows of `a`. Negative ones are marks, and stay."""
    return rows if gather is None else jnp.where(rows < 0, rows, pick(gather, rows))
