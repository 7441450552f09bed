"""What a Blackwell GPU runs when it is not told, and when it is."""

import functools
import logging
import re
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.running import inlined

import jax_gemm as jg
from jax_gemm._src.core import target
from jax_gemm._src.jit import cache
from jax_gemm._src.ops import blackwell

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the extension is for Linux")

SM100 = jg.Config(backend="sm100")


@pytest.fixture(autouse=True)
def b200_and_no_compiler(monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TARGET", "sm_100a")
    monkeypatch.setattr(cache, "cubin", lambda *arguments: b"")
    blackwell._log_once.cache_clear()


def mainloops(function, *shapes, shardings=(None, None), **keywords):
    arrays = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
        for shape, sharding in zip(shapes, shardings, strict=True)
    ]
    traced = jax.jit(functools.partial(function, **keywords)).trace(*arrays)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return sorted(re.findall(r'name = "jax_gemm_(mma|sm90|sm100)_', inlined(text)))


def grouped(x, w, **keywords):
    return jg.grouped_gemm(x, w, group_sizes=[300, 200], **keywords)


def gradients(gemm):
    return jax.grad(lambda *a, **keywords: gemm(*a, **keywords).sum(), argnums=(0, 1))


@pytest.mark.parametrize(
    ("function", "x", "w", "expected"),
    [
        (jg.gemm, (512, 512), (512, 512), []),
        (jg.gemm, (64, 8, 512), (512, 512), []),
        (gradients(jg.gemm), (64, 8, 512), (512, 512), []),
        (jg.gemm, (128, 512), (512, 512), ["mma"]),
        (jg.gemm, (512, 16), (512, 16), ["mma"]),
        (jg.gemm, (64, 8, 512), (64, 512, 512), ["mma"]),
        (jg.fp8_gemm, (512, 512), (512, 512), ["mma"]),
        (grouped, (512, 512), (2, 512, 512), ["mma"]),
    ],
)
def test_only_large_dense_16_bit_gemms_go_to_xla(function, x, w, expected):
    assert mainloops(function, x, w) == expected


def test_the_size_is_that_of_one_devices_share():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu")[:4])
    shardings = NamedSharding(mesh, P("rows")), NamedSharding(mesh, P())
    assert mainloops(jg.gemm, (512, 512), (512, 512), shardings=shardings) == ["mma"]
    assert mainloops(jg.gemm, (2048, 512), (512, 512), shardings=shardings) == []


@pytest.mark.parametrize("choice", [{"backend": "mma"}, {"batch_invariant": True}, {"stages": 3}])
def test_a_choice_that_needs_a_kernel_gets_one(choice):
    assert mainloops(jg.gemm, (512, 512), (512, 512), config=jg.Config(**choice)) == ["mma"]


def test_one_log_line_tells_of_sm100(caplog):
    with caplog.at_level(logging.WARNING):
        mainloops(jg.gemm, (512, 512), (512, 512), config=SM100)
        assert not caplog.messages
        mainloops(jg.gemm, (512, 512), (512, 512))
        mainloops(jg.gemm, (8, 512), (512, 512))
    (line,) = caplog.messages
    assert 'Config(backend="sm100")' in line and "not run on Blackwell hardware" in line


@pytest.mark.parametrize("name", ["sm_103", "sm_110"])
def test_the_other_gpus_with_tcgen05_are_planned_as_a_b200_is(name, monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TARGET", name)
    assert (target.current().arch, target.current().shared_bytes) == (f"{name}a", 227 * 1024)
    assert mainloops(jg.gemm, (512, 512), (512, 512)) == []
    assert mainloops(jg.gemm, (8, 512), (512, 512)) == ["mma"]
    assert mainloops(jg.gemm, (512, 512), (512, 512), config=SM100) == ["sm100"]


def test_sm_120_stays_on_mma(monkeypatch, caplog):
    monkeypatch.setenv("JAX_GEMM_TARGET", "sm_120")
    assert mainloops(jg.gemm, (512, 512), (512, 512)) == ["mma"]
    assert not caplog.messages
    with pytest.raises(ValueError, match=r"needs a B200 .* not sm_120"):
        mainloops(jg.gemm, (512, 512), (512, 512), config=SM100)


@pytest.mark.parametrize("fp8", [False, True])
def test_sm100_serves_gradients_and_a_whole_step_of_a_layer(fp8):
    def layer(x, w, config):
        ids, weights = jnp.zeros((512, 2), jnp.int32), jnp.ones((512, 2))
        return jg.moe(x, (w, 2 * w), w, ids, weights, config=config, fp8=fp8)

    shapes = (512, 512), (2, 512, 512)
    assert mainloops(gradients(grouped), *shapes, config=SM100) == ["sm100", "sm100"]
    assert set(mainloops(gradients(layer), *shapes, config=SM100)) == {"sm100"}


def test_sm100_serves_a_4_bit_layer_and_its_gradient():
    def layer(x, w, config):
        ids, weights = jnp.zeros((512, 2), jnp.int32), jnp.ones((512, 2))
        w = jg.quantize_weight(w, "nvfp4")
        return jg.moe(x, (w, w), w, ids, weights, config=config).sum()

    step = jax.value_and_grad(layer)
    assert mainloops(step, (512, 512), (2, 512, 512), config=SM100) == ["sm100"] * 4
