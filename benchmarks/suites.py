"""Who runs in each suite, and who is compared with whom."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_gemm as jg
from benchmarks import layers, operands, optional_peers, problems, torch_peers
from benchmarks.cases import Case, Dense, Grouped, Layer, Matrix
from benchmarks.contender import Contender
from benchmarks.operands import (
    BackwardOperands,
    FrozenOperands,
    GemmInputs,
    GemmOperands,
    GradientOperands,
    LayerInputs,
)

# lax.ragged_dot multiplies every row by every expert. Beyond this many pairs it takes too long.
_RAGGED_DOT_LIMIT = 65536

_ALL_TRAINED = ("x", "w_gate_up", "w_down", "router_weights")


def contenders(case: Case) -> list[Contender]:
    """All who can run `case`. The first is the library's default call, named "ours"."""
    if case.suite not in SUITES:
        raise ValueError(f"unknown suite {case.suite!r}; there are {', '.join(SUITES)}")
    shapes, entrants = SUITES[case.suite]
    if not isinstance(case.shape, shapes):
        raise ValueError(f"suite {case.suite!r} cannot run {case.name!r}, a {case.shape}")
    formats = _FORMATS.get(case.suite, [None])
    if case.format not in formats:
        wanted = f"a format of {formats}" if case.suite in _FORMATS else "no format"
        raise ValueError(f"suite {case.suite!r} takes {wanted}; {case.name!r} has {case.format!r}")
    return entrants(case.shape, case.format) if case.format else entrants(case.shape)


def _dense(shape: Dense) -> list[Contender]:
    problem = problems.Gemm(GemmInputs(shape))
    peers = [
        Contender("xla", problem, _einsum),
        Contender("cublas", problem, torch_peers.cublas, "graph"),
        *optional_peers.deepgemm(problem),
    ]
    return [_our_gemm("ours", problem, versus=(_names(peers),)), *peers, _our_kn_gemm(shape)]


def _dense_gradient(shape: Dense) -> list[Contender]:
    problem = problems.Backward(operands.BackwardInputs(shape))

    def gradients(gemm: Callable[..., Array], o: BackwardOperands, **keywords: Any) -> Any:
        return jax.vjp(functools.partial(gemm, **keywords), o.x, o.w)[1](o.dy)

    einsum = functools.partial(jnp.einsum, "...mk,...nk->...mn")
    return [
        Contender("ours", problem, functools.partial(gradients, jg.gemm), versus=(("xla",),)),
        Contender("xla", problem, functools.partial(gradients, einsum)),
    ]


def _grouped(shape: Grouped) -> list[Contender]:
    problem = problems.Gemm(GemmInputs(shape))
    kn = _our_kn_gemm(shape)
    ragged_dot = Contender(
        "ragged_dot", kn.problem, lambda o: jax.lax.ragged_dot(o.x, o.w, o.group_sizes)
    )
    cutlass = Contender("cutlass", problem, torch_peers.cutlass, "graph")
    peers = [cutlass, *optional_peers.deepgemm(problem)]
    return [
        _our_gemm("ours", problem, versus=(_names(peers), ("ragged_dot",))),
        *peers,
        *_if_small(shape, ragged_dot),
        kn,
    ]


def _weight_gradient(shape: Grouped) -> list[Contender]:
    problem = problems.WeightGradient(operands.GradientInputs(shape))

    def ours(o: GradientOperands, config: jg.Config | None = None) -> Array:
        def forward(w: Array) -> Array:
            return jg.grouped_gemm(o.x, w, group_sizes=o.group_sizes, config=config)

        (dw,) = jax.linear_transpose(forward, problem.result_like(o))(o.dy)
        return dw

    return [
        Contender("ours", problem, ours, versus=(("cutlass",),)),
        Contender("cutlass", problem, torch_peers.cutlass_weight_gradient, "graph"),
    ]


