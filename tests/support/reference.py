"""The contract's meaning in float64 NumPy, and its accuracy. It shares no code with the library."""

import itertools

import numpy as np

import jax_gemm as jg

# The relative error in norm that a result of each dtype may have.
FROM_16_BIT = {"bfloat16": 3e-3, "float16": 5e-4, "float32": 3e-5}
FROM_FP8 = {"bfloat16": 3e-3, "float16": 1e-3, "float32": 1e-3}
GRADIENT = {"bfloat16": 6e-3, "float16": 1e-3}
# A weight-only GEMM may round the decoded weight to x's dtype.
WEIGHT_ONLY, WEIGHT_ONLY_GRADIENT = 4e-3, 7e-3
# Below this many elements, rounding alone can break a bound on the norm.
FEW_ELEMENTS = 256


def bounds_for(w):
    return FROM_FP8 if isinstance(w, jg.BlockScaled) else FROM_16_BIT


E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def f64(a):
    """An array, or what a `BlockScaled` or a `PackedWeight` is worth, in float64."""
    if isinstance(a, jg.PackedWeight):
        return _packed_f64(a)
    if not isinstance(a, jg.BlockScaled):
        return np.asarray(a).astype(np.float64)
    values, scales = f64(a.values), scales_f64(a.scales)
    for axis in (-1, -2)[: values.ndim]:
        side = a.block[axis] or values.shape[axis] + 1
        scales = np.take(scales, np.arange(values.shape[axis]) // side, axis)
    return values * scales


def scales_f64(scales):
    """Bytes are E8M0."""
    if scales.dtype != np.uint8:
        return f64(scales)
    return np.where(scales == 255, np.nan, 2.0 ** (f64(scales) - 127))


def _packed_f64(w):
    """Version 1 of the stored format, as docs/quantized.md words it."""
    words = np.asarray(w.codes)
    k = np.arange(4 * words.shape[-1])
    codes = words[..., k // 32 * 8 + k % 8] >> 4 * (k % 32 // 8) & 15

    def by_element(a):
        return a[..., k // w.group_size, :].swapaxes(-1, -2)

    zeros = 8 if w.zeros is None else by_element(f64(w.zeros))
    values = codes - zeros if w.format == "int4" else E2M1[codes]
    multiplier = 1 if w.multiplier is None else f64(w.multiplier).swapaxes(-1, -2)
    return values * by_element(scales_f64(np.asarray(w.scales))) * multiplier


def gemm(x, w):
    """x `[..., M, K]` times w `[..., N, K]`."""
    return f64(x) @ np.swapaxes(f64(w), -1, -2)


def gradients(x, w, cotangent):
    """The cotangents of x and w in `gemm`. That of a shared operand is summed."""
    x, w, cotangent = f64(x), f64(w), f64(cotangent)

    def summed_to(a, shape):
        padded = (1,) * (a.ndim - len(shape)) + shape
        return a.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)

    return summed_to(cotangent @ w, x.shape), summed_to(cotangent.swapaxes(-1, -2) @ x, w.shape)


def groups(offsets, expert_ids, rows, experts):
    """The row slice and expert of each group that has both, as device routing is read."""
    bounds = itertools.accumulate((min(max(int(offset), 0), rows) for offset in offsets), max)
    ids = range(experts) if expert_ids is None else map(int, expert_ids)
    return [
        (slice(start, stop), expert)
        for (start, stop), expert in zip(itertools.pairwise(bounds), ids, strict=True)
        if start < stop and 0 <= expert < experts
    ]


def grouped_gemm(x, w, offsets, expert_ids=None):
    """x `[M, K]` times w `[E, N, K]`."""
    x, w = f64(x), f64(w)
    y = np.zeros((len(x), w.shape[1]))
    for rows, expert in groups(offsets, expert_ids, len(x), len(w)):
        y[rows] = x[rows] @ w[expert].T
    return y


def grouped_gradients(x, w, cotangent, offsets, expert_ids=None):
    """The cotangents of x and w in `grouped_gemm`."""
    x, w, cotangent = f64(x), f64(w), f64(cotangent)
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    for rows, expert in groups(offsets, expert_ids, len(x), len(w)):
        dx[rows] = cotangent[rows] @ w[expert]
        dw[expert] += cotangent[rows].T @ x[rows]
    return dx, dw


def assert_close(actual, expected, bounds=FROM_16_BIT, *, magnitude=None):
    """Holds `actual` to the bound for its dtype. An `expected` of zeros must be met exactly.

    Given `magnitude`, which is Σ|x||w|, a result of few elements is judged by element instead.
    """
    assert actual.shape == expected.shape
    bound = bounds[actual.dtype.name] if isinstance(bounds, dict) else bounds
    error = f64(actual) - expected
    if magnitude is not None and error.size < FEW_ELEMENTS:
        assert (np.abs(error) <= 2 * bound * magnitude).all()
    else:
        size, norm = np.linalg.norm(error), np.linalg.norm(expected)
        assert size <= bound * norm, f"the error's norm is {size:.3g} of {norm:.3g}, over {bound}"


def assert_within(actual, expected, magnitude, bound):
    """By element against `magnitude`, and in norm too if enough elements are not zero."""
    assert (np.abs(f64(actual) - expected) <= 2 * bound * magnitude + 2.0**-24).all()
    if np.count_nonzero(expected) >= FEW_ELEMENTS:
        assert_close(actual, expected, bound)


def assert_gemm(y, x, w, bounds=FROM_16_BIT):
    assert_close(y, gemm(x, w), bounds, magnitude=gemm(np.abs(f64(x)), np.abs(f64(w))))


def assert_grouped_gemm(y, x, w, offsets, expert_ids=None, bounds=FROM_16_BIT):
    """Checks the whole result, each group by itself, and that all other rows are exactly zero."""
    x, w = f64(x), f64(w)
    expected = grouped_gemm(x, w, offsets, expert_ids)
    assert y.shape == expected.shape
    untouched = np.ones(len(x), bool)
    for rows, expert in groups(offsets, expert_ids, len(x), len(w)):
        is_small = expected[rows].size < FEW_ELEMENTS
        magnitude = np.abs(x[rows]) @ np.abs(w[expert]).T if is_small else None
        assert_close(y[rows], expected[rows], bounds, magnitude=magnitude)
        untouched[rows] = False
    assert not f64(y[untouched]).any()
    if np.count_nonzero(expected) >= FEW_ELEMENTS:
        assert_close(y, expected, bounds)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()
