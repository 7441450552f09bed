"""`Operation`: the static half of a call, and the parameter of its primitive."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core import shardings
from jax_gemm._src.core.config import Config, for_gradient

# Operands are a NamedTuple of pytrees. Where only types are read, the leaves may be types.
Operands = TypeVar("Operands", bound=tuple[Any, ...])

_NO_CHOICES = Config()


class Output(NamedTuple):
    """The type of a result, less its batch axes."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Shard(NamedTuple):
    """One device's part of an axis."""

    start: Array
    size: int
    whole: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation(abc.ABC, Generic[Operands]):
    """What a primitive computes. `rules.bind` applies one to its operands.

    Every operand and result starts with the same number of batch axes, each of full size or 1, and
    ends with the axes that `operand_axes` and `result_axes` name by letter, as in an einsum. From
    these alone follow the abstract evaluation, the batching rule and the sharding of a primitive.
    Only the operands that `weights` names may be bound with fewer batch axes.

    Attributes:
        config: the user's choices.
        out_sharding: of the results on an explicit mesh; None derives it from the operands.
        summed_axes: batch axes that are contracted too, and so are 1 in the results.
    """

    result_axes: ClassVar[str]
    # Its lowering binds other operations, each of which chooses its own backend.
    is_composite: ClassVar[bool] = False
    # `shared_weights` says why these operands are bound without the batch axes that they share.
    weights: ClassVar[tuple[str, ...]] = ()
    # How many operands, from the first, are so large that their shardings decide the layout.
    main_operands: ClassVar[int] = 2

    config: Config = _NO_CHOICES
    out_sharding: NamedSharding | None = None
    summed_axes: tuple[int, ...] = ()

    def __str__(self) -> str:
        """For printed jaxprs: only the fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = (f"{field.name}={value}" for field, value in values if field.default != value)
        return f"{type(self).__name__}({', '.join(shown)})"

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Of the primitive."""

    # Shapes

    @abc.abstractmethod
    def operand_axes(self, operands: Operands) -> tuple[Any, ...]:
        """For each operand, the letters of its arrays' last axes, or a tree of them.

        A dot is an axis that is never sharded. The two operands that are multiplied come first.
        """

    @abc.abstractmethod
    def outputs(self, operands: Operands) -> list[Output]: ...

    def leaf_axes(self, operands: Operands) -> list[str]:
        """The letters of each leaf of `operands`."""
        return jax.tree.leaves(jax.tree.broadcast(self.operand_axes(operands), tuple(operands)))

    def batch_shape(self, operands: Operands) -> tuple[int, ...]:
        leaves = zip(jax.tree.leaves(operands), self.leaf_axes(operands), strict=True)
        return lax.broadcast_shapes(*(a.shape[: -len(axes)] for a, axes in leaves))

    def result_batch_shape(self, operands: Operands) -> tuple[int, ...]:
        batch = self.batch_shape(operands)
        return tuple(1 if axis in self.summed_axes else size for axis, size in enumerate(batch))

    # Lowering

    def kernel_dtypes(self, operands: Operands) -> tuple[np.dtype, ...]:
        """The dtypes that a GPU's tensor cores must take for it to have a kernel; none if none."""
        return ()

    @abc.abstractmethod
    def lower(self, operands: Operands, backend: Backend) -> list[Array]:
        """The results on one device."""

    def xla_can_partition(self) -> bool:
        """Whether XLA shards the reference backend's lowering without gathering operands."""
        return False

    def dot_sizes(self, operands: Operands) -> tuple[int, int, int] | None:
        """M, N and K, if the reference backend's lowering is one dot of the operands as given."""
        return None

    # Sharding

    def unrounded(self) -> Self:
        """The same with float32 results, for partial sums that devices add up."""
        return self

    def can_shard(self, operands: Operands, letter: str, shards: int) -> bool:
        """Whether this many devices can each work on an equal part of an axis."""
        return True

    def can_move(self, label: str | int) -> bool:
        """Whether indices of a result's axis may go to other devices, in any order, and back."""
        return False

    def sharding_advice(self, operands: Operands, devices: int) -> str:
        """A sentence on how to give work to `devices` that would otherwise repeat each other's."""
        letters = self.result_axes.replace(".", "")
        names = [letter.upper() for letter in letters if self.can_shard(operands, letter, devices)]
        return f"Shard {' or '.join([*names, 'a batch axis'])} over them instead"

    def on_shard(self, operands: Operands, shards: Mapping[str, Shard]) -> tuple[Self, Operands]:
        """What one device computes, given its part of each sharded axis."""
        return self, operands

    def decomposed_for(
        self, operands: Operands, sharded: Iterable[str | int]
    ) -> list[Array] | None:
        """The results from simpler operations, if this one cannot run on such shards."""
        return None

    # Differentiation

    @abc.abstractmethod
    def jvp(self, operands: Operands, tangents: Operands) -> tuple[list[Array], list[Any]]:
        """The results and their tangents. A leaf of `tangents` is None where it is zero."""

    def transpose(self, cotangents: list[Array], operands: Operands) -> Operands:
        """`operands`, with a cotangent in place of each leaf that `is_unknown`."""
        raise TypeError(f"{self.name} is not linear, so it has no transpose: use jax.vjp")

    def for_cotangent(self, target: Any, operands: Operands) -> dict[str, Any]:
        """The fields of an operation that computes the cotangent of an operand, given its type."""
        batch = self.batch_shape(operands)
        # An operand that is shared along a batch axis has its gradient summed along it.
        shared = (axis for axis, size in enumerate(batch) if target.shape[axis] == 1 != size)
        return {
            "config": for_gradient(self.config),
            "out_sharding": shardings.explicit_sharding(target),
            "summed_axes": tuple(shared),
        }


def is_unknown(a: Any) -> bool:
    """Whether an operation is being transposed in this operand, of which only the type is given."""
    return isinstance(a, jax.core.ShapedArray)


def has_leaves(tree: Any) -> bool:
    """For part of a tree of tangents, whether it is not zero."""
    return bool(jax.tree.leaves(tree))


def named_leaves(operands: Any) -> list[tuple[str, Any]]:
    """Each leaf, with the name of the operand that it belongs to."""
    fields = operands._asdict().items()
    return [(name, leaf) for name, field in fields for leaf in jax.tree.leaves(field)]


def with_rank(a: Array, rank: int) -> Array:
    """`a` with batch axes of size 1 in front, since an operation's operands have equally many."""
    return a.reshape((1,) * (rank - a.ndim) + a.shape)


def vary_alike(arrays: Iterable[Array]) -> list[Array]:
    """Under `shard_map`, marks each array as varying wherever any does.

    The transpose of that mark is the psum that a replicated operand's gradient needs.
    """
    arrays = list(arrays)
    varying = list(map(shardings.varying_axes, arrays))
    union = frozenset().union(*varying)
    return [
        lax.pcast(a, tuple(sorted(union - own, key=str)), to="varying")
        for a, own in zip(arrays, varying, strict=True)
    ]


def summed_like(gradients: Any, arrays: Any) -> Any:
    """Under `shard_map`, each gradient, or None, summed over the devices that share its array."""

    def summed(a: Array, gradient: Array | None) -> Array | None:
        if gradient is None:
            return None
        axes = shardings.varying_axes(gradient) - shardings.varying_axes(a)
        return lax.psum(gradient, tuple(sorted(axes, key=str)))

    return jax.tree.map(summed, arrays, gradients)
