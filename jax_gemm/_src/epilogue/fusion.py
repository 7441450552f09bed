"""What a kernel does with its accumulators: a program, its inputs and its results."""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np
from jax.typing import DTypeLike

from jax_gemm._src.epilogue.program import Program

MAX_INPUTS = 16
# By default the kernel sums a row in blocks of this many columns, and XLA adds those up.
ROW_SUM_BLOCK = 64


@dataclasses.dataclass(frozen=True)
class Input:
    """How the program reads an array. C is the result's width: N, or N / 2 if gated.

    The array has the result's rank, and each axis is 1 or the result's.

    Attributes:
        halves: the last axis is 2C, and its halves are two arguments of the program.
        per_group: the array is [G, C], picked by each row's group. Rows with no expert read 0.
    """

    halves: bool = False
    per_group: bool = False

    @property
    def parts(self) -> int:
        """How many of the program's arguments it gives."""
        return 2 if self.halves else 1


@dataclasses.dataclass(frozen=True)
class Result:
    """How the kernel stores what the program returns.

    Attributes:
        dtype: bfloat16, float16 or float32; float8_e4m3fn if quantized.
        kind: "matrix" is [..., M, C]. "halves" is [..., M, 2C], from two values of the program.
            "row_sum" is float32 [..., M, 1], summed over the columns. "quantized" is two arrays,
            the values and scales of `quantize(value, (1, block))`.
        block: the columns that share a scale, if quantized, or that a kernel sums together.
    """

    dtype: np.dtype
    kind: Literal["matrix", "halves", "row_sum", "quantized"] = "matrix"
    block: int = 0

    @property
    def parts(self) -> int:
        """How many of the program's values it takes."""
        return 2 if self.kind == "halves" else 1

    @property
    def row_block(self) -> int:
        return self.block or ROW_SUM_BLOCK * (self.kind == "row_sum")


@dataclasses.dataclass(frozen=True)
class Fusion:
    """The elementwise work fused into a GEMM.

    Attributes:
        results: one entry for each array that the kernel writes.
        program: maps the float32 accumulator (its two halves if gated), then the inputs, to the
            results' values. None stores the accumulator itself.
        inputs: one entry for each array that the program reads.
        gated: the program takes columns n and n + N / 2 together.
    """

    results: tuple[Result, ...]
    program: Program | None = None
    inputs: tuple[Input, ...] = ()
    gated: bool = False

    @property
    def parts(self) -> int:
        """How many of the program's arguments the accumulator gives."""
        return 2 if self.gated else 1

    @property
    def row_block(self) -> int:
        """How many columns of a row are reduced together; 0 if none are."""
        blocks = {result.row_block for result in self.results} - {0}
        assert len(blocks) <= 1, "a kernel reduces rows in blocks of one size"
        return max(blocks, default=0)

    def summing_rows_in(self, block: int) -> Fusion:
        results = (
            dataclasses.replace(result, block=block) if result.kind == "row_sum" else result
            for result in self.results
        )
        return dataclasses.replace(self, results=tuple(results))

    @classmethod
    def identity(cls, dtype: DTypeLike) -> Fusion:
        """The accumulator alone, rounded to `dtype`."""
        return cls((Result(np.dtype(dtype)),))
