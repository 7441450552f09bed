"""Combining rows into tokens, and its two transposes.

All three are derivatives of one sum, `Σ weights[t, j] · y[rows[t, j]] · x[t]`, in x, y and the
weights. So each one's transposes are the other two, and none needs a scatter.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Routing
from jax_gemm._src.ops.folding import rows_in_stack, stacked
from jax_gemm._src.ops.linear import Multilinear
from jax_gemm._src.ops.operation import Operands, Output
from jax_gemm._src.ops.route import ANY_SUPPORTED_GPU, ROUTING_AXES
from jax_gemm._src.ops.rules import bind


class RowsAndWeights(NamedTuple):
    y: Any  # [*batch, M, N]
    weights: Any  # float32 [*batch, T, top_k], or None for ones
    routing: Routing


class TokensAndWeights(NamedTuple):
    x: Any  # [*batch, T, N]
    weights: Any
    routing: Routing


class TokensAndRows(NamedTuple):
    x: Any
    y: Any
    routing: Routing


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OverPairs(Multilinear[Operands]):
    """Computed in float32 and rounded to `dtype`. A pair with no expert gives zero, NaN or not."""

    dtype: np.dtype

    def unrounded(self) -> Self:
        return self.but(dtype=np.dtype(np.float32))

    def lower_each(self, function: Callable[[Any], Array], operands: Operands) -> list[Array]:
        """Maps a float32 `function` of one problem's operands over the batch."""
        batch = self.batch_shape(operands)
        whole = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[len(batch) :]), operands)
        for _ in batch:
            function = jax.vmap(function)
        return [function(whole).sum(self.summed_axes, keepdims=True).astype(self.dtype)]

    def transpose(self, cotangents: list[Array], operands: Any) -> Operands:
        name, target = self.only_unknown(operands)
        # The cotangent stands for whichever of the sum's three arrays this operation returns.
        x, y, weights = (getattr(operands, own, cotangents[0]) for own in ("x", "y", "weights"))
        fields = {"dtype": target.dtype, **self.for_cotangent(target, operands)}
        if name == "x":
            [found] = bind(Combine(**fields), RowsAndWeights(y, weights, operands.routing))
        elif name == "y":
            [found] = bind(Dispatch(**fields), TokensAndWeights(x, weights, operands.routing))
        else:
            [found] = bind(PairDots(**fields), TokensAndRows(x, y, operands.routing))
        return operands._replace(**{name: found})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Combine(_OverPairs[RowsAndWeights]):
    """`[*batch, T, N]`: each token's sum of `weights * y[rows]`, in slot order."""

    name = "combine"
    result_axes = ".n"

    def operand_axes(self, operands: RowsAndWeights) -> tuple[Any, ...]:
        return ".n", "..", ROUTING_AXES

    def outputs(self, operands: RowsAndWeights) -> list[Output]:
        return [Output((operands.routing.rows.shape[-2], operands.y.shape[-1]), self.dtype)]

    def kernel_dtypes(self, operands: RowsAndWeights) -> tuple[np.dtype, ...]:
        return ANY_SUPPORTED_GPU

    def lower(self, operands: RowsAndWeights, backend: Backend) -> list[Array]:
        y, weights, rows = operands.y, operands.weights, operands.routing.rows
        batch, (tokens, top_k) = self.batch_shape(operands), rows.shape[-2:]
        rows = rows_in_stack(rows.reshape(*rows.shape[:-2], tokens * top_k), y.shape, batch)
        if weights is not None:
            weights = stacked(jnp.broadcast_to(weights, (*batch, tokens, top_k)))
        dtype = np.dtype(np.float32) if self.summed_axes else self.dtype
        rows = rows.reshape(math.prod(batch) * tokens, top_k)
        combined = backend.combine(stacked(y), rows, weights, dtype)
        combined = combined.reshape(*batch, tokens, y.shape[-1])
        if self.summed_axes:
            combined = combined.sum(self.summed_axes, keepdims=True).astype(self.dtype)
        return [combined]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatch(_OverPairs[TokensAndWeights]):
    """`[*batch, M, N]`: each row's token in x, times the row's weight."""

    name = "dispatch"
    result_axes = ".n"

    def operand_axes(self, operands: TokensAndWeights) -> tuple[Any, ...]:
        return ".n", "..", ROUTING_AXES

    def outputs(self, operands: TokensAndWeights) -> list[Output]:
        return [Output((operands.routing.tokens.shape[-1], operands.x.shape[-1]), self.dtype)]

    def lower(self, operands: TokensAndWeights, backend: Backend) -> list[Array]:
        def dispatch(own: TokensAndWeights) -> Array:
            x, weights, routing = own
            rows = pick(x, routing.tokens).astype(jnp.float32)
            if weights is not None:
                rows *= row_weights(weights, routing)
            return jnp.where(has_expert(routing), rows, 0)

        return self.lower_each(dispatch, operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairDots(_OverPairs[TokensAndRows]):
    """`[*batch, T, top_k]`: for each pair, the dot of its token in x and its row in y."""

    name = "pair_dots"
    result_axes = ".."

    def operand_axes(self, operands: TokensAndRows) -> tuple[Any, ...]:
        return ".n", ".n", ROUTING_AXES

    def outputs(self, operands: TokensAndRows) -> list[Output]:
        return [Output(operands.routing.rows.shape[-2:], self.dtype)]

    def lower(self, operands: TokensAndRows, backend: Backend) -> list[Array]:
        def dots(own: TokensAndRows) -> Array:
            x, y, routing = own
            by_row = (pick(x, routing.tokens).astype(jnp.float32) * y.astype(jnp.float32)).sum(1)
            return pick(by_row, routing.rows)

        return self.lower_each(dots, operands)


def row_weights(weights: Array, routing: Routing) -> Array:
    """`[T, top_k]` as `[M, 1]`."""
    return pick(weights.reshape(-1), routing.pairs)[:, None]


def has_expert(routing: Routing) -> Array:
    """`[M, 1]`: which rows have an expert."""
    return jnp.arange(len(routing.tokens))[:, None] < routing.offsets[-1]
