"""`moe`: its arguments, checked and handed to the layer's primitive."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.api import checks, group_checks
from jax_gemm._src.api.gemms import swiglu
from jax_gemm._src.api.quantized_matrix import QuantizedMatrix
from jax_gemm._src.api.weights import (
    Weight,
    as_weight,
    check_fp8_gradients,
    fp8_block,
    multiplies_in_fp8,
)
from jax_gemm._src.core import shardings, symbolic
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.fallback import describe_array
from jax_gemm._src.core.formats import Fp8Block
from jax_gemm._src.core.operands import Operand
from jax_gemm._src.epilogue import Split, Unfusable, split
from jax_gemm._src.epilogue.fusing import Epilogue, Glu
from jax_gemm._src.moe import fusions, unfused
from jax_gemm._src.moe.exchange import EXCHANGES, expert_parallel
from jax_gemm._src.moe.forward import Experts, MoeOperands
from jax_gemm._src.moe.layer import Moe
from jax_gemm._src.ops.operation import with_rank
from jax_gemm._src.ops.partition import partitioned
from jax_gemm._src.ops.rules import bind


def moe(
    x: ArrayLike,
    w_gate_up: Weight | tuple[Weight, Weight],
    w_down: Weight,
    expert_ids: ArrayLike,
    router_weights: ArrayLike,
    *,
    glu: Glu | None = None,
    activation: Epilogue | None = None,
    gate_up_bias: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    down_bias: ArrayLike | None = None,
    w_layout: str = "nk",
    out_dtype: DTypeLike | None = None,
    fp8: bool | None = None,
    expert_axis: str | None = None,
    exchange: str = "all_gather",
    config: Config | None = None,
) -> Array:
    """`Σ_j router_weights[j] · down_e(glu(gate_e(x), up_e(x)))`, where e is `expert_ids[j]`.

    Routing happens on the device, and no token is dropped. Reverse-mode gradients reach x, the
    router weights, the biases, unquantised weights and whatever the activation captures.

    Args:
        x: `[..., H]`. Kernels take bfloat16 and float16.
        w_gate_up: `[E, 2I, H]`, the gate first; or a pair `(w_gate, w_up)`, each `[E, I, H]`; or
            with `activation`, `[E, I, H]`. It may be a `PackedWeight` or a `BlockScaled`.
        w_down: `[E, H, I]`, likewise.
        expert_ids: `[..., top_k]`. Repeated ids add, and an id outside `[0, E)` adds zero whatever
            its router weight.
        router_weights: `[..., top_k]`, applied and summed in float32.
        glu: an elementwise function of the gate and the up projection; by default `swiglu`. It may
            capture scalars and `[I]` vectors.
        activation: in place of `glu`, a function of the up projection, for experts with no gate.
        gate_up_bias: `[E, 2I]`, or a pair of `[E, I]`; with `activation`, `[E, I]`.
        down_bias: `[E, H]`.
        w_layout: "kn" if the last two axes of the weights are swapped. Not if they are quantised.
        out_dtype: bfloat16, float16 or float32; by default x's dtype.
        fp8: by default, a `BlockScaled` that `fp8_gemm` takes runs its forward GEMM in FP8, and any
            other quantised weight is weight-only. With False, every one is weight-only. With True,
            every GEMM of both passes is in FP8, and unquantised weights are quantised inside.
        expert_axis: a manual axis of `jax.shard_map`, whose D devices share out the experts. Each
            passes its own tokens, its own E / D experts (device d's start at d * E / D) and global
            ids, and gets its own tokens' results.
        exchange: with `expert_axis`, "all_gather" sends every token to every device, and
            "all_to_all" sends a token once to each device that has one of its experts.
        config: choices to force on the planner. Its tuning fields go to both forward GEMMs.

    Returns:
        `[..., H]`.

    Example:
        >>> router_weights, expert_ids = jax.lax.top_k(jax.nn.softmax(logits), 8)
        >>> y = jg.moe(x, w_gate_up, w_down, expert_ids, router_weights)
    """
    w_layout, config = checks.w_layout(w_layout), checks.config(config)
    x, expert_ids, router_weights = _checked_tokens(x, expert_ids, router_weights)
    _check_exchange(exchange, expert_axis)
    if expert_axis is not None:
        _check_expert_axis(expert_axis, x=x, expert_ids=expert_ids, router_weights=router_weights)
    if glu is not None and activation is not None:
        raise ValueError("give glu for gated experts, or activation for ungated ones, but not both")
    gated = activation is None
    gate_up = _checked_gate_up(w_gate_up, w_layout, gated)
    down = as_weight("w_down", w_down, w_layout)
    gate_up_block, down_block = _fp8_blocks(fp8, w_gate_up=gate_up[0], w_down=down)
    is_joined = gated and len(gate_up) == 1
    count, width = _checked_sizes(x.shape[-1], gate_up[0].shape, down.shape, w_layout, is_joined)
    biases = _checked_gate_up_bias(gate_up_bias, count, width, gated)
    if down_bias is not None:
        down_bias = checks.bias("down_bias", down_bias, (count, x.shape[-1]))

    name, given = ("glu", swiglu if glu is None else glu) if gated else ("activation", activation)
    function = checks.function(name, given)
    outcome = _split_activation(name, function, width, gated)
    program, captures = outcome if isinstance(outcome, Split) else (None, ())
    shards = 1 if expert_axis is None else jax.lax.axis_size(expert_axis)
    experts = Experts(
        program, gated, w_layout, gate_up_block, down_block, bool(fp8), config, shards
    )
    dtype = checks.out_dtype(out_dtype, x.dtype)
    operands = MoeOperands(
        x, gate_up, down, biases, down_bias, expert_ids, router_weights, captures
    )
    slow = None
    if isinstance(outcome, Unfusable):
        slow = functools.partial(unfused.layer, experts, function, outcome.reason)
    layer = functools.partial(_layer, experts, slow)
    if expert_axis is None:
        return layer(operands, dtype)
    return expert_parallel(
        layer, operands, dtype, axis=expert_axis, exchange=exchange, config=config
    )


def _layer(
    experts: Experts, slow: Callable[..., Array] | None, operands: MoeOperands, dtype: np.dtype
) -> Array:
    """The layer's primitive, or `slow` if the activation cannot fuse."""
    layer, rank = Moe(experts=experts, dtype=dtype, config=experts.config), operands.x.ndim
    # All but the last of the tokens' leading axes are batch axes, which the rest are shared along.
    batch_rank, (leaves, tree) = max(rank - 2, 0), jax.tree.flatten(operands)
    ranks = (batch_rank + len(axes) for axes in layer.leaf_axes(operands))
    weights = {name: getattr(operands, name) for name in layer.weights}
    operands = jax.tree.unflatten(tree, map(with_rank, leaves, ranks))._replace(**weights)
    if slow:
        [y] = partitioned(functools.partial(Moe.apply, layer=slow), layer, operands)
    else:
        [y] = bind(layer, operands)
    return y if rank > 1 else y[0]


def _check_exchange(exchange: Any, expert_axis: Any) -> None:
    if not isinstance(exchange, str) or exchange not in EXCHANGES:
        raise ValueError(f'exchange must be "all_gather" or "all_to_all", got {exchange!r}')
    if expert_axis is None and exchange != "all_gather":
        raise ValueError(
            f'exchange="{exchange}" needs expert_axis, the axis of jax.shard_map that the experts '
            "are sharded over, got None"
        )


def _check_expert_axis(axis: Any, **per_token: Array) -> None:
    if isinstance(axis, tuple | list | jax.sharding.PartitionSpec):
        raise TypeError(f"expert_axis must be the name of one mesh axis, got {axis!r}")
    if axis not in (manual := jax.sharding.get_abstract_mesh().manual_axes):
        here = f"the manual axes here are {manual}" if manual else "there is none here"
        raise ValueError(
            f"expert_axis must name a manual axis of an enclosing jax.shard_map, got {axis!r}, and "
            f"{here}. Call moe inside a shard_map over that axis."
        )
    for name, a in per_token.items():
        if entry := next(filter(None, shardings.spec_of(a)), None):
            raise ValueError(
                f"with expert_axis, {name} must hold one device's tokens, but it is sharded over "
                f"the explicit mesh axis {entry!r}. Add that axis to the shard_map's axis_names."
            )


def _checked_tokens(x: Any, expert_ids: Any, router_weights: Any) -> tuple[Array, Array, Array]:
    if isinstance(x, QuantizedMatrix):
        raise TypeError(
            f"x must be an unquantised array, got a {type(x).__name__}: an FP8 GEMM quantises it"
        )
    x = checks.float_array("x", x)
    ids = group_checks.to_int32(group_checks.integers("expert_ids", expert_ids))
    weights = checks.any_float_array("router_weights", router_weights)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., H], got a scalar")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"expert_ids must have shape [..., top_k] with the leading axes of x {x.shape}, "
            f"got {ids.shape}"
        )
    if weights.shape != ids.shape:
        raise ValueError(
            f"router_weights must have the shape of expert_ids, {ids.shape}, got {weights.shape}"
        )
    symbolic.require_static("moe's number of tokens", "x", x.shape, slice(-1))
    symbolic.require_static("top_k", "expert_ids", ids.shape, slice(None))
    return x, ids, weights.astype(jnp.float32)


