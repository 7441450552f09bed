"""The library's own tests of its GEMMs, with `Config(backend="sm100")` on the model."""

import functools
import importlib
import inspect
import re

import pytest
from moe import layers
from quantized.test_moe import inputs as quantized_layer
from support.running import lower_for_cuda

import jax_gemm as jg
from blackwell.modelling import modelled_b200, needs_hopper
from jax_gemm._src.cli import check as command
from jax_gemm._src.cli import check_cases as cases

SM100 = jg.Config(backend="sm100")


def on_model(test):
    @functools.wraps(test)
    def modelled(**arguments):
        with modelled_b200():
            test(**arguments, backend_config=SM100)

    # Marks are appended in place, and must not reach the original.
    modelled.pytestmark = list(getattr(test, "pytestmark", []))
    parameters = dict(inspect.signature(test).parameters)
    del parameters["backend_config"]
    modelled.__signature__ = inspect.Signature(parameters.values())
    return needs_hopper(modelled)


def adopt(module, mark=lambda test: test):
    for name, test in vars(importlib.import_module(module)).items():
        # The model would take minutes over 2^31 elements.
        if not name.startswith("test_") or "two_to_the_31" in name:
            continue
        if "backend_config" in inspect.signature(test).parameters:
            globals()[f"{module.split('.')[1]}_{name.removeprefix('test_')}"] = mark(on_model(test))


adopt("api.test_grouped_gemm")
adopt("api.test_gemm", pytest.mark.long)
adopt("api.test_fp8_gemm", pytest.mark.long)
adopt("api.test_fusing", pytest.mark.long)
adopt("moe.test_values", pytest.mark.long)
adopt("transformations.test_gradients", pytest.mark.long)


@needs_hopper
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name != "moe, gate and up apart"))
        for name in cases.all_cases("sm100")
    ],
)
def test_what_jax_gemm_check_runs(name):
    with modelled_b200():
        outcome = command.measure(cases.all_cases("sm100")[name], 307, SM100)
    assert outcome.mainloops == ["sm100"]
    assert outcome.error <= outcome.bound


@needs_hopper
@pytest.mark.parametrize(
    ("format", "pair"),
    [("mxfp4", False), pytest.param("int4 with zeros", True, marks=pytest.mark.long)],
)
def test_a_4_bit_layer_and_its_gradients_run_wholly_on_sm100(format, pair):
    arrays = quantized_layer(format, pair=pair, biases=True)
    with modelled_b200():
        step = layers.with_gradients(config=SM100)
        text = lower_for_cuda(step, arrays, layers.cotangent_for(arrays["x"]))
        layers.check(arrays, config=SM100)
    assert set(re.findall(r'name = "jax_gemm_(mma|sm90|sm100)_', text)) == {"sm100"}


@needs_hopper
@pytest.mark.parametrize(
    ("name", "mainloops"),
    [("gemm, bias, glu, epilogue", []), ("gemm, gradients", []), ("gemm, 13 rows", ["mma"])],
)
def test_a_b200s_defaults_are_right(name, mainloops):
    with modelled_b200():
        outcome = command.measure(cases.all_cases(None)[name], 307, jg.Config())
    assert outcome.mainloops == mainloops
    assert outcome.error <= outcome.bound
