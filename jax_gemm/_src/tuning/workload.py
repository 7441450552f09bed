"""What a plan asks of the GPU, counted in tiles, bytes and instructions. Nothing here is fitted."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.plan import (
    Plan,
    ceil_div,
    column_tiles,
    cp_async_warps,
    double_buffers,
    exchanges_gate_up,
    stores_whole_sectors,
)
from jax_gemm._src.tuning.problem import Problem

# The sizes of groups, relative to their mean: each stands for a fifth of them.
_GROUP_SIZES = (0.47, 0.69, 0.89, 1.16, 1.79)


class Workload(NamedTuple):
    """Each field is a number, or an array with one for each of several plans."""

    # The kernel.
    is_wgmma: Any
    is_ragged: Any
    ping_pong: Any
    multicasts: Any
    stages: Any
    warps: Any  # that share a tile
    is_narrow: Any  # a swapped tile with one wgmma's rows of w, and more of x
    is_scaled: Any
    double_buffers: Any
    is_weight_only: Any
    # The grid.
    tiles_per_sm: Any  # the mean
    busiest_tiles: Any  # on the busiest SM
    waves: Any  # of CTAs that are resident together
    last_wave_tiles: Any
    k_steps: Any  # stages in one tile's mainloop
    # One stage of one CTA.
    mma_cycles: Any  # at wgmma's peak rate
    smem_bytes: Any  # read by the tensor cores
    loaded_bytes: Any
    l2_bytes: Any  # loaded, less what multicast saves
    zero_rows: Any  # that TMA makes past the end of x
    straddling_bytes: Any  # loaded from rows that do not start on a 128-byte line
    gathered_bytes: Any
    gathers_widely: Any  # on four warps rather than two
    column_promotions: Any  # a thread's FP8 scale-and-adds, where each column has its own scale
    scaled_rows: Any
    overlapping_warpgroups: Any
    decoding_instructions: Any  # of each of the SM's four schedulers
    decoded_wgmmas: Any
    decoding_warps: Any  # on each scheduler
    # One tile's epilogue.
    tma_store_bytes: Any
    direct_store_bytes: Any
    stores_whole_sectors: Any
    direct_input_bytes: Any
    instructions: Any  # in each thread of a warpgroup
    exchanges_gate_up: Any
    # The whole GEMM.
    split_k_launches: Any  # 0 without a split, 1 within a cluster, 2 through a workspace
    split_k_bytes: Any
    memory_cycles: Any  # at the peak bandwidth
    w_is_cached: Any
    short_runs: Any  # how many 128-byte runs a streamed row of a stage falls short of being long
    megabytes_in_flight: Any


class _Rows(NamedTuple):
    """How M falls into tiles. All but the first are means over CTAs."""

    tiles: float
    real: float
    multiplied: float
    zeros: int = 0


def workload(plan: Plan, problem: Problem, target: Target) -> Workload:
    m, n, k = plan.tile
    is_wgmma, is_ragged = plan.backend != "mma", problem.is_ragged
    rows = _rows(_group_sizes(problem), m, plan.cluster[0], plan.row_step)
    ctas = problem.batch * rows.tiles * column_tiles(plan, problem)
    ctas *= math.prod(plan.cluster) * plan.split_k
    busiest = ctas / _usable_multiprocessors(plan, target)
    # A ragged GEMM's last tile may be any size, unless nearly every row has a group to itself.
    is_uneven = is_ragged and not (problem.w_format and 8 * problem.m <= problem.groups)
    busiest = max(busiest + 0.5, 1) if is_uneven else math.ceil(busiest)
    waves = max(busiest / plan.ctas_per_sm, 1)
    waves = waves if is_uneven else math.ceil(waves)

    size = problem.dtype.itemsize
    a, b = (n, rows.multiplied) if plan.swap_ab else (rows.multiplied, n)
    # Each wgmma reads 64 rows of A and all of B. With mma.sync, each warp reads its own tile.
    pieces = 2 if problem.scale_block and plan.accumulators + b / 2 > 192 else 1
    read = (
        a * pieces + a / 64 * b if is_wgmma else a * plan.warp_layout[1] + b * plan.warp_layout[0]
    )
    if problem.w_format and is_wgmma:
        read -= a * (1 - problem.w_bytes / size)
    w_row = k * problem.w_bytes
    x_pitch = (problem.k if problem.x_k_major else problem.m) * size
    w_pitch = (problem.k if problem.w_k_major else problem.n) * problem.w_bytes
    scale_blocks = k / problem.scale_block[1] if problem.scale_block else 0
    has_column_scales = plan.swap_ab or (problem.scale_block or (0,))[0] == 1
    gathered_rows = (
        0 if not (problem.gathered and is_wgmma) else m if problem.gathered == "x" else n
    )

    columns = n // problem.parts
    elements = rows.real * columns / plan.split_k
    # Without swap_ab, the columns past the last multiple of 64 are stored directly.
    direct = 1 if not plan.staging_buffers else 0 if plan.swap_ab else columns % 64 / columns
    w_run = (k if problem.w_k_major else columns) * problem.w_bytes
    active_ctas = min(ctas / waves, target.multiprocessors * plan.ctas_per_sm)
    return Workload(
        is_wgmma=is_wgmma,
        is_ragged=is_ragged,
        ping_pong=plan.ping_pong,
        multicasts=plan.cluster != (1, 1),
        stages=plan.stages,
        warps=plan.tile_warps,
        is_narrow=is_wgmma and plan.swap_ab and n == 64 < m,
        double_buffers=double_buffers(plan, problem),
        is_scaled=scale_blocks > 0,
        is_weight_only=problem.w_format is not None,
        tiles_per_sm=ctas / target.multiprocessors,
        busiest_tiles=busiest,
        waves=waves,
        last_wave_tiles=busiest - (waves - 1) * plan.ctas_per_sm,
        k_steps=_k_steps(plan, problem),
        mma_cycles=a * b * k * (size if is_wgmma else 2) / target.flops_per_cycle,
        smem_bytes=read * k * size,
        loaded_bytes=rows.real * k * size + n * w_row,
        l2_bytes=rows.real / plan.cluster[1] * k * size + n / plan.cluster[0] * w_row,
        zero_rows=is_wgmma * rows.zeros * k * size / 128,
        straddling_bytes=m * k * size * (x_pitch % 128 > 0) + n * w_row * (w_pitch % 128 > 0),
        gathered_bytes=gathered_rows * k * size,
        gathers_widely=cp_async_warps(plan, problem) > 2,
        column_promotions=has_column_scales * scale_blocks * a * b / 128,
        scaled_rows=scale_blocks * m,
        overlapping_warpgroups=min(plan.warp_layout[0], max(a / 64, 1)),
        decoding_instructions=n * k / 128 * _decoding_instructions(problem),
        decoded_wgmmas=(plan.register_mma == "wgmma") * n / 64 * k / 16,
        decoding_warps=max(plan.tile_warps / 4, 1),
        tma_store_bytes=elements * problem.result_bytes * (1 - direct),
        direct_store_bytes=elements * problem.result_bytes * direct,
        stores_whole_sectors=stores_whole_sectors(plan, problem),
        direct_input_bytes=(plan.tile_inputs == 0) * elements * 2 * problem.tile_arrays,
        instructions=elements * problem.epilogue_cost / 128,
        exchanges_gate_up=exchanges_gate_up(plan, problem),
        split_k_launches=(plan.split_k > 1) + plan.split_k_workspace,
        split_k_bytes=(plan.split_k > 1) * m * n * 4,
        memory_cycles=_memory_bytes(problem) / target.memory_bytes_per_cycle,
        w_is_cached=is_wgmma and not plan.streams_w,
        short_runs=(plan.streams_w or problem.w_format is not None) * 128 / w_run,
        megabytes_in_flight=plan.streams_w * active_ctas * plan.stages * n * w_row / 2**20,
    )


def _decoding_instructions(problem: Problem) -> float:
    """For each weight, as counted in the kernels of ffi/kernels/decoding."""
    if not (format := problem.w_format):
        return 0
    per_code = {"uint4": 1.9, "e2m1": 2.4, "e4m3": 3.5}[format.family.element]
    codes_per_scale = min(format.block[1] or 128, 128) if problem.w_k_major else 8
    return per_code + 12 / max(codes_per_scale, 4)


def _usable_multiprocessors(plan: Plan, target: Target) -> int:
    """A cluster lies within one GPC of about 16 SMs, so large ones leave gaps."""
    size = plan.cluster_size
    if size <= 2:
        return max(target.multiprocessors // size, 1) * size
    sixteens, rest = divmod(target.multiprocessors * 10 // 11, 16)
    return max(sixteens * (16 // size) + rest // size, 1) * size


@functools.lru_cache(maxsize=64)
def _group_sizes(problem: Problem) -> tuple[tuple[int, float], ...]:
    """Each likely size of a group that has rows, and how many such groups there are."""
    if problem.kind != "grouped" or problem.groups == 1:
        return ((problem.m, 1.0),)
    count = problem.groups * -math.expm1(-problem.m / problem.groups)
    sizes = (max(round(problem.m / count * size), 1) for size in _GROUP_SIZES)
    return tuple((size, count / len(_GROUP_SIZES)) for size in sizes)


@functools.lru_cache(maxsize=1024)
def _rows(sizes: tuple[tuple[int, float], ...], height: int, cluster_m: int, step: int) -> _Rows:
    """Follows ffi/kernels/schedule/tiling.cuh."""
    tiles = real = multiplied = 0.0
    for size, count in sizes:
        down = ceil_div(size, height * cluster_m)
        share = ceil_div(size, down * cluster_m * step) * step
        if len(sizes) == 1:
            # Tiles that are dealt out round-robin keep the pace of the fullest.
            zeros = _zero_rows((size - 1) % share + 1, height, size)
            return _Rows(down, min(share, size), share, zeros)
        tiles += count * down
        real += count * size
        multiplied += count * ceil_div(size, step) * step
        if cluster_m > 1:
            # So does a cluster, in part: its idle CTAs save only power.
            multiplied += count * (down * cluster_m * share - ceil_div(size, step) * step) / 2
    ctas = tiles * cluster_m
    return _Rows(tiles, real / ctas, multiplied / ctas)


def _zero_rows(rows: int, height: int, matrix_rows: int) -> int:
    """How far the boxes that load a tile's rows reach past them: see ffi/kernels/loader/tma.cuh."""
    box = 64 if height % 64 == 0 else height
    if rows % box == matrix_rows % box:
        return 0
    whole, rest = divmod(ceil_div(rows, 16) * 16, box)
    return whole * box + (box if 2 * rest > box else rest) - rows


def _k_steps(plan: Plan, problem: Problem) -> float:
    if problem.kind == "grouped_wgrad":
        return (problem.k / problem.batch / plan.tile[2] + 0.5) / plan.split_k
    return problem.terms * ceil_div(ceil_div(problem.k, plan.tile[2]), plan.split_k)


def _memory_bytes(problem: Problem) -> float:
    results = problem.batch * problem.m * problem.columns * problem.result_bytes
    matrices = sum(count for _, count in _group_sizes(problem))
    batch = 1 if problem.kind == "grouped_wgrad" else problem.batch * problem.terms
    rows = problem.m * problem.dtype.itemsize + matrices * problem.n * problem.w_bytes
    return results + batch * rows * problem.k
