"""The pytrees in which arrays travel from the API to a backend. Leaves may be types too."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from jax_gemm._src.core.formats import CODES_PER_WORD, Format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A GEMM's x or w, which as a matrix is `[..., R, K]`.

    Attributes:
        values: `[..., R, K]`, or in a packed format, words `[..., R, K / 4]`.
        scales: one for each block. A packed format has them transposed, `[..., K / group, R]`.
        zeros: like the scales.
        multiplier: `[..., 1, R]`.
        format: None if it is not quantised, and so has only values.
        source: the array that it was quantised from, if that has a derivative. No backend gets it.
        transposed: `values.mT` in memory of its own, for an FP8 GEMM that sums along R.
    """

    values: Any
    scales: Any = None
    zeros: Any = None
    multiplier: Any = None
    format: Format | None = dataclasses.field(default=None, metadata={"static": True})
    source: Any = None
    transposed: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.format and self.format.is_packed:
            return (*self.values.shape[:-1], self.values.shape[-1] * CODES_PER_WORD)
        return self.values.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def but(self, **changes: Any) -> Operand:
        return dataclasses.replace(self, **changes)

    def axes(self, letters: str) -> Operand:
        """The letters of each leaf's last axes, given those of the values."""
        is_packed = self.format and self.format.is_packed
        swapped = letters[:-2] + letters[:-3:-1]
        others = jax.tree.map(lambda _: swapped if is_packed else letters, self)
        return others.but(values=letters, transposed=others.transposed and swapped)

    def can_split(self, axis: int, shards: int) -> bool:
        """Whether this many equal shards of axis -2 or -1 each hold whole scale blocks."""
        return self.shape[axis] % (shards * (self.format.steps[axis] if self.format else 1)) == 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Runs of rows and their experts, in int32. The backends make sense of any values.

    Attributes:
        bounds: offsets `[G + 1]`, or with `are_sizes`, sizes `[G]`.
        expert_ids: `[G]`; None for `arange(E)`.
    """

    bounds: Any
    expert_ids: Any = None
    are_sizes: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def count(self) -> int:
        return self.bounds.shape[-1] - (not self.are_sizes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """What `route` returns: the (token, slot) pairs of `expert_ids[T, top_k]`, sorted by expert.

    A row is one pair, and there are M = T * top_k. Every leaf is int32.

    Attributes:
        offsets: `[E + 1]`. Expert e has rows `offsets[e] : offsets[e + 1]`, and the rows after
            `offsets[E]` have no expert.
        tokens: `[M]`, each row's token.
        pairs: `[M]`, each row's index in `expert_ids.ravel()`.
        rows: `[T, top_k]`, each pair's row, or -1 if it has no expert.

    Example:
        >>> routing = jg.route(expert_ids, 8)
        >>> tokens_per_expert = jnp.diff(routing.offsets)
    """

    offsets: Any
    tokens: Any
    pairs: Any
    rows: Any
