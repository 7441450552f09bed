"""`Folding`: a batch of grouped problems as a single one, so that `vmap` costs one launch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_gemm._src.backends.xla.groups import NO_EXPERT, read_ids, read_offsets
from jax_gemm._src.core import symbolic
from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Groups


@dataclasses.dataclass(frozen=True)
class Folding:
    """Turns a batch of B grouped problems into one, of B * M rows.

    Attributes:
        batch: the shape of the batch axes.
        rows: M.
        batched_groups: with batch axes.
    """

    batch: tuple[int, ...]
    rows: int
    batched_groups: Groups

    def __post_init__(self) -> None:
        what = "an axis that a grouped GEMM is mapped over"
        symbolic.require_static(what, "the batch", self.batch, slice(None))

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    def of_rows(self, a: Array) -> Array:
        """`[*batch, M, C]`, where any axis but the last may be 1, as `[B * M, C]`."""
        whole = jnp.broadcast_to(a, (*self.batch, self.rows, a.shape[-1]))
        return whole.reshape(self.count * self.rows, a.shape[-1])

    def of_planes(self, a: Array) -> Array:
        """`[*batch, P, M, K]` as `[P, B * M, K]`."""
        planes, _, k = a.shape[-3:]
        whole = jnp.broadcast_to(jnp.moveaxis(a, -3, 0), (planes, *self.batch, self.rows, k))
        return whole.reshape(planes, self.count * self.rows, k)

    def of_input(self, a: Array) -> Array:
        """As `of_rows`, but what is the same for every row stays a single row."""
        is_one_row = all(size == 1 for size in a.shape[:-1])
        return a.reshape(1, a.shape[-1]) if is_one_row else self.of_rows(a)

    def of_experts(self, a: Array) -> Array:
        """`[*batch, E, ...]` as `[B * E, ...]`. Batch axes of size 1 stay shared."""
        rank = len(self.batch) + 1
        return a.reshape(math.prod(a.shape[:rank]), *a.shape[rank:])

    def groups(self, experts_shape: tuple[int, ...]) -> Groups:
        """The groups of all rows into `of_experts(a)`, for an `a` whose shape starts so."""
        *own_batch, experts = experts_shape[: len(self.batch) + 1]
        if self.count == 1:
            return jax.tree.map(jnp.ravel, self.batched_groups)
        if self.count == 0:
            return Groups(jnp.zeros(1, jnp.int32), jnp.zeros(0, jnp.int32))

        offsets = read_offsets(self.batched_groups, self.rows) + positions(self.batch) * self.rows
        ids = jnp.array(read_ids(self.batched_groups, experts), ndmin=offsets.ndim)
        ids = jnp.where(ids == NO_EXPERT, ids, ids + positions(own_batch) * experts)
        # Between one problem's last offset and the next one's first lies a group with no expert.
        ids = jnp.pad(ids, [(0, 0)] * len(self.batch) + [(0, 1)], constant_values=NO_EXPERT)
        ids = jnp.broadcast_to(ids, offsets.shape)
        return Groups(offsets.reshape(-1), ids.reshape(-1)[:-1])

    def per_group(self, table: Array) -> Array:
        """`[*batch, E, C]` as one row for each of the folded groups."""
        ids = self.groups(table.shape).expert_ids
        return self.of_experts(table) if ids is None else pick(self.of_experts(table), ids)

    def unfold(self, a: Array) -> Array:
        """`[B * M, C]` as `[*batch, M, C]`."""
        return a.reshape(*self.batch, self.rows, a.shape[-1])


def positions(batch: Sequence[int]) -> Array:
    """The position of each problem, `[*batch, 1]`."""
    return jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1)


def stacked(a: Array) -> Array:
    """`[*batch, R, C]` as one matrix. What is shared along a batch axis is there once."""
    return a.reshape(math.prod(a.shape[:-1]), a.shape[-1])


def rows_in_stack(rows: Array, shape: tuple[int, ...], batch: tuple[int, ...]) -> Array:
    """Each problem's `rows: [*batch, M]` of an array of `shape`, as `[B * M]` rows of it stacked.

    A row of -1 stays.
    """
    if math.prod(shape[:-2]) > 1:
        rows = jnp.where(rows < 0, rows, rows + positions(shape[:-2]) * shape[-2])
    return jnp.broadcast_to(rows, (*batch, rows.shape[-1])).reshape(-1)
