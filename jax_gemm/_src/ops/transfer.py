"""Sending a run of rows to each device of a manual mesh axis, and receiving a run from each.

This is `lax.ragged_all_to_all` on a GPU, and a padded `lax.all_to_all` elsewhere, since XLA:CPU
lacks the ragged one. It is a primitive so that the platform chooses after differentiation, and so
that its transpose reuses the offsets where JAX's would exchange them again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gemm._src.core import jax_internals
from jax_gemm._src.core.indexing import pick
from jax_gemm._src.ops.operation import vary_alike


class Runs(NamedTuple):
    """Where a buffer keeps its run of rows for each of D devices. Each field is int32 `[D]`."""

    starts: Array
    sizes: Array
    peer_starts: Array  # where each device's buffer of the same kind keeps its run for this one


def transfer(
    rows: Array, source: Runs, target: Runs, *, axis: str, length: int, max_size: int
) -> Array:
    """`[length, C]`: the runs that arrive, placed as `target` says, and zeros between them.

    `rows` is laid out as `source` says. No run may have more than `max_size` rows.
    """
    operands = vary_alike([rows, *source, *target])
    return transfer_p.bind(*operands, axis=axis, length=length, max_size=max_size)


def ragged(
    rows: Array, source: Runs, target: Runs, *, axis: str, length: int, max_size: int
) -> Array:
    zeros = jnp.zeros((length, rows.shape[1]), rows.dtype)
    return lax.ragged_all_to_all(
        rows, zeros, source.starts, source.sizes, target.peer_starts, target.sizes, axis_name=axis
    )


def padded(
    rows: Array, source: Runs, target: Runs, *, axis: str, length: int, max_size: int
) -> Array:
    in_run = jnp.arange(max_size, dtype=jnp.int32)
    sent = pick(rows, source.starts[:, None] + in_run[None, :])
    arrived = lax.all_to_all(sent, axis, 0, 0).reshape(-1, rows.shape[1])
    # Each row of the result lies in at most one run. What was sent past a run's end is left out.
    in_run = jnp.arange(length, dtype=jnp.int32)[None, :] - target.starts[:, None]
    is_inside = (in_run >= 0) & (in_run < target.sizes[:, None])
    first = jnp.arange(len(sent), dtype=jnp.int32)[:, None] * max_size
    return pick(arrived, jnp.where(is_inside, first + in_run, -1).max(0))


def _unflatten(runs: Sequence[Array]) -> tuple[Runs, Runs]:
    return Runs(*runs[:3]), Runs(*runs[3:])


def _abstract_eval(rows: Any, *runs: Any, length: int, **params: Any) -> Any:
    return rows.update(shape=(*rows.shape[:-2], length, rows.shape[-1]))


def _lower(form: Callable[..., Array], ctx: Any, *values: Any, **params: Any) -> Any:
    def results(rows: Array, *runs: Array) -> list[Array]:
        function: Callable[..., Array] = functools.partial(form, **params)
        for _ in rows.shape[:-2]:
            function = jax.vmap(function)
        return [function(rows, *_unflatten(runs))]

    return jax_internals.lower_as(results, ctx, values)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Array, int]:
    """Maps every operand, which the rule of `lax.ragged_all_to_all` needs."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(a.shape[axis] for a, axis in pairs if axis is not None)
    mapped = (
        lax.broadcast(a, (size,)) if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs
    )
    return transfer_p.bind(*mapped, **params), 0


def _jvp(tangent: Array, rows: Array, *runs: Array, **params: Any) -> Array:
    return transfer_p.bind(tangent, *runs, **params)


def _transpose(cotangent: Any, rows: Any, *runs: Array, **params: Any) -> list[Array | None]:
    source, target = _unflatten(runs)
    back = params | {"length": rows.aval.shape[-2]}
    return [transfer(ad.instantiate_zeros(cotangent), target, source, **back), *[None] * len(runs)]


transfer_p = Primitive("transfer")
transfer_p.def_abstract_eval(_abstract_eval)
jax_internals.register_lowerings(
    transfer_p, functools.partial(_lower, padded), cuda=functools.partial(_lower, ragged)
)
batching.primitive_batchers[transfer_p] = _batch
ad.defjvp(transfer_p, _jvp, *[None] * 2 * len(Runs._fields))
ad.primitive_transposes[transfer_p] = _transpose
