"""A plan is a full set of choices for one kernel. This says what follows from it, and if it works.

The tensor cores multiply an A side by a B side: x by w, or w by x if swapped. A tile is shared by
`units`, which are warps for `mma` and warpgroups for `sm90`. ffi/kernels/config.cuh is the same
picture from the kernel's side, and asserts it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from jax_gemm.compiler.problem import Problem
from jax_gemm.compiler.target import Target

MAX_CLUSTER = 8
MAX_SPLIT = 32
MAX_STAGES = 32
STAGING_BUFFER_BYTES = 64 * 128
# Two warpgroups can share this tile even when they must split gate from up to do so.
TRADING_SIDES = (128, 256)

_BOOKKEEPING_BYTES = 512  # the work queue, and the barriers that are not a stage's
_STAGE_BARRIER_BYTES = 32
_LIGHT_EPILOGUE_COST = 48  # instructions that leave room for 192 accumulators
_SYSTEM_BYTES = 1024  # CUDA's own, in every resident block


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """`Config`'s choices, and those that users need not make.

    Attributes:
        units: how many share a tile, along the A and B sides.
        ping_pong: two warpgroups take alternate tiles.
        staging_buffers: for each warpgroup's TMA stores; with none it stores directly.
        blocks_per_sm: how many thread blocks must fit on a multiprocessor.
        sums_in_scratch: a second kernel sums the split, rather than the cluster.
        claims_tiles: a free cluster takes the next tile, rather than each taking them in turn.
        streams_w: w is read once, so L2 need not keep it.
        tile_inputs: how many of the epilogue's arrays follow the operands through the stages.
        held_squares: how many of a tile's stores wait in registers, to leave during the next.
    """

    backend: Literal["mma", "sm90", "sm100"]
    tile: tuple[int, int, int]
    units: tuple[int, int]
    stages: int = 2
    swap_ab: bool = False
    split_k: int = 1
    cluster: tuple[int, int] = (1, 1)
    pdl: bool = False
    ping_pong: bool = False
    staging_buffers: int = 0
    blocks_per_sm: int = 1
    sums_in_scratch: bool = False
    claims_tiles: bool = False
    streams_w: bool = False
    tile_inputs: int = 0
    held_squares: int = 0

    @property
    def sides(self) -> tuple[int, int]:
        """The tile's extent along A and B."""
        m, n, _ = self.tile
        return (n, m) if self.swap_ab else (m, n)

    @property
    def unit_rows(self) -> int:
        return 16 if self.backend == "mma" else 64

    @property
    def tile_warps(self) -> int:
        return math.prod(self.units) * self.unit_rows // 16

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply, for `sm90`."""
        return 2 if self.ping_pong else self.units[0]

    @property
    def accumulators(self) -> int:
        """Registers in each thread."""
        return math.prod(self.sides) // (32 * self.tile_warps)

    @property
    def row_step(self) -> int:
        """A tile with fewer rows than it could hold costs a multiple of this many."""
        m = self.tile[0]
        if self.backend == "mma":
            return m
        return math.gcd(m, 16) if self.swap_ab else 64

    @property
    def cluster_size(self) -> int:
        return 1 if self.sums_in_scratch else math.prod(self.cluster) * self.split_k


def scale_run(plan: Plan, problem: Problem) -> int:
    """How many consecutive rows of w's tile are sure to share their scale."""
    assert problem.scale_block
    up_start = problem.columns if problem.gated else 0
    return math.gcd(problem.scale_block[0], plan.tile[1] // problem.parts, up_start)


def copying_warps(plan: Plan, problem: Problem) -> int:
    """How many of `sm90`'s warps fetch gathered rows and scales."""
    if not problem.gathered:
        return 2 if problem.scale_block else 0
    # A fourth warpgroup leaves 128 registers for any one instruction, and 216 for a consumer.
    widest_wgmma = plan.sides[1] // (2 if problem.scale_block and plan.sides[1] > 192 else 1)
    has_room = plan.consumers == 2 and widest_wgmma <= 128 and plan.accumulators <= 128
    return 4 if has_room and problem.x_k_major and plan.tile[0] > 64 else 2


def trades_halves(plan: Plan, problem: Problem) -> bool:
    """Whether one warpgroup multiplies the gate and the other the up half."""
    is_split = plan.backend == "sm90" and plan.units == (2, 1) and plan.sides == TRADING_SIDES
    return problem.gated and plan.swap_ab and is_split


def scale_steps(plan: Plan, problem: Problem) -> int:
    """For how many stages at a time the scales are fetched."""
    if plan.backend != "sm90" or not problem.scale_block:
        return 1
    return max(4 * problem.scale_block[1] // plan.tile[2], 1)


def stage_bytes(plan: Plan, problem: Problem) -> int:
    m, n, k = plan.tile
    scales = 0
    if problem.scale_block:
        blocks = scale_steps(plan, problem) * k // problem.scale_block[1]
        scales = blocks * (m + n // scale_run(plan, problem))
    return (m + n) * k * problem.dtype.itemsize + 4 * scales + _STAGE_BARRIER_BYTES


def spare_bytes(plan: Plan, problem: Problem, target: Target) -> int:
    """The shared memory that a block leaves unused; negative if it does not fit."""
    used = _BOOKKEEPING_BYTES + plan.stages * stage_bytes(plan, problem)
    used += plan.consumers * plan.staging_buffers * STAGING_BUFFER_BYTES
    if plan.split_k > 1 and not plan.sums_in_scratch:
        warp_slots = ceil_div(plan.tile_warps, plan.split_k) * plan.split_k
        used += warp_slots * 32 * plan.accumulators * 4
    return (target.shared_bytes + _SYSTEM_BYTES) // plan.blocks_per_sm - _SYSTEM_BYTES - used


def can_stage(plan: Plan, problem: Problem) -> bool:
    """Whether results can leave by TMA, in boxes of 64 columns that no plane's edge may cut."""
    edges = (*problem.plane_splits, plan.tile[1]) if problem.plane_splits else ()
    return problem.has_16_bit_result and plan.split_k == 1 and all(n % 64 == 0 for n in edges)


def column_tiles(plan: Plan, problem: Problem) -> int:
    """Counted in clusters. A plane's tiles start at a multiple of 64 columns."""
    width = plan.tile[1] // problem.parts * plan.cluster[1]
    bounds = (0, *problem.plane_splits, problem.columns)
    return sum(ceil_div(end - begin // 64 * 64, width) for begin, end in itertools.pairwise(bounds))


def most_tiles(plan: Plan, problem: Problem) -> int:
    """The most tiles that any routing gives, counted in clusters."""
    height = plan.tile[0] * plan.cluster[0]
    # The rows before the first group and after the last are tiled as groups are.
    pieces = min(problem.groups + 2, problem.m) if problem.operation == "grouped" else 1
    row_tiles = (problem.m + pieces * (height - 1)) // height
    return problem.batch * row_tiles * column_tiles(plan, problem)


def working_plans(
    outlines: Iterable[Plan], complete: Callable[[Plan], Plan | str], refusal: str
) -> list[Plan]:
    """The outlines that can be completed. If none can, a `ValueError` gives the reasons."""
    plans = []
    reasons: dict[tuple[str, bool], str] = {}
    for outline in outlines:
        if isinstance(plan := complete(outline), Plan):
            plans.append(plan)
        else:
            reasons.setdefault((outline.backend, outline.swap_ab), plan)
    if not plans:
        raise ValueError(f"{refusal}: {'; '.join(dict.fromkeys(reasons.values()))}")
    return plans


def overflow(stages: int, bytes_each: int, target: Target) -> str:
    """The reason to give for a plan that does not fit."""
    return (
        f"{stages} stages of {bytes_each} bytes, and their bookkeeping, exceed "
        f"{target.shared_bytes} bytes of shared memory"
    )


def flaw(plan: Plan, problem: Problem, target: Target) -> str | None:
    """Why the plan cannot serve the problem, shared memory aside; None if it can."""
    checks = itertools.chain(
        _feature_flaws(plan, problem, target),
        _tile_flaws(plan, problem),
        _register_flaws(plan, problem),
    )
    return next(checks, None)


def _feature_flaws(plan: Plan, problem: Problem, target: Target) -> Iterator[str]:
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
        yield f"a cluster, or a split_k on backend 'sm90', holds at most {MAX_CLUSTER} blocks"
    if plan.split_k > MAX_SPLIT:
        yield f"split_k is at most {MAX_SPLIT}"
    if not 2 <= plan.stages <= MAX_STAGES:
        yield f"stages must be from 2 to {MAX_STAGES}"
    if problem.gathered and plan.cluster[problem.gathered == "x"] > 1:
        yield "gathered rows cannot be multicast"
    if trades_halves(plan, problem) and not can_stage(plan, problem):
        yield "this gated tile needs staging buffers, so a 16-bit result and no split_k"
    if problem.row_block and plan.swap_ab:
        yield "this epilogue reduces along rows, which swap_ab spreads over warps"


def _tile_flaws(plan: Plan, problem: Problem) -> Iterator[str]:
    m, n, k = plan.tile
    m_step, n_step = plan.units[0] * plan.unit_rows, plan.units[1] * 8
    if plan.swap_ab:
        m_step, n_step = n_step, m_step
    if not problem.x_k_major:
        m_step = math.lcm(m_step, 64)
    if not problem.w_k_major:
        n_step = math.lcm(n_step, 64)
    if problem.row_block:
        n_step = math.lcm(n_step, problem.row_block * plan.units[1])
    if not trades_halves(plan, problem):
        n_step *= problem.parts
    steps = (m_step, n_step, problem.swizzle_elements)
    if any(size % step for size, step in zip(plan.tile, steps, strict=True)):
        swapped = "with" if plan.swap_ab else "without"
        yield f"on {plan.backend!r} {swapped} swap_ab, this tile must be a multiple of {steps}"
    if max(m, n, k * problem.dtype.itemsize // 2) > 256:
        yield f"a tile is at most (256, 256, {4 * problem.swizzle_elements})"


def _register_flaws(plan: Plan, problem: Problem) -> Iterator[str]:
    has_light_epilogue = (
        problem.epilogue_cost <= _LIGHT_EPILOGUE_COST
        and problem.epilogue_arrays <= 3
        and not problem.row_block
    )
    room = 192 if plan.backend == "sm90" and has_light_epilogue else 128
    if problem.scale_block:
        # A scratch accumulator and the scales need registers too; more if each column has a scale.
        scale_per_column = plan.swap_ab or scale_run(plan, problem) < 16
        # A row block must stay in one warp, even if that spills.
        room = 64 if scale_per_column and not problem.row_block else 128
    if plan.blocks_per_sm > 1:
        room = min(room, 32 if plan.backend == "sm90" else 128 // plan.blocks_per_sm)
    if plan.accumulators > room:
        yield f"the tile needs {plan.accumulators} accumulators in each thread, and {room} fit"
