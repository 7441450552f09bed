"""Weight-only `gemm` and `grouped_gemm`, and the FP8 GEMMs on each layout of scales."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from ml_dtypes import bfloat16, float8_e8m0fnu
from support import reference
from support.inputs import block_scaled, int32, lossless, normal
from support.meshes import cpu_mesh
from support.reference import FROM_FP8, WEIGHT_ONLY, WEIGHT_ONLY_GRADIENT, assert_close, f64
from support.running import custom_calls, lower_for_cuda, run, temporary_bytes, without_compiling

import jax_gemm as jg
from quantized.weights import FORMATS, weight

M, N, K, E = 40, 70, 192, 3
OFFSETS, IDS = int32(1, 14, 14, 20, 38), int32(2, 1, -1, 0)
long = functools.partial(pytest.param, marks=pytest.mark.long)


def swiglu(y):
    gate, up = np.split(y, 2, -1)
    return gate / (1 + np.exp(-gate)) * up


def with_dx(function):
    def both(cotangent, x, *others):
        y, pullback = jax.vjp(lambda x: function(x, *others), x)
        return y, *pullback(cotangent)

    return both


@pytest.mark.parametrize("dtype", [bfloat16, long(np.float16)])
@pytest.mark.parametrize("name", FORMATS)
def test_gemm(name, dtype, backend_config):
    x, w, dy = normal((M, K), dtype), weight((2, N, K), name), normal((2, M, N), dtype)
    y, dx = run(with_dx(functools.partial(jg.gemm, config=backend_config)), dy, x, w)
    assert y.dtype == dx.dtype == dtype
    assert_close(y, reference.gemm(x, w), WEIGHT_ONLY)
    assert_close(dx, reference.gradients(x, f64(w), dy)[0], WEIGHT_ONLY_GRADIENT)


@pytest.mark.parametrize("name", FORMATS)
def test_grouped_gemm(name):
    x, w, dy = normal((M, K)), weight((E, N, K), name), normal((M, N))
    y, dx = run(with_dx(jg.grouped_gemm), dy, x, w, OFFSETS, IDS)
    reference.assert_grouped_gemm(y, x, w, OFFSETS, IDS, WEIGHT_ONLY)
    assert_close(dx, reference.grouped_gradients(x, w, dy, OFFSETS, IDS)[0], WEIGHT_ONLY_GRADIENT)


def test_everything_else_gets_its_gradient_as_with_an_unquantised_weight():
    w, ids = weight((E, N, K), "int4"), np.random.default_rng(0).integers(-1, E, (M // 2, 2))
    arrays = normal((M // 2, K)), normal((E, N), np.float32), normal((M, N // 2), np.float32)

    def loss(arrays, w):
        x, bias, factor = arrays
        options = {"bias": bias, "glu": jg.swiglu, "epilogue": lambda y: y * factor}
        return jg.grouped_gemm(x, w, gather=jg.route(ids, E), out_dtype=np.float32, **options).sum()

    found, wanted = (run(jax.grad(loss), arrays, own) for own in (w, f64(w).astype(bfloat16)))
    for a, b in zip(found, wanted, strict=True):
        assert_close(a, f64(b), WEIGHT_ONLY_GRADIENT)


def test_scan_vmap_and_second_derivatives():
    x, w = normal((M, 64)), weight((E, 64, 64), "nvfp4")

    def program(x, w):
        scanned = jax.lax.scan(lambda _, w: (None, jg.gemm(x, w)), None, w)[1]
        square = jax.grad(lambda x: jnp.square(jg.gemm(x, w[0], out_dtype=np.float32)).sum() / 2)
        return scanned, jax.vmap(jg.gemm, (None, 0))(x, w), jax.jvp(square, [x], [x])[1]

    scanned, mapped, curvature = run(program, x, w)
    assert_close(scanned, reference.gemm(x, w), WEIGHT_ONLY)
    assert_close(mapped, reference.gemm(x, w), WEIGHT_ONLY)
    assert_close(curvature, reference.gemm(x, w[0]) @ f64(w[0]), WEIGHT_ONLY_GRADIENT)


@pytest.mark.parametrize("shape", [(0, N, K), (M, 0, K), (M, N, 0), (1, 1, 32)])
def test_empty_and_tiny_shapes(shape):
    m, n, k = shape
    x, w = normal((m, k)), weight((n, k), "mxfp4")
    reference.assert_gemm(run(jg.gemm, x, w, kernels=m * n > 0), x, w, WEIGHT_ONLY)


def test_a_grouped_gemm_decodes_one_expert_at_a_time():
    x, w = normal((M, 256)), weight((64, 128, 256), "mxfp4")
    step = with_dx(lambda x, w, sizes: jg.grouped_gemm(x, w, group_sizes=sizes))
    temporaries = temporary_bytes(step, normal((M, 128)), x, w, np.ones(64, np.int32))
    assert temporaries < w.codes.nbytes


@pytest.mark.parametrize("name", ["nvfp4", "fp8 per channel", *map(long, FORMATS)])
@pytest.mark.parametrize("spec", [P("rows", "model"), P(None, "rows", "model")], ids=str)
def test_on_an_explicit_mesh(name, spec):
    x, w, dy = normal((M, 256)), weight((4, 512, 256), name), normal((M, 512))
    offsets = int32(0, 9, 9, 30, M)
    with jax.set_mesh(cpu_mesh()):
        placed = jax.device_put(w, w.partition_specs(spec))
        call = with_dx(functools.partial(jg.grouped_gemm, out_sharding=P()))
        lowered = jax.jit(call).lower(dy, x, placed, offsets)
        y, dx = lowered.compile()(dy, x, placed, offsets)
    assert "manual_computation" in lowered.as_text()
    reference.assert_grouped_gemm(np.asarray(y), x, w, offsets, None, WEIGHT_ONLY)
    assert_close(
        np.asarray(dx), reference.grouped_gradients(x, w, dy, offsets)[0], WEIGHT_ONLY_GRADIENT
    )


FP8_LAYOUTS = {
    "per channel": ((1, None), np.float32),
    "per tensor": ((None, None), np.float16),
    "E8M0": ((128, 128), float8_e8m0fnu),
    "1 x 128": ((1, 128), bfloat16),
}


def fp8_weight(shape, layout):
    block, dtype = FP8_LAYOUTS[layout]
    return block_scaled(shape, block, scales_dtype=dtype)


@pytest.mark.parametrize("layout", FP8_LAYOUTS)
def test_fp8_gemms(layout):
    x, w, bias = lossless((M, 200), scale=1 / 64), fp8_weight((E, N, 200), layout), normal((N,))
    dy = normal((E, M, N))

    def program(x, w):
        grouped = functools.partial(jg.grouped_fp8_gemm, x, w, OFFSETS, IDS, out_dtype=np.float32)
        return *with_dx(jg.fp8_gemm)(dy, x, w), grouped(), grouped(bias=bias, glu=jg.swiglu)

    y, dx, grouped, gated = run(program, x, w, kernels=("fp8", "grouped_fp8", "batched"))
    reference.assert_gemm(y, x, w, FROM_FP8)
    assert_close(dx, reference.gradients(x, f64(w), dy)[0], WEIGHT_ONLY_GRADIENT)
    reference.assert_grouped_gemm(grouped, x, w, OFFSETS, IDS, FROM_FP8)
    assert_close(gated, swiglu(reference.grouped_gemm(x, w, OFFSETS, IDS) + f64(bias)), FROM_FP8)


def test_a_channels_scale_meets_x_in_blocks_of_64():
    x, w = block_scaled((M, K), (1, 64)), fp8_weight((N, K), "per channel")
    reference.assert_gemm(run(jg.fp8_gemm, x, w, kernels=("fp8",)), x, w, FROM_FP8)


def test_a_channels_scale_with_an_epilogue_that_is_full():
    x, w, terms = lossless((M, K)), fp8_weight((N, K), "per channel"), normal((16, N), np.float32)

    def call(x, w, *terms):
        return jg.fp8_gemm(x, w, epilogue=lambda y: sum(terms, y))

    y = run(call, x, w, *terms)
    assert_close(y, reference.gemm(x, w) + f64(terms).sum(0), FROM_FP8)


def test_nan_scales_of_an_expert_without_rows_reach_nothing():
    x, w = lossless((M, K)), fp8_weight((E, N, K), "per channel")
    poisoned = dataclasses.replace(
        w, scales=np.where(np.arange(E)[:, None, None] == 1, np.nan, w.scales)
    )
    for call in (jg.grouped_gemm, jg.grouped_fp8_gemm):
        y = run(call, x, poisoned, OFFSETS, IDS)
        reference.assert_grouped_gemm(y, x, w, OFFSETS, IDS, WEIGHT_ONLY)


@pytest.mark.parametrize("layout", FP8_LAYOUTS)
def test_these_layouts_reach_the_fp8_kernel_with_no_copy_of_the_weight(layout):
    with without_compiling():
        text = lower_for_cuda(jg.fp8_gemm, normal((M, 256)), fp8_weight((N + 2, 256), layout))
    assert [call.target for call in custom_calls(text)] == ["quantize", "fp8"]
    assert f"{N + 2}x256xf32" not in text


def test_fine_scales_reach_the_kernel_as_they_are():
    with without_compiling():
        [call] = custom_calls(lower_for_cuda(jg.gemm, normal((M, 256)), weight((N, 256), "mxfp8")))
    assert call.operands[2] == ((N, 256 // 32), "ui8")


def test_float32_x_has_no_kernel():
    x, w = normal((M, K), np.float32), weight((N, K), "mxfp4")
    with pytest.warns(jg.FallbackWarning, match=r"mxfp4\[70,192\]\) runs in XLA: .* not float32"):
        assert not custom_calls(lower_for_cuda(jg.gemm, x, w))
    call = functools.partial(jg.gemm, config=jg.Config(backend="xla"))
    reference.assert_gemm(run(call, x, w, kernels=False), x, w)


def test_a_weight_is_decoded_only_with_swap_ab():
    call = functools.partial(jg.gemm, config=jg.Config(swap_ab=False))
    with pytest.raises(ValueError, match="decoded or transposed in registers, which takes swap_ab"):
        lower_for_cuda(call, normal((M, K)), weight((N, K), "mxfp4"))
