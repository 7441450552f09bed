"""Random operands for timing a GEMM, of which only the types are known."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gemm._src.core.formats import E8M0
from jax_gemm._src.core.operands import Groups, Operand, Routing
from jax_gemm._src.ops.groups import PerExpert
from jax_gemm._src.ops.operation import Operation
from jax_gemm._src.tuning.problem import Problem

# Large operands repeat their noise, since a generator takes long to compile for each shape. The
# period is prime, so that no two rows are equal.
NOISE = jax.ShapeDtypeStruct((1_048_573,), jnp.float32)


@functools.cache
def noise() -> Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(NOISE.shape, np.float32))


def maker(operation: Operation[Any], types: Any, problem: Problem) -> Callable[[Array], Any]:
    """A function from `noise()` to operands of `types`, on which the accumulator is near 1."""
    routed = _routed(operation, types) if getattr(types, "groups", None) else {}
    scale = (problem.k * problem.terms) ** -0.25

    def make(noise: Array) -> Any:
        shifts = itertools.count(step=1009)

        def normal(a: Any, scale: float = 1.0, dtype: Any = None) -> Array:
            values = jnp.roll(noise, next(shifts)) * scale
            return jnp.resize(values.astype(dtype or a.dtype), a.shape)

        def bits(a: Any) -> Array:
            mantissas = lax.bitcast_convert_type(jnp.roll(noise, next(shifts)), jnp.uint32)
            return jnp.resize(mantissas.astype(a.dtype), a.shape)

        def of_type(a: Any) -> Any:
            if not isinstance(a, Operand):
                return normal(a)
            if a.format is None:
                return Operand(normal(a.values, scale))
            scales = 1 + jnp.tanh(normal(a.scales, dtype=jnp.float32)) / 2
            scales *= scale / 4 if a.format.is_packed else scale
            if a.format.has_e8m0_scales:
                scales = lax.bitcast_convert_type(scales.astype(E8M0), a.scales.dtype)
            values = bits(a.values) if a.format.is_packed else normal(a.values)
            return a.but(
                values=values,
                transposed=a.transposed and values.mT,
                scales=scales,
                zeros=jax.tree.map(lambda zeros: bits(zeros) % 16, a.zeros),
                multiplier=jax.tree.map(lambda each: 1 + normal(each, 0.1), a.multiplier),
                source=jax.tree.map(normal, a.source),
            )

        floating = types._replace(**dict.fromkeys(routed))
        arrays = jax.tree.map(of_type, floating, is_leaf=lambda a: isinstance(a, Operand))
        return jax.tree.map(_as_type, arrays._replace(**routed), types)

    return make


def rows_with_experts(operation: Any, rows: int) -> int:
    """How many of a grouped GEMM's first rows have one."""
    return -(-rows // operation.expert_shards)


def _routed(operation: Any, types: Any) -> dict[str, Any]:
    """The operands `groups` and `gather`. The rows' experts are as uneven as in a model."""
    groups, gather = types.groups, getattr(types, "gather", None)
    rows = gather.tokens.shape[-1] if gather else jax.tree.leaves(types)[0].shape[-2]
    experts = operation.experts if isinstance(operation, PerExpert) else types.w.shape[-3]
    random = np.random.default_rng(rows)
    odds = random.lognormal(0, 0.5, groups.count)
    keys = random.choice(groups.count, rows, p=odds / odds.sum())
    keys[random.permutation(rows)[rows_with_experts(operation, rows) :]] = groups.count
    sizes = np.bincount(keys, minlength=groups.count + 1)[:-1]
    pairs = np.argsort(keys, kind="stable")

    bounds = sizes if groups.are_sizes else np.cumsum([0, *sizes])
    ids = None if groups.expert_ids is None else np.arange(groups.count) % max(experts, 1)
    routed: dict[str, Any] = {"groups": Groups(bounds, ids, groups.are_sizes)}
    if gather:
        by_pair = np.argsort(pairs).reshape(gather.rows.shape[-2:])
        routed["gather"] = Routing(np.int32(rows), pairs // by_pair.shape[1], pairs, by_pair)
    return routed


def _as_type(a: Any, wanted: Any) -> Array:
    return jnp.broadcast_to(jnp.asarray(a, wanted.dtype), wanted.shape)
