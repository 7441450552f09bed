"""Reading and building the shardings that arrays carry in their types on an explicit mesh."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# One entry of a PartitionSpec: the mesh axes that an array axis is split over.
Entry = str | tuple[str, ...] | None


def type_of(a: Any) -> Any:
    """`jax.typeof`, which here also takes a type."""
    return a if isinstance(a, jax.core.ShapedArray) else jax.typeof(a)


def spec_of(a: Any) -> tuple[Entry, ...]:
    """One entry for each axis of an array or of its type."""
    return tuple(type_of(a).sharding.spec.partitions)


def mesh_of(*arrays: Any) -> AbstractMesh:
    """The mesh that the arrays live on, else the current one, which may be empty."""
    meshes = (type_of(a).sharding.mesh for a in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def on_mesh_of(a: Any, entries: Iterable[Entry]) -> NamedSharding | None:
    """An `out_sharding` on the mesh of `a`, or None where shardings are no part of types."""
    mesh = mesh_of(a)
    return NamedSharding(mesh, PartitionSpec(*entries)) if mesh.explicit_axes else None


def explicit_sharding(a: Any) -> NamedSharding | None:
    """The sharding in the type of `a`, as an `out_sharding`."""
    sharding = type_of(a).sharding
    return sharding if sharding.mesh.explicit_axes else None


def typed_on(mesh: AbstractMesh, a: jax.core.ShapedArray) -> jax.core.ShapedArray:
    """The type `a`, replicated on an explicit `mesh` if it lies on none."""
    if a.sharding.mesh.empty and mesh.explicit_axes:
        return a.update(sharding=NamedSharding(mesh, PartitionSpec()))
    return a


def mesh_axes(entry: Entry) -> tuple[str, ...]:
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def shard_count(mesh: AbstractMesh, entry: Entry) -> int:
    return math.prod(mesh.shape[axis] for axis in mesh_axes(entry))


def shard_count_along(a: Any, axis: int) -> int:
    return shard_count(mesh_of(a), spec_of(a)[axis])


def varying_axes(a: Any) -> frozenset[str]:
    """The manual axes along which devices may have different values of `a`."""
    return type_of(a).manual_axis_type.varying


def edited(
    sharding: NamedSharding, edit: Callable[[list[Entry]], Iterable[Entry]]
) -> NamedSharding:
    """`sharding` with other entries, on the same mesh and unreduced over the same axes."""
    entries = tuple(edit(list(sharding.spec.partitions)))
    return sharding.update(spec=sharding.spec.update(partitions=entries))


def fitted(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """`sharding` for an array that broadcasts against its own: axes of size 1 are not split."""

    def fit(entries: list[Entry]) -> Iterable[Entry]:
        for entry, size in zip(entries, shape, strict=True):
            yield (
                None if size == 1 and shard_count(sharding.mesh.abstract_mesh, entry) > 1 else entry
            )

    return edited(sharding, fit)


def whole_along(a: Any, axis: int) -> NamedSharding | None:
    """The sharding of `a`, but with `axis` not split."""
    return on_mesh_of(a, (None if i == axis % a.ndim else e for i, e in enumerate(spec_of(a))))


def reshard(a: Array, sharding: NamedSharding | None) -> Array:
    """`jax.sharding.reshard`, left out where it would do nothing."""
    if sharding is None or not sharding.mesh.explicit_axes or jax.typeof(a).sharding == sharding:
        return a
    return jax.sharding.reshard(a, sharding)


def check_whole_blocks(name: str, a: Any, block: tuple[int | None, int | None]) -> None:
    """Refuses a sharding that cuts through a block of scales."""
    for axis, step in zip((-1, -2)[: a.ndim], block[::-1], strict=False):
        shards = shard_count_along(a, axis)
        if step and shards > 1 and a.shape[axis] % (shards * step):
            raise ValueError(
                f"axis {a.ndim + axis} of {name} has size {a.shape[axis]} and is sharded {shards} "
                f"ways, which puts a shard boundary inside a scale block of {step}. Shard it fewer "
                "ways, repeat the scales to turn blocks of 128 into blocks of 64, or zero-pad each "
                "shard to whole blocks."
            )
