"""Plans for the `sm100` mainloop. ffi/kernels/sm100/ asserts the same constraints.

With no Blackwell to measure, plans are ranked by estimates of its rates.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.constraints import MAX_GATHERED_ROWS, cannot_implement, smem_overflow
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

# A tile's sizes along the tensor cores' A and B operands: of whole slabs, and for .ws.
_MMA_TILES = ((128, 256), (16, 32, 64, 128, 192, 256))
_NARROW_TILES = ((32, 64), (64, 128, 256))
_WEIGHT_ONLY_KS = (64, 128, 256)
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_MAX_STAGES = 12
_STAGING_BUFFERS = 2
_TMEM_LANES, _TMEM_COLUMNS = 128, 512

# For one multiprocessor, on 16-bit operands.
_FLOPS_PER_CYCLE = 8192
_LOADED_BYTES_PER_CYCLE = 48
_SMEM_BYTES_PER_CYCLE = 128
# These two are guesses.
_DECODED_PER_CYCLE = 48
_CYCLES_TO_PASS_A_STAGE = 64


def rank(plans: Sequence[Plan], problem: Problem, target: Target) -> list[Plan]:
    def key(plan: Plan) -> tuple[float, ...]:
        """Two stages cannot hide a load. Ties go to a smaller cluster, then a smaller tile."""
        m, n, _ = plan.tile
        return plan.stages < 3, _cycles(plan, problem, target), plan.cluster_size, m * n

    return sorted(plans, key=key)


def is_narrow(plan: Plan) -> bool:
    """Whether the tile has fewer rows of A than tensor memory has lanes, and so takes .ws."""
    return plan.mma_tile[0] < _TMEM_LANES


def is_paired(plan: Plan, problem: Problem) -> bool:
    """Whether CTAs multiply in pairs, which are neighbours in rank and along A."""
    if is_narrow(plan) or problem.w_format:
        return False
    m, n = plan.cluster
    return m == 1 and n % 2 == 0 if plan.swap_ab else m % 2 == 0


def candidates(problem: Problem, target: Target, config: Config) -> Iterator[Plan]:
    swaps = (False, True) if config.swap_ab is None else (config.swap_ab,)
    clusters = _CLUSTERS if config.cluster is None else (config.cluster,)
    for swap_ab, cluster in itertools.product(swaps, clusters):
        for tile in _tiles(problem, swap_ab) if config.tile is None else [config.tile]:
            # .ws gives each block of B as many lanes as A has rows.
            blocks = _TMEM_LANES // tile[swap_ab]
            yield Plan(
                backend="sm100",
                tile=tile,
                warp_layout=(1, blocks) if blocks > 1 else (2, 1),
                stages=config.stages or 2,
                swap_ab=swap_ab,
                split_k=config.split_k or 1,
                cluster=cluster,
                pdl=bool(config.pdl),
            )


def _tiles(problem: Problem, swap_ab: bool) -> Iterator[tuple[int, int, int]]:
    ks = _WEIGHT_ONLY_KS if problem.w_format else (problem.swizzle_elements,)
    for sizes in (_MMA_TILES, _NARROW_TILES):
        heights, widths = reversed(sizes) if swap_ab else sizes
        yield from itertools.product(heights, widths, ks)


def derive(candidate: Plan, problem: Problem, target: Target, config: Config) -> Plan | str:
    reason = next(_unsupported(candidate, problem, target), None)
    if reason := reason or cannot_implement(candidate, problem, target):
        return reason
    plan = _fill_smem(candidate, problem, target, config)
    if _spare_smem(plan, problem, target) < 0:
        return smem_overflow(plan.stages, _stage_bytes(plan, problem), target)
    return plan


def _unsupported(plan: Plan, problem: Problem, target: Target) -> Iterator[str]:
    """The constraints that only this mainloop has."""
    if not target.has_tcgen05:
        yield f"backend 'sm100' needs a B200 or another GPU with tcgen05, not {target.arch}"
    if plan.split_k > 1:
        yield "it does not split K"
    if problem.transposes_w:
        yield "it does not transpose an FP8 weight"
    yield from _illegal_shape(plan, problem)
    if problem.gathered and is_paired(plan, problem):
        yield "a pair of CTAs cannot gather rows"
    if problem.gathered and problem.x_k_major and plan.tile[0] > MAX_GATHERED_ROWS:
        yield (
            "its threads keep the gathered rows' indices in registers, "
            f"so tile m is at most {MAX_GATHERED_ROWS}"
        )


def _illegal_shape(plan: Plan, problem: Problem) -> Iterator[str]:
    """What the instructions' shapes and the size of tensor memory rule out."""
    a, b = plan.mma_tile
    a_axis, b_axis = "nm" if plan.swap_ab else "mn"
    swapped = "with" if plan.swap_ab else "without"
    if a not in _NARROW_TILES[0] + _MMA_TILES[0] or b % 16:
        yield (
            f"{swapped} swap_ab, tile {a_axis} is 32, 64, 128 or 256 "
            f"and tile {b_axis} a multiple of 16"
        )
    if a * b > _TMEM_LANES * _TMEM_COLUMNS // 2:
        yield "a tile must fit in half of tensor memory, so m * n is at most 128 * 256"
    if problem.w_format and plan.swap_ab:
        if is_narrow(plan):
            yield "a quantised weight is decoded into every lane, so tile n is 128 or 256"
        if a // _TMEM_LANES * (ceil_div(b, 32) * 32 + plan.tile[2]) > _TMEM_COLUMNS:
            yield (
                "a tile and two decoded stages must fit in tensor memory, "
                "so (m + k) * n is at most 128 * 512"
            )
    if is_narrow(plan) and _mma_n(plan, problem) not in _NARROW_TILES[1]:
        yield f"with tile {a_axis} below 128, tile {b_axis} is 64, 128 or 256, as are gate and up"
    b_k_major = problem.x_k_major if plan.swap_ab else problem.w_k_major
    if is_paired(plan, problem) and not b_k_major and b % 128:
        yield f"a pair halves tile {b_axis}, so in this layout that is 128 or 256"


