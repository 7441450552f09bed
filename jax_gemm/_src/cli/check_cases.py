"""The calls that are checked, each with its answer in float64 NumPy.

Sizes leave a partial tile on every axis. `rows` sets how many tiles each CTA gets.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg

# The documented bounds on the relative error.
_BFLOAT16, _FLOAT16, _GRADIENT, _LAYER = 3e-3, 5e-4, 6e-3, 1e-2
_WEIGHT_ONLY, _FP8_GRADIENT = 4e-3, 6e-2

_N, _K, _PACKED_K = 2120, 592, 640
_EXPERTS = 3
_IDS = np.array([2, 1, -1, 0, 2, 1], np.int32)


class Case(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    expected: Any  # a tree like the function's result
    bound: float


def gemm(rows: int, config: jg.Config) -> Case:
    x, w = _normal(rows, _K), _normal(_N, _K)
    return Case(functools.partial(jg.gemm, config=config), (x, w), _wide(x) @ _wide(w).T, _BFLOAT16)


def gemm_in_cluster(cluster: tuple[int, int], rows: int, config: jg.Config) -> Case:
    return gemm(rows, dataclasses.replace(config, cluster=cluster, swap_ab=False))


def gemm_batched(rows: int, config: jg.Config) -> Case:
    x, w = _normal(3, rows // 8, _K, dtype=np.float16), _normal(3, _K, _N, dtype=np.float16)
    function = functools.partial(jg.gemm, w_layout="kn", config=config)
    return Case(function, (x, w), _wide(x) @ _wide(w), _FLOAT16)


def gemm_fused(rows: int, config: jg.Config) -> Case:
    def function(x: Any, w: Any, bias: Any, residual: Any) -> Any:
        return jg.gemm(
            x, w, bias=bias, glu=jg.swiglu, epilogue=lambda y: y + residual, config=config
        )

    x, w, bias, residual = _normal(rows, _K), _weight(_N, _K), _normal(_N), _normal(rows, _N // 2)
    expected = _swiglu(_wide(x) @ _wide(w).T + _wide(bias)) + _wide(residual)
    return Case(function, (x, w, bias, residual), expected, _BFLOAT16)


def gemm_gradients(rows: int, config: jg.Config) -> Case:
    x, w, dy = _normal(rows, _K), _normal(_N, _K), _normal(rows, _N)
    expected = _wide(dy) @ _wide(w), _wide(dy).T @ _wide(x)
    function = _gradients(functools.partial(jg.gemm, config=config))
    return Case(function, (dy, x, w), expected, _GRADIENT)


def grouped_gemm(rows: int, config: jg.Config) -> Case:
    x, w = _normal(rows, _K), _normal(_EXPERTS, _N, _K)
    return Case(_routed(jg.grouped_gemm, rows, config), (x, w), _by_group(x, w), _BFLOAT16)


def grouped_gemm_planes(rows: int, config: jg.Config) -> Case:
    x, w, splits = _normal(3, rows, 16), _normal(_EXPERTS, _N, 16), (1024, 1540)
    planes = zip(x, np.split(w, splits, axis=1), strict=True)
    expected = np.concatenate([_by_group(*plane) for plane in planes], axis=1)
    function = _routed(functools.partial(jg.grouped_gemm, plane_splits=splits), rows, config)
    return Case(function, (x, w), expected, _BFLOAT16)


def grouped_gemm_gradients(rows: int, config: jg.Config) -> Case:
    x, w, dy = _normal(rows, _K), _normal(_EXPERTS, _N, _K), _normal(rows, _N)
    dw = np.zeros(w.shape)
    for group, expert in _groups(rows):
        dw[expert] += _wide(dy[group]).T @ _wide(x[group])
    function = _gradients(_routed(jg.grouped_gemm, rows, config))
    return Case(function, (dy, x, w), (_by_group(dy, w.swapaxes(1, 2)), dw), _GRADIENT)


def fp8_gemm(block: int, rows: int, config: jg.Config) -> Case:
    x, w = _block_scaled((rows, _K), (1, block)), _block_scaled((_N, _K), (block, block))
    function = functools.partial(jg.fp8_gemm, config=config)
    return Case(function, (x, w), _wide(x) @ _wide(w).T, _BFLOAT16)


def grouped_fp8_gemm(rows: int, config: jg.Config) -> Case:
    x, w = _block_scaled((rows, _K), (1, 128)), _block_scaled((_EXPERTS, _N, _K), (128, 128))
    return Case(_routed(jg.grouped_fp8_gemm, rows, config), (x, w), _by_group(x, w), _BFLOAT16)


def grouped_fp8_gemm_gradients(rows: int, config: jg.Config) -> Case:
    in_fp8 = functools.partial(jg.grouped_fp8_gemm, fp8_gradients=True)
    function = _gradients(_routed(in_fp8, rows, config))
    return grouped_gemm_gradients(rows, config)._replace(function=function, bound=_FP8_GRADIENT)


def weight_only(format: str, rows: int, config: jg.Config) -> Case:
    """A grouped GEMM that decodes its weight, and x's gradient."""
    w: Any = _block_scaled((_EXPERTS, _N, _PACKED_K), (128, 128))
    if format != "e4m3":
        w = jg.quantize_weight(_weight(*w.shape), format, zeros=format == "int4")
    x, dy, worth = _normal(rows, _PACKED_K), _normal(rows, _N), _wide(w.dequantize())

    def function(dy: Any, x: Any, w: Any) -> Any:
        y, pullback = jax.vjp(lambda x: _routed(jg.grouped_gemm, rows, config)(x, w), x)
        return y, *pullback(dy)

    expected = _by_group(x, worth), _by_group(dy, worth.swapaxes(1, 2))
    return Case(function, (dy, x, w), expected, _WEIGHT_ONLY)


