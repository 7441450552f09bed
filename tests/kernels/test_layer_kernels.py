"""The routing, combining and quantising kernels, against NumPy."""

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from support.inputs import normal, with_nan
from support.reference import assert_close, assert_same_bits, f64
from support.running import run

from jax_gemm._src.backends import cuda
from jax_gemm._src.core.formats import ZERO_ROW

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [
        *((1, 1, 1), (16, 8, 128), (43, 3, 7), (11, 3, 4095), (11, 3, 4096)),
        *(
            (8192, 8, 128),
            (70001, 3, 5),
            (4100, 8, 1023),
            (4100, 8, 1024),
            (2000, 8, 9),
            (3000, 2, 4096),
            (5000, 7, 9000),
        ),
    ],
)
def test_route_is_a_stable_sort(tokens, top_k, experts):
    ids = np.random.default_rng(0).integers(-2, experts + 2, (tokens, top_k), dtype=np.int32)
    routes = run(lambda ids: cuda.route(ids, experts), ids)

    keys = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = np.argsort(keys, kind="stable")
    np.testing.assert_array_equal(routes.offsets, np.searchsorted(keys[order], range(experts + 1)))
    np.testing.assert_array_equal(routes.pairs, order)
    np.testing.assert_array_equal(routes.tokens, order // top_k)
    np.testing.assert_array_equal(
        routes.rows.ravel(), np.where(keys < experts, order.argsort(), -1)
    )


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(bfloat16,) * 2, (np.float16,) * 2, (bfloat16, np.float32), (np.float32, np.float16)],
)
@pytest.mark.parametrize(("top_k", "hidden", "weighted"), [(2, 2048, True), (11, 1037, False)])
def test_combine_skips_pairs_with_no_row(dtype, out_dtype, top_k, hidden, weighted):
    y = normal((90, hidden), dtype)
    rows = np.random.default_rng(0).integers(-9, 99, (50, top_k), dtype=np.int32)
    has_row = (rows >= 0) & (rows < 90)
    weights = normal(rows.shape, np.float32) if weighted else np.ones(rows.shape)

    combined = run(
        lambda y, *rest: cuda.combine(y, *rest, np.dtype(out_dtype)),
        y,
        rows,
        with_nan(weights, ~has_row) if weighted else None,
    )
    assert_close(combined, np.einsum("tj,tjh->th", weights * has_row, f64(y)[rows % 90]))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_combine_gives_a_token_the_same_bits_among_many(dtype):
    """Many tokens take a kernel whose threads each have several chunks."""
    y, rows = normal((90, 1096), dtype), np.random.default_rng(0).integers(-200, 99, (4000, 35))
    rows, weights = rows.astype(np.int32), normal(rows.shape, np.float32)

    def few_and_many(y, rows, weights):
        return [cuda.combine(y, rows[:end], weights[:end], y.dtype) for end in (50, None)]

    few, many = run(few_and_many, y, rows, weights)
    assert_same_bits(many[:50], few)
    shares = np.einsum("tj,tjr->tr", f64(weights), rows[..., None] == np.arange(90))
    assert_close(many, shares @ f64(y))


def quantized_by_numpy(a, block, smallest_amax):
    """Values and scales. XLA:CPU is no oracle, since it rounds some near ties the other way."""
    amax = np.abs(a := a.astype(np.float32))
    for axis, step in zip((-2, -1), block, strict=True):
        amax = np.maximum.reduceat(amax, np.arange(0, a.shape[axis], step), axis)
    scales = np.maximum(amax, np.float32(smallest_amax)) / np.float32(448)
    spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., : a.shape[-2], : a.shape[-1]]
    return (a / spread).clip(-448, 448).astype(float8_e4m3fn), scales


@pytest.mark.parametrize(
    ("dtype", "block"),
    [(bfloat16, (1, 128)), (np.float16, (1, 64)), (np.float32, (128, 128)), (bfloat16, (64, 128))],
)
def test_quantize_rounds_as_float32_division_does(dtype, block):
    a = normal((3, 300, 1003), dtype, scale=5)
    a[0, :128, :128] = 0
    values, scales = jax.tree.leaves(run(lambda a: cuda.quantize(a, block), a))

    jax.tree.map(assert_same_bits, (values, scales), quantized_by_numpy(a, block, 1e-4))


@pytest.mark.parametrize("shape", [(3, 304, 1008), (2, 300, 128)])
def test_quantize_stores_the_transpose_too(shape):
    def with_and_without(a):
        return [cuda.quantize(a, (128, 128), transposes=own) for own in (True, False)]

    both, one = run(with_and_without, normal(shape))
    jax.tree.map(assert_same_bits, both.but(transposed=None), one)
    assert_same_bits(both.transposed, one.values.mT)


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
@pytest.mark.parametrize("tokens", [None, 100])
def test_one_pass_quantises_rows_and_columns(dtype, tokens):
    a, rng = normal((tokens or 300, 333), dtype, scale=1e-12), np.random.default_rng(0)
    rows = rng.integers(ZERO_ROW, 300, 512, dtype=np.int32)
    gather = tokens and rng.integers(tokens, size=300, dtype=np.int32)
    by_row, by_column = run(cuda.quantize_both_ways, a, rows, gather)

    a = a[gather] if tokens else a
    named = rows[rows >= 0]
    values, scales = quantized_by_numpy(a[named], (1, 128), 1e-30)
    assert_same_bits(by_row.values[named], values)
    assert_same_bits(by_row.scales[named], scales)

    gathered = np.where(rows[:, None] >= 0, a[rows], dtype(0))
    values, scales = quantized_by_numpy(gathered.T, (1, 128), 1e-30)
    assert_same_bits(np.concatenate(by_column.values, axis=1), values)
    assert_same_bits(by_column.scales.T[:333], scales)
