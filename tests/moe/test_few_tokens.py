"""A decoding step, whose two GEMMs take the pairs unsorted."""

import functools

import jax
import numpy as np
import pytest
from quantized.weights import weight
from support.inputs import abstract
from support.reference import assert_close, assert_same_bits, f64
from support.running import compile_for, custom_calls, lower_for_cuda, run, without_compiling

import jax_gemm as jg
from moe import layers
from moe.layers import FROM_16_BIT, FROM_FP8, WEIGHTS, E, H, I, inputs

FP8 = dict.fromkeys(WEIGHTS, (128, 128))


def kernels_of(arrays, **keywords):
    with without_compiling():
        text = lower_for_cuda(lambda a: jg.moe(**a, **keywords), arrays)
    return [call.target for call in custom_calls(text)]


def quantized(name):
    halves = tuple(weight((E, I, H), name, seed) for seed in (1, 2))
    return inputs((2,), biases=True) | {"w_gate_up": halves, "w_down": weight((E, H, I), name)}


LAYERS = {
    "bfloat16": (lambda: inputs((2,), 200, 100, biases=True), FROM_16_BIT),
    "fp8": (lambda: layers.in_fp8(inputs((2,), 1200, 200, biases=True), **FP8), FROM_FP8),
    "fp8 per channel": (lambda: quantized("fp8 per channel"), FROM_FP8),
    "nvfp4": (lambda: quantized("nvfp4"), FROM_16_BIT),
}


@pytest.mark.parametrize(("make", "bound"), LAYERS.values(), ids=LAYERS)
def test_every_routing(make, bound, backend_config):
    arrays, layer = make(), functools.partial(jg.moe, config=backend_config)
    call = compile_for(lambda a: layer(**a), arrays, kernels=["unsorted"])
    for routing in layers.ROUTINGS.values():
        own = arrays | {"expert_ids": routing(arrays["expert_ids"])}
        found = call(layers.with_nan_where_unrouted(own, skipped=WEIGHTS))
        layers.assert_matches({"value": found}, layers.expected(own), bound)
        assert_same_bits(call(own), found)


def test_fp8_quantises_as_it_does_among_many_tokens():
    """FP8's own error is ten times this bound."""
    arrays = layers.in_fp8(inputs(), w_gate_up=(128, 64), w_down=(64, 128))
    few = arrays | {name: arrays[name][:3] for name in layers.PER_TOKEN}
    alone, together = (run(lambda a: jg.moe(**a, out_dtype=np.float32), a) for a in (few, arrays))
    assert_close(alone, f64(together[:3]), 4e-3)


@pytest.mark.parametrize("fp8", [None, True])
def test_float16_in_the_other_layout(fp8):
    arrays = layers.in_pairs(inputs((1,), dtype=np.float16), "w_gate_up")
    swapped = arrays | jax.tree.map(lambda w: w.mT, {name: arrays[name] for name in WEIGHTS})
    found = run(lambda a: jg.moe(**a, w_layout="kn", fp8=fp8), swapped, kernels=["unsorted"])
    layers.assert_matches({"value": found}, layers.expected(arrays), 0.1 if fp8 else FROM_16_BIT)


def test_mapped_weights():
    each = [inputs((2,), biases=True, seed=seed) for seed in range(2)]
    found = run(jax.vmap(lambda a: jg.moe(**a)), jax.tree.map(lambda *a: np.stack(a), *each))
    for value, arrays in zip(found, each, strict=True):
        layers.assert_matches({"value": value}, layers.expected(arrays))


def test_it_takes_two_launches():
    assert kernels_of(layers.in_fp8(inputs((1,)), **FP8)) == ["unsorted"] * 2


@pytest.mark.parametrize(
    ("tokens", "config"),
    [(4, None), (1, jg.Config(batch_invariant=True)), (1, jg.Config(stages=3))],
)
def test_pairs_are_sorted_where_large_experts_may_repeat_or_a_config_asks(tokens, config):
    large = {"w_gate_up": abstract(E, 8192, H), "w_down": abstract(E, H, 4096)}
    assert kernels_of(inputs((tokens,)) | large, config=config)[0] == "route"