def _fp8_blocks(fp8: Any, **weights: Operand) -> list[Fp8Block | None]:
    """The `Gemm.block` of each weight's GEMM."""
    if fp8 is not None and not isinstance(fp8, bool):
        raise TypeError(f"fp8 must be None, False or True, got {fp8!r}")
    blocks = []
    for name, w in weights.items():
        if fp8:
            check_fp8_gradients(name, w, "fp8")
        in_fp8 = multiplies_in_fp8(w) if fp8 is None else fp8
        blocks.append(fp8_block(name, w, "moe with fp8=False") if in_fp8 else None)
    return blocks


def _checked_gate_up(w: Any, w_layout: str, gated: bool) -> tuple[Operand, ...]:
    weights = tuple(as_weight(*half, w_layout) for half in _halves("w_gate_up", w, gated))
    types = list(map(describe_array, weights))
    if len(set(types)) > 1:
        raise ValueError(
            f"the gate and up in w_gate_up must have one shape and dtype or format, got {types[0]} "
            f"and {types[1]}"
        )
    if len({half.format for half in weights}) > 1:
        dtypes = " and ".join(str(half.scales.dtype) for half in weights)
        raise TypeError(f"the gate and up in w_gate_up must have scales of one dtype, got {dtypes}")
    return weights


