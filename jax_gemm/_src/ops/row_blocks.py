"""The rows of an FP8 wgrad, which sums over them and so has scale blocks that run down them.

No block may span two groups, so each group is padded with zeros to whole blocks.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_gemm._src.backends.xla.groups import read_offsets
from jax_gemm._src.core.formats import BLOCK_ROWS, UNUSED_ROW, ZERO_ROW, Fp8Block
from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Groups


def can_share_cotangent(block: Fp8Block | None) -> bool:
    """Whether the dgrad of an FP8 GEMM in `block` takes the rows of `quantize_both_ways`."""
    return block is not None and block[0] == BLOCK_ROWS


class RowBlocks(NamedTuple):
    """The padded groups, and for each of their rows the row that it holds."""

    groups: Groups
    rows: Array

    @classmethod
    def of(cls, groups: Groups, rows: int) -> RowBlocks:
        offsets = read_offsets(groups, rows)
        sizes = -(-jnp.diff(offsets) // BLOCK_ROWS) * BLOCK_ROWS
        padded = jnp.pad(jnp.cumsum(sizes, dtype=jnp.int32), (1, 0))
        starts = jnp.arange(rows // BLOCK_ROWS + groups.count, dtype=jnp.int32) * BLOCK_ROWS
        # A binary search would be a loop of many launches.
        group = jnp.searchsorted(padded, starts, side="right", method="compare_all") - 1
        first, end = starts - padded[group] + offsets[group], pick(offsets, group + 1)
        source = first[:, None] + jnp.arange(BLOCK_ROWS, dtype=jnp.int32)[None]
        padding = jnp.where(first < end, jnp.int32(ZERO_ROW), UNUSED_ROW)
        index = jnp.where(source < end[:, None], source, padding[:, None])
        return cls(Groups(padded, groups.expert_ids), index.ravel())
