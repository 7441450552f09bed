"""The kernels that the planner picks for whole programs keep to their registers."""

import functools
import sys

import jax
import jax.numpy as jnp
import pytest
from support.running import cuda_target

import jax_gemm as jg
from benchmarks import operands
from benchmarks.fit import shapes
from jax_gemm._src.api.programs import steps_on_gpu
from jax_gemm._src.core import target
from kernels.building import compile_source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def fp8(*shape, block=(128, 128)):
    return jax.eval_shape(lambda a: jg.quantize(a, block), array(*shape))


def layer(x, w_gate_up, w_down, weights, *biases, **keywords):
    ids = jnp.zeros(weights.shape, jnp.int32)
    keywords |= dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))
    return jg.moe(x, w_gate_up, w_down, ids, weights, **keywords)


def training(function):
    def step(*arguments):
        y, pullback = jax.vjp(function, *arguments)
        return y, pullback(y)

    return step


def clamped(gate, up):
    gate, up = jnp.minimum(gate, 7.0), jnp.clip(up, -7.0, 7.0)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def fp8_layer(tokens, width, block):
    weights = fp8(32, 2 * width, 2048, block=block), fp8(32, 2048, width, block=block)
    return layer, array(tokens, 2048), *weights, array(tokens, 4)


def gpt_oss_training(tokens):
    step = training(functools.partial(layer, glu=clamped, w_layout="kn"))
    weights = array(32, 2880, 5760), array(32, 2880, 2880)
    return step, array(tokens, 2880), *weights, array(tokens, 4), array(32, 5760), array(32, 2880)


def float16_training(tokens):
    sizes = (tokens, 2048), (64, 2 * 1411, 2048), (64, 2048, 1411), (tokens, 4)
    return training(layer), *(array(*shape, dtype=jnp.float16) for shape in sizes)


def fp8_training(tokens):
    sizes = (tokens, 4096), (16, 2 * 1536, 4096), (16, 4096, 1536), (tokens, 2)
    return training(functools.partial(layer, fp8=True)), *(array(*shape) for shape in sizes)


def gated_training(rows):
    def gated(x, w, bias):
        return jg.grouped_gemm(x, w, jnp.zeros(17, jnp.int32), bias=bias, glu=jg.swiglu)

    return training(gated), array(rows, 2048), array(16, 1536, 2048), array(16, 1536)


def residual_training(rows):
    def block(x, w, bias, residual):
        return jg.gemm(x, w, bias=bias, epilogue=lambda y: residual + jax.nn.gelu(y))

    return training(block), array(rows, 4096), array(4096, 4096), array(4096), array(rows, 4096)


@functools.cache
def check(source, arch):
    compile_source(source.text, arch).assert_keeps_to_registers()


def check_program(function, *arguments):
    with cuda_target():
        launches = [step.launch for step in steps_on_gpu(function, arguments, {}) if step.launch]
    assert launches
    for launch in launches:
        if not launch.selection or launch.selection.config == jg.Config():
            check(launch.source, "sm_90a")


@pytest.mark.parametrize("tokens", [1, 256, 8192])
def test_an_fp8_layer_of_an_odd_width(tokens):
    check_program(*fp8_layer(tokens, 2998, (128, 128)))


def test_training_with_a_clamped_glu_and_biases():
    check_program(*gpt_oss_training(8192))


@pytest.mark.parametrize(
    "format", [pytest.param(name, marks=pytest.mark.long) for name in operands.PACKINGS] + ["fp8"]
)
def test_a_dense_gradient_through_a_frozen_weight(format):
    def step(x, w):
        return training(lambda x: jg.gemm(x, w))(x)

    shape = 4096, 4096
    w = jax.eval_shape(lambda noise: operands.weights(noise[0], shape, format), operands.NOISE)
    check_program(step, array(*shape), w)


@pytest.mark.long
@pytest.mark.parametrize("tokens", [1, 256, 8192])
@pytest.mark.parametrize("width", [768, 776, 2880, 2992])
@pytest.mark.parametrize("block", [(64, 64), (128, 128)], ids=str)
def test_fp8_layers(tokens, width, block):
    check_program(*fp8_layer(tokens, width, block))


@pytest.mark.long
@pytest.mark.parametrize("rows", [16, 200, 8192, 32768])
@pytest.mark.parametrize(
    "program", [gpt_oss_training, float16_training, fp8_training, gated_training, residual_training]
)
def test_training_with_epilogues(program, rows):
    check_program(*program(rows))


@pytest.mark.long
@pytest.mark.parametrize("tokens", [16, 8192])
def test_a_training_step_on_sm100(tokens, monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TARGET", "sm_100a")
    _, *arguments = fp8_training(tokens)
    step = training(functools.partial(layer, config=jg.Config(backend="sm100")))
    launches = [step.launch for step in steps_on_gpu(step, arguments, {}) if step.launch]
    assert launches
    for launch in launches:
        check(launch.source, "sm_100a")


@pytest.mark.long
@pytest.mark.parametrize("share", range(8))
def test_the_benchmarks_and_the_cost_models_programs(share):
    with cuda_target():
        programs = list(shapes.programs(target.current()))[share::8]
    for _, function, arguments in programs:
        check_program(function, *arguments)
