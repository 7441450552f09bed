"""The ways to write an MoE layer that the suites compare."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_gemm as jg
from benchmarks.operands import LayerOperands
from benchmarks.problems import swiglu


def whole(o: LayerOperands, **keywords: Any) -> Array:
    return jg.moe(o.x, o.w_gate_up, o.w_down, o.expert_ids, o.router_weights, **keywords)


def from_parts(o: LayerOperands, config: jg.Config | None = None) -> Array:
    routing = jg.route(o.expert_ids, len(o.w_down))
    hidden = jg.grouped_gemm(o.x, o.w_gate_up, gather=routing, glu=jg.swiglu, config=config)
    y = jg.grouped_gemm(hidden, o.w_down, routing.offsets, config=config)
    return jg.combine(y, routing, o.router_weights)


def with_lora(o: LayerOperands) -> Array:
    """Each expert's weights plus the low-rank `b @ a` of its adapters."""
    a_up, b_up, a_down, b_down = o.adapters
    routing = jg.route(o.expert_ids, len(o.w_down))
    offsets = routing.offsets

    lora_up = jg.grouped_gemm(jg.grouped_gemm(o.x, a_up, gather=routing), b_up, offsets)
    gate_up = jg.grouped_gemm(o.x, o.w_gate_up, gather=routing, epilogue=lambda y: y + lora_up)
    hidden = swiglu(gate_up).astype(o.x.dtype)
    lora_down = jg.grouped_gemm(jg.grouped_gemm(hidden, a_down, offsets), b_down, offsets)
    y = jg.grouped_gemm(hidden, o.w_down, offsets, epilogue=lambda y: y + lora_down)
    return jg.combine(y, routing, o.router_weights)


def on_ragged_dot(o: LayerOperands) -> Array:
    ids = o.expert_ids.ravel()
    order = jnp.argsort(ids)
    sizes = jnp.bincount(ids, length=len(o.w_down))
    gate_up = jax.lax.ragged_dot(o.x[order // o.expert_ids.shape[1]], o.w_gate_up, sizes)
    y = jax.lax.ragged_dot(swiglu(gate_up).astype(o.x.dtype), o.w_down, sizes)
    rows = jnp.argsort(order).reshape(o.expert_ids.shape)
    return (y[rows] * o.router_weights[..., None]).sum(axis=1).astype(o.x.dtype)


def with_gradients(layer: Callable[..., Array], trained: tuple[str, ...]) -> Callable[..., Any]:
    """A function that gives the layer's result, and the gradient of each operand in `trained`."""

    def step(o: LayerOperands, **keywords: Any) -> tuple[Any, ...]:
        def forward(*arrays: Any) -> Array:
            return layer(o._replace(**dict(zip(trained, arrays, strict=True))), **keywords)

        y, pull_back = jax.vjp(forward, *(getattr(o, name) for name in trained))
        return y, *pull_back(o.dy)

    return step
