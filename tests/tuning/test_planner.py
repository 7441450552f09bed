"""The planner: every problem gets a plan that works, and a forced choice is kept or refused."""

import dataclasses
import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from jax_gemm import Config
from jax_gemm._src.core import target
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.jit import source
from jax_gemm._src.tuning.constraints import cannot_implement
from jax_gemm._src.tuning.plan import max_tiles, spare_smem
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.select import select, select_for_share

H100, A100 = target.named("sm_90a"), target.named("sm_80")
DENSE = Problem(kind="batched", dtype=np.dtype(bfloat16), m=512, n=2112, k=7168)
FP8 = {"dtype": np.dtype(float8_e4m3fn), "scale_block": (128, 128)}
GROUPED = {"kind": "grouped", "groups": 16}
TRANSPOSED = {"x_k_major": False, "w_k_major": False}
KINDS = {
    "dense": {},
    "kn": {"w_k_major": False},
    "gradient": TRANSPOSED,
    "gated kn": {"gated": True, "w_k_major": False, "epilogue_cost": 9},
    "grouped": GROUPED,
    "planes": GROUPED | {"plane_splits": (1,)},
    "gathered row sums": GROUPED | {"gathered": "x", "row_block": 64, "w_k_major": False},
    "wgrad": {"kind": "grouped_wgrad", "batch": 16, "groups": 16, "gathered": "w"} | TRANSPOSED,
    "fp8": FP8,
    "fp8 quantizing": FP8 | GROUPED | {"gated": True, "row_block": 128, "gathered": "x"},
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120"])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_problem_has_a_plan_that_fits(kind, arch):
    gpu = target.named(arch)
    for m, (n, k) in itertools.product((1, 77, 8192), ((2, 16), (4096, 4096), (200, 100_000))):
        problem = dataclasses.replace(DENSE, m=m, n=n, k=k, **kind)
        plan = select(problem, gpu, Config())
        assert cannot_implement(plan, problem, gpu) is None
        assert spare_smem(plan, problem, gpu) >= 0


def test_small_gpus_have_99_kb_of_shared_memory():
    assert {target.named(a).shared_bytes for a in ("sm_86", "sm_89", "sm_120")} == {99 * 1024}


@pytest.mark.parametrize(
    "choices",
    [
        {"backend": "mma", "tile": (16, 64, 256), "swap_ab": True, "split_k": 5, "pdl": True},
        {"backend": "mma", "split_k": 16, "stages": 3},
        {"backend": "sm90", "tile": (128, 176, 64), "cluster": (2, 2)},
        {"swap_ab": False, "split_k": 2},
    ],
)
def test_forced_choices_are_kept(choices):
    plan = select(DENSE, H100, Config(**choices))
    assert {name: getattr(plan, name) for name in choices} == choices


@pytest.mark.parametrize(
    ("gpu", "choices", "message"),
    [
        (A100, {"backend": "sm90"}, "needs an H100"),
        (A100, {"pdl": True}, "pdl needs sm_90"),
        (H100, {"backend": "sm100"}, "needs a B200"),
        (H100, {"backend": "mma", "cluster": (2, 1)}, "no multicast"),
        (H100, {"split_k": 2, "cluster": (2, 1)}, "not both"),
        (H100, {"tile": (64, 64, 48)}, r"multiple of \(\d+, \d+, 64\)"),
        (H100, {"tile": (256, 256, 64)}, "accumulators"),
        (H100, {"tile": (128, 256, 64), "stages": 6}, "shared memory"),
        (H100, {"stages": 1}, "stages must be from 2"),
        (H100, {"split_k": 100}, "at most"),
    ],
)
def test_a_choice_that_cannot_serve_says_why(gpu, choices, message):
    with pytest.raises(ValueError, match=message):
        select(DENSE, gpu, Config(**choices))


def test_pdl_is_the_default_of_sm90_alone():
    def has_pdl(gpu, **choices):
        return select(DENSE, gpu, Config(**choices)).pdl

    assert has_pdl(H100)
    assert not any([has_pdl(H100, pdl=False), has_pdl(H100, backend="mma"), has_pdl(A100)])


@pytest.mark.parametrize("kind", [{}, FP8, GROUPED])
def test_a_batch_invariant_sum_does_not_depend_on_m(kind):
    problems = [dataclasses.replace(DENSE, m=m, **kind) for m in (1, 31, 32, 200, 4096)]
    plans = [select(problem, H100, Config(batch_invariant=True)) for problem in problems]
    assert len({(plan.backend, plan.split_k) for plan in plans}) == 1


def test_a_forced_split_of_a_batch_invariant_sum_does_not_depend_on_m():
    problems = [dataclasses.replace(DENSE, m=m) for m in (1, 31, 200, 4096)]
    config = Config(batch_invariant=True, split_k=3)
    assert len({select(problem, H100, config).tile[2] for problem in problems}) == 1


@pytest.mark.parametrize(
    ("splits", "width", "is_staged"),
    [((128,), 128, True), ((100,), 128, False), ((128,), 96, False), ((), 96, True)],
)
def test_no_store_by_tma_crosses_the_edge_of_a_plane(splits, width, is_staged):
    problem = dataclasses.replace(DENSE, plane_splits=splits, **GROUPED)
    config = Config(backend="sm90", tile=(128, width, 64), swap_ab=False, split_k=1)
    assert bool(select(problem, H100, config).staging_buffers) == is_staged


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"tile_arrays": 1}, 1),
        ({"tile_arrays": 2, "gated": True}, 2),
        ({"tile_arrays": 3}, 0),
        ({"tile_arrays": 1, "n": 2110}, 0),
        ({"tile_arrays": 1, "row_block": 128}, 0),
    ],
)
def test_only_arrays_that_tma_can_load_go_through_the_stages(changes, expected):
    config = Config(backend="sm90", tile=(128, 256, 64), swap_ab=False, split_k=1)
    plan = select(dataclasses.replace(DENSE, **changes), H100, config)
    assert plan.tile_inputs == expected