def _fp8(shape: Dense) -> list[Contender]:
    problem = problems.Gemm(GemmInputs(shape, w_format="fp8", fp8_x=True))
    peers = [
        Contender("cublas-blockwise", problem, torch_peers.cublas_blockwise, "graph"),
        *optional_peers.deepgemm(problem),
        *optional_peers.humming(problem),
    ]
    return [
        _our_gemm("ours", problem, versus=(_names(peers), ("xla-dequant",))),
        *peers,
        Contender("xla-dequant", problem, _einsum),
        _our_quantizing_gemm(shape),
    ]


def _fp8_grouped(shape: Grouped) -> list[Contender]:
    problem = problems.Gemm(GemmInputs(shape, w_format="fp8", fp8_x=True))
    peers = [*optional_peers.deepgemm(problem), *optional_peers.humming(problem)]
    return [
        _our_gemm("ours", problem, versus=(_names(peers), ("ours-bf16",))),
        *peers,
        _our_gemm("ours-bf16", problems.Gemm(GemmInputs(shape))),
        _our_quantizing_gemm(shape),
    ]


def _fp8_training(shape: Dense | Grouped | Layer) -> list[Contender]:
    def entrant(name: str, fp8: bool, **roles: Any) -> Contender:
        if isinstance(shape, Layer):
            step = layers.with_gradients(functools.partial(layers.whole, fp8=fp8), _ALL_TRAINED)
            layer = problems.MoE(LayerInputs(shape), _ALL_TRAINED, fp8)
            return Contender(name, layer, step, **roles)
        problem = problems.TrainingStep(operands.BackwardInputs(shape), fp8)
        return Contender(name, problem, functools.partial(_training_step, fp8), **roles)

    return [entrant("ours", fp8=True, versus=(("ours-bf16",),)), entrant("ours-bf16", fp8=False)]


def _epilogue(shape: Dense | Grouped) -> list[Contender]:
    identity = problems.Gemm(GemmInputs(shape))

    def unfused(problem: problems.Gemm, o: GemmOperands) -> Array:
        return problem.activate(_gemm(identity, o), o.bias).astype(jnp.bfloat16)

    entrants = [_our_gemm("ours", identity)]
    for name in ("bias-gelu", "swiglu"):
        problem = problems.Gemm(identity.inputs, name)
        entrants += [
            _our_gemm(name, problem, versus=(("ours",), (f"{name}-unfused",))),
            Contender(f"{name}-unfused", problem, functools.partial(unfused, problem)),
        ]
    return entrants


def _quantize(shape: Matrix) -> list[Contender]:
    problem = problems.Quantize(operands.MatrixInputs(shape))
    block = operands.ACTIVATION_BLOCK
    return [
        # It takes a config as the rest of ours do, but has nothing to tune.
        Contender(
            "ours", problem, lambda a, config=None: jg.quantize(a, block), versus=(("xla",),)
        ),
        Contender("xla", problem, lambda a: operands.quantized(a, block)),
    ]


def _glu_gradient(shape: Grouped) -> list[Contender]:
    problem = problems.GatedStep(GemmInputs(shape))

    def step(o: GemmOperands, config: jg.Config | None = None, *, fused: bool = True) -> Any:
        def forward(x: Array, w: Array) -> Array:
            glu = jg.swiglu if fused else None
            y = jg.grouped_gemm(x, w, group_sizes=o.group_sizes, glu=glu, config=config)
            return y if fused else problems.swiglu(y).astype(y.dtype)

        y, pull_back = jax.vjp(forward, o.x, o.w)
        return y, *pull_back(y)

    return [
        Contender("ours", problem, step, versus=(("swiglu-unfused",),)),
        Contender("swiglu-unfused", problem, functools.partial(step, fused=False)),
    ]


