"""The GEMMs. `Backend` documents their arguments.

The grouped ones loop over tiles of rows, so neither their work nor their temporaries grow with the
number of experts, and they select rather than multiply by a mask, so that NaN stays where it is.
"""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gemm._src.backends.xla.decoding import dequantize
from jax_gemm._src.backends.xla.fusion import apply
from jax_gemm._src.backends.xla.groups import NO_EXPERT, Group, Tile, fold_groups, spread
from jax_gemm._src.backends.xla.quantization import quantize
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue.fusion import Fusion


def batched_gemm(
    x: Operand,
    w: Operand,
    *,
    x_layout: str = "mk",
    w_layout: str = "nk",
    summed_axes: tuple[int, ...] = (),
    fusion: Fusion,
    inputs: Sequence[Array] = (),
    config: Config,
) -> list[Array]:
    batch = string.ascii_uppercase[: len(x.shape) - 2]
    kept = "".join(letter for axis, letter in enumerate(batch) if axis not in summed_axes)
    accumulator = _contract(
        f"{batch}{x_layout},{batch}{w_layout}->{kept}mn",
        dequantize(x),
        _decoded(w, x),
    )
    return apply(fusion, jnp.expand_dims(accumulator, summed_axes), inputs)


def grouped_gemm(
    x: Operand,
    w: Operand,
    groups: Groups,
    *,
    w_layout: str = "nk",
    plane_splits: tuple[int, ...] = (),
    x_rows: Array | None = None,
    x2: Operand | None = None,
    w2: Operand | None = None,
    skips_unrouted: bool = False,
    expert_shards: int = 1,
    fusion: Fusion,
    inputs: Sequence[Array] = (),
    config: Config,
) -> list[Array]:
    if x_rows is not None:
        x = jax.tree.map(lambda a: pick(a, x_rows), x)
    planes = [Operand(plane) for plane in x.values] if plane_splits else [x]
    planes += [x2 or x] if w2 else []
    rows, experts, column_axis = x.shape[-2], w.shape[0], w_layout.index("n")

    def multiply_group(group: Group, accumulator: Array) -> Array:
        def weight(w: Operand) -> Array:
            return _decoded(jax.tree.map(lambda a: a[group.expert], w), x)

        weights = list(jnp.split(weight(w), plane_splits, axis=column_axis))
        weights += [weight(w2)] if w2 else []

        def multiply_tile(tile: Tile, accumulator: Array) -> Array:
            tiles = [dequantize(jax.tree.map(tile.of, plane)) for plane in planes]
            parts = [
                _contract(f"mk,{w_layout}->mn", *pair) for pair in zip(tiles, weights, strict=True)
            ]
            new = parts[0] + parts[1] if x2 else jnp.concatenate(parts, 1)
            merged = jnp.where(tile.inside, new, tile.of(accumulator))
            return lax.dynamic_update_slice_in_dim(accumulator, merged, tile.start, 0)

        return group.fold_tiles(multiply_tile, accumulator)

    columns = w.shape[1 + column_axis] * (2 if w2 and not x2 else 1)
    zeros = jnp.zeros((rows, columns), jnp.float32)
    accumulator = fold_groups(groups, rows, experts, multiply_group, zeros)
    per_row = [
        spread(array, groups, rows, experts) if read.per_group else array
        for array, read in zip(inputs, fusion.inputs, strict=True)
    ]
    return apply(fusion, accumulator, per_row)


def unsorted_gemm(
    x: Array,
    w: Operand,
    expert_ids: Array,
    *,
    in_fp8: bool = False,
    w_layout: str = "nk",
    w2: Operand | None = None,
    fusion: Fusion,
    inputs: Sequence[Array] = (),
    config: Config,
) -> list[Array]:
    rows = jnp.repeat(x, len(expert_ids) // len(x), axis=0)
    block = w.format.block[w_layout.index("k")] if in_fp8 and w.format else None
    reads = zip(inputs, fusion.inputs, strict=True)
    return grouped_gemm(
        quantize(rows, (1, block)) if block else Operand(rows),
        w,
        Groups(jnp.ones_like(expert_ids), expert_ids, are_sizes=True),
        w_layout=w_layout,
        w2=w2,
        fusion=fusion,
        inputs=[pick(a, expert_ids) if read.per_group else a for a, read in reads],
        config=config,
    )


def grouped_wgrad(
    a: Operand,
    b: Operand,
    groups: Groups,
    *,
    experts: int,
    a_rows: Array | None = None,
    b_rows: Array | None = None,
    expert_shards: int = 1,
    out_dtype: np.dtype,
    config: Config,
) -> Array:
    def by_row(c: Operand, rows: Array | None) -> Array:
        values = lax.collapse(dequantize(c).mT, 0, 2).astype(jnp.bfloat16) if c.format else c.values
        return values if rows is None else pick(values, rows)

    left, right = by_row(a, a_rows), by_row(b, b_rows)
    # One expert's groups come in a run, so a single float32 total serves all experts.
    State = tuple[Array, Array, Array]

    def add_tile(tile: Tile, total: Array) -> Array:
        tiles = (jnp.where(tile.inside, tile.of(rows), 0) for rows in (left, right))
        return total + _contract("mp,mq->pq", *tiles)

    def add_group(group: Group, state: State) -> State:
        result, total, last_expert = state
        total = group.fold_tiles(add_tile, jnp.where(group.expert == last_expert, total, 0))
        rounded = total.astype(out_dtype)
        return (
            lax.dynamic_update_index_in_dim(result, rounded, group.expert, 0),
            total,
            group.expert,
        )

    shape = (left.shape[1], right.shape[1])
    start = (
        jnp.zeros((experts, *shape), out_dtype),
        jnp.zeros(shape, jnp.float32),
        jnp.int32(NO_EXPERT),
    )
    return fold_groups(groups, left.shape[0], experts, add_group, start)[0]


def _decoded(w: Operand, x: Operand) -> Array:
    """What w is worth. A weight-only GEMM rounds that to x's dtype, for the tensor cores."""
    return dequantize(w).astype(x.dtype) if w.format and not x.format else dequantize(w)


def _contract(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum in float32 arithmetic: a default float32 dot drops bits on GPU and TPU."""
    precision = "default" if a.dtype == b.dtype == jnp.bfloat16 else "highest"
    einsum = functools.partial(
        jnp.einsum, subscripts, precision=precision, preferred_element_type=jnp.float32
    )

    def widened(a: Array, b: Array) -> Array:
        return einsum(a.astype(jnp.float32), b.astype(jnp.float32))

    if a.dtype != b.dtype or a.dtype == jnp.float32:
        return widened(a, b)
    # XLA:CPU fails at run time on some layouts of a bfloat16 dot with a float32 result.
    return lax.platform_dependent(a, b, cpu=widened, default=einsum)