@pytest.mark.parametrize(
    ("m", "groups", "streams"), [(64, 1, True), (256, 16, True), (1024, 16, False)]
)
def test_w_is_streamed_only_if_a_busy_group_would_fit_one_tile(m, groups, streams):
    problem = dataclasses.replace(DENSE, kind="grouped", m=m, groups=groups)
    assert select(problem, H100, Config(backend="sm90", tile=(64, 128, 64))).streams_w == streams


def test_a_split_does_not_count_on_more_clusters_than_the_gpu_holds():
    """Forty clusters of three CTAs seem to fit on an H100, and take two waves."""
    plan = select(dataclasses.replace(DENSE, m=3, n=40 * 64, k=9728), H100, Config())
    assert (plan.split_k, plan.tile[1]) != (3, 64)


def test_row_blocks_wider_than_a_subtile_defer_no_stores():
    config = Config(backend="sm90", tile=(128, 256, 64), swap_ab=False, split_k=1)
    assert select(DENSE, H100, config).deferred_stores
    assert not select(dataclasses.replace(DENSE, row_block=128), H100, config).deferred_stores


def test_a_gate_up_exchange_needs_staging_buffers():
    gated = dataclasses.replace(DENSE, gated=True)
    config = Config(backend="sm90", tile=(256, 128, 64), swap_ab=True, split_k=1)
    assert select(gated, H100, config).staging_buffers >= 2
    with pytest.raises(ValueError, match="needs staging buffers"):
        select(dataclasses.replace(gated, has_tma_result=False), H100, config)


def test_sizes_stay_out_of_the_source():
    plan, fusion = select(DENSE, H100, Config()), Fusion.identity(bfloat16)
    other = dataclasses.replace(DENSE, m=3, n=40, k=80, batch=9)
    assert source.gemm(plan, DENSE, fusion, ()) == source.gemm(plan, other, fusion, ())


def test_max_tiles_bounds_any_routing():
    problem = dataclasses.replace(DENSE, n=64, m=300, **GROUPED)
    plan = select(problem, H100, Config(tile=(16, 64, 64), split_k=2))
    rng = np.random.default_rng(0)
    routings = [np.arange(1, 18), *np.sort(rng.integers(301, size=(1000, 17)))]
    tiles = [-(-np.diff([0, *offsets, 300]) // 16) for offsets in routings]
    assert max(map(sum, tiles)) == max_tiles(plan, problem)


def test_a_bad_target_names_the_variable(monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TARGET", "hopper")
    with pytest.raises(ValueError, match=r"JAX_GEMM_TARGET must name .* got 'hopper'"):
        target.current()


@pytest.mark.parametrize(("rows", "splits"), [(256, True), (512, False)])
def test_a_share_of_many_rows_does_not_split_k_unless_asked(rows, splits):
    problem = dataclasses.replace(DENSE, kind="grouped", groups=2, m=rows, n=256)
    expected, _, plan = select_for_share(problem, 32, H100, Config())
    assert expected.m == rows // 32
    assert (plan.split_k > 1) == splits
    assert select_for_share(problem, 32, H100, Config(split_k=2)).plan.split_k == 2