def _mma_n(plan: Plan, problem: Problem) -> int:
    """Of a narrow tile, whose gate and up each have an MMA of their own."""
    return plan.mma_tile[1] // (1 if plan.swap_ab else problem.parts)


def _stage_bytes(plan: Plan, problem: Problem) -> int:
    half_of_b = plan.mma_tile[1] // 2 * plan.tile[2] * problem.dtype.itemsize
    return stage_bytes(plan, problem) - is_paired(plan, problem) * half_of_b


def _spare_smem(plan: Plan, problem: Problem, target: Target) -> int:
    bare = spare_smem(dataclasses.replace(plan, stages=0, staging_buffers=0), problem, target)
    staging = 2 * plan.staging_buffers * STAGING_BUFFER_BYTES
    return bare - staging - plan.stages * _stage_bytes(plan, problem)


def _fill_smem(plan: Plan, problem: Problem, target: Target, config: Config) -> Plan:
    """Gives the plan staging buffers if it can use them, then as many stages as fit."""
    # TMA stores 64 x 64 subtiles, which a narrow tile's blocks of lanes must not cut.
    cuts_subtiles = is_narrow(plan) and (plan.mma_rows < 64 or _mma_n(plan, problem) < 128)
    if can_store_by_tma(plan, problem) and not cuts_subtiles:
        room = max(_spare_smem(plan, problem, target), 0) // (2 * STAGING_BUFFER_BYTES)
        plan = dataclasses.replace(plan, staging_buffers=min(room, _STAGING_BUFFERS))
    if config.stages is not None:
        return plan
    room = max(_spare_smem(plan, problem, target), 0) // _stage_bytes(plan, problem)
    return dataclasses.replace(plan, stages=min(plan.stages + room, _MAX_STAGES))


def _cycles(plan: Plan, problem: Problem, target: Target) -> float:
    """For each element of K."""
    (m, n, k), (cluster_m, cluster_n) = plan.tile, plan.cluster
    pieces = min(problem.groups, problem.m) if problem.kind == "grouped" else 1
    piece_rows = ceil_div(problem.m, pieces)
    # Rows that fit one tile gain nothing from a second CTA.
    cluster_m = min(cluster_m, ceil_div(piece_rows, m))
    row_tiles = ceil_div(piece_rows, m * cluster_m)
    rows = ceil_div(piece_rows, row_tiles * cluster_m)
    clusters = problem.batch * pieces * row_tiles * column_tiles(plan, problem)
    waves = ceil_div(clusters * plan.cluster_size, target.multiprocessors)

    size = problem.dtype.itemsize
    multiplied_rows = ceil_div(rows, 16) * 16 if plan.swap_ab and not is_narrow(plan) else m
    multiply = multiplied_rows * n * size / _FLOPS_PER_CYCLE
    load = (rows * size / cluster_n + n * problem.w_bytes / cluster_m) / _LOADED_BYTES_PER_CYCLE
    decode = n / _DECODED_PER_CYCLE if problem.w_format else 0
    # An MMA reads all of a slab of A, however few rows x has. A pair shares the reading of B.
    a, b = (n, multiplied_rows) if plan.swap_ab else (m, n)
    read_rows = (0 if problem.w_format else a) + b / (1 + is_paired(plan, problem))
    read = read_rows * size / _SMEM_BYTES_PER_CYCLE
    unpaired = 1.0 if is_paired(plan, problem) else 1.05
    return waves * (max(multiply * unpaired, load, decode, read) + _CYCLES_TO_PASS_A_STAGE / k)
