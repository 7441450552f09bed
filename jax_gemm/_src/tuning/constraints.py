"""Whether a plan can implement a problem, and in the user's terms why not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.plan import (
    LARGE_WARP_TILES,
    WARP_COLUMNS,
    Plan,
    can_store_by_tma,
    exchanges_gate_up,
    scale_run,
)
from jax_gemm._src.tuning.problem import Problem

MAX_CLUSTER = 8
MAX_SPLIT = 32
MAX_STAGES = 32
MAX_GATHERED_ROWS = 128  # The cp.async warps keep their indices in registers.

_LIGHT_EPILOGUE_COST = 48  # instructions that leave room for 192 accumulators


def cannot_implement(plan: Plan, problem: Problem, target: Target) -> str | None:
    """Why the plan cannot serve the problem, shared memory aside; None if it can."""
    reasons = itertools.chain(
        _unsupported_features(plan, problem, target),
        _illegal_tile(plan, problem),
        _too_many_registers(plan, problem),
    )
    return next(reasons, None)


def spills(plan: Plan, problem: Problem) -> bool:
    """Whether the plan works but keeps some values in local memory, as in a layer's dgrad."""
    is_crowded = problem.row_block and problem.tile_arrays > 1
    room = 64
    if plan.backend == "sm90" and problem.epilogue_cost <= 32 and not problem.reads_w:
        # FP8's epilogue takes the partial accumulator's registers, unless gathering warps do.
        room = 96 if not problem.scale_block else 64 if problem.gathered or plan.swap_ab else 128
    return bool(plan.backend != "mma" and is_crowded and plan.accumulators > room)


def smem_overflow(stages: int, bytes_each: int, target: Target) -> str:
    """The reason to give for a plan that does not fit."""
    return (
        f"{stages} stages of {bytes_each} bytes, and their bookkeeping, exceed "
        f"{target.shared_bytes} bytes of shared memory"
    )


def _unsupported_features(plan: Plan, problem: Problem, target: Target) -> Iterator[str]:
    multicasts = plan.cluster != (1, 1)
    if plan.backend == "sm90" and target.capability != 90:
        yield f"backend 'sm90' needs an H100 or H200, not {target.arch}"
    if plan.pdl and not target.has_clusters:
        yield f"pdl needs sm_90 or later, not {target.arch}"
    if multicasts and plan.backend == "mma":
        yield "backend 'mma' has no multicast, so its cluster is (1, 1)"
    if multicasts and plan.split_k > 1:
        yield "a cluster either multicasts or splits K, not both"
    if plan.cluster_size > MAX_CLUSTER:
        yield f"a cluster, or a split_k on backend 'sm90', holds at most {MAX_CLUSTER} CTAs"
    if plan.split_k > MAX_SPLIT:
        yield f"split_k is at most {MAX_SPLIT}"
    if not 2 <= plan.stages <= MAX_STAGES:
        yield f"stages must be from 2 to {MAX_STAGES}"
    if problem.gathered and plan.cluster[problem.gathered == "x"] > 1:
        yield "gathered rows cannot be multicast"
    if exchanges_gate_up(plan, problem) and not can_store_by_tma(plan, problem):
        yield "this gated tile needs staging buffers, so a result that TMA stores and no split_k"
    if problem.unquantized_x is not None and plan.backend != "sm90":
        yield "only backend 'sm90' quantises x as it loads it"
    if problem.reads_w and not plan.swap_ab:
        yield "this quantised weight is decoded or transposed in registers, which takes swap_ab"
    if problem.row_block > WARP_COLUMNS and plan.swap_ab:
        yield "this epilogue reduces along rows, which swap_ab spreads over warps"


def _illegal_tile(plan: Plan, problem: Problem) -> Iterator[str]:
    m, n, k = plan.tile
    m_step, n_step = plan.warp_layout[0] * plan.mma_rows, plan.warp_layout[1] * 8
    if plan.swap_ab:
        m_step, n_step = n_step, m_step
    if not problem.x_k_major:
        m_step = math.lcm(m_step, 64)
    if not problem.w_k_major:
        n_step = math.lcm(n_step, 64)
    if problem.row_block and not plan.swap_ab:
        n_step = math.lcm(n_step, problem.row_block * plan.warp_layout[1])
    if not exchanges_gate_up(plan, problem):
        n_step *= problem.parts
    k_step, format = problem.swizzle_elements, problem.w_format
    if format and not format.is_packed and format.scale_dtype.itemsize < 4:
        # A tile's scales are whole words.
        k_step = math.lcm(k_step, format.scale_word_columns if problem.w_k_major else 1)
        n_step = math.lcm(n_step, 1 if problem.w_k_major else format.scale_word_columns)
    steps = (m_step, n_step, k_step)
    if any(size % step for size, step in zip(plan.tile, steps, strict=True)):
        swapped = "with" if plan.swap_ab else "without"
        yield f"on {plan.backend!r} {swapped} swap_ab, this tile must be a multiple of {steps}"
    if problem.is_fp8_wgrad and k != problem.swizzle_elements:
        yield f"an FP8 wgrad's tile is one scale block of K, {problem.swizzle_elements}"
    # A box has at most 256 rows, and packed codes reach the others' row length at twice the K.
    max_k = (8 if problem.w_bytes < 1 and problem.w_k_major else 4) * problem.swizzle_elements
    max_k = max_k if problem.w_k_major else min(max_k, 256)
    if max(m, n) > 256 or k > max_k:
        yield f"a tile is at most (256, 256, {max_k})"


def _too_many_registers(plan: Plan, problem: Problem) -> Iterator[str]:
    has_light_epilogue = (
        problem.epilogue_cost <= _LIGHT_EPILOGUE_COST
        and problem.epilogue_arrays <= 3
        and not problem.row_block
    )
    room = 192 if plan.backend == "sm90" and has_light_epilogue else 128
    if problem.w_format:
        # Decoding needs the rest.
        room = 8 if plan.backend == "sm90" and plan.ctas_per_sm > 1 else 128
    if problem.scale_block:
        # A scratch accumulator and the scales need registers too; more if each column has a scale.
        scale_per_column = plan.swap_ab or scale_run(plan, problem) < 16
        # A row's reduction must stay in one warp, which takes a wide tile.
        room = 64 if scale_per_column and not problem.row_block else 128
    if (
        (problem.is_fp8_wgrad or problem.transposes_w)
        and plan.backend == "sm90"
        and has_light_epilogue
    ):
        # They share the columns' scales between their fragments, and may hold A too.
        room = 212 - plan.mma_tile[1] * 3 // 4 - 16 * problem.transposes_w
    if plan.ctas_per_sm > 1:
        has_large_warp_tiles = (plan.mma_tile, plan.warp_layout) == LARGE_WARP_TILES
        shares = plan.ctas_per_sm // 2 if has_large_warp_tiles else plan.ctas_per_sm
        room = min(room, 32 if plan.backend == "sm90" else 128 // shares)
    if plan.accumulators > room:
        yield f"the tile needs {plan.accumulators} accumulators in each thread, and {room} fit"
