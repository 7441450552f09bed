"""`fp8=True` on the drop-ins, against lax in float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import reference
from support.inputs import abstract, int32, normal, offsets_of
from support.running import run, with_gradients
from support.twins import in_float64

import jax_gemm as jg
from fp8_training.bounds import GEMM, MIN_ERROR

SIZES = int32(40, 0, 130)
OVER_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
# The function's name, the operands' shapes, and its other arguments.
CALLS = {
    "linear": ("dot_general", (2, 40, 136), (136, 72), (([2], [0]), ([], []))),
    "x by columns": ("dot_general", (136, 40), (72, 136), (([0], [1]), ([], []))),
    "heads": ("dot_general", (2, 40, 4, 34), (4, 34, 2, 36), (([2, 3], [0, 1]), ([0], [2]))),
    "ragged rows": ("ragged_dot", (180, 136), (3, 136, 72), SIZES),
    "ragged sum": ("ragged_dot_general", (180, 136), (180, 72), SIZES, OVER_ROWS),
}


@pytest.mark.parametrize("name", CALLS)
def test_all_three_gemms_are_in_fp8(name):
    function, x_shape, w_shape, *rest = CALLS[name]

    def ours(x, w):
        return getattr(jg, function)(x, w, *rest, fp8=True)

    def twin(x, w):
        if name != "ragged sum":
            return getattr(lax, function)(x, w, *rest)
        # lax cannot differentiate this mode.
        return jnp.stack([x[a:b].T @ w[a:b] for a, b in itertools.pairwise(offsets_of(SIZES))])

    x, w = normal(x_shape, np.float32), normal(w_shape, np.float32)
    cotangent = normal(jax.eval_shape(twin, x, w).shape, x.dtype)
    arrays = 1e-12 * cotangent, x, w
    found = run(with_gradients(ours), *arrays)
    for actual, wanted in zip(found, in_float64(with_gradients(twin), *arrays), strict=True):
        assert actual.dtype == np.float32
        reference.assert_close(actual, wanted, GEMM)
        with pytest.raises(AssertionError):
            reference.assert_close(actual, wanted, MIN_ERROR)


@pytest.mark.flax
def test_a_flax_layer_switches_with_one_keyword():
    from flax import nnx

    def gradient(**options):
        layer = nnx.Linear(136, 72, dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **options)
        loss = nnx.jit(nnx.grad(lambda layer, x: jnp.sin(layer(x) / 4).mean()))
        return np.asarray(loss(layer, normal((40, 136))).kernel[...])

    found = gradient(dot_general=functools.partial(jg.dot_general, fp8=True))
    reference.assert_close(found, reference.f64(gradient()), GEMM)


@pytest.mark.parametrize(
    ("dtype", "options", "kind", "message"),
    [
        (np.int8, {}, TypeError, "with fp8=True, lhs must be bfloat16, float16 or float32"),
        (np.float32, {"precision": "F32_F32_F32"}, ValueError, "cannot honour precision"),
        (np.float32, {"fp8": 1}, TypeError, "fp8 must be True or False"),
    ],
)
@pytest.mark.parametrize("name", ["linear", "ragged rows"])
def test_what_fp8_cannot_honour_is_an_error(name, dtype, options, kind, message):
    function, *shapes, rest = CALLS[name]
    x, w = (abstract(*shape, dtype=dtype) for shape in shapes)
    with pytest.raises(kind, match=message):
        jax.eval_shape(lambda *a: getattr(jg, function)(*a, rest, **{"fp8": True} | options), x, w)
