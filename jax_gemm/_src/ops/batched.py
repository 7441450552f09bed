"""The batched GEMM, in 16 bits or FP8. Its transposes are batched GEMMs too."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core import shardings
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.ops.gemm import Gemm, GemmOperands, fp8_gradient
from jax_gemm._src.ops.grouped import GroupedWgrad, WgradOperands
from jax_gemm._src.ops.rules import bind


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchedGemm(Gemm):
    """x `[*batch, M, K]` times w `[*batch, N, K]`, each stored as its layout says.

    In an FP8 GEMM, x is always "mk".
    """

    x_layout: str = "mk"

    @property
    def name(self) -> str:
        return "fp8_gemm" if self.block else "gemm"

    def operand_axes(self, operands: GemmOperands) -> tuple[Any, ...]:
        return (
            self.x_layout,
            operands.w.axes(self.w_layout),
            None,
            None,
            self.input_axes(),
            None,
            None,
        )

    def rows(self, operands: GemmOperands) -> int:
        return operands.x.shape[self.x_layout.index("m") - 2]

    def xla_can_partition(self) -> bool:
        return True

    def dot_sizes(self, operands: GemmOperands) -> tuple[int, int, int] | None:
        if self.block or operands.w.format:
            return None
        k = operands.x.shape[self.x_layout.index("k") - 2]
        batch = list(zip(operands.x.shape[:-2], operands.w.shape[:-2], strict=True))
        # A batch axis that only one operand has adds to its rows, and a summed one adds to K.
        return (
            self.rows(operands) * math.prod(x for x, w in batch if w == 1),
            self.columns(operands) * math.prod(w for x, w in batch if x == 1),
            k * math.prod(max(batch[axis]) for axis in self.summed_axes),
        )

    def lower(self, operands: GemmOperands, backend: Backend) -> list[Array]:
        if (self.block or operands.w.format) and self.summed_axes:
            return self.summed_afterwards(operands, backend)
        # A kernel's batch is that of x and w, so x takes on any axis that only an input has.
        batch, spanned = self.batch_shape(operands), self.bare().batch_shape(operands.bare())
        if spanned != batch:
            sizes = zip(operands.x.shape, spanned, batch, strict=False)
            x_batch = tuple(own if both == full else full for own, both, full in sizes)
            x = jax.tree.map(lambda a: jnp.broadcast_to(a, x_batch + a.shape[-2:]), operands.x)
            operands = operands._replace(x=x)
        fusion, operands = self.for_backend(operands, backend)
        return backend.batched_gemm(
            operands.x,
            operands.w,
            x_layout=self.x_layout,
            w_layout=self.w_layout,
            summed_axes=self.summed_axes,
            fusion=fusion,
            inputs=operands.inputs,
            config=self.config,
        )

    def dgrad(self, cotangent: Array, operands: GemmOperands) -> Array:
        other = (operands.w, self.w_layout)
        return self._gradient(operands.x.values, self.x_layout, cotangent, other, operands)

    def wgrad(self, cotangent: Array, operands: GemmOperands) -> Array:
        if self.block:
            return self._fp8_wgrad(cotangent, operands)
        other = (operands.x, self.x_layout)
        return self._gradient(operands.w.values, self.w_layout, cotangent, other, operands)

    def _fp8_wgrad(self, cotangent: Array, operands: GemmOperands) -> Array:
        """That of a grouped GEMM with one group."""
        target, x = operands.w.values, operands.x
        fields = self.for_cotangent(target, operands)
        if sharding := fields["out_sharding"]:
            fields["out_sharding"] = shardings.edited(sharding, lambda s: (*s[:-2], None, *s[-2:]))
        wgrad = GroupedWgrad(experts=1, dtype=target.dtype, in_fp8=True, **fields)
        group = Groups(jnp.full((1,) * (len(x.shape) - 1), x.shape[-2], jnp.int32), are_sizes=True)
        a, b = (Operand(cotangent), x) if self.w_layout == "nk" else (x, Operand(cotangent))
        return bind(wgrad, WgradOperands(a, b, group))[0].squeeze(-3)

    def _gradient(
        self,
        target: Any,
        target_axes: str,
        cotangent: Array,
        other: tuple[Operand, str],
        operands: GemmOperands,
    ) -> Array:
        # Whichever array has the target's rows goes on the left, and the layouts say how each
        # lies, so the result comes out as the operand is stored and nothing is transposed.
        rows, columns = tuple(target_axes)
        pair = [(Operand(cotangent), self.result_axes), other]
        (left, left_axes), (right, right_axes) = sorted(pair, key=lambda a: rows not in a[1])
        backward = BatchedGemm(
            x_layout="mk" if left_axes[0] == rows else "km",
            w_layout="nk" if right_axes[0] == columns else "kn",
            fusion=Fusion.identity(target.dtype),
            **self.for_cotangent(target, operands) | fp8_gradient(self.block),
        )
        return bind(backward, GemmOperands(left, right))[0]