def moe(layer: Callable[..., Any], rows: int, config: jg.Config) -> Case:
    """The value of `layer`, which is called as `jg.moe` is, and its gradients in x and weights."""
    tokens, width = rows // 4, 264
    ids, router = _choices(tokens)
    x, dy = _normal(tokens, _K), _normal(tokens, _K, seed=1)
    w_in, w_out = _weight(_EXPERTS, 2 * width, _K), _weight(_EXPERTS, _K, width)

    def function(dy: Any, *arrays: Any) -> Any:
        y, pullback = jax.vjp(lambda *own: layer(*own, ids, router, config=config), *arrays)
        return y, *pullback(dy)

    y, dx, dw_in, dw_out = (np.zeros(a.shape) for a in (x, x, w_in, w_out))
    for expert in range(_EXPERTS):
        share = (router * (ids == expert)).sum(axis=1, keepdims=True)
        before = _wide(x) @ _wide(w_in[expert]).T
        y += share * (_swiglu(before) @ _wide(w_out[expert]).T)
        dw_out[expert] = (share * _wide(dy)).T @ _swiglu(before)
        d_before = _swiglu_gradient(before, share * _wide(dy) @ _wide(w_out[expert]))
        dw_in[expert] = d_before.T @ _wide(x)
        dx += d_before @ _wide(w_in[expert])
    return Case(function, (dy, x, w_in, w_out), (y, dx, dw_in, dw_out), _LAYER)


def moe_of_few_tokens(rows: int, config: jg.Config) -> Case:
    """Only a layer that is not differentiated leaves its pairs unsorted."""
    case = moe(jg.moe, 8, config)
    return case._replace(
        function=lambda x, w_in, w_out: jg.moe(x, w_in, w_out, *_choices(2), config=config),
        arguments=case.arguments[1:],
        expected=case.expected[0],
    )


def _choices(tokens: int) -> tuple[Any, Any]:
    """Each token's two experts, and their router weights."""
    ids = np.random.default_rng(0).integers(_EXPERTS, size=(tokens, 2), dtype=np.int32)
    return ids, _normal(tokens, 2, dtype=np.float32)


def _with_pair(x: Any, w_in: Any, *rest: Any, config: jg.Config) -> Any:
    gate, up = jnp.split(w_in, 2, axis=1)
    return jg.moe(x, (gate, up), *rest, config=config)


def _from_parts(x: Any, w_in: Any, w_out: Any, ids: Any, router: Any, config: jg.Config) -> Any:
    routing = jg.route(ids, _EXPERTS)
    hidden = jg.grouped_gemm(x, w_in, gather=routing, glu=jg.swiglu, config=config)
    y = jg.grouped_gemm(hidden, w_out, routing.offsets, config=config)
    return jg.combine(y, routing, router)


MakeCase = Callable[[int, jg.Config], Case]


def _with_rows(make: MakeCase, rows: int, _: int, config: jg.Config) -> Case:
    return make(rows, config)


