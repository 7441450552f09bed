"""`fp8_gradients=True` and `w_layout`, against float64 on the unquantised operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals
from jax.sharding import PartitionSpec as P
from ml_dtypes import bfloat16
from support import reference
from support.inputs import int32, lossless, normal, offsets_of, with_nan
from support.meshes import AUTO, cpu_mesh, placed
from support.reference import f64
from support.running import QUICK_ON_CPU, compile_for, run, with_gradients
from support.twins import CASES, in_float64, value_and_gradients

import jax_gemm as jg
from fp8_training.bounds import GEMM, MIN_ERROR

long = functools.partial(pytest.param, marks=pytest.mark.long)

dense = functools.partial(jg.fp8_gemm, fp8_gradients=True)
grouped = functools.partial(jg.grouped_fp8_gemm, fp8_gradients=True)

SIZES = (127, 0, 1, 129, 300)
# Three rows before the first group, and five after the last.
OFFSETS = offsets_of(SIZES) + 3
M, N, K, E = OFFSETS[-1] + 5, 200, 272, len(SIZES)
X, W, COTANGENT = normal((M, K)), normal((E, N, K), scale=K**-0.5), normal((M, N))


def error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


@functools.cache
def grouped_step():
    step = with_gradients(functools.partial(grouped, offsets=jnp.asarray(OFFSETS)))
    return compile_for(step, COTANGENT, X, W, kernels=("grouped_fp8",))


def assert_each_expert(dx, dw, wanted, experts=range(E)):
    for expert in experts:
        rows = slice(*OFFSETS[expert : expert + 2])
        reference.assert_close(dx[rows], wanted[0][rows], GEMM)
        reference.assert_close(dw[expert], wanted[1][expert], GEMM)


def with_outlier(a):
    a = a.copy()
    a[OFFSETS[3]] *= 10_000  # The row after the expert that has only one.
    return a


HARD = {
    "normal": (COTANGENT, X),
    "cotangents near 1e-12": (COTANGENT * bfloat16(1e-12), X),
    "an outlier row in x": (COTANGENT, with_outlier(X)),
    "an outlier row in the cotangent": (with_outlier(COTANGENT), X),
}


@pytest.mark.parametrize("name", HARD)
def test_each_experts_gradients_meet_the_bound(name):
    cotangent, x = HARD[name]
    _, dx, dw = grouped_step()(cotangent, x, W)
    wanted = reference.grouped_gradients(x, W, cotangent, OFFSETS)
    assert_each_expert(dx, dw, wanted)
    assert not f64(dx[:3]).any()
    assert not f64(dx[-5:]).any()
    assert min(error(dx, wanted[0]), error(dw, wanted[1])) > MIN_ERROR


def test_nan_reaches_no_other_group():
    rows = [0, OFFSETS[2], M - 1]
    _, dx, dw = grouped_step()(with_nan(COTANGENT, rows), with_nan(X, rows), with_nan(W, 1))
    assert_each_expert(dx, dw, reference.grouped_gradients(X, W, COTANGENT, OFFSETS), (0, 1, 3, 4))
    assert np.isnan(f64(dw[2])).all()
    assert not f64(dx[[0, M - 1]]).any()


def test_the_gradients_are_those_of_the_stated_blocks():
    def through_fp8(a, block):
        return f64(jax.device_get(jg.quantize(a.astype(np.float32), block)))

    _, dx, dw = grouped_step()(COTANGENT, X, W)
    x, w = through_fp8(X, (1, 128)), through_fp8(W, (128, 128))
    wanted_dx, _ = reference.grouped_gradients(x, w, through_fp8(COTANGENT, (1, 128)), OFFSETS)
    reference.assert_close(dx, wanted_dx, reference.FROM_FP8)
    rows = slice(*OFFSETS[4:])
    a, b = (through_fp8(each[rows], (128, 1)) for each in (COTANGENT, x))
    reference.assert_close(dw[4], a.T @ b, reference.GRADIENT)


@pytest.mark.parametrize("fp8_gradients", [False, True])
def test_w_stored_as_kn_gives_the_same_results(fp8_gradients):
    def both(cotangent, x, w):
        multiply = functools.partial(
            jg.grouped_fp8_gemm, offsets=OFFSETS, fp8_gradients=fp8_gradients
        )
        kn = functools.partial(multiply, w_layout="kn")
        y, dx, dw = with_gradients(kn)(cotangent, x, w.mT)
        return with_gradients(multiply)(cotangent, x, w), (y, dx, dw.mT), kn(x, w.mT)

    nk, kn, undifferentiated = run(both, COTANGENT, X, W)
    for ours, theirs in zip((*kn, undifferentiated), (*nk, nk[0]), strict=True):
        reference.assert_close(ours, f64(theirs))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype"),
    [
        ((2, 70, K), (N, K), np.float32),
        long((70, K), (2, N, K), np.float16),
        long((K,), (N, K), bfloat16),
        long((2, 1, 70, K), (3, N, K), bfloat16),
    ],
)
@pytest.mark.parametrize("layout", ["kn", long("nk")])
def test_a_dense_gemm_with_batch_axes(x_shape, w_shape, dtype, layout):
    def multiply(x, w):
        return dense(x, w.mT if layout == "kn" else w, w_layout=layout)

    x, w = normal(x_shape, dtype), normal(w_shape, dtype, scale=K**-0.5)
    cotangent = normal(reference.gemm(x, w).shape, dtype)
    _, dx, dw = run(with_gradients(multiply), cotangent, x, w)
    wanted = reference.gradients(np.atleast_2d(x), w, np.atleast_2d(cotangent))
    assert (dx.dtype, dw.dtype) == (dtype, dtype)
    reference.assert_close(np.atleast_2d(dx), wanted[0], GEMM)
    reference.assert_close(dw, wanted[1], GEMM)


@pytest.mark.parametrize(
    "block", [(64, 128), (1, None), long((128, 128)), long((128, 64)), long((None, None))]
)
def test_a_frozen_weight_passes_a_gradient_to_x(block):
    w = jg.quantize(W, block)
    _, dx = run(with_gradients(lambda x: grouped(x, w, OFFSETS)), COTANGENT, X)
    reference.assert_close(dx, reference.grouped_gradients(X, W, COTANGENT, OFFSETS)[0], GEMM)


def test_gathered_rows_and_a_fused_epilogue():
    ids, bias = np.random.default_rng(0).integers(-1, E, (90, 2), np.int32), normal((E, N))

    def step(gemm):
        def layer(x, w, bias):
            return gemm(x, w, gather=jg.route(ids, E), bias=bias, glu=jg.swiglu)

        return with_gradients(layer)(normal((180, N // 2)), X[:90], W, bias)

    ours, in_16_bits = run(lambda: (step(grouped), step(jg.grouped_gemm)))
    for actual, wanted in zip(ours, in_16_bits, strict=True):
        reference.assert_close(actual, f64(wanted), 1.2e-1)


def assert_near(actual, expected):
    for name, a in actual.items():
        reference.assert_close(np.asarray(a), expected[name], GEMM)


def test_vmap_with_repeated_and_invalid_ids_and_a_shared_weight():
    case = CASES["grouped-fp8"]
    examples = [case.inputs(seed) for seed in range(2)]
    arrays = jax.tree.map(lambda *each: np.stack(each), *examples) | {"w": examples[0]["w"]}

    def transform(function):
        return value_and_gradients(lambda w, **own: jax.vmap(lambda own: function(w=w, **own))(own))

    assert_near(run(transform(grouped), arrays), in_float64(transform(case.twin), arrays))


@pytest.mark.parametrize(
    ("name", "specs", "mesh"),
    [
        ("fp8", {"x": P("rows"), "w": P("model")}, cpu_mesh()),
        long("fp8", {"x": P("rows"), "w": P(None, "model")}, cpu_mesh()),
        long("grouped-fp8", {"x": P("rows"), "w": P("model")}, cpu_mesh()),
        long("grouped-fp8", {"x": P("rows"), "w": P(None, "model")}, cpu_mesh(AUTO, AUTO)),
    ],
)
def test_on_a_mesh(name, specs, mesh):
    case = CASES[name]
    step = value_and_gradients(case.with_options(fp8_gradients=True))
    with jax.set_mesh(mesh):
        found = jax.jit(step, compiler_options=QUICK_ON_CPU)(placed(mesh, case.inputs(), specs))
    assert_near(found, in_float64(value_and_gradients(case.twin), case.inputs()))


def test_forward_mode_keeps_a_tiny_tangent():
    x, w, tangent = X[:64], W[0], normal((64, K), seed=1, scale=1e-12)
    _, found = run(lambda x, t: jax.jvp(lambda x: dense(x, w), [x], [t]), x, tangent)
    reference.assert_close(found, reference.gemm(tangent, w), GEMM)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), long(8, 0, 8), long(8, 8, 0)])
def test_an_empty_axis(m, n, k):
    def multiply(x, w):
        return dense(x, w[0]) + grouped(x, w, group_sizes=int32(m))

    _, dx, dw = jax.jit(with_gradients(multiply))(normal((m, n)), normal((m, k)), normal((1, n, k)))
    assert not f64(dx).any()
    assert not f64(dw).any()


def test_the_backward_pass_keeps_fp8_alone(capsys):
    print_saved_residuals(dense, X[:64], W[0])
    saved = sorted(line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert saved == ["f32[2,3]", "f32[64,3]", "f8_e4m3fn[200,272]", "f8_e4m3fn[64,272]"]


def second_derivatives(gemm):
    def loss(x, w):
        return jnp.square(gemm(x, w)).sum() / 256

    def size_of_gradients(x, w):
        return sum(jnp.square(g).sum() for g in jax.grad(loss, (0, 1))(x, w))

    return jax.grad(size_of_gradients, (0, 1))


def test_only_a_16_bit_backward_pass_has_derivatives_of_its_own():
    x, w = lossless((48, 128), np.float32), lossless((64, 128), np.float32)
    wanted = in_float64(second_derivatives(lambda x, w: x @ w.T), x, w)
    for actual, own in zip(run(second_derivatives(jg.fp8_gemm), x, w), wanted, strict=True):
        reference.assert_close(actual, own, 1e-2)
    with pytest.raises(TypeError, match="FP8 gradients has first derivatives only"):
        jax.eval_shape(second_derivatives(dense), x, w)


@pytest.mark.parametrize(
    ("block", "options", "kind", "message"),
    [
        ((1, 128), {"fp8_gradients": True}, ValueError, r"w in blocks of \(1, 128\).*backward"),
        ((128, 128), {"w_layout": "kn"}, ValueError, 'BlockScaled, which needs w_layout="nk"'),
        ((128, 128), {"fp8_gradients": "yes"}, TypeError, "fp8_gradients must be True or False"),
    ],
)
def test_errors(block, options, kind, message):
    w = jax.eval_shape(lambda w: jg.quantize(w, block), W[0])
    with pytest.raises(kind, match=message):
        jax.eval_shape(functools.partial(jg.fp8_gemm, **options), X, w)
