"""The grouped GEMM, in 16 bits or FP8, and its wgrad: a contraction over each expert's rows."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core import shardings
from jax_gemm._src.core.config import for_gradient
from jax_gemm._src.core.formats import FP8, TRAINING_BLOCK, Fp8Block
from jax_gemm._src.core.operands import Groups, Operand, Routing
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.ops import fp8
from jax_gemm._src.ops.combine import Combine, RowsAndWeights
from jax_gemm._src.ops.expert_rows import ByGroup, ExpertRows
from jax_gemm._src.ops.folding import Folding, rows_in_stack, stacked
from jax_gemm._src.ops.gemm import Gemm, GemmOperands, fp8_gradient
from jax_gemm._src.ops.groups import OnGroups, PerExpert
from jax_gemm._src.ops.labels import result_types, sharded_like
from jax_gemm._src.ops.linear import rounded, transposed
from jax_gemm._src.ops.operation import Output
from jax_gemm._src.ops.route import ROUTING_AXES
from jax_gemm._src.ops.row_blocks import RowBlocks, can_share_cotangent
from jax_gemm._src.ops.rules import bind


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedGemm(OnGroups[GemmOperands], Gemm):
    """x `[*batch, M, K]` times w `[*batch, E, N, K]`, each group of rows by its own expert.

    A gathered x is `[*batch, T, K]`. A per-group input of the fusion comes as `[*batch, E, C]`, so
    that its gradient is a sum over each expert's rows rather than a scatter.

    Attributes:
        plane_splits: x is `[*batch, P, M, K]`, and its plane changes at these columns.
        skips_unrouted: nothing reads the results' rows that have no expert, so they may hold
            anything, NaN too.
        shares_x: x is a cotangent, which one pass quantises for this FP8 dgrad and for a wgrad.
            Both make that call, and XLA merges the two.
    """

    plane_splits: tuple[int, ...] = ()
    skips_unrouted: bool = False
    shares_x: bool = False

    @property
    def name(self) -> str:
        return "grouped_fp8_gemm" if self.block else "grouped_gemm"

    def operand_axes(self, operands: GemmOperands) -> tuple[Any, ...]:
        x = ".mk" if self.plane_splits else ".k" if operands.gather else "mk"
        gather = operands.gather and ROUTING_AXES
        w = operands.w.axes("e" + self.w_layout)
        return x, w, ".", gather, self.input_axes(), x, operands.w2 and w

    def rows(self, operands: GemmOperands) -> int:
        return operands.gather.tokens.shape[-1] if operands.gather else operands.x.shape[-2]

    def quantized_x(self, x: Operand, backend: Backend) -> Operand:
        return x if self.shares_x and not x.format else super().quantized_x(x, backend)

    def lower(self, operands: GemmOperands, backend: Backend) -> list[Array]:
        if self.summed_axes:
            return self.summed_afterwards(operands, backend)
        assert operands.groups
        fold = Folding(self.batch_shape(operands), self.rows(operands), operands.groups)
        fusion, operands = self.for_backend(operands, backend)
        x, w, gather = operands.x, operands.w, operands.gather
        fold_x = stacked if gather else fold.of_planes if self.plane_splits else fold.of_rows
        x_rows = rows_in_stack(gather.tokens, x.shape, fold.batch) if gather else None
        x, groups = jax.tree.map(fold_x, x), fold.groups(w.shape)
        if self.block and not x.format:
            blocks = RowBlocks.of(groups, fold.count * fold.rows)
            x, x_rows = backend.quantize_both_ways(x.values, blocks.rows, x_rows)[0], None
        results = backend.grouped_gemm(
            x,
            jax.tree.map(fold.of_experts, w),
            groups,
            w_layout=self.w_layout,
            plane_splits=self.plane_splits,
            x_rows=x_rows,
            x2=jax.tree.map(fold_x, operands.x2),
            w2=jax.tree.map(fold.of_experts, operands.w2),
            skips_unrouted=self.skips_unrouted,
            expert_shards=self.expert_shards,
            fusion=fusion,
            inputs=[
                fold.per_group(a) if read.per_group else fold.of_input(a)
                for a, read in zip(operands.inputs, fusion.inputs, strict=True)
            ],
            config=self.config,
        )
        return [fold.unfold(a) for a in results]

    def can_shard(self, operands: GemmOperands, letter: str, shards: int) -> bool:
        # The splits are constants of the kernel, and would differ from device to device.
        if (self.plane_splits and letter == "n") or (operands.gather and letter == "m"):
            return False
        return super().can_shard(operands, letter, shards)

    def inputs_by_row(self, operands: GemmOperands, sharding: Any) -> list[Array]:
        def by_row(table: Array) -> Array:
            assert operands.groups
            own = ByGroup(table, operands.groups)
            spread = ExpertRows(rows=self.rows(operands), config=for_gradient(self.config))
            return bind(sharded_like(sharding, spread, own), own)[0]

        reads = zip(operands.inputs, self.fusion.inputs, strict=True)
        return [by_row(a) if read.per_group else a for a, read in reads]

    def transpose(self, cotangents: list[Array], operands: GemmOperands) -> GemmOperands:
        if self.plane_splits and self.fusion.program is None:
            return transposed(self._plane_by_plane, cotangents, operands)
        return super().transpose(cotangents, operands)

    def _plane_by_plane(self, operands: GemmOperands) -> list[Array]:
        [result] = result_types(self, operands)
        column_axis = self.w_layout.index("n") - 2
        x, w = (
            shardings.reshard(a.values, shardings.whole_along(a.values, axis))
            for a, axis in ((operands.x, -3), (operands.w, column_axis))
        )
        pairs = zip(
            jnp.unstack(x, axis=-3), jnp.split(w, self.plane_splits, column_axis), strict=True
        )
        one_plane = self.but(plane_splits=(), out_sharding=shardings.whole_along(result, -1))
        parts = [
            bind(one_plane, operands._replace(x=Operand(plane), w=Operand(columns)))[0]
            for plane, columns in pairs
        ]
        return [shardings.reshard(jnp.concatenate(parts, -1), shardings.explicit_sharding(result))]

    @property
    def _shares_cotangent(self) -> bool:
        return self.has_both_gradients and can_share_cotangent(self.block)

    def dgrad(self, cotangent: Array, operands: GemmOperands) -> Array:
        target = operands.x.values
        return _rows_gradient(
            GemmOperands(Operand(cotangent), operands.w, operands.groups),
            self.w_layout[::-1],
            target.dtype,
            self.for_cotangent(target, operands),
            shares_x=self._shares_cotangent,
            combine=operands.gather,
            block=self.block,
        )

    def wgrad(self, cotangent: Array, operands: GemmOperands) -> Array:
        assert operands.groups
        target, x, is_nk = operands.w.values, operands.x, self.w_layout == "nk"
        wgrad = GroupedWgrad(
            experts=target.shape[-3],
            dtype=target.dtype,
            gathered=None if operands.gather is None else "b" if is_nk else "a",
            in_fp8=self.block is not None,
            shared=("a" if is_nk else "b") if self._shares_cotangent else None,
            **self.for_cotangent(target, operands),
        )
        a, b = (Operand(cotangent), x) if is_nk else (x, Operand(cotangent))
        return bind(wgrad, WgradOperands(a, b, operands.groups, operands.gather))[0]


class WgradOperands(NamedTuple):
    """Only in FP8 may a or b be quantised."""

    a: Operand
    b: Operand
    groups: Groups
    gather: Routing | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedWgrad(PerExpert[WgradOperands]):
    """a `[*batch, M, P]` and b `[*batch, M, Q]` to `[*batch, E, P, Q]`: `a[rows].T @ b[rows]`.

    Attributes:
        gathered: the operand that has a row for each token, which `gather.tokens` picks.
        in_fp8: a and b are quantised first, in blocks of one column's rows.
        shared: the one of them that a dgrad reads too: see `GroupedGemm.shares_x`.
    """

    name = "grouped_wgrad"
    result_axes = "epq"

    gathered: Literal["a", "b"] | None = None
    in_fp8: bool = False
    shared: Literal["a", "b"] | None = None

    def operand_axes(self, operands: WgradOperands) -> tuple[Any, ...]:
        a, b = (".p" if self.gathered == "a" else "mp"), (".q" if self.gathered == "b" else "mq")
        return a, b, ".", operands.gather and ROUTING_AXES

    def outputs(self, operands: WgradOperands) -> list[Output]:
        return [Output((self.experts, operands.a.shape[-1], operands.b.shape[-1]), self.dtype)]

    def kernel_dtypes(self, operands: WgradOperands) -> tuple[np.dtype, ...]:
        return (FP8,) if self.in_fp8 else (operands.a.dtype, operands.b.dtype)

    def lower(self, operands: WgradOperands, backend: Backend) -> list[Array]:
        tokens = operands.gather.tokens if operands.gather else None
        indices = (tokens, None) if self.gathered == "a" else (None, tokens)
        a, b = (fp8.with_float32_row_scales(c) for c in (operands.a, operands.b))
        return [self.contract_rows(a, b, operands, backend, indices, self.in_fp8, self.shared)]

    def can_shard(self, operands: WgradOperands, letter: str, shards: int) -> bool:
        if letter in ("p", "q"):
            return (operands.a if letter == "p" else operands.b).can_split(-1, shards)
        return not (self.gathered and letter == "m")

    def transpose(self, cotangents: list[Array], operands: WgradOperands) -> WgradOperands:
        name, target = self.only_unknown(operands)
        other = operands.b if name == "a" else operands.a
        w = Operand(cotangents[0] if self.in_fp8 else rounded(cotangents[0], other, target))
        gather, combine = operands.gather, None
        if name == self.gathered:
            gather, combine = combine, gather
        gradient = _rows_gradient(
            GemmOperands(other, w, operands.groups, gather),
            "nk" if name == "a" else "kn",
            target.dtype,
            self.for_cotangent(target, operands),
            combine=combine,
            block=TRAINING_BLOCK if self.in_fp8 else None,
        )
        own = Operand(gradient)
        return operands._replace(a=own) if name == "a" else operands._replace(b=own)


def _rows_gradient(
    operands: GemmOperands,
    w_layout: str,
    dtype: np.dtype,
    fields: dict[str, Any],
    *,
    combine: Routing | None,
    block: Fp8Block | None,
    shares_x: bool = False,
) -> Array:
    """A grouped GEMM that gives a cotangent. A gathered operand's is then summed for each token."""
    gemm = GroupedGemm(
        w_layout=w_layout,
        fusion=Fusion.identity(dtype),
        shares_x=shares_x,
        **fields | fp8_gradient(block),
    )
    if combine is None:
        return bind(gemm, operands)[0]
    # Each problem of a batch has its own rows, so the sum over problems waits for the combine.
    sharding = gemm.out_sharding
    if sharding is not None:
        specs = [shardings.spec_of(a) for a in jax.tree.leaves(operands)]
        axes = range(len(gemm.batch_shape(operands)))
        batch = [next((spec[axis] for spec in specs if spec[axis]), None) for axis in axes]
        sharding = shardings.edited(sharding, lambda own: (*batch, None, own[-1]))
    [by_row] = bind(gemm.but(summed_axes=(), out_sharding=sharding), operands)
    return bind(Combine(dtype=dtype, **fields), RowsAndWeights(by_row, None, combine))[0]
