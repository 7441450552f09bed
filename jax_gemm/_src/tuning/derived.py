"""The derived fields of an `mma` or `sm90` plan, which follow from rules and are not ranked."""

from __future__ import annotations

import dataclasses

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.constraints import cannot_implement, smem_overflow
from jax_gemm._src.tuning.plan import (
    STAGING_BUFFER_BYTES,
    Plan,
    RegisterMma,
    can_store_by_tma,
    exchanges_gate_up,
    max_tiles,
    operand_bytes,
    spare_smem,
    stage_bytes,
    stores_whole_sectors,
)
from jax_gemm._src.tuning.problem import Problem

_MAX_STAGING_BUFFERS = 4
_MAX_TILE_INPUTS = 2


def derive(candidate: Plan, problem: Problem, target: Target, config: Config) -> Plan | str:
    """The candidate as a working plan, or why it cannot be one."""
    if reason := cannot_implement(candidate, problem, target):
        return reason
    plan = _fill_smem(candidate, problem, target, config)
    lacks_buffers = exchanges_gate_up(plan, problem) and plan.staging_buffers < 2
    if spare_smem(plan, problem, target) < 0 or lacks_buffers:
        return smem_overflow(plan.stages, stage_bytes(plan, problem), target)
    if plan.backend != "sm90":
        return plan
    return dataclasses.replace(
        plan,
        dynamic_scheduler=_dynamic_scheduler(plan, problem, target),
        streams_w=_streams_w(plan, problem),
        tile_inputs=_tile_inputs(plan, problem),
        register_mma=_register_mma(plan, problem, config),
        deferred_stores=_deferred_stores(plan, problem),
    )


def _fill_smem(plan: Plan, problem: Problem, target: Target, config: Config) -> Plan:
    """Gives the plan a staging buffer, then as many stages as fit, then more staging buffers."""
    spare = spare_smem(plan, problem, target)
    buffer_bytes = plan.consumers * STAGING_BUFFER_BYTES
    stores_by_tma = (
        plan.backend == "sm90"
        and plan.tile[0] >= 32
        and can_store_by_tma(plan, problem)
        and spare >= buffer_bytes
    )
    stages = plan.stages
    if config.stages is None:
        if _needs_no_staging(plan, problem, target):
            stores_by_tma &= spare % stage_bytes(plan, problem) >= buffer_bytes
        room = max(spare - stores_by_tma * buffer_bytes, 0) // stage_bytes(plan, problem)
        # When memory is the limit, a deep queue only lets some SMs starve others.
        stages = min(stages + room, 6 if plan.tile[0] <= 32 else 10)
    spare -= (stages - plan.stages) * stage_bytes(plan, problem)
    buffers = min(spare // buffer_bytes, _MAX_STAGING_BUFFERS) if stores_by_tma else 0
    return dataclasses.replace(plan, stages=stages, staging_buffers=buffers)


def _needs_no_staging(plan: Plan, problem: Problem, target: Target) -> bool:
    """Whether a CTA has one small tile, part of which TMA cannot store. A stage is worth more."""
    is_one_wave = max_tiles(plan, problem) * plan.cluster_size <= target.multiprocessors
    is_small = plan.tile[1] % 64 > 0 and plan.accumulators <= 64
    return is_one_wave and is_small and stores_whole_sectors(plan, problem)


def _dynamic_scheduler(plan: Plan, problem: Problem, target: Target) -> bool:
    """It pays where tiles differ in cost, and a cluster is likely to get more than one."""
    resident = target.multiprocessors * plan.ctas_per_sm
    waves = max_tiles(plan, problem) * plan.cluster_size / resident
    return problem.is_ragged and plan.split_k == 1 and waves > 1.5


def _streams_w(plan: Plan, problem: Problem) -> bool:
    """True where one short tile nearly always holds all the rows that meet a matrix of w."""
    # The gain is small beside the loss where a busy expert's tiles each fetch w from memory.
    rows = min(4 * problem.m / max(problem.groups, 1), problem.m)
    # A quantised weight's rows are short, so neighbours share lines that L2 must keep for a while.
    is_read_once = problem.x_k_major and problem.kind != "grouped_wgrad" and not problem.w_format
    return is_read_once and rows <= plan.tile[0] <= 64


def _tile_inputs(plan: Plan, problem: Problem) -> int:
    """All of the epilogue's arrays that could come through the stages, or none."""
    # In ping-pong they would hold up the other warpgroup's stages.
    if plan.ping_pong or plan.split_k > 1 or exchanges_gate_up(plan, problem):
        return 0
    if plan.tile[0] < 64 or problem.columns % 8 or problem.row_block > 64:
        return 0
    room = operand_bytes(plan, problem) // (plan.warp_layout[0] * STAGING_BUFFER_BYTES)
    return problem.tile_arrays if problem.tile_arrays <= min(room, _MAX_TILE_INPUTS) else 0


def _register_mma(plan: Plan, problem: Problem, config: Config) -> RegisterMma | None:
    if not problem.w_format:
        return None
    # The two may round differently, so under `batch_invariant` M must not choose between them.
    has_few_rows = plan.tile[0] <= 32 and problem.m <= 12 * max(problem.groups, 1)
    return "mma.sync" if has_few_rows and not config.batch_invariant else "wgmma"


def _deferred_stores(plan: Plan, problem: Problem) -> int:
    """As many as fit in the registers that the mainloop leaves free."""
    has_room = plan.accumulators <= 128 and plan.ctas_per_sm == 1
    has_room &= not (problem.scale_block or problem.w_format)
    if not plan.staging_buffers or plan.ping_pong or problem.row_block > 64 or not has_room:
        return 0
    # A row reduction beside a full accumulator leaves none.
    if problem.row_block and plan.accumulators == 128:
        return 0
    return 3 if problem.gathered else 4
