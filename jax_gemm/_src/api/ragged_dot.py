"""`ragged_dot` and `ragged_dot_general`."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.api import axis_runs, binding, checks, group_checks
from jax_gemm._src.api.dot_general import dot_general
from jax_gemm._src.api.gemms import Integers, OutSharding
from jax_gemm._src.api.lax_options import LaxOptions
from jax_gemm._src.api.ragged_by_lax import ragged_by_lax
from jax_gemm._src.api.ragged_view import RaggedView
from jax_gemm._src.backends.xla.groups import read_offsets
from jax_gemm._src.core import fallback, shardings, symbolic
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.ops.gemm import GemmOperands
from jax_gemm._src.ops.grouped import GroupedGemm, GroupedWgrad, WgradOperands
from jax_gemm._src.ops.operation import with_rank
from jax_gemm._src.ops.rules import bind

_RAGGED_ROWS = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: Integers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding | None = None,
    *,
    reduction_order: Any = None,
    config: Config | None = None,
    fp8: bool = False,
) -> Array:
    """`lax.ragged_dot`, on the kernels if both operands are bfloat16 or both float16.

    It reads sizes and isolates NaN as `grouped_gemm` does.

    Args:
        lhs: `[M, K]`.
        rhs: `[E, K, N]`.
        group_sizes: `[G]`, where G = E unless there is a `group_offset`.
        group_offset: a scalar or `[1]`: the group that `rhs[0]` serves. Group g goes to expert
            `g - group_offset`, and its rows are zero if there is no such expert.
        precision, preferred_element_type, out_sharding, reduction_order: as in lax.
        config: choices to force on the planner.
        fp8: multiply in FP8, in the backward pass too. The operands may then be float32.

    Returns:
        `[M, N]`.

    Example:
        >>> hidden = jg.ragged_dot(tokens, w_up, sizes)
    """
    options = LaxOptions(precision, preferred_element_type, out_sharding, reduction_order)
    x, w = checks.array("lhs", lhs), checks.array("rhs", rhs)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1]:
        raise ValueError(f"lhs must be [M, K] and rhs [E, K, N], got {x.shape} and {w.shape}")
    sizes = group_checks.integers("group_sizes", group_sizes)
    if sizes.ndim != 1:
        raise ValueError(f"group_sizes must have one axis, got shape {sizes.shape}")
    symbolic.require_static("the number of groups", "group_sizes", sizes.shape)
    symbolic.require_static("the number of experts", "rhs", w.shape)
    if group_offset is None and len(sizes) != len(w):
        raise ValueError(
            f"group_sizes has {len(sizes)} entries, but rhs has E={len(w)} experts. Pass "
            f"{len(w)} entries, or group_offset if rhs holds only some groups' experts."
        )
    return _ragged("ragged_dot", x, w, sizes, _RAGGED_ROWS, group_offset, options, config, fp8)


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: Integers,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding | None = None,
    *,
    reduction_order: Any = None,
    config: Config | None = None,
    fp8: bool = False,
) -> Array:
    """`lax.ragged_dot_general`, on the kernels if both operands are bfloat16 or both float16.

    It reads sizes and isolates NaN as `grouped_gemm` does. The ragged axis of lhs sets the mode:

    - Not contracted: `[M, K]` and `[E, K, N]` give `[M, N]`, as in `ragged_dot`.
    - Contracted: `[M, K]` and `[M, N]` give `[G, K, N]`, which is `ragged_dot`'s weight gradient.
    - A batch axis: the result is that of `dot_general`, whatever the sizes are.

    Args:
        group_sizes: `[G]`, or `[*batch, *outer, G]`, where `outer` are the axes of the ragged one's
            kind that come before it.
        group_offset: a scalar or `[1]`. Group g reads expert `g - group_offset` of rhs, or with a
            ragged contraction writes that entry of the result. Not for a ragged batch axis.
        config: choices to force on the planner.
        fp8: multiply in FP8, in the backward pass too. The operands may then be float32.
        lhs, rhs, ragged_dot_dimension_numbers, precision, preferred_element_type, out_sharding,
            reduction_order: as in lax.

    Example:
        >>> over_rows = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        >>> dw = jg.ragged_dot_general(x, dy, sizes, over_rows, preferred_element_type=jnp.float32)
    """
    options = LaxOptions(precision, preferred_element_type, out_sharding, reduction_order)
    x, w = checks.array("lhs", lhs), checks.array("rhs", rhs)
    sizes, numbers = group_checks.integers("group_sizes", group_sizes), ragged_dot_dimension_numbers
    if not isinstance(numbers, lax.RaggedDotDimensionNumbers):
        raise TypeError(
            "ragged_dot_dimension_numbers must be a lax.RaggedDotDimensionNumbers, got "
            f"{type(numbers).__name__}"
        )
    _, (batch, _) = numbers.dot_dimension_numbers
    if not set(numbers.lhs_ragged_dimensions) & set(batch):
        symbolic.require_static("the number of groups", "group_sizes", sizes.shape, slice(-1, None))
        return _ragged(
            "ragged_dot_general", x, w, sizes, numbers, group_offset, options, config, fp8
        )

    _result_type(x, w, sizes.shape, numbers, options)
    if group_offset is not None:
        raise ValueError(
            "group_offset says which expert each group goes to, but with a ragged batch axis there "
            "are no experts. Leave it out."
        )
    return dot_general(
        x, w, numbers.dot_dimension_numbers, **options._asdict(), config=config, fp8=fp8
    )


def _ragged(
    name: str,
    x: Array,
    w: Array,
    sizes: Array | np.ndarray,
    numbers: lax.RaggedDotDimensionNumbers,
    group_offset: Any,
    options: LaxOptions,
    config: Config | None,
    fp8: bool,
) -> Array:
    """The two modes in which groups matter."""
    config, call, sizes_shape = checks.config(config), fallback.describe(name, x, w), sizes.shape
    for axis in set(numbers.rhs_group_dimensions) & set(range(w.ndim)):
        symbolic.require_static("the number of experts", "rhs", w.shape, slice(axis, axis + 1))
        if group_offset is not None and sizes.ndim:
            sizes_shape = (*sizes.shape[:-1], w.shape[axis])  # lax wants a group for each expert.
    result = _result_type(x, w, sizes_shape, numbers, options)
    out_sharding = checks.out_sharding(options.out_sharding, result.ndim)

    view = RaggedView.of(numbers, x.ndim, w.ndim)
    groups = _groups(sizes, group_offset, x.shape, view)
    x, w = axis_runs.merged(x, view.lhs), axis_runs.merged(w, view.rhs)
    sharding = axis_runs.merged_sharding(out_sharding, view.result)

    fp8 = checks.flag("fp8", fp8)
    obstacle = options.obstacle(x.dtype, w.dtype, result.dtype, fp8)
    if obstacle is None or (
        {x.dtype, w.dtype, result.dtype} <= set(checks.FLOATS)
        and options.algorithm is None
        and options.reduction_order is None
    ):
        # Off the kernels too, this does one expert's work for a row where lax does every expert's.
        own = Config(backend="xla") if obstacle else config
        y = _bind(view, x, w, groups, result.dtype, fp8, config=own, out_sharding=sharding)
    else:
        y = ragged_by_lax(view, x, w, groups, options._replace(out_sharding=sharding))
    y = shardings.reshard(axis_runs.unmerged(y, view.result, result.shape), out_sharding)
    if obstacle:
        return fallback.off_the_kernels(y, name, f"{call} runs in XLA: {obstacle}.", config)
    return y


def _result_type(
    x: Array, w: Array, sizes_shape: tuple[int, ...], numbers: Any, options: LaxOptions
) -> jax.ShapeDtypeStruct:
    """lax checks the arguments, and gives the result's shape and dtype."""
    keywords = options._replace(out_sharding=None).keywords()
    with_lax = functools.partial(
        lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers, **keywords
    )
    operands = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, w))
    # On a mesh, lax would insist on an out_sharding.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(with_lax, *operands, jax.ShapeDtypeStruct(sizes_shape, jnp.int32))


