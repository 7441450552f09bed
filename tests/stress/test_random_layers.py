"""Seeded random MoE layers against float64, in value and in every gradient."""

import functools
import random

import numpy as np
import pytest
from ml_dtypes import bfloat16
from moe import layers
from moe.layers import FROM_16_BIT, FROM_FP8, WEIGHTS
from quantized.weights import FORMATS, weight
from support.running import compile_for

import jax_gemm as jg
from stress.recipes import draw_ids, draw_size, random_plans

RECIPES, SHAPES, DRAWS = 6, 3, 4
PAIRS = ("w_gate_up", "gate_up_bias")


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.long] * (n > 0)) for n in range(RECIPES)]
)
@pytest.mark.parametrize("kind", ["joined", "pair", "parts", "weight-only"])
def test_a_random_layer(kind, number, seed, long):
    choose, rng = random.Random(f"{seed} {kind} {number}"), np.random.default_rng([seed, number])
    options = {"dtype": choose.choice([bfloat16, np.float16]), "biases": choose.random() < 0.5}
    blocks = {name: tuple(choose.choices([64, 128], k=2)) for name in WEIGHTS if number % 3 == 2}
    pairs = PAIRS[: choose.randint(1, 1 + options["biases"])] if kind == "pair" else ()
    if kind == "parts" and blocks:
        options["dtype"] = bfloat16  # It is what an FP8 GEMM returns.
    if kind == "weight-only":
        blocks, format = {}, choose.choice(FORMATS)
    layer = {"parts": layers.from_parts, "weight-only": functools.partial(jg.moe, fp8=False)}
    step = layers.with_gradients(layer.get(kind, jg.moe))
    with random_plans((seed, number)):
        for _ in range(SHAPES if long else 1):
            # No smaller, or one unlucky rounding could break the bound on a norm.
            tokens, hidden, width = (min_size + draw_size(choose, 400) for min_size in (64, 32, 32))
            experts, top_k = choose.choice([1, 4, 9, 40]), choose.choice([1, 2, 3, 8])
            if kind == "weight-only":
                hidden, width = hidden // 64 * 64 + 64, width // 64 * 64 + 64
            arrays = layers.inputs((tokens,), hidden, width, experts, top_k, seed=seed, **options)
            arrays = layers.in_pairs(arrays, *pairs)
            if kind == "weight-only":
                halves = tuple(weight((experts, width, hidden), format, half) for half in range(2))
                joined = weight((experts, 2 * width, hidden), format)
                arrays["w_gate_up"] = halves if number % 2 else joined
                arrays["w_down"] = weight((experts, hidden, width), format)
            arrays, cotangent = layers.in_fp8(arrays, **blocks), layers.cotangent_for(arrays["x"])
            call = compile_for(lambda *args: step(*args), arrays, cotangent, kernels=True)
            for index in range(DRAWS):
                print(
                    f"{tokens=} {hidden=} {width=} {experts=} {top_k=} {options} {blocks} {index}"
                )
                arrays["expert_ids"] = draw_ids(rng, (tokens, top_k), experts)
                bound = FROM_FP8 if blocks else FROM_16_BIT
                layers.assert_matches(call(arrays, cotangent), layers.expected(arrays), bound)
