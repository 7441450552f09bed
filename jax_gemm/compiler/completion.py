"""Settles what an outline leaves open. These choices follow from rules, and are not ranked."""

from __future__ import annotations

import dataclasses

from jax_gemm.compiler.plan import (
    STAGING_BUFFER_BYTES,
    Plan,
    can_stage,
    flaw,
    most_tiles,
    overflow,
    spare_bytes,
    stage_bytes,
    trades_halves,
)
from jax_gemm.compiler.problem import Problem
from jax_gemm.compiler.target import Target
from jax_gemm.config import Config

_MOST_STAGING_BUFFERS = 4
_MOST_TILE_INPUTS = 2


def complete(outline: Plan, problem: Problem, target: Target, config: Config) -> Plan | str:
    """The outline as a working plan, or why it cannot be one."""
    if reason := flaw(outline, problem, target):
        return reason
    plan = _fill_shared_memory(outline, problem, target, config)
    lacks_buffers = trades_halves(plan, problem) and plan.staging_buffers < 2
    if spare_bytes(plan, problem, target) < 0 or lacks_buffers:
        return overflow(plan.stages, stage_bytes(plan, problem), target)
    if plan.backend != "sm90":
        return plan
    return dataclasses.replace(
        plan,
        claims_tiles=_claims_tiles(plan, problem, target),
        streams_w=_streams_w(plan, problem),
        tile_inputs=_tile_inputs(plan, problem),
        held_squares=_held_squares(plan, problem),
    )


def _fill_shared_memory(plan: Plan, problem: Problem, target: Target, config: Config) -> Plan:
    """Gives the plan a staging buffer, then as many stages as fit, then more staging buffers."""
    spare = spare_bytes(plan, problem, target)
    buffer_bytes = plan.consumers * STAGING_BUFFER_BYTES
    stores_by_tma = (
        plan.backend == "sm90"
        and plan.tile[0] >= 32
        and can_stage(plan, problem)
        and spare >= buffer_bytes
    )
    stages = plan.stages
    if config.stages is None:
        room = max(spare - stores_by_tma * buffer_bytes, 0) // stage_bytes(plan, problem)
        # When memory is the limit, a deep queue only lets some multiprocessors starve others.
        stages = min(stages + room, 6 if plan.tile[0] <= 32 else 10)
    spare -= (stages - plan.stages) * stage_bytes(plan, problem)
    buffers = min(spare // buffer_bytes, _MOST_STAGING_BUFFERS) if stores_by_tma else 0
    return dataclasses.replace(plan, stages=stages, staging_buffers=buffers)


def _claims_tiles(plan: Plan, problem: Problem, target: Target) -> bool:
    """Claims pay where tiles differ in cost, and a cluster is likely to get more than one."""
    places = target.multiprocessors * plan.blocks_per_sm
    rounds = most_tiles(plan, problem) * plan.cluster_size / places
    return problem.operation != "batched" and plan.split_k == 1 and rounds > 1.5


def _streams_w(plan: Plan, problem: Problem) -> bool:
    """True where one short tile nearly always holds all the rows that meet a matrix of w."""
    # The gain is small beside the loss where a busy expert's tiles each fetch w from memory.
    rows = min(4 * problem.m / max(problem.groups, 1), problem.m)
    return problem.x_k_major and rows <= plan.tile[0] <= 64


def _tile_inputs(plan: Plan, problem: Problem) -> int:
    """All of the epilogue's arrays that could come through the stages, or none."""
    m, n, k = plan.tile
    # In ping-pong they would hold up the other warpgroup's stages.
    if plan.ping_pong or plan.split_k > 1 or trades_halves(plan, problem):
        return 0
    if m < 64 or problem.columns % 8 or problem.row_block > 64:
        return 0
    room = (m + n) * k * problem.dtype.itemsize // (plan.units[0] * STAGING_BUFFER_BYTES)
    return problem.tile_arrays if problem.tile_arrays <= min(room, _MOST_TILE_INPUTS) else 0


def _held_squares(plan: Plan, problem: Problem) -> int:
    """As many as fit in the registers that the mainloop leaves free."""
    has_room = plan.accumulators <= 128 and plan.blocks_per_sm == 1 and not problem.scale_block
    if not plan.staging_buffers or plan.ping_pong or problem.row_block > 64 or not has_room:
        return 0
    return 3 if problem.gathered else 4
