"""Decodes through all the MoE layers of gpt-oss-120b, with random MXFP4 weights, on one GPU.

The layers run under `scan`, each with its norm, router and biases. There is no attention.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_gemm as jg
from benchmarks import operands

TOP_K, LIMIT = 4, 7.0


class Layers(NamedTuple):
    """Each leaf's first axis is the layer."""

    router: Array
    gate_up: tuple[jg.PackedWeight, jg.PackedWeight]
    gate_up_bias: tuple[Array, Array]
    down: jg.PackedWeight
    down_bias: Array


def random_layers(noise: Array, layers: int, experts: int, hidden: int) -> Layers:
    """The experts are as wide as the model. The layers differ in their routers and their codes."""

    def normal(seed: int, *shape: int) -> Array:
        return (jax.random.normal(jax.random.key(seed), shape) * hidden**-0.5).astype(jnp.bfloat16)

    def weight(row: int) -> Any:
        w = operands.weights(noise[row], (experts, hidden, hidden), "mxfp4")
        numbers = jnp.arange(layers, dtype=jnp.uint16)[:, None, None, None]
        scales = jnp.broadcast_to(w.scales, (layers, *w.scales.shape))
        return jax.tree.unflatten(jax.tree.structure(w), [w.codes[None] ^ numbers, scales])

    router, *biases = (normal(seed, layers, experts, hidden) for seed in range(4))
    return Layers(router, (weight(0), weight(1)), (biases[0], biases[1]), weight(2), biases[2])


def _clamped_swiglu(gate: Array, up: Array) -> Array:
    gate, up = jnp.minimum(gate, LIMIT), jnp.clip(up, -LIMIT, LIMIT)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def decode(layers: Layers, h: Array) -> Array:
    def block(h: Array, own: Layers) -> tuple[Array, None]:
        x = (h * lax.rsqrt(jnp.square(h).mean(-1, keepdims=True))).astype(jnp.bfloat16)
        logits, ids = lax.top_k(jg.gemm(x, own.router, out_dtype=jnp.float32), TOP_K)
        biases: dict[str, Any] = {"gate_up_bias": own.gate_up_bias, "down_bias": own.down_bias}
        weights = jax.nn.softmax(logits)
        y = jg.moe(x, own.gate_up, own.down, ids, weights, glu=_clamped_swiglu, **biases)
        return h + y, None

    return lax.scan(block, h, layers)[0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpt_oss", description=__doc__)
    for name, default in {"layers": 36, "experts": 128, "hidden": 2880, "repeats": 50}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16], help="in each step")
    options = parser.parse_args(argv)

    build = jax.jit(random_layers, static_argnums=(1, 2, 3))
    layers = build(operands.noise(0), options.layers, options.experts, options.hidden)
    gigabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(layers)) / 1e9
    print(f"{options.layers} layers take {gigabytes:.1f} GB on {jax.devices()[0].device_kind}")
    for tokens in options.tokens:
        shape = options.repeats, tokens, options.hidden
        inputs = list(jax.random.normal(jax.random.key(4), shape))
        with warnings.catch_warnings(action="error", category=jg.FallbackWarning):
            step: Any = jax.jit(decode).lower(layers, inputs[0]).compile()
        if not jnp.isfinite(step(layers, inputs[0])).all():
            raise ArithmeticError("the result is not finite")
        seconds = []
        for h in inputs:
            start = time.perf_counter()
            step(layers, h).block_until_ready()
            seconds.append(time.perf_counter() - start)
        megabytes = step.memory_analysis().temp_size_in_bytes / 1e6
        print(
            f"A step of {tokens}: {1e3 * statistics.median(seconds):.2f} ms, "
            f"with {megabytes:.1f} MB of temporaries"
        )


if __name__ == "__main__":
    # The layers need more than JAX's default of three quarters of an 80 GB card.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    main()
