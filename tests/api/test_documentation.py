"""The manual's code, the docstrings' and the LoRA example run as written."""

import doctest
import importlib
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from support.manual import code_of
from support.running import cuda_target

import jax_gemm as jg

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page",
    [
        *("api.md", "epilogues.md", "fp8.md", "moe.md"),
        "quantized.md",
    ],
)
def test_a_page_runs_on_the_default_device(page):
    exec(compile(code_of(page), page, "exec"), {})


@pytest.mark.parametrize(
    "page", ["transformations.md", pytest.param("sharding.md", marks=pytest.mark.long)]
)
def test_a_page_runs_on_eight_cpu_devices(page):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run([sys.executable, "-c", code_of(page)], cwd=ROOT, env=environment, check=True)


def test_the_tuning_page_runs_with_no_gpu():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_GEMM_TARGET": "sm_90a"}
    command = [sys.executable, "-c", code_of("tuning.md")]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert "predicted  runs as" in output
    assert "not float32" in output


PUBLIC = """gemm grouped_gemm fp8_gemm grouped_fp8_gemm BlockScaled quantize moe ragged_dot
    dot_general swiglu dots_saveable Config FallbackWarning explain tune Tunings
    route Routing combine ragged_dot_general PackedWeight quantize_weight load_weight"""


def test_the_public_names_are_those_of_the_manual():
    assert dir(jg) == sorted(jg.__all__) == sorted(PUBLIC.split())
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in jg.__all__ if f"`{name}`" not in manual] == []


def example_names():
    """What the docstrings' examples take for granted."""
    shapes = {"x": (8, 128), "w": (256, 128), "b": (256,), "residual": (8, 256), "logits": (8, 8)}
    shapes |= {"tokens": (8, 128), "w_gate_up": (8, 256, 128), "w_down": (8, 128, 128)}
    shapes |= {"w_up": (8, 128, 128), "dy": (8, 256), "router_weights": (8, 2)}
    return {name: jnp.ones(shape, jnp.bfloat16) for name, shape in shapes.items()} | {
        "expert_ids": jnp.zeros((8, 2), jnp.int32),
        "sizes": jnp.ones(8, jnp.int32),
        "weight": jnp.ones((256, 128), jnp.float8_e4m3fn),
        "weight_scale_inv": jnp.ones((2, 1)),
        "codes": jnp.zeros((8, 256, 64), jnp.uint8),
        "blocks": jnp.zeros((8, 256, 4, 16), jnp.uint8),
        "scales": jnp.zeros((8, 256, 4), jnp.uint8),
        "layer": jg.gemm,
        **{module.__name__: module for module in (jax, warnings)},
        "jnp": jnp,
        "jg": jg,
    }


def uses_flax(name):
    return "nnx" in getattr(jg, name).__doc__


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.flax if uses_flax(n) else ()) for n in jg.__all__]
)
def test_a_docstring_has_an_example_that_traces(name):
    examples = doctest.DocTestParser().get_examples(getattr(jg, name).__doc__)
    assert examples
    code = "".join(example.source for example in examples)
    flax = {"nnx": importlib.import_module("flax.nnx")} if uses_flax(name) else {}
    with cuda_target():  # For `explain`.
        jax.eval_shape(lambda: exec(code, example_names() | flax))


def test_lora_matches_merged_weights():
    worst_error = runpy.run_path(str(ROOT / "examples" / "lora.py"))["main"]()
    assert worst_error < 4e-3  # The base result, the low-rank one and their sum each round once.
