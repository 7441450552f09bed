"""`moe` on quantised weights."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from moe import layers
from moe.layers import E, H, I
from support.meshes import cpu_mesh
from support.running import custom_calls, lower_for_cuda, without_compiling

import jax_gemm as jg
from quantized.weights import FORMATS, weight

long = functools.partial(pytest.param, marks=pytest.mark.long)


def inputs(name, *, pair=False, width=I, experts=E, **options):
    halves = [weight((experts, width, H), name, seed) for seed in (1, 2)]
    return layers.inputs(width=width, experts=experts, **options) | {
        "w_gate_up": tuple(halves) if pair else weight((experts, 2 * width, H), name),
        "w_down": weight((experts, H, width), name),
    }


@pytest.mark.parametrize(
    ("name", "pair"),
    [
        ("mxfp4", True),
        ("int4 with zeros", False),
        ("mxfp8", False),
        *(long(name, True) for name in FORMATS),
    ],
)
def test_weight_only(name, pair):
    fp8 = False if name.startswith("fp8") else None
    layers.check(inputs(name, pair=pair, biases=True), fp8=fp8)


def test_fp8_false_leaves_x_in_16_bits():
    """The bound is one that FP8 activations miss."""
    layers.check(inputs("fp8", pair=True, width=200), fp8=False)


@pytest.mark.parametrize(
    ("name", "pair"),
    [("fp8 per channel", True), long("fp8 per channel", False), ("fp8 per tensor", False)],
)
def test_in_fp8(name, pair):
    arrays = inputs(name, pair=pair, biases=True)
    found = layers.check(arrays, bound=layers.FROM_FP8, kernels=("grouped_fp8",))
    with pytest.raises(AssertionError):
        layers.assert_matches(found, layers.expected(arrays), layers.FROM_16_BIT)


def test_channel_scales_add_no_launch():
    with without_compiling():
        text = lower_for_cuda(lambda a: jg.moe(**a), inputs("fp8 per channel", pair=True))
    kernels = [call.target for call in custom_calls(text)]
    assert kernels == ["route", "quantize", "grouped_fp8", "grouped_fp8", "combine"]


def test_a_pair_has_scales_of_one_dtype():
    arrays = inputs("int4", pair=True)
    gate, up = arrays["w_gate_up"]
    up = dataclasses.replace(up, scales=up.scales.astype(np.float32))
    with pytest.raises(TypeError, match="scales of one dtype, got bfloat16 and float32"):
        jg.moe(**arrays | {"w_gate_up": (gate, up)})


def test_a_quantised_weight_beside_one_that_is_trained():
    arrays = inputs("nvfp4") | {"w_down": layers.inputs()["w_down"]}
    assert "w_down" in layers.check(arrays)


@pytest.mark.parametrize("exchange", ["all_gather", long("all_to_all")])
def test_expert_parallel(exchange):
    arrays = inputs("mxfp4", pair=True, experts=8, tokens=(32,))
    call = functools.partial(jg.moe, expert_axis="rows", exchange=exchange)

    def layer(**arrays):
        return jax.shard_map(lambda a: call(**a), in_specs=P("rows"), out_specs=P("rows"))(arrays)

    with jax.set_mesh(cpu_mesh(shape=(4, 1))):
        placed = jax.device_put((arrays, layers.cotangent_for(arrays["x"])), P("rows"))
        found = jax.jit(layers.with_gradients(layer))(*placed)
    layers.assert_matches(jax.tree.map(np.asarray, found), layers.expected(arrays))