def _moe(shape: Layer, trained: tuple[str, ...] = ()) -> list[Contender]:
    def entrant(name: str, layer: Any, inputs: LayerInputs, **roles: Any) -> Contender:
        function = layers.with_gradients(layer, trained) if trained else layer
        return Contender(name, problems.MoE(inputs, trained), function, **roles)

    joined = LayerInputs(shape)
    versus = ("torch-compile", "sonicmoe"), ("ragged_dot",)
    ours = entrant("ours", layers.whole, joined, versus=versus)
    compiled = torch_peers.compiled_training_step if trained else torch_peers.compiled_layer
    ragged_dot = entrant("ragged_dot", layers.on_ragged_dot, LayerInputs(shape, w_layout="kn"))
    return [
        ours,
        Contender("torch-compile", ours.problem, compiled, "launches"),
        optional_peers.sonicmoe(problems.MoE(joined, trained)),
        *_if_small(shape, ragged_dot),
        entrant("ours-parts", layers.from_parts, joined, versus=(("ours",),)),
        entrant("ours-pair", layers.whole, LayerInputs(shape, is_pair=True), versus=(("ours",),)),
    ]


def _moe_shard(shape: Layer) -> list[Contender]:
    """Beside a layer with as many rows of its own, and no others."""
    local = dataclasses.replace(shape, tokens=shape.tokens // shape.devices, devices=1)
    step, entrants = layers.with_gradients(layers.whole, _ALL_TRAINED), []
    for name, function, trained in (("ours", layers.whole, ()), ("ours-train", step, _ALL_TRAINED)):
        problem, alone = (problems.MoE(LayerInputs(own), trained) for own in (shape, local))
        entrants += [
            Contender(name, problem, function, versus=((f"{name}-local",),)),
            Contender(f"{name}-local", alone, function),
        ]
    return entrants


def _moe_lora(shape: Layer) -> list[Contender]:
    frozen = problems.MoE(LayerInputs(shape), ("x", "router_weights"))
    lora = problems.MoE(LayerInputs(shape, lora_rank=16), (*frozen.trained, "adapters"))
    step = layers.with_gradients(layers.with_lora, lora.trained)
    return [
        Contender("ours", frozen, layers.with_gradients(layers.whole, frozen.trained)),
        Contender("ours-lora", lora, step, versus=(("ours",),)),
    ]


def _moe_fp8(shape: Layer) -> list[Contender]:
    problem = problems.MoE(LayerInputs(shape, w_format="fp8"))
    peers = optional_peers.humming(problem)
    return [
        Contender("ours", problem, layers.whole, versus=(_names(peers), ("ours-bf16",))),
        *peers,
        Contender("ours-bf16", problems.MoE(LayerInputs(shape)), layers.whole),
    ]


def _w4(shape: Dense | Grouped, w_format: str) -> list[Contender]:
    problem = problems.Gemm(GemmInputs(shape, w_format=w_format))
    peers = optional_peers.humming(problem)
    return [
        _our_gemm("ours", problem, versus=(_names(peers), ("ours-bf16",))),
        *peers,
        _our_gemm("ours-bf16", problems.Gemm(GemmInputs(shape)), optional=True),
    ]


def _w4_moe(shape: Layer, w_format: str) -> list[Contender]:
    problem = problems.MoE(LayerInputs(shape, w_format=w_format))
    peers = optional_peers.humming(problem)
    return [
        Contender("ours", problem, layers.whole, versus=(_names(peers), ("ours-bf16",))),
        *peers,
        Contender("ours-bf16", problems.MoE(LayerInputs(shape)), layers.whole, optional=True),
    ]


def _w4_input_gradient(shape: Grouped, w_format: str) -> list[Contender]:
    problem = problems.InputGradient(operands.FrozenInputs(shape, w_format))
    return [
        Contender("ours", problem, _input_gradient, versus=(("ours-bf16",),)),
        Contender(
            "ours-bf16", problems.InputGradient(operands.FrozenInputs(shape)), _input_gradient
        ),
    ]


# Each suite's shapes, and the function from one of them (and any format) to its contenders.
SUITES: dict[str, tuple[Any, Callable[..., list[Contender]]]] = {
    "decode": (Dense, _dense),
    "dense": (Dense, _dense),
    "dense-grad": (Dense, _dense_gradient),
    "grouped": (Grouped, _grouped),
    "grouped-decode": (Grouped, _grouped),
    "grouped-wgrad": (Grouped, _weight_gradient),
    "fp8": (Dense, _fp8),
    "fp8-grouped": (Grouped, _fp8_grouped),
    "fp8-train": (Dense | Grouped | Layer, _fp8_training),
    "epilogue": (Dense | Grouped, _epilogue),
    "glu-grad": (Grouped, _glu_gradient),
    "quantize": (Matrix, _quantize),
    "moe": (Layer, _moe),
    "moe-train": (Layer, functools.partial(_moe, trained=_ALL_TRAINED)),
    "moe-shard": (Layer, _moe_shard),
    "moe-lora": (Layer, _moe_lora),
    "moe-fp8": (Layer, _moe_fp8),
    "w4": (Dense, _w4),
    "w4-grouped": (Grouped, _w4),
    "w4-moe": (Layer, _w4_moe),
    "w4-dgrad": (Grouped, _w4_input_gradient),
}

# The formats of the suites whose cases name one.
_FORMATS: dict[str, list[str | None]] = {
    **{suite: [*operands.PACKINGS] for suite in ("w4", "w4-grouped", "w4-moe")},
    "w4-dgrad": [*operands.PACKINGS, "fp8"],
}


def _our_gemm(name: str, problem: problems.Gemm, **roles: Any) -> Contender:
    return Contender(name, problem, functools.partial(_gemm, problem), **roles)


def _our_kn_gemm(shape: Dense | Grouped) -> Contender:
    problem = problems.Gemm(GemmInputs(shape, w_layout="kn"))
    return _our_gemm("ours-kn", problem, versus=(("ours",),), optional=True)


def _our_quantizing_gemm(shape: Dense | Grouped) -> Contender:
    problem = problems.Gemm(GemmInputs(shape, w_format="fp8"))
    return _our_gemm("ours-bf16-x", problem, versus=(("ours",),), optional=True)


def _names(peers: list[Contender]) -> tuple[str, ...]:
    return tuple(peer.name for peer in peers)


def _if_small(shape: Grouped | Layer, ragged_dot: Contender) -> list[Contender]:
    return [ragged_dot] if shape.m * shape.experts <= _RAGGED_DOT_LIMIT else []


def _gemm(problem: problems.Gemm, o: GemmOperands, config: jg.Config | None = None) -> Array:
    keywords: dict[str, Any] = {"config": config}
    if problem.activation == "bias-gelu":
        keywords.update(bias=o.bias, epilogue=jax.nn.gelu)
    elif problem.activation == "swiglu":
        keywords.update(glu=jg.swiglu)
    if o.group_sizes is not None:
        keywords.update(group_sizes=o.group_sizes)
    if problem.inputs.w_format == "fp8":
        fp8_gemm = jg.fp8_gemm if o.group_sizes is None else jg.grouped_fp8_gemm
        return fp8_gemm(o.x, o.w, **keywords)
    gemm = jg.gemm if o.group_sizes is None else jg.grouped_gemm
    return gemm(o.x, o.w, w_layout=problem.inputs.w_layout, **keywords)


def _training_step(fp8: bool, o: BackwardOperands, **keywords: Any) -> tuple[Array, ...]:
    gemm: Callable[..., Array] = jg.fp8_gemm if fp8 else jg.gemm
    if o.group_sizes is not None:
        gemm = jg.grouped_fp8_gemm if fp8 else jg.grouped_gemm
        keywords.update(group_sizes=o.group_sizes)
    if fp8:
        keywords.update(fp8_gradients=True)
    y, pull_back = jax.vjp(functools.partial(gemm, **keywords), o.x, o.w)
    return y, *pull_back(o.dy)


def _input_gradient(o: FrozenOperands, config: jg.Config | None = None) -> Array:
    def forward(x: Array) -> Array:
        return jg.grouped_gemm(x, o.w, group_sizes=o.group_sizes, config=config)

    x = jax.ShapeDtypeStruct((len(o.dy), o.w.shape[-1]), o.dy.dtype)
    (dx,) = jax.linear_transpose(forward, x)(o.dy)
    return dx


def _einsum(o: GemmOperands) -> Array:
    x, w = (operands.dequantized(a, jnp.bfloat16) for a in (o.x, o.w))
    return jnp.einsum("...mk,...nk->...mn", x, w)
