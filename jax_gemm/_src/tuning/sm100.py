"""Plans for the `sm100` mainloop. ffi/kernels/sm100/ asserts the same constraints.

With no Blackwell to measure, plans are ranked by the data sheet's rates alone.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.constraints import cannot_implement, smem_overflow
from jax_gemm._src.tuning.plan import (
    STAGING_BUFFER_BYTES,
    Plan,
    can_store_by_tma,
    ceil_div,
    column_tiles,
    spare_smem,
    stage_bytes,
)
from jax_gemm._src.tuning.problem import Problem

# A tile's sizes along the tensor cores' A and B operands.
_MMA_TILES = ((128, 256), (16, 32, 64, 128, 192, 256))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_MAX_STAGES = 12
_STAGING_BUFFERS = 2

# For one multiprocessor, on 16-bit operands.
_FLOPS_PER_CYCLE = 8192
_LOADED_BYTES_PER_CYCLE = 48


def serves(problem: Problem, target: Target) -> bool:
    """False if the GEMM is left to `mma`, which can run every kind."""
    if not target.has_tcgen05:
        raise ValueError(
            f"backend 'sm100' needs a B200 or another GPU with tcgen05, not {target.arch}"
        )
    return not problem.w_format


def rank(plans: Sequence[Plan], problem: Problem, target: Target) -> list[Plan]:
    return sorted(plans, key=lambda plan: _cycles(plan, problem, target))


def is_paired(plan: Plan) -> bool:
    """Whether CTAs multiply in pairs, which are neighbours in rank and along A."""
    m, n = plan.cluster
    return m == 1 and n % 2 == 0 if plan.swap_ab else m % 2 == 0


def candidates(problem: Problem, target: Target, config: Config) -> Iterator[Plan]:
    swaps = (False, True) if config.swap_ab is None else (config.swap_ab,)
    clusters = _CLUSTERS if config.cluster is None else (config.cluster,)
    for swap_ab, cluster in itertools.product(swaps, clusters):
        heights, widths = reversed(_MMA_TILES) if swap_ab else _MMA_TILES
        tiles = list(itertools.product(heights, widths, [problem.swizzle_elements]))
        for tile in tiles if config.tile is None else [config.tile]:
            yield Plan(
                backend="sm100",
                tile=tile,
                warp_layout=(2, 1),
                stages=config.stages or 2,
                swap_ab=swap_ab,
                split_k=config.split_k or 1,
                cluster=cluster,
                pdl=bool(config.pdl),
            )


def derive(candidate: Plan, problem: Problem, target: Target, config: Config) -> Plan | str:
    if reason := next(_unsupported(candidate, problem), None) or cannot_implement(
        candidate, problem, target
    ):
        return reason
    plan = _fill_smem(candidate, problem, target, config)
    if _spare_smem(plan, problem, target) < 0:
        return smem_overflow(plan.stages, _stage_bytes(plan, problem), target)
    return plan


def _unsupported(plan: Plan, problem: Problem) -> Iterator[str]:
    """The constraints that only this mainloop has."""
    a, b = plan.mma_tile
    a_axis, b_axis = "nm" if plan.swap_ab else "mn"
    swapped = "with" if plan.swap_ab else "without"
    if plan.split_k > 1:
        yield "it does not split K"
    if a not in _MMA_TILES[0] or b % 16:
        yield f"{swapped} swap_ab, tile {a_axis} is 128 or 256 and tile {b_axis} a multiple of 16"
    if a * b > 128 * 256:
        yield "two tiles must fit in tensor memory, so m * n is at most 128 * 256"
    if problem.gathered and is_paired(plan):
        yield "a pair of CTAs cannot gather rows"
    if problem.gathered and problem.x_k_major and plan.tile[0] > 128:
        yield "its threads keep the gathered rows' indices in registers, so tile m is at most 128"
    b_k_major = problem.x_k_major if plan.swap_ab else problem.w_k_major
    if is_paired(plan) and not b_k_major and b % 128:
        yield f"a pair halves tile {b_axis}, so in this layout that is 128 or 256"


def _stage_bytes(plan: Plan, problem: Problem) -> int:
    half_of_b = plan.mma_tile[1] // 2 * plan.tile[2] * problem.dtype.itemsize
    return stage_bytes(plan, problem) - is_paired(plan) * half_of_b


def _spare_smem(plan: Plan, problem: Problem, target: Target) -> int:
    stageless = spare_smem(dataclasses.replace(plan, stages=0), problem, target)
    return stageless - plan.stages * _stage_bytes(plan, problem)


def _fill_smem(plan: Plan, problem: Problem, target: Target, config: Config) -> Plan:
    """Gives the plan staging buffers if it can use them, then as many stages as fit."""
    if can_store_by_tma(plan, problem):
        room = max(_spare_smem(plan, problem, target), 0) // (2 * STAGING_BUFFER_BYTES)
        plan = dataclasses.replace(plan, staging_buffers=min(room, _STAGING_BUFFERS))
    if config.stages is not None:
        return plan
    room = max(_spare_smem(plan, problem, target), 0) // _stage_bytes(plan, problem)
    return dataclasses.replace(plan, stages=min(plan.stages + room, _MAX_STAGES))


def _cycles(plan: Plan, problem: Problem, target: Target) -> tuple[float, int, int]:
    """For each element of K; then what breaks a tie, a smaller cluster and a smaller tile."""
    (m, n, _), (cluster_m, cluster_n) = plan.tile, plan.cluster
    pieces = min(problem.groups, problem.m) if problem.kind == "grouped" else 1
    piece_rows = ceil_div(problem.m, pieces)
    row_tiles = ceil_div(piece_rows, m * cluster_m)
    rows = ceil_div(piece_rows, row_tiles * cluster_m)
    clusters = problem.batch * pieces * row_tiles * column_tiles(plan, problem)
    waves = ceil_div(clusters * plan.cluster_size, target.multiprocessors)

    size = problem.dtype.itemsize
    multiplied_rows = ceil_div(rows, 16) * 16 if plan.swap_ab else m
    multiply = multiplied_rows * n * size / _FLOPS_PER_CYCLE
    load = (rows / cluster_n + n / cluster_m) * size / _LOADED_BYTES_PER_CYCLE
    # A pair reads half as much of B from each CTA's shared memory.
    unpaired = 1.0 if is_paired(plan) else 1.05
    return waves * max(multiply * unpaired, load), plan.cluster_size, math.prod(plan.tile)