def _checked_gate_up_bias(bias: Any, experts: int, width: int, gated: bool) -> tuple[Array, ...]:
    if bias is None:
        return ()
    named = _halves("gate_up_bias", bias, gated)
    biases = [checks.bias(*half, (experts, (1 + gated) * width // len(named))) for half in named]
    return tuple(a.astype(jnp.result_type(*biases)) for a in biases)


def _halves(name: str, value: Any, gated: bool) -> list[tuple[str, Any]]:
    """The one array, or the two of a pair, each with its name."""
    if not isinstance(value, tuple | list):
        return [(name, value)]
    if not gated:
        raise TypeError(f"{name} must be one array, since experts with an activation have no gate")
    if len(value) != 2:
        raise TypeError(f"{name} must be an array or a pair (gate, up), got {len(value)} items")
    return [(f"{name}[{index}]", half) for index, half in enumerate(value)]


def _checked_sizes(
    hidden: int, gate_up: tuple[int, ...], down: tuple[int, ...], w_layout: str, is_joined: bool
) -> tuple[int, int]:
    """E and I, where `gate_up` is the shape of a joined weight, of a half or of an ungated one."""

    def stored(experts: Any, n: Any, k: Any) -> tuple[Any, ...]:
        return (experts, n, k) if w_layout == "nk" else (experts, k, n)

    def described(n: str, k: str) -> str:
        return f"[{', '.join(stored('E', n, k))}]"

    if len(gate_up) != 3 or stored(*gate_up)[2] != hidden:
        hint = f' For weights stored the other way round, pass w_layout="{w_layout[::-1]}".'
        raise ValueError(
            f"w_gate_up must have shape {described('2I' if is_joined else 'I', 'H')} with x's "
            f"H={hidden}, got {gate_up}."
            + (hint if len(gate_up) == 3 and hidden in gate_up[1:] else "")
        )
    symbolic.require_static("the number of experts", "w_gate_up", gate_up)
    experts, columns, _ = stored(*gate_up)
    width = columns // 2 if is_joined else columns
    is_ungated = is_joined and down == stored(experts, hidden, columns) and columns > 0
    hint = ". For experts with no gate, pass activation=." if is_ungated else ""
    if is_joined and columns % 2:
        raise ValueError(
            f"w_gate_up holds the gate and then the up projection, so its 2I must be even, got "
            f"{columns}{hint}"
        )
    if down != (expected := stored(experts, hidden, width)):
        raise ValueError(
            f"w_down must have shape {described('H', 'I')} = {expected} to match w_gate_up "
            f"{gate_up}, got {down}{hint}"
        )
    return experts, width


def _split_activation(
    name: str, function: Callable[..., Array], width: int, gated: bool
) -> Split | Unfusable:
    # Rows are sorted by expert, so nothing that it captures may vary along them: it is shown one.
    row = jax.ShapeDtypeStruct((1, width), jnp.float32)
    rows = [row] * (1 + gated)
    outcome = split(function, *rows, name=name)
    if isinstance(outcome, Split):
        if (count := len(outcome.inputs)) <= fusions.MAX_CAPTURES:
            return outcome
        return Unfusable(f"{name} captures {count} arrays, and the limit is {fusions.MAX_CAPTURES}")
    traced = jax.make_jaxpr(function)(*rows)
    if (shape := traced.out_avals[0].shape) != row.shape:
        raise ValueError(
            f"{name} must keep the shape of its arguments, but turns {row.shape} into {shape}. It "
            f"may capture scalars and [I={width}] vectors, but nothing that varies by token or by "
            "expert, such as a [T, I] or an [E, I] array. An expert's term on the gate or up can "
            "go in gate_up_bias, and its scale on the result in w_down. For anything else, build "
            "the layer from route, grouped_gemm and combine: there a glu may capture an array with "
            "a row for each routed pair."
        )
    # It will run inside a shard_map, which cannot close over arrays on an explicit mesh.
    if any(jax.typeof(capture).sharding.mesh.explicit_axes for capture in traced.consts):
        raise ValueError(
            f"{outcome.reason}, and on an explicit mesh a function that cannot fuse cannot capture "
            "arrays. Keep only elementwise work in it, or call moe under jax.shard_map."
        )
    return outcome
