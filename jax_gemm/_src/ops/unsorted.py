"""A grouped GEMM over (token, slot) pairs as they come, for a layer of so few that none routes."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core.operands import Groups, Operand, Routing
from jax_gemm._src.ops.gemm import GemmOperands
from jax_gemm._src.ops.grouped import GroupedGemm


def as_groups(expert_ids: Array) -> tuple[Groups, Routing]:
    """Each pair of `expert_ids: [T, top_k]` as a group of one row, and what gathers its token."""
    offsets = np.arange(expert_ids.size + 1, dtype=np.int32)
    pairs = offsets[:-1]
    constants = Routing(
        offsets, pairs // expert_ids.shape[1], pairs, pairs.reshape(expert_ids.shape)
    )
    gather = jax.tree.map(jnp.asarray, constants)
    return Groups(gather.offsets, expert_ids.ravel()), gather


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnsortedGemm(GroupedGemm):
    """A `GroupedGemm` whose groups and gather are `as_groups`'s, so that it reads only the ids."""

    def quantized_x(self, x: Operand, backend: Backend) -> Operand:
        return x

    def lower(self, operands: GemmOperands, backend: Backend) -> list[Array]:
        if self.batch_shape(operands):
            return GroupedGemm(**vars(self)).lower(operands, backend)
        fusion, operands = self.for_backend(operands, backend)
        assert operands.groups and operands.groups.expert_ids is not None
        return backend.unsorted_gemm(
            operands.x.values,
            operands.w,
            operands.groups.expert_ids,
            in_fp8=self.block is not None,
            w_layout=self.w_layout,
            w2=operands.w2,
            fusion=fusion,
            inputs=operands.inputs,
            config=self.config,
        )
