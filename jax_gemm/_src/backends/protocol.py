"""What the primitives ask of a backend: the work of one device, on arrays with no mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jax import Array

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.formats import Block
from jax_gemm._src.core.operands import Groups, Operand, Routing
from jax_gemm._src.epilogue.fusion import Fusion


class Backend(Protocol):
    """The modules `xla` and `cuda` each implement this.

    A GEMM returns the results of its `fusion`, which reads `inputs`. They have C columns: N, or
    N / 2 if it is gated. In an FP8 GEMM both operands have a format, with float32 scales, and in
    a weight-only GEMM only w has. That format is along w's stored axes.
    """

    def batched_gemm(
        self,
        x: Operand,
        w: Operand,
        *,
        x_layout: str = "mk",
        w_layout: str = "nk",
        summed_axes: tuple[int, ...] = (),
        fusion: Fusion,
        inputs: Sequence[Array] = (),
        config: Config,
    ) -> list[Array]:
        """x `[*batch, M, K]` by w `[*batch, N, K]`, or their transposes, to `[*batch, M, C]`.

        Batch axes broadcast. Those in `summed_axes` are contracted, and are 1 in the results.
        """

    def grouped_gemm(
        self,
        x: Operand,
        w: Operand,
        groups: Groups,
        *,
        w_layout: str = "nk",
        plane_splits: tuple[int, ...] = (),
        x_rows: Array | None = None,
        x2: Operand | None = None,
        w2: Operand | None = None,
        skips_unrouted: bool = False,
        expert_shards: int = 1,
        fusion: Fusion,
        inputs: Sequence[Array] = (),
        config: Config,
    ) -> list[Array]:
        """Groups of the rows of x `[M, K]` by their experts in w `[E, N, K]`, to `[M, C]`.

        With `plane_splits`, x is `[P, M, K]`. With `x_rows: [M]`, row m is `x[x_rows[m]]`.
        `x2` and `w2` have the types of x and w. With both, their GEMM is added to the first. With
        `w2` alone, it is the up half of a gated GEMM, and w is the gate's.

        With `skips_unrouted`, the results may hold anything in the rows that have no expert.
        `expert_shards` is a hint: about one row in so many has an expert on this device.
        """

    def unsorted_gemm(
        self,
        x: Array,
        w: Operand,
        expert_ids: Array,
        *,
        in_fp8: bool = False,
        w_layout: str = "nk",
        w2: Operand | None = None,
        fusion: Fusion,
        inputs: Sequence[Array] = (),
        config: Config,
    ) -> list[Array]:
        """A `grouped_gemm` whose row m is a group of its own, with the expert `expert_ids[m]`.

        Each row of x `[R, K]` serves M / R consecutive rows. With `in_fp8`, x is quantised to meet
        w. A per-group input has a row for each expert. No size is 0.
        """

    def grouped_wgrad(
        self,
        a: Operand,
        b: Operand,
        groups: Groups,
        *,
        experts: int,
        a_rows: Array | None = None,
        b_rows: Array | None = None,
        expert_shards: int = 1,
        out_dtype: np.dtype,
        config: Config,
    ) -> Array:
        """a `[M, P]` and b `[M, Q]` to `[E, P, Q]`: each expert's sum of `a[rows].T @ b[rows]`.

        One of a and b may have its rows gathered by an index `[M]`. In FP8, both are as
        `quantize_columns` gives them, and each group is whole blocks.
        """

    def can_quantize(self, a: Array, block: Block) -> bool: ...

    def quantize(
        self, a: Array, block: Block, *, is_gradient: bool = False, transposes: bool = False
    ) -> Operand:
        """The FP8 values and float32 scales of a `[..., R, K]`. A gradient's may be tiny.

        With `transposes`, the result has its `transposed` too.
        """

    def quantize_columns(self, a: Operand, rows: Array, gather: Array | None) -> Operand:
        """`a[gather][rows]` in transposed blocks `[blocks, C, 128]`, quantised as a gradient."""

    def quantize_both_ways(
        self, a: Array, rows: Array, gather: Array | None
    ) -> tuple[Operand, Operand]:
        """From one pass, a gradient's `a[gather]` in `WGRAD_BLOCK`, and its `quantize_columns`.

        The first may hold anything in the rows that `rows` does not name.
        """

    def route(self, expert_ids: Array, experts: int) -> Routing:
        """Sorts int32 `expert_ids: [T, top_k]`."""

    def combine(self, y: Array, rows: Array, weights: Array | None, out_dtype: np.dtype) -> Array:
        """y `[M, N]` and rows `[T, top_k]` to `[T, N]`: the float32 sum of `weights * y[rows]`.

        A row outside [0, M) adds nothing.
        """
