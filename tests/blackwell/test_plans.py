"""Every problem gets an `sm100` plan, and a forced choice is kept or refused."""

import dataclasses
import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from jax_gemm import Config
from jax_gemm._src.core import target
from jax_gemm._src.core.formats import Format
from jax_gemm._src.tuning import sm100
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.ranking import sm100_plans
from jax_gemm._src.tuning.select import select

DENSE = Problem(kind="batched", dtype=np.dtype(bfloat16), m=4096, n=4096, k=4096)
FP8 = {"dtype": np.dtype(float8_e4m3fn), "scale_block": (128, 128)}
GROUPED = {"kind": "grouped", "groups": 16}
MXFP4 = {"w_format": Format("mxfp4", (1, 32), np.dtype(np.uint8))}
MXFP8 = {"w_format": Format("fp8", (1, 32), np.dtype(np.uint8))}
TRANSPOSED = {"x_k_major": False, "w_k_major": False}
KINDS = {
    "dense": {},
    "gradient": TRANSPOSED,
    "gated kn": {"gated": True, "w_k_major": False, "epilogue_cost": 9},
    "planes": GROUPED | {"plane_splits": (1,)},
    "row sums": GROUPED | {"row_block": 64, "w_k_major": False},
    "wgrad": {"kind": "grouped_wgrad", "batch": 16, "groups": 16} | TRANSPOSED,
    "gathered pair": GROUPED | {"gathered": "x", "gated": True, "pairing": "halves"},
    "gathered wgrad": {"kind": "grouped_wgrad", "groups": 16, "gathered": "w"} | TRANSPOSED,
    "fp8 wgrad": FP8 | {"kind": "grouped_wgrad", "groups": 16, "scale_block": (1, 128)},
    "fp8 gated": FP8 | {"gated": True},
    "fp8 quantizing": FP8 | GROUPED | {"gated": True, "row_block": 128},
    "mxfp4 gated": MXFP4 | GROUPED | {"gated": True, "gathered": "x"},
    "mxfp4 dgrad": MXFP4 | GROUPED | {"w_k_major": False, "row_block": 16},
    "mxfp8 gated": MXFP8 | {"gated": True},
}


def choose(problem=DENSE, **choices):
    return select(problem, target.named("sm_100a"), Config(backend="sm100", **choices))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_problem_has_a_plan(kind):
    for m, (n, k) in itertools.product((1, 77, 8192), ((2, 16), (4096, 4096), (200, 100_000))):
        plan = choose(dataclasses.replace(DENSE, m=m, n=n, k=k, **kind))
        assert plan.backend == "sm100" and plan.stages >= 3


def test_large_gemms_get_pairs_and_few_rows_are_swapped():
    assert sm100.is_paired(choose(), DENSE)
    assert choose(dataclasses.replace(DENSE, m=64, **GROUPED)).swap_ab


def test_narrow_tiles_are_for_gemms_that_would_leave_sms_idle():
    assert sm100.is_narrow(choose(dataclasses.replace(DENSE, m=16)))
    assert not sm100.is_narrow(choose(dataclasses.replace(DENSE, m=16, n=16384)))


def test_no_plan_is_offered_for_an_fp8_weight_that_the_kernel_would_transpose():
    gpu, problem = target.named("sm_100a"), dataclasses.replace(DENSE, **FP8)
    assert sm100_plans(problem, gpu, Config())
    assert not sm100_plans(dataclasses.replace(problem, w_k_major=False), gpu, Config())


def test_forced_choices_are_kept():
    choices = {"tile": (48, 128, 128), "stages": 3, "swap_ab": True, "cluster": (2, 3), "pdl": True}
    assert {name: getattr(choose(**choices), name) for name in choices} == choices


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"split_k": 2}, "does not split K"),
        ({"tile": (96, 192, 64)}, "tile m is 32, 64, 128 or 256"),
        ({"tile": (64, 192, 64)}, "tile n is 64, 128 or 256"),
        ({"tile": (256, 256, 64)}, "fit in half of tensor memory"),
        ({"tile": (128, 128, 48)}, r"multiple of \(\d+, \d+, 64\)"),
        ({"tile": (128, 256, 64), "stages": 8}, "shared memory"),
        ({"tile": (128, 192, 64), "cluster": (2, 1)}, "a pair halves tile n"),
        ({"cluster": (4, 4)}, "at most 8 CTAs"),
    ],
)
def test_a_choice_that_cannot_serve_says_why(choices, message):
    with pytest.raises(ValueError, match=message):
        choose(dataclasses.replace(DENSE, w_k_major=False), **choices)


@pytest.mark.parametrize(
    ("tile", "message"),
    [((64, 64, 64), "tile n is 128 or 256"), ((128, 256, 256), "two decoded stages must fit")],
)
def test_a_tile_that_cannot_hold_a_decoded_weight_says_why(tile, message):
    with pytest.raises(ValueError, match=message):
        choose(dataclasses.replace(DENSE, **MXFP4), tile=tile)
