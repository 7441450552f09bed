"""Blockwise FP8 quantising: one pass of a kernel where there is one."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jax import Array

from jax_gemm._src.backends import cuda
from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core.formats import FP8, Block, scales_shape
from jax_gemm._src.ops.fp8 import refuse_tangent
from jax_gemm._src.ops.operation import Operation, Output


class Unquantized(NamedTuple):
    a: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(Operation[Unquantized]):
    """a `[*batch, R, K]` to FP8 values of that shape, and a float32 scale for each `block`.

    With `transposes`, a third result is the values again, laid out so that their `.mT` is free.
    """

    name = "quantize"
    result_axes = "rk"

    block: Block
    transposes: bool = False

    def operand_axes(self, operands: Unquantized) -> tuple[Any, ...]:
        return ("rk",)

    def outputs(self, operands: Unquantized) -> list[Output]:
        shape = operands.a.shape[-2:]
        scales = Output(scales_shape(shape, self.block), np.dtype(np.float32))
        return [Output(shape, FP8), scales] + [Output(shape, FP8)] * self.transposes

    def kernel_dtypes(self, operands: Unquantized) -> tuple[np.dtype, ...]:
        return (FP8,) if cuda.can_quantize(operands.a, self.block) else ()

    def lower(self, operands: Unquantized, backend: Backend) -> list[Array]:
        a = backend.quantize(operands.a, self.block, transposes=self.transposes)
        return [a.values, a.scales] + ([a.transposed.mT] if self.transposes else [])

    def xla_can_partition(self) -> bool:
        return True

    def can_shard(self, operands: Unquantized, letter: str, shards: int) -> bool:
        axis = self.result_axes.index(letter)
        side = self.block[axis]
        return side is not None and operands.a.shape[axis - 2] % (shards * side) == 0

    def jvp(self, operands: Unquantized, tangents: Unquantized) -> NoReturn:
        refuse_tangent("through quantize")
