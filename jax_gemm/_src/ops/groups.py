"""What the operations on groups of rows share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.backends.xla.groups import read_ids, read_offsets
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.ops.folding import Folding, rows_in_stack, stacked
from jax_gemm._src.ops.linear import Multilinear
from jax_gemm._src.ops.operation import Operands, Shard
from jax_gemm._src.ops.row_blocks import RowBlocks


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnGroups(Multilinear[Operands]):
    """An operation whose rows (axis m) go to experts (axis e), as its operand `groups` says.

    Attributes:
        expert_shards: over how many devices the rows' experts lie, of which this is one.
    """

    expert_shards: int = 1

    def on_shard(self, operands: Any, shards: Mapping[str, Shard]) -> tuple[Self, Operands]:
        """Shifts the groups. Other devices' rows and experts fall out of range, and add zero."""
        groups = operands.groups
        if rows := shards.get("m"):
            groups = Groups(read_offsets(groups, rows.whole) - rows.start, groups.expert_ids)
        if experts := shards.get("e"):
            ids = read_ids(groups, experts.whole) - experts.start
            groups = dataclasses.replace(
                groups, expert_ids=jnp.array(ids, ndmin=groups.bounds.ndim)
            )
        return self, operands._replace(groups=groups)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerExpert(OnGroups[Operands]):
    """An operation that sums over rows, with one result of `dtype` for each of `experts`."""

    experts: int
    dtype: np.dtype

    def unrounded(self) -> Self:
        return self.but(dtype=np.dtype(np.float32))

    def on_shard(self, operands: Operands, shards: Mapping[str, Shard]) -> tuple[Self, Operands]:
        own, operands = super().on_shard(operands, shards)
        return own.but(experts=shards["e"].size) if "e" in shards else own, operands

    def contract_rows(
        self,
        a: Operand,
        b: Operand,
        operands: Any,
        backend: Backend,
        indices: tuple[Array | None, Array | None] = (None, None),
        in_fp8: bool = False,
        shared: str | None = None,
    ) -> Array:
        """`a[rows].T @ b[rows]` for each expert. Summed batch axes become repeated expert ids.

        An index `[*batch, M]` gathers the rows of a or of b. With `in_fp8`, both are quantised,
        and the one that `shared` names in the pass that a dgrad uses too.
        """
        rows = (a if indices[0] is None else b).shape[-2]
        fold = Folding(self.batch_shape(operands), rows, operands.groups)
        shape = (*self.result_batch_shape(operands), self.experts)
        (a, a_rows), (b, b_rows) = (
            (jax.tree.map(fold.of_rows, c), None)
            if index is None
            else (jax.tree.map(stacked, c), rows_in_stack(index, c.shape, fold.batch))
            for c, index in zip((a, b), indices, strict=True)
        )
        groups = fold.groups(shape)
        if in_fp8:
            blocks = RowBlocks.of(groups, fold.count * rows)
            a, b = (
                backend.quantize_both_ways(c.values, blocks.rows, index)[1]
                if name == shared and not c.format
                else backend.quantize_columns(c, blocks.rows, index)
                for name, c, index in (("a", a, a_rows), ("b", b, b_rows))
            )
            groups, a_rows, b_rows = blocks.groups, None, None
        result = backend.grouped_wgrad(
            a,
            b,
            groups,
            experts=math.prod(shape),
            a_rows=a_rows,
            b_rows=b_rows,
            expert_shards=self.expert_shards,
            out_dtype=self.dtype,
            config=self.config,
        )
        return result.reshape(*shape, *result.shape[1:])
