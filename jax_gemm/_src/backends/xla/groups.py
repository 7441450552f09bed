"""How run-time offsets, sizes and expert ids are read, and a loop over the rows they name."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Groups

Carry = TypeVar("Carry")

NO_EXPERT = -1


def read_offsets(groups: Groups, rows: int) -> Array:
    """Offsets `[..., G + 1]` that never decrease and lie in [0, rows], whatever came."""
    bounds = jnp.clip(groups.bounds, 0, rows)
    last = bounds.ndim - 1
    if groups.are_sizes:
        # In uint32 the sum passes `rows` before it can wrap, and cummax then holds it there.
        ends = jnp.minimum(lax.cumsum(bounds.astype(jnp.uint32), last), rows).astype(jnp.int32)
        bounds = jnp.pad(ends, [(0, 0)] * last + [(1, 0)])
    return lax.cummax(bounds, last)


def read_ids(groups: Groups, experts: int) -> Array:
    """Each group's expert, `[..., G]`, with NO_EXPERT for any id outside [0, experts)."""
    ids = groups.expert_ids
    if ids is None:
        return jnp.arange(experts, dtype=jnp.int32)
    return jnp.where((ids >= 0) & (ids < experts), ids, NO_EXPERT)


def spread(per_group: Array, groups: Groups, rows: int, experts: int) -> Array:
    """`[G, C]` to `[M, C]`: each row's group's entry, and zeros for rows with no expert."""
    row = jnp.arange(rows, dtype=jnp.int32)
    group = jnp.searchsorted(read_offsets(groups, rows), row, side="right") - 1
    has_expert = pick(read_ids(groups, experts) != NO_EXPERT, group)
    return pick(per_group, jnp.where(has_expert, group, -1))


class Tile(NamedTuple):
    """A window of rows whose size shapes decide. `inside: [size, 1]` marks those that count."""

    start: Array
    inside: Array

    def of(self, a: Array) -> Array:
        return lax.dynamic_slice_in_dim(a, self.start, self.inside.shape[0])


class Group(NamedTuple):
    """Rows `start : stop`, which go to `expert`."""

    expert: Array
    start: Array
    stop: Array
    tile_rows: int
    all_rows: int

    def fold_tiles(self, step: Callable[[Tile, Carry], Carry], carry: Carry) -> Carry:
        """Calls `step` on tiles that between them hold each of the group's rows once."""

        def visit(index: Array, carry: Carry) -> Carry:
            first = self.start + index * self.tile_rows
            start = jnp.minimum(first, self.all_rows - self.tile_rows)
            row = start + jnp.arange(self.tile_rows, dtype=jnp.int32)[:, None]
            return step(Tile(start, (row >= first) & (row < self.stop)), carry)

        tiles = -((self.start - self.stop) // self.tile_rows)
        return lax.fori_loop(jnp.int32(0), tiles, visit, carry)


def fold_groups(
    groups: Groups, rows: int, experts: int, step: Callable[[Group, Carry], Carry], carry: Carry
) -> Carry:
    """Calls `step` on each group that has rows and an expert, in order of expert, then of row."""
    offsets, ids = read_offsets(groups, rows), read_ids(groups, experts)
    if 0 in (rows, experts, len(ids)):
        return carry
    live = (offsets[1:] > offsets[:-1]) & (ids != NO_EXPERT)
    order = jnp.argsort(jnp.where(live, ids, experts), stable=True)
    # No larger than the average group, so that partly filled tiles at most double the work.
    tile_rows = min_dim(min_dim(max_dim(rows // len(ids), 16), 512), rows)

    def visit(index: Array, carry: Carry) -> Carry:
        group = order[index]
        return step(Group(ids[group], offsets[group], offsets[group + 1], tile_rows, rows), carry)

    return lax.fori_loop(jnp.int32(0), jnp.sum(live, dtype=jnp.int32), visit, carry)