def _groups(
    sizes: Array | np.ndarray, group_offset: Any, x_shape: tuple[int, ...], view: RaggedView
) -> Groups:
    """The groups of the kernel's M rows, with as many batch axes as `view` has."""
    length, *inner = (x_shape[axis] for axis in view.lhs[-2])
    ids = None if group_offset is None else _expert_ids(sizes.shape[-1], group_offset)
    groups = Groups(group_checks.batched_sizes(sizes, rows=length), ids, are_sizes=True)
    if inner:
        groups = Groups(read_offsets(groups, length) * math.prod(inner), ids)
    return jax.tree.map(lambda a: with_rank(a, len(view.lhs) - 1), groups)


def _expert_ids(count: int, group_offset: Any) -> Array:
    offset = group_checks.integers("group_offset", group_offset)
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must be a scalar or have shape (1,), got {offset.shape}")
    return jnp.arange(count, dtype=jnp.int32) - group_checks.to_int32(offset)


def _bind(
    view: RaggedView, x: Array, w: Array, groups: Groups, dtype: np.dtype, fp8: bool, **fields: Any
) -> Array:
    if view.w_layout is None:
        wgrad = GroupedWgrad(
            experts=groups.count, dtype=dtype, summed_axes=view.summed_axes, in_fp8=fp8, **fields
        )
        return bind(wgrad, WgradOperands(Operand(x), Operand(w), groups))[0]
    fields |= binding.for_drop_in(x, w, view.w_layout, fp8)
    gemm = GroupedGemm(fusion=Fusion.identity(dtype), **fields)
    return bind(gemm, GemmOperands(Operand(x), Operand(w), groups))[0]
