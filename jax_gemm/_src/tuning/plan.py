"""A plan is a full set of choices for one kernel. This says what follows from it.

The tensor cores multiply an A operand by a B operand: x by w, or w by x with `swap_ab`. The
kernel's `KernelTraits` derives the same quantities, and asserts that they are legal.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Literal

from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.problem import Problem

RegisterMma = Literal["wgmma", "mma.sync"]

STAGING_BUFFER_BYTES = 64 * 128
# Two warpgroups can share this MMA tile even if one must then hold the gate and the other up.
GATE_UP_EXCHANGE_TILE = (128, 256)
# Two `mma` CTAs of four warps read a third less shared memory than two of eight.
LARGE_WARP_TILES = ((128, 128), (2, 2))
# Under swap_ab a warp holds this many columns of a row, so it can sum no more.
WARP_COLUMNS = 16

_BOOKKEEPING_BYTES = 512  # the work queue, and the mbarriers that are not a stage's
_STAGE_BARRIER_BYTES = 32
_SYSTEM_BYTES = 1024  # CUDA's own, in every resident CTA


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """`Config`'s choices, and those that users need not make.

    Attributes:
        warp_layout: the warps (for `mma`) or warpgroups that share a tile, along A and B.
        ping_pong: two consumer warpgroups take alternate tiles.
        ctas_per_sm: how many CTAs must fit on an SM.

    The remaining fields are derived from those and the problem, and are not ranked:
        staging_buffers: for each warpgroup's TMA stores; with none it stores from registers.
        split_k_workspace: a second kernel sums the split, rather than the cluster.
        dynamic_scheduler: a free cluster fetches the next tile from a counter.
        streams_w: w is read once, so L2 need not keep it.
        tile_inputs: how many of the epilogue's inputs follow the operands through the pipeline.
        register_mma: the instruction to which `sm90` gives a decoded w, from registers.
        deferred_stores: how many epilogue subtiles wait in registers for the next tile's mainloop.
    """

    backend: Literal["mma", "sm90", "sm100"]
    tile: tuple[int, int, int]
    warp_layout: tuple[int, int]
    stages: int = 2
    swap_ab: bool = False
    split_k: int = 1
    cluster: tuple[int, int] = (1, 1)
    pdl: bool = False
    ping_pong: bool = False
    ctas_per_sm: int = 1
    staging_buffers: int = 0
    split_k_workspace: bool = False
    dynamic_scheduler: bool = False
    streams_w: bool = False
    tile_inputs: int = 0
    register_mma: RegisterMma | None = None
    deferred_stores: int = 0

    def __str__(self) -> str:
        """As in "sm90 128x256x64 stages=4 cluster=2x1". No two candidates print alike."""
        options = {
            "swap_ab": self.swap_ab,
            f"split_k={self.split_k}": self.split_k > 1,
            "cluster={}x{}".format(*self.cluster): self.cluster != (1, 1),
            "ping_pong": self.ping_pong,
            f"ctas_per_sm={self.ctas_per_sm}": self.ctas_per_sm > 1,
        }
        words = [self.backend, "{}x{}x{}".format(*self.tile), f"stages={self.stages}"]
        return " ".join([*words, *itertools.compress(options, options.values())])

    @property
    def mma_tile(self) -> tuple[int, int]:
        """The tile's size along A and B."""
        m, n, _ = self.tile
        return (n, m) if self.swap_ab else (m, n)

    @property
    def mma_rows(self) -> int:
        """The M of one instruction; on `sm100`, the rows that one step of `warp_layout` covers."""
        if self.backend == "sm100":
            return min(self.mma_tile[0], 64)
        return 16 if self.backend == "mma" else 64

    @property
    def tile_warps(self) -> int:
        return math.prod(self.warp_layout) * self.mma_rows // 16

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply, for `sm90`."""
        return 2 if self.ping_pong else self.warp_layout[0]

    @property
    def accumulators(self) -> int:
        """Registers in each thread."""
        return math.prod(self.mma_tile) // (32 * self.tile_warps)

    @property
    def row_step(self) -> int:
        """A tile with fewer rows than it could hold costs a multiple of this many."""
        m = self.tile[0]
        if self.backend == "mma":
            return m
        if self.register_mma:
            # The decoding is compiled once for each multiple, so there must be few.
            return 8 if self.register_mma == "mma.sync" else math.gcd(m, 16 if m <= 64 else 32)
        return math.gcd(m, 16) if self.swap_ab else self.mma_rows

    @property
    def cluster_size(self) -> int:
        return 1 if self.split_k_workspace else math.prod(self.cluster) * self.split_k


def scale_run(plan: Plan, problem: Problem) -> int:
    """How many consecutive stored rows of w's tile are sure to share a scale; 0 if none has one."""
    block = problem.w_format.block if problem.w_format else problem.scale_block
    if block is None:
        return 0
    up_start = problem.columns if problem.gated and problem.pairing != "halves" else 0
    is_along_n = problem.w_k_major or problem.scale_block
    rows = plan.tile[1] // problem.parts if is_along_n else plan.tile[2]
    return math.gcd(block[0], rows, up_start) if block[0] else rows


def cp_async_warps(plan: Plan, problem: Problem) -> int:
    """How many of `sm90`'s producer warps fetch gathered rows and scales."""
    if not problem.gathered:
        return 2 if problem.scale_block or problem.w_format else 0
    # A fourth warpgroup leaves 128 registers for any one instruction, and 216 for a consumer.
    b = plan.mma_tile[1]
    widest_wgmma = b // (2 if problem.scale_block and b > 192 else 1)
    has_room = plan.consumers == 2 and widest_wgmma <= 128 and plan.accumulators <= 128
    return 4 if has_room and problem.x_k_major and plan.tile[0] > 64 else 2