def all_cases(backend: str | None) -> dict[str, MakeCase]:
    """By name. Those that need FP8 have it in theirs."""
    partial = functools.partial
    clusters = ((1, 1), (2, 1), (1, 2), (2, 2)) if backend in ("sm90", "sm100") else ()
    weights_only = {
        **{
            f"weight-only {format}": partial(weight_only, format)
            for format in ("mxfp4", "nvfp4", "int4", "e4m3")
        },
        "weight-only, 40 rows": partial(_with_rows, partial(weight_only, "mxfp4"), 40),
    }
    return {
        "gemm": gemm,
        **{f"gemm, cluster {cluster}": partial(gemm_in_cluster, cluster) for cluster in clusters},
        "gemm, 13 rows": partial(_with_rows, gemm, 13),
        "gemm, batched float16 kn": gemm_batched,
        "gemm, bias, glu, epilogue": gemm_fused,
        "gemm, gradients": gemm_gradients,
        "grouped_gemm": grouped_gemm,
        "grouped_gemm, 40 rows": partial(_with_rows, grouped_gemm, 40),
        "grouped_gemm, planes": grouped_gemm_planes,
        "grouped_gemm, gradients": grouped_gemm_gradients,
        "fp8_gemm": partial(fp8_gemm, 128),
        "fp8_gemm, blocks of 64": partial(fp8_gemm, 64),
        "fp8_gemm, 13 rows": partial(_with_rows, partial(fp8_gemm, 128), 13),
        "grouped_fp8_gemm": grouped_fp8_gemm,
        "grouped_fp8_gemm, gradients": grouped_fp8_gemm_gradients,
        **weights_only,
        "moe, with gradients": partial(moe, jg.moe),
        "moe, gate and up apart": partial(moe, _with_pair),
        "moe, 2 tokens": moe_of_few_tokens,
        "route, gather, combine": partial(moe, _from_parts),
    }


def _normal(*shape: int, dtype: Any = jnp.bfloat16, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def _weight(*shape: int) -> np.ndarray:
    """Scaled so that results are near 1, where activations bend."""
    return (_normal(*shape, dtype=np.float32) * shape[-1] ** -0.5).astype(jnp.bfloat16)


def _block_scaled(shape: tuple[int, ...], block: tuple[int, int]) -> jg.BlockScaled:
    counts = [-(-size // step) for size, step in zip(shape[-2:], block, strict=True)]
    scales = np.random.default_rng(shape).uniform(0.05, 0.5, (*shape[:-2], *counts))
    values: Any = _normal(*shape, dtype=jnp.float8_e4m3fn)
    return jg.BlockScaled(values, scales.astype(np.float32), block)  # type: ignore[arg-type]


def _wide(a: Any) -> np.ndarray:
    if not isinstance(a, jg.BlockScaled):
        return np.asarray(a, np.float64)
    *_, rows, columns = a.values.shape
    scales = _wide(a.scales).repeat(a.block[0] or rows, -2).repeat(a.block[1] or columns, -1)
    return _wide(a.values) * scales[..., :rows, :columns]


def _swiglu(before: np.ndarray) -> np.ndarray:
    gate, up = np.split(before, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * up


def _swiglu_gradient(before: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    gate, up = np.split(before, 2, axis=1)
    sigmoid = 1 / (1 + np.exp(-gate))
    slopes = up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
    return np.concatenate([cotangent * slope for slope in slopes], axis=1)


def _offsets(rows: int) -> np.ndarray:
    """One group is empty, and some rows at either end are in none."""
    return (np.array([0.03, 0.4, 0.4, 0.45, 0.48, 0.8, 0.97]) * rows).astype(np.int32)


def _groups(rows: int) -> list[tuple[slice, int]]:
    spans = zip(itertools.pairwise(_offsets(rows)), _IDS, strict=True)
    return [(slice(*span), int(expert)) for span, expert in spans if expert >= 0]


def _by_group(x: Any, w: Any) -> np.ndarray:
    x, w = _wide(x), _wide(w)
    y = np.zeros((len(x), w.shape[1]))
    for group, expert in _groups(len(x)):
        y[group] = x[group] @ w[expert].T
    return y


def _routed(function: Callable[..., Any], rows: int, config: jg.Config) -> Callable[..., Any]:
    return lambda x, w: function(x, w, _offsets(rows), _IDS, config=config)


def _gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cotangent, *arguments: jax.vjp(function, *arguments)[1](cotangent)
