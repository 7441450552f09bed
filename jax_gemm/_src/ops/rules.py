"""Binding an operation's primitive, and JAX's rules, each written once in terms of `Operation`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_gemm._src.core import jax_internals, shardings
from jax_gemm._src.ops import lowering, shared_weights
from jax_gemm._src.ops.labels import result_types
from jax_gemm._src.ops.operation import Operands, Operation, vary_alike
from jax_gemm._src.ops.partition import partitioned


def bind(operation: Operation[Operands], operands: Operands) -> list[Array]:
    """The results of `operation`."""
    leaves, tree = jax.tree.flatten(operands)
    leaves = vary_alike(leaves)
    if operation.out_sharding is not None and operation.out_sharding.spec.unreduced:
        # From JAX 0.12 on, only JAX's own operations can return an unreduced array.
        return partitioned(bind, operation, jax.tree.unflatten(tree, leaves))
    return _primitive(operation.name).bind(*leaves, operation=operation, tree=tree)


@functools.cache
def _primitive(name: str) -> Primitive:
    """A primitive whose parameters are an `Operation` and the tree of its operands."""
    primitive = lowered_primitive(name)
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    return primitive


def lowered_primitive(name: str) -> Primitive:
    """A primitive that runs as the `Call` that its parameters describe, and has no other rules."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    jax_internals.compile_when_eager(primitive)
    jax_internals.register_lowerings(primitive, lowering.to_reference, cuda=lowering.to_cuda)
    return primitive


def _abstract_eval(*types: Any, operation: Operation[Any], tree: Any) -> list[Any]:
    return result_types(operation, tree.unflatten(types))


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, operation: Operation[Any], tree: Any
) -> tuple[list[Array], list[int]]:
    batched, arrays = with_batch_axis(operation, leaves, axes)
    operands = shared_weights.under_vmap(batched, tree.unflatten(arrays), leaves, axes)
    results = bind(batched, operands)
    return results, [0] * len(results)


def with_batch_axis(
    operation: Operation[Any], leaves: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Operation[Any], list[Array]]:
    """Adds a batch axis in front. It has size 1 in unmapped operands, so nothing is copied."""
    arrays = [
        a.reshape(1, *a.shape) if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(map(jnp.asarray, leaves), axes, strict=True)
    ]
    sharding = operation.out_sharding
    if sharding is not None:
        entry = next(filter(None, (shardings.spec_of(a)[0] for a in arrays)), None)
        sharding = shardings.edited(sharding, lambda entries: (entry, *entries))
    summed_axes = tuple(axis + 1 for axis in operation.summed_axes)
    return operation.but(out_sharding=sharding, summed_axes=summed_axes), arrays


def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Any], *, operation: Operation[Any], tree: Any
) -> tuple[list[Array], list[Any]]:
    nonzero = [
        None if isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 else t for t in tangents
    ]
    if any(tangent is not None for tangent in nonzero):
        return operation.jvp(tree.unflatten(leaves), tree.unflatten(nonzero))
    results = bind(operation, tree.unflatten(leaves))
    return results, [ad.Zero(jax.typeof(a).to_tangent_aval()) for a in results]


def _transpose(
    cotangents: list[Any], *leaves: Any, operation: Operation[Any], tree: Any
) -> list[Array | None]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(leaves)
    cotangents = [ad.instantiate_zeros(ct) for ct in cotangents]
    # A cotangent is sharded as its operand's type, which must therefore name the mesh.
    mesh = shardings.mesh_of(*cotangents)
    given = [shardings.typed_on(mesh, a.aval) if ad.is_undefined_primal(a) else a for a in leaves]
    operands = shared_weights.with_batch_axes(operation, tree.unflatten(given))
    found = operation.transpose(cotangents, operands)
    pairs = zip(leaves, tree.flatten_up_to(found), strict=True)
    return [
        shared_weights.as_bound(ct, a.aval) if ad.is_undefined_primal(a) else None
        for a, ct in pairs
    ]
