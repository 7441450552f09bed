"""Seeded random weight-only GEMMs and x's gradients against float64, on random plans."""

import math
import random

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e8m0fnu
from quantized.weights import PACKED, natural
from support import reference
from support.inputs import block_scaled, normal
from support.reference import WEIGHT_ONLY, WEIGHT_ONLY_GRADIENT, f64
from support.running import compile_for

import jax_gemm as jg
from stress.recipes import draw_bounds, draw_ids, draw_size, random_plans

RECIPES, SHAPES, DRAWS = 60, 3, 2
KINDS = (*PACKED, "fp8", "fp8")
SIDES = (1, 32, 64, 128, None)


def draw_format(kind, choose):
    """A function from a shape and a seed to a weight, and what K is a multiple of."""
    scale_dtype = choose.choice([bfloat16, np.float16, np.float32])
    if kind == "fp8":
        block, dtype = (
            tuple(choose.choices(SIDES, k=2)),
            choose.choice([scale_dtype, float8_e8m0fnu]),
        )
        return lambda shape, seed: block_scaled(shape, block, seed=seed, scales_dtype=dtype), 1
    is_int4 = PACKED[kind]["format"] == "int4"
    group = choose.choice([32, 64, 96, 128, 384]) if is_int4 else PACKED[kind]["group_size"]

    def make(shape, seed):
        given = natural(shape, kind, seed, group)
        given["scales"] = given["scales"].astype(scale_dtype) if is_int4 else given["scales"]
        return jax.device_get(jg.PackedWeight.from_codes(**given))

    return make, math.lcm(group, 32)


@pytest.mark.parametrize(
    "number",
    [pytest.param(n, marks=[pytest.mark.long] * (n not in (1, 4))) for n in range(RECIPES)],
)
def test_a_random_weight_only_gemm(number, seed, long):
    choose, rng = random.Random(f"{seed} {number}"), np.random.default_rng([seed, number])
    make, k_step = draw_format(KINDS[number % len(KINDS)], choose)
    dtype = choose.choice([bfloat16, bfloat16, np.float16])
    is_grouped, parts = choose.random() < 0.6, choose.choice([1, 2])

    def step(x, w, cotangent, *routing):
        gemm = jg.grouped_gemm if is_grouped else jg.gemm
        glu = (lambda gate, up: gate - up) if parts == 2 else None
        y, pullback = jax.vjp(lambda x: gemm(x, w, *routing, glu=glu), x)
        return y, *pullback(cotangent)

    with random_plans((seed, number)):
        for _ in range(SHAPES if long else 1):
            m, n = draw_size(choose, 700), draw_size(choose, 400)
            k = -(-draw_size(choose, 1200) // k_step) * k_step
            experts, groups = choose.randint(1, 4), choose.choice([1, 5, 33]) if is_grouped else 1
            call = None
            for draw in range(DRAWS):
                w = make((experts, parts * n, k), draw)
                x, cotangent = normal((m, k), dtype, seed=draw), normal((m, n), dtype, seed=7)
                routing = [0, m], [0]
                if is_grouped:
                    bounds = draw_bounds(rng, m, groups, by_sizes=False)
                    routing = bounds, draw_ids(rng, groups, experts)
                arguments = (x, w, cotangent, *routing) if is_grouped else (x, w[0], cotangent)
                print(jax.tree.map(jax.typeof, arguments), parts, draw)
                call = call or compile_for(step, *arguments, kernels=True)
                y, dx = call(*arguments)

                halves = np.split(f64(w), parts, 1)
                worth, size = halves[0] - sum(halves[1:]), sum(map(np.abs, halves))
                for found, a, axes, bound in (
                    (y, f64(x), (0, 1, 2), WEIGHT_ONLY),
                    (dx, f64(cotangent), (0, 2, 1), WEIGHT_ONLY_GRADIENT),
                ):
                    expected = reference.grouped_gemm(a, worth.transpose(axes), *routing)
                    magnitude = reference.grouped_gemm(np.abs(a), size.transpose(axes), *routing)
                    reference.assert_within(found, expected, magnitude, bound)
