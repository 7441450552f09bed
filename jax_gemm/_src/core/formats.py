"""`Format`: how a quantised operand is stored, as data."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

FP8 = np.dtype(jnp.float8_e4m3fn)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
# 4-bit codes lie in 16-bit words, and are permuted within each run along K. See `xla/packing.py`.
WORD = np.dtype(np.uint16)
CODES_PER_WORD = 4
CODES_PER_RUN = 32

_FLOAT32 = np.dtype(np.float32)
_FLOATS = (np.dtype(jnp.bfloat16), np.dtype(np.float16), _FLOAT32)
_E8M0_OR_BITS = (E8M0, np.dtype(np.uint8))

# The rows and columns that share one scale. None is the whole axis.
Block = tuple[int | None, int | None]
# One of whole numbers, as the FP8 GEMMs multiply in.
Fp8Block = tuple[int, int]
# DeepSeek-V3's, for a weight that comes unquantised.
TRAINING_BLOCK: Fp8Block = (128, 128)
# An FP8 wgrad's operands are transposed, and so have a scale for each 128 of a column's rows.
BLOCK_ROWS = 128
WGRAD_BLOCK: Fp8Block = (1, BLOCK_ROWS)
# In the index of those rows: a row of zeros, and a row of a block that no group has.
ZERO_ROW, UNUSED_ROW = -1, -2


class Family(NamedTuple):
    """What all formats of one name share.

    Attributes:
        group: how many elements along K share a scale, if the name settles that.
    """

    element: Literal["e4m3", "e2m1", "uint4"]
    bits: int
    scale_dtypes: tuple[np.dtype, ...]
    group: int | None = None
    takes_zeros: bool = False
    has_multiplier: bool = False


FAMILIES = {
    "fp8": Family("e4m3", 8, (*_FLOATS, *_E8M0_OR_BITS)),
    "mxfp4": Family("e2m1", 4, _E8M0_OR_BITS, group=32),
    "nvfp4": Family("e2m1", 4, (FP8,), group=16, has_multiplier=True),
    "int4": Family("uint4", 4, _FLOATS, takes_zeros=True),
}


@dataclasses.dataclass(frozen=True)
class Format:
    """Of a matrix `[R, K]`, in which an element is worth `(value - zero) * scale * multiplier`."""

    name: str
    block: Block
    scale_dtype: np.dtype = _FLOAT32
    has_zeros: bool = False

    def __str__(self) -> str:
        return self.dtype_name + self.grouping

    @property
    def dtype_name(self) -> str:
        return self.name if self.is_packed else FP8.name

    @property
    def grouping(self) -> str:
        """The words for what `dtype_name` leaves open."""
        if not self.is_packed:
            return f" in blocks of {self.block}"
        zeros = " with zeros" if self.has_zeros else ""
        return "" if self.family.group else f" in groups of {self.block[1]}{zeros}"

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    @property
    def is_packed(self) -> bool:
        """Whether its values are words of 4-bit codes, with scales `[K / group, R]`."""
        return self.family.bits == 4

    @property
    def has_e8m0_scales(self) -> bool:
        return self.scale_dtype in _E8M0_OR_BITS

    @property
    def scale_word_columns(self) -> int:
        """The columns of an FP8 matrix that four bytes of its scales cover; 0 if a whole row."""
        return 4 // self.scale_dtype.itemsize * (self.block[1] or 0)

    @property
    def steps(self) -> tuple[int, int]:
        """A matrix can be cut at the multiples of these, along R and along K."""
        rows, columns = (side or 1 for side in self.block)
        return rows, math.lcm(columns, CODES_PER_RUN) if self.is_packed else columns


def scales_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """How many blocks there are along each axis of `[..., R, K]`, or of a single row `[K]`."""
    sides = zip(shape[::-1], block[::-1], strict=False)
    return shape[:-2] + tuple(-(-size // side) if side else 1 for size, side in sides)[::-1]


def activation_block(w_block: Fp8Block) -> Fp8Block:
    """The block in which x is quantised to meet a w in `w_block`."""
    return 1, w_block[1]


def stored_block(w_block: Fp8Block, w_layout: str) -> Fp8Block:
    """A block (bn, bk) along w's stored axes."""
    return w_block if w_layout == "nk" else w_block[::-1]
