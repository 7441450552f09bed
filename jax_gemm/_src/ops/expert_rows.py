"""A per-expert table, such as a bias, spread over rows; and its transpose, which sums them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.backends.xla.groups import spread
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.ops.folding import Folding
from jax_gemm._src.ops.groups import OnGroups, PerExpert
from jax_gemm._src.ops.operation import Output, Shard
from jax_gemm._src.ops.rules import bind

_ONES_WIDTH = 8  # 16 bytes, the shortest row that a kernel reads without padding.


class ByGroup(NamedTuple):
    matrix: Any
    groups: Groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertRows(OnGroups[ByGroup]):
    """`[*batch, E, N]` to `[*batch, M, N]`, with zeros for rows that have no expert.

    It is a gather, but JAX would transpose a gather to a scatter-add, which sums in the table's
    16 bits and, on a GPU, in no fixed order.
    """

    name = "expert_rows"
    result_axes = "mn"

    rows: int

    def operand_axes(self, operands: ByGroup) -> tuple[Any, ...]:
        return "en", "."

    def outputs(self, operands: ByGroup) -> list[Output]:
        return [Output((self.rows, operands.matrix.shape[-1]), operands.matrix.dtype)]

    def lower(self, operands: ByGroup, backend: Backend) -> list[Array]:
        table = operands.matrix
        fold = Folding(self.batch_shape(operands), self.rows, operands.groups)
        groups, experts = fold.groups(table.shape), len(fold.of_experts(table))
        rows = fold.unfold(spread(fold.per_group(table), groups, fold.count * self.rows, experts))
        return [rows.sum(self.summed_axes, keepdims=True)]

    def on_shard(self, operands: ByGroup, shards: Mapping[str, Shard]) -> tuple[Self, ByGroup]:
        own, operands = super().on_shard(operands, shards)
        return own.but(rows=shards["m"].size) if "m" in shards else own, operands

    def transpose(self, cotangents: list[Array], operands: ByGroup) -> ByGroup:
        target = operands.matrix
        fields = self.for_cotangent(target, operands)
        sums = ExpertSums(experts=target.shape[-2], dtype=target.dtype, **fields)
        return operands._replace(matrix=bind(sums, operands._replace(matrix=cotangents[0]))[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertSums(PerExpert[ByGroup]):
    """`[*batch, M, N]` to `[*batch, E, N]`, summed in float32 and in a fixed order.

    It runs as the wgrad of a column of ones.
    """

    name = "expert_sums"
    result_axes = "en"

    def operand_axes(self, operands: ByGroup) -> tuple[Any, ...]:
        return "mn", "."

    def outputs(self, operands: ByGroup) -> list[Output]:
        return [Output((self.experts, operands.matrix.shape[-1]), self.dtype)]

    def kernel_dtypes(self, operands: ByGroup) -> tuple[np.dtype, ...]:
        dtype = operands.matrix.dtype
        return (np.dtype(jnp.bfloat16) if dtype == jnp.float32 else dtype,)

    def lower(self, operands: ByGroup, backend: Backend) -> list[Array]:
        rows = operands.matrix
        terms = _bfloat16_terms(rows) if rows.dtype == jnp.float32 else [rows]
        ones = jnp.ones((*rows.shape[:-1], _ONES_WIDTH), terms[0].dtype)
        pair = Operand(ones), Operand(jnp.concatenate(terms, -1))
        sums = self.unrounded().contract_rows(*pair, operands, backend)
        first, *rest = jnp.split(sums[..., 0, :], len(terms), axis=-1)
        return [sum(rest, first).astype(self.dtype)]

    def transpose(self, cotangents: list[Array], operands: ByGroup) -> ByGroup:
        target = operands.matrix
        rows = ExpertRows(rows=target.shape[-2], **self.for_cotangent(target, operands))
        return operands._replace(matrix=bind(rows, operands._replace(matrix=cotangents[0]))[0])


def _bfloat16_terms(a: Array) -> list[Array]:
    """Three bfloat16 arrays that add up to the float32 `a` exactly: 8 bits of its 24 each."""
    terms = []
    for _ in range(3):
        # XLA would remove a cast to bfloat16 and back.
        term = lax.reduce_precision(a, exponent_bits=8, mantissa_bits=7)
        terms.append(term.astype(jnp.bfloat16))
        a = jnp.where(jnp.isfinite(term), a - term, 0)
    return terms
