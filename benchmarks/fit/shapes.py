"""The programs whose GEMMs the cost model is fitted to, and those that it is only tested on."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_gemm as jg
from benchmarks import cases, operands, suites
from jax_gemm._src.core.target import Target

RANDOM_PROGRAMS, HELD_OUT_PROGRAMS = 180, 54
RANDOM_WEIGHT_ONLY_PROGRAMS, HELD_OUT_WEIGHT_ONLY_PROGRAMS = 32, 16
# Hidden sizes and expert widths as models have them, and numbers of experts.
_HIDDEN = (1024, 1536, 2048, 2560, 2880, 3584, 4096, 5120, 6144, 7168, 8192)
_WIDTHS = (256, 512, 768, 1024, 1408, 1536, 2048, 2880, 3072, 4864, 8960, 11008, 18944)
_EXPERTS = (8, 16, 32, 64, 128, 256)
_MAX_FLOPS, _MAX_WEIGHTS = 6e11, 8e8


class Program(NamedTuple):
    """`role` is "benchmark" or "random" if the fit sees it, and "held out" if it does not."""

    role: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def programs(gpu: Target) -> Iterator[Program]:
    for case in cases.load():
        for contender in suites.contenders(case):
            is_ours = contender.name in (
                "ours",
                "bias-gelu",
                "swiglu",
                "ours-parts",
                "ours-pair",
                "ours-lora",
            )
            if is_ours and (gpu.has_fp8 or not contender.problem.cost.fp8):
                arguments = jax.eval_shape(contender.problem.inputs.build, operands.NOISE)
                yield Program("benchmark", contender.function, (arguments,))
    for number in range(RANDOM_PROGRAMS + HELD_OUT_PROGRAMS):
        draw = random.Random(number)
        role = "random" if number < RANDOM_PROGRAMS else "held out"
        # Hopper's timings also rank `mma`'s plans, for the GPUs that have none of their own.
        stands_in = role == "random" and gpu.capability == 90 and number % 7 == 0
        config = jg.Config(backend="mma") if stands_in else None
        kind = draw.choice([_dense, _dense, _dense, _grouped, _grouped, _layer])
        yield Program(role, *kind(draw, gpu.has_fp8 and draw.random() < 0.3, config))
    for number in range(RANDOM_WEIGHT_ONLY_PROGRAMS + HELD_OUT_WEIGHT_ONLY_PROGRAMS):
        draw = random.Random(f"weight-only {number}")
        role = "random" if number < RANDOM_WEIGHT_ONLY_PROGRAMS else "held out"
        stands_in = role == "random" and gpu.capability == 90 and number % 5 == 0
        yield Program(role, *_weight_only(draw, jg.Config(backend="mma") if stands_in else None))


def _weight_only(draw: random.Random, config: jg.Config | None) -> tuple[Any, Any]:
    format = draw.choice([*operands.PACKINGS, "fp8"])
    hidden, width = (draw.choice(sizes) // 128 * 128 for sizes in (_HIDDEN, _WIDTHS))

    def weight(*shape: int) -> Any:
        noise = jax.ShapeDtypeStruct(operands.NOISE.shape[1:], jnp.float32)
        return jax.eval_shape(lambda noise: operands.weights(noise, shape, format), noise)

    if draw.random() < 0.4:
        n, k = draw.sample([hidden, width], 2)
        m = _rows(draw, min(4096, _MAX_FLOPS / (2 * n * k)))
        return functools.partial(jg.gemm, config=config), (_array((m, k)), weight(n, k))
    width = min(width, 3072)
    experts = draw.choice([e for e in _EXPERTS if e * hidden * width <= _MAX_WEIGHTS])
    top_k = min(draw.choice([2, 4, 8]), experts // 4)
    tokens = _rows(draw, min(8192, _MAX_FLOPS / (4 * top_k * hidden * width)))

    def layer(x: Any, weights: Any, *frozen: Any) -> Any:
        def forward(x: Any, weights: Any) -> jax.Array:
            ids = jnp.zeros(weights.shape, jnp.int32)
            return jg.moe(x, frozen[0], frozen[1], ids, weights, fp8=False, config=config)

        return (_with_gradients(forward) if tokens >= 1024 else forward)(x, weights)

    frozen = weight(experts, 2 * width, hidden), weight(experts, hidden, width)
    return layer, (_array((tokens, hidden)), _array((tokens, top_k)), *frozen)


def _dense(draw: random.Random, fp8: bool, config: jg.Config | None) -> tuple[Any, Any]:
    n, k = draw.sample([draw.choice(_HIDDEN), draw.choice(_HIDDEN + _WIDTHS)], 2)
    batch: tuple[int, ...] = ()
    if draw.random() < 0.15:
        batch, n, k = (draw.choice([8, 32, 128]),), max(n // 8, 64), max(k // 8, 64)
    m = _rows(draw, min(16384, _MAX_FLOPS / (2 * n * k * max(batch, default=1))))
    gemm = functools.partial(jg.fp8_gemm if fp8 else jg.gemm, config=config)
    return _variant(draw, gemm, fp8, (*batch, m, k), (*batch, n, k))


def _grouped(draw: random.Random, fp8: bool, config: jg.Config | None) -> tuple[Any, Any]:
    n, k = draw.sample([draw.choice(_HIDDEN), draw.choice(_WIDTHS[:9])], 2)
    experts = draw.choice([count for count in _EXPERTS if count * n * k <= _MAX_WEIGHTS])
    m = _rows(draw, min(131072, _MAX_FLOPS / (2 * n * k)), low=8)

    def gemm(x: Any, w: Any, **keywords: Any) -> jax.Array:
        function = jg.grouped_fp8_gemm if fp8 else jg.grouped_gemm
        return function(x, w, jnp.zeros(experts + 1, jnp.int32), config=config, **keywords)

    return _variant(draw, gemm, fp8, (m, k), (experts, n, k))


def _layer(draw: random.Random, fp8: bool, config: jg.Config | None) -> tuple[Any, Any]:
    hidden, width = draw.choice(_HIDDEN[:8]), draw.choice(_WIDTHS[:7])
    experts = draw.choice([e for e in _EXPERTS if 2 * e * hidden * width <= _MAX_WEIGHTS])
    top_k = min(draw.choice([2, 4, 8]), experts // 4)
    trains = not fp8 and draw.random() < 0.5
    tokens = _rows(
        draw, min(16384, _MAX_FLOPS / (4 * top_k * hidden * width)), 512 if trains else 1
    )

    def layer(x: Any, w_gate_up: Any, w_down: Any, weights: Any) -> jax.Array:
        ids = jnp.zeros(weights.shape, jnp.int32)
        return jg.moe(x, w_gate_up, w_down, ids, weights, config=config)

    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    weights = (_array(shape, (128, 128) if fp8 else None) for shape in shapes)
    arguments = _array((tokens, hidden)), *weights, _array((tokens, top_k))
    return _with_gradients(layer) if trains else layer, arguments


def _variant(
    draw: random.Random, gemm: Any, fp8: bool, x_shape: tuple[int, ...], w_shape: tuple[int, ...]
) -> tuple[Any, Any]:
    """The GEMM with a random layout and epilogue, and perhaps its gradients."""
    residual = (*x_shape[:-1], w_shape[-2])
    keywords: Any = draw.choice(
        [
            *[{}] * 4,
            {"glu": jg.swiglu},
            {"epilogue": jax.nn.gelu},
            {"epilogue": lambda y: y + jnp.cumsum(jnp.ones(residual, jnp.bfloat16), 0)},
            {"out_dtype": jnp.float32},
        ]
    )
    if not fp8 and draw.random() < 0.25:
        keywords, w_shape = keywords | {"w_layout": "kn"}, (*w_shape[:-2], *w_shape[:-3:-1])
    gemm = functools.partial(gemm, **keywords)
    if not fp8 and x_shape[-2] >= 512 and draw.random() < 0.5:
        gemm = _with_gradients(gemm)
    return gemm, (_array(x_shape, (1, 128) if fp8 else None), _array(w_shape, fp8 and (128, 128)))


def _rows(draw: random.Random, high: float, low: int = 1) -> int:
    """Of any magnitude, and half of the time a power of two."""
    rows = int(low * (max(high, low) / low) ** draw.random() ** 0.75)
    return 1 << rows.bit_length() - 1 if draw.random() < 0.5 else rows


def _array(shape: tuple[int, ...], block: Any = None) -> Any:
    array = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return jax.eval_shape(lambda a: jg.quantize(a, block), array) if block else array


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(*arguments: Any) -> Any:
        y, pullback = jax.vjp(function, *arguments)
        return y, pullback(y)

    return step
