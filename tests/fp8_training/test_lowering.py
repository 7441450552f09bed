"""Which kernels a training step in FP8 runs."""

import collections
import functools
import re

import jax.numpy as jnp
import pytest
from moe import layers
from programs import deviceless
from support.inputs import abstract, abstract_fp8
from support.running import (
    custom_calls,
    lower_for_cuda,
    operations,
    with_gradients,
    without_compiling,
)

import jax_gemm as jg

M, N, K, E = 256, 384, 512, 4
ARRAYS = abstract(M, N), abstract(M, K), abstract(E, N, K)


@pytest.fixture(autouse=True)
def only_lowering():
    with without_compiling():
        yield


def step(**options):
    sizes = jnp.full(E, M // E)
    return with_gradients(functools.partial(jg.grouped_fp8_gemm, group_sizes=sizes, **options))


def targets(text):
    return [call.target for call in custom_calls(text)]


def test_the_16_bit_backward_pass_quantises_nothing_again():
    text = lower_for_cuda(step(), *ARRAYS)
    assert targets(text) == ["quantize", "quantize", "grouped_fp8", "grouped_wgrad", "grouped"]
    assert "reduce" not in operations(text)


def test_all_three_gemms_run_on_fp8_kernels():
    text = lower_for_cuda(step(fp8_gradients=True), *ARRAYS)
    forward, dgrad = ["quantize", "quantize", "grouped_fp8"], ["quantize_columns", "grouped_fp8"]
    assert targets(text) == [*forward, *["quantize_columns"] * 2, "grouped_fp8_wgrad", *dgrad]
    assert custom_calls(text)[4].operands[0] == ((M, K), "f8E4M3FN")
    assert custom_calls(text)[-1].operands[:2] == [((M, N), "f8E4M3FN"), ((E, N, K), "f8E4M3FN")]


def compiled_step(function, *arrays):
    """The kernels of a step as XLA compiles it, and the results of XLA's own FP8 kernels."""
    hlo = deviceless.compile_for_h100(function, *arrays).hlo
    copies = re.findall(r"= f8e4m3fn(\[[\d,]*\])\S* (?:fusion|transpose|copy)\(", hlo)
    return collections.Counter(re.findall(r'custom_call_target="jax_gemm_(\w+)"', hlo)), copies


@pytest.mark.xla_gpu
@pytest.mark.parametrize("rows", [M, 16 * M])
@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_one_pass_quantises_the_cotangent_and_xla_copies_no_weight(rows, layout):
    w = abstract(E, N, K) if layout == "nk" else abstract(E, K, N)

    def gemm(sizes, *arrays):
        options = {"group_sizes": sizes, "w_layout": layout, "fp8_gradients": True}
        return with_gradients(functools.partial(jg.grouped_fp8_gemm, **options))(*arrays)

    kernels, copies = compiled_step(gemm, jnp.full(E, 9), abstract(rows, N), abstract(rows, K), w)
    assert (kernels["quantize"], kernels["quantize_columns"], copies) == (2, 2, [])


@pytest.mark.xla_gpu
def test_a_layer_quantises_each_array_once_for_each_pass():
    arrays = layers.inputs((2048,))
    kernels, copies = compiled_step(layers.with_gradients(fp8=True), arrays, arrays["x"])
    assert (kernels["quantize"], kernels["quantize_columns"], copies) == (3, 4, [])


def test_a_layer_quantises_each_weight_once():
    arrays = layers.inputs()
    text = lower_for_cuda(layers.with_gradients(fp8=True), arrays, arrays["x"])
    quantized = [call.operands[0][0] for call in custom_calls(text) if call.target == "quantize"]
    assert [shape for shape in quantized if len(shape) == 3] == [
        arrays[name].shape for name in ("w_gate_up", "w_down")
    ]
    assert targets(text).count("grouped_fp8") == 4
    assert {"grouped", "grouped_wgrad"}.isdisjoint(targets(text))


def test_a_layer_of_frozen_weights_trains_on_fp8_kernels_with_no_warning():
    arrays = layers.inputs()
    arrays |= {name: abstract_fp8(*arrays[name].shape, rows=128) for name in layers.WEIGHTS}
    text = lower_for_cuda(layers.with_gradients(fp8=True), arrays, arrays["x"])
    assert [name for name in targets(text) if "grouped" in name] == 4 * ["grouped_fp8"]
