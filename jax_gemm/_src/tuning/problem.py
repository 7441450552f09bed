"""A GEMM, as far as the planner cares."""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np

from jax_gemm._src.core.formats import Format


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """`batch` GEMMs of x [m, k] and w [n, k], each a sum of `terms` such GEMMs.

    A grouped GEMM cuts m into `groups`. A grouped weight gradient cuts k, and its batch is the
    experts. An unsorted GEMM's batch is a layer's (token, slot) pairs, of one row each.

    Attributes:
        x_k_major, w_k_major: K is the operand's contiguous axis.
        gathered: the operand whose rows are picked by an index.
        pairing: a second w is the up half of a gated GEMM, or with a second x, a second term.
        scale_block: in an FP8 GEMM, the (n, k) block of w's scales.
        w_format: in a weight-only GEMM, how w is stored. `dtype` is then x's.
        unquantized_x: in an FP8 GEMM that quantises x as it loads it, the dtype that x comes in.
        gated: the epilogue takes the two halves of n together.
        row_block: the epilogue reduces over this many columns of a row.
        epilogue_cost: instructions for each element of the result.
        epilogue_arrays: the arrays and halves that vary by column, read or written.
        tile_arrays: those of them that are read, in 16 bits, and differ in every row.
        result_bytes: bytes read or written for each element of the result.
        has_tma_result: some result is a matrix in 16 or 32 bits, which TMA could store.
    """

    kind: Literal["batched", "grouped", "grouped_wgrad", "unsorted"]
    dtype: np.dtype
    m: int
    n: int
    k: int
    batch: int = 1
    terms: int = 1
    groups: int = 0
    x_k_major: bool = True
    w_k_major: bool = True
    gathered: Literal["x", "w"] | None = None
    pairing: Literal["halves", "terms"] | None = None
    plane_splits: tuple[int, ...] = ()
    scale_block: tuple[int, int] | None = None
    w_format: Format | None = None
    unquantized_x: np.dtype | None = None
    gated: bool = False
    row_block: int = 0
    epilogue_cost: int = 0
    epilogue_arrays: int = 1
    tile_arrays: int = 0
    result_bytes: int = 2
    has_tma_result: bool = True

    def with_share_of_rows(self, shards: int) -> Problem:
        """What a device can expect if the groups' rows are spread over so many."""
        if self.kind == "grouped_wgrad":
            return dataclasses.replace(self, k=-(-self.k // shards))
        return dataclasses.replace(self, m=-(-self.m // shards))

    @property
    def parts(self) -> int:
        return 2 if self.gated else 1

    @property
    def columns(self) -> int:
        """Of the result."""
        return self.n // self.parts

    @property
    def stored_x(self) -> np.dtype:
        return self.dtype if self.unquantized_x is None else self.unquantized_x

    @property
    def is_ragged(self) -> bool:
        return self.kind in ("grouped", "grouped_wgrad")

    @property
    def is_fp8_wgrad(self) -> bool:
        return self.kind == "grouped_wgrad" and self.scale_block is not None

    @property
    def transposes_w(self) -> bool:
        """Whether w is FP8 that the kernel must make K-major."""
        return self.scale_block is not None and not self.w_k_major

    @property
    def reads_w(self) -> bool:
        """Whether w passes through registers, as only operand A can."""
        return self.transposes_w or self.w_format is not None

    @property
    def w_bytes(self) -> float:
        """Of each element of w, without its scale."""
        return self.w_format.family.bits / 8 if self.w_format else self.dtype.itemsize

    @property
    def swizzle_elements(self) -> int:
        """How many elements fill a 128-byte row of shared memory."""
        return 128 // self.dtype.itemsize