def double_buffers(plan: Plan, problem: Problem) -> bool:
    """Whether `mma` loads its next fragments while it multiplies. That takes a stage's slack."""
    # Other operands leave no registers for that.
    has_room = problem.x_k_major and problem.w_k_major
    has_room &= not (problem.scale_block or problem.w_format or problem.pairing)
    return plan.backend == "mma" and has_room and plan.accumulators == 128 and plan.stages > 2


def stores_whole_sectors(plan: Plan, problem: Problem) -> bool:
    """Whether a 16-bit result that leaves from registers does so in 16 bytes a thread."""
    columns = plan.tile[1] // problem.parts // plan.warp_layout[1]
    return not (plan.swap_ab or problem.plane_splits) and columns % 32 == 0


def exchanges_gate_up(plan: Plan, problem: Problem) -> bool:
    """Whether one warpgroup multiplies the gate and the other the up half."""
    is_split = plan.warp_layout == (2, 1) and plan.mma_tile == GATE_UP_EXCHANGE_TILE
    return problem.gated and plan.swap_ab and plan.backend == "sm90" and is_split


def scale_steps(plan: Plan, problem: Problem) -> int:
    """For how many stages at a time the scales are fetched."""
    if plan.backend != "sm90" or not problem.scale_block or problem.is_fp8_wgrad:
        return 1
    return max(4 * problem.scale_block[1] // plan.tile[2], 1)


def operand_bytes(plan: Plan, problem: Problem) -> int:
    """Of one stage."""
    m, n, k = plan.tile
    return int((m * problem.dtype.itemsize + n * problem.w_bytes) * k)


def scale_bytes(plan: Plan, problem: Problem) -> int:
    """Of one stage."""
    m, n, k = plan.tile
    if problem.scale_block:
        blocks = scale_steps(plan, problem) * k // problem.scale_block[1]
        rows, columns = (m, n // scale_run(plan, problem))[:: -1 if plan.swap_ab else 1]
        if plan.swap_ab or scale_run(plan, problem) == 1:
            columns = 16 * ceil_div(columns, 16) + 8
        return sum(16 * ceil_div(blocks * count, 4) for count in (rows, columns))
    if not (format := problem.w_format):
        return 0
    rows, columns = (n, k) if problem.w_k_major else (k, n)
    runs = rows // scale_run(plan, problem) * (columns // math.gcd(format.block[1] or 0, columns))
    multipliers = rows * (format.family.has_multiplier and not problem.w_k_major)
    arrays = (runs * format.scale_dtype.itemsize, runs * format.has_zeros, 4 * multipliers)
    return sum(16 * max(ceil_div(size, 16), 1) for size in arrays)


def stage_bytes(plan: Plan, problem: Problem) -> int:
    return operand_bytes(plan, problem) + scale_bytes(plan, problem) + _STAGE_BARRIER_BYTES


def spare_smem(plan: Plan, problem: Problem, target: Target) -> int:
    """The bytes of shared memory that a CTA leaves unused; negative if it does not fit."""
    used = _BOOKKEEPING_BYTES + plan.stages * stage_bytes(plan, problem)
    used += plan.consumers * plan.staging_buffers * STAGING_BUFFER_BYTES
    if plan.split_k > 1 and not plan.split_k_workspace:
        partial_sums = ceil_div(plan.tile_warps, plan.split_k) * plan.split_k
        used += partial_sums * 32 * plan.accumulators * 4
    return (target.shared_bytes + _SYSTEM_BYTES) // plan.ctas_per_sm - _SYSTEM_BYTES - used


def can_store_by_tma(plan: Plan, problem: Problem) -> bool:
    """Whether results can leave in boxes of 64 columns, which no plane's edge may cut."""
    edges = (*problem.plane_splits, plan.tile[1]) if problem.plane_splits else ()
    return problem.has_tma_result and plan.split_k == 1 and all(n % 64 == 0 for n in edges)


def column_tiles(plan: Plan, problem: Problem) -> int:
    """Counted in clusters. A plane's tiles start at a multiple of 64 columns."""
    width = plan.tile[1] // problem.parts * plan.cluster[1]
    bounds = (0, *problem.plane_splits, problem.columns)
    return sum(ceil_div(end - begin // 64 * 64, width) for begin, end in itertools.pairwise(bounds))


def max_tiles(plan: Plan, problem: Problem) -> int:
    """The largest number of tiles that any routing gives, counted in clusters."""
    height = plan.tile[0] * plan.cluster[0]
    # The rows before the first group and after the last are tiled as groups are.
    pieces = min(problem.groups + 2, problem.m) if problem.kind == "grouped" else 1
    row_tiles = (problem.m + pieces * (height - 1)) // height
    return problem.batch * row_tiles * column_tiles(plan, problem)


def cluster_count(plan: Plan, problem: Problem, target: Target) -> int:
    """How many clusters to launch. They are persistent, unless they split K."""
    tiles = max_tiles(plan, problem)
    if plan.split_k > 1:
        return tiles
    resident = target.multiprocessors * plan.ctas_per_sm // plan.cluster_size
    if problem.is_ragged or plan.ctas_per_sm > 1:
        return min(tiles, resident)
    # No more than it takes to finish in as few waves: idle SMs leave power to the rest.
    return ceil_div(tiles, ceil_div(tiles, resident))
