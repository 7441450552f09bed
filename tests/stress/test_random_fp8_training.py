"""Seeded random GEMMs with FP8 gradients against float64, on random plans.

The operands are powers of two, which any block quantises exactly, so the bounds are tight.
"""

import functools
import random

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import reference
from support.reference import FROM_FP8, f64
from support.running import compile_for

import jax_gemm as jg
from stress.recipes import draw_bounds, draw_ids, draw_size, random_plans

RECIPES, SHAPES, DRAWS = 32, 3, 3


def powers_of_two(rng, shape, dtype):
    """Each 64 x 64 block has a magnitude of its own, so that a misplaced scale shows."""
    rows, columns = (np.arange(size) // 64 for size in shape[-2:])
    by_block = rng.integers(4, size=(*shape[:-2], rows[-1] + 1, columns[-1] + 1))
    exponents = by_block[..., rows[:, None], columns] + rng.integers(3, size=shape)
    return (rng.choice([-1, 1], shape) * 0.5**exponents).astype(dtype)


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.long] * (n != 1)) for n in range(RECIPES)]
)
def test_a_random_gemm_with_fp8_gradients(number, seed, long):
    choose, rng = random.Random(f"{seed} fp8 {number}"), np.random.default_rng([seed, number])
    dtype, is_grouped = choose.choice([bfloat16, bfloat16, np.float16, np.float32]), number % 4 > 0
    frozen_block = tuple(choose.choices([64, 128], k=2)) if number % 5 == 4 else None
    layout = "nk" if frozen_block else choose.choice(["nk", "kn"])
    gemm = jg.grouped_fp8_gemm if is_grouped else jg.fp8_gemm
    gemm = functools.partial(gemm, fp8_gradients=True, w_layout=layout, out_dtype=dtype)

    def multiply(x, w, routing):
        w = w if is_grouped else w[0]
        if frozen_block:
            w = jg.quantize(jax.lax.stop_gradient(w), frozen_block)
        return gemm(x, w.mT if layout == "kn" else w, *routing * is_grouped)

    def step(x, w, cotangent, *routing):
        y, pullback = jax.vjp(functools.partial(multiply, routing=routing), x, w)
        return y, *pullback(cotangent)[: 1 if frozen_block else 2]

    def in_float64(x, w, cotangent, *routing):
        y = reference.grouped_gemm(x, w, *routing)
        return y, *reference.grouped_gradients(x, w, cotangent, *routing)

    with random_plans((seed, number)):
        for _ in range(SHAPES if long else 1):
            m, n, k = draw_size(choose, 1500), draw_size(choose, 700), draw_size(choose, 700)
            experts, groups = choose.randint(1, 4), choose.choice([1, 5, 33])
            shapes, call = [(m, k), (experts if is_grouped else 1, n, k), (m, n)], None
            for draw in range(DRAWS):
                arrays = [powers_of_two(rng, shape, dtype) for shape in shapes]
                routing = np.int32([0, m]), np.int32([0])
                if is_grouped:
                    bounds = draw_bounds(rng, m, groups, by_sizes=False)
                    routing = bounds, draw_ids(rng, groups, experts)
                print(shapes, np.dtype(dtype), layout, frozen_block, draw)
                call = call or compile_for(step, *arrays, *routing, kernels=True)
                expected = in_float64(*arrays, *routing)
                magnitudes = in_float64(*(np.abs(f64(a)) for a in arrays), *routing)
                results = call(*arrays, *routing)
                for found, wanted, magnitude in zip(results, expected, magnitudes, strict=False):
                    reference.assert_within(found, wanted, magnitude, FROM_FP8[found.dtype.name])
