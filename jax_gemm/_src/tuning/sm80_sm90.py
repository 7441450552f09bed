"""The candidate plans of the `mma` and `sm90` mainloops, which compete on Hopper."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.constraints import MAX_CLUSTER, MAX_GATHERED_ROWS
from jax_gemm._src.tuning.plan import GATE_UP_EXCHANGE_TILE, LARGE_WARP_TILES, Plan, ceil_div
from jax_gemm._src.tuning.problem import Problem

Mainloop = Literal["mma", "sm90"]
T = TypeVar("T")

# A tile's sizes along the tensor cores' A and B operands.
_MMA_TILES = {
    "sm90": ((64, 128, 256), (16, 32, 48, 64, 96, 128, 144, 160, 192, 208, 256)),
    "mma": ((16, 32, 48, 64, 128), (8, 16, 32, 64, 128, 256)),
}
_SPLITS = (1, 2, 3, 4, 8)


def candidates(problem: Problem, target: Target, config: Config) -> Iterator[Plan]:
    """The choices that `config` allows. Some may be illegal, and none has its derived fields."""
    mainloops = _mainloops(target, config)
    for backend, swap_ab in itertools.product(mainloops, _options(config.swap_ab, (False, True))):
        tiles = _tiles(backend, swap_ab, problem, len(mainloops) == 1)
        if config.batch_invariant and config.split_k not in (None, 1):
            # K is split between stages, so M must not choose the tile's K.
            k = 128 if problem.w_format else problem.swizzle_elements
            tiles = [tile for tile in tiles if tile[2] == k]
        for tile in _options(config.tile, tiles):
            mma_tile = (tile[1], tile[0]) if swap_ab else (tile[0], tile[1])
            for cluster in _clusters(backend, tile, problem, target, config):
                for layout in _layouts(backend, mma_tile, swap_ab, problem, cluster["split_k"]):
                    yield Plan(
                        backend=backend,
                        tile=tile,
                        swap_ab=swap_ab,
                        stages=config.stages or 2,
                        # Started early, `mma`'s CTAs crowd onto the first free SMs.
                        pdl=backend == "sm90" if config.pdl is None else config.pdl,
                        **cluster,
                        **layout,
                    )


def _options(forced: T | None, free: Sequence[T]) -> Sequence[T]:
    return free if forced is None else (forced,)


def _mainloops(target: Target, config: Config) -> Sequence[Mainloop]:
    if config.backend in ("mma", "sm90"):
        return (config.backend,)
    if target.capability != 90:
        return ("mma",)
    # The mainloops round differently, so M must not choose between them.
    return ("sm90",) if config.batch_invariant else ("sm90", "mma")


def _tiles(
    backend: Mainloop, swap_ab: bool, problem: Problem, is_sole_mainloop: bool
) -> list[tuple[int, int, int]]:
    heights, widths = reversed(_MMA_TILES[backend]) if swap_ab else _MMA_TILES[backend]
    rows = problem.m if problem.x_k_major else max(problem.m, 64)
    if problem.gathered == "x" and problem.x_k_major:
        rows = min(rows, MAX_GATHERED_ROWS)
    if problem.w_format and swap_ab and (backend == "sm90" or is_sole_mainloop):
        return _weight_only_tiles(sorted({8, *heights} - {144, 208}), widths, rows, problem)
    if backend == "mma" and not is_sole_mainloop:
        # Beside `sm90` it wins only by starting sooner: with a few 16-bit rows and a short K.
        if not swap_ab or rows > 16 or problem.k > 256 or problem.scale_block or problem.w_format:
            return []
        heights, widths = (16,), (32, 48, 64)
    if backend == "sm90" and swap_ab and (problem.is_fp8_wgrad or problem.transposes_w):
        # The most that leaves room for a scale for each row.
        heights = tuple(sorted({*heights, 112}))
    tallest = min((height for height in heights if height >= rows), default=heights[-1])
    return [
        (m, n, k)
        for m, n in itertools.product(heights, widths)
        if m <= tallest and m + n <= 384 and (backend == "mma" or n >= 32)
        for k in _tile_ks(backend, m + n, problem, is_sole_mainloop)
    ]


def _weight_only_tiles(
    heights: Sequence[int], widths: Sequence[int], rows: int, problem: Problem
) -> list[tuple[int, int, int]]:
    """w takes little room, so a stage takes as much of K as x leaves room for."""
    tallest = min((height for height in heights if height >= rows), default=heights[-1])
    return [
        (m, n, k)
        for m, n, k in itertools.product(heights, widths, (64, 128, 256, 512))
        if m <= tallest and m + n <= 384
        if k <= 128 or (k < 2 * problem.k and (2 * m + n * problem.w_bytes) * k <= 66 * 1024)
    ]


def _tile_ks(backend: Mainloop, rows: int, problem: Problem, may_lack_room: bool) -> list[int]:
    """A stage of few rows takes more of K: it reads longer runs, and passes fewer mbarriers."""
    if problem.is_fp8_wgrad:
        return [problem.swizzle_elements]
    max_panels = 4 if backend == "mma" and rows <= 64 else 2 if rows <= 192 else 1
    panel = problem.swizzle_elements
    ks = [panel * i for i in (1, 2, 4) if i == 1 or (i <= max_panels and panel * i < 2 * problem.k)]
    return ks if may_lack_room else ks[-1:]


def _clusters(
    backend: Mainloop, tile: tuple[int, int, int], problem: Problem, target: Target, config: Config
) -> Iterator[dict[str, Any]]:
    """The ways for CTAs to share work: by splitting K, or by multicast."""
    m, n, k = tile
    tiles = problem.batch * ceil_div(problem.m, m) * ceil_div(problem.n, n)
    # A split must find idle SMs, and it changes the order of the sum.
    splits = [
        split
        for split in _SPLITS
        if split == 1
        or (
            not config.batch_invariant
            and tiles * split <= 3 * target.multiprocessors
            and problem.k >= 2 * k * split
        )
    ]
    for split_k in _options(config.split_k, splits):
        clusters = [(1, 1)]
        if backend == "sm90" and split_k == 1:
            clusters += _multicast_clusters(m, n, problem)
        exceeds_cluster = split_k > (MAX_CLUSTER if target.has_clusters else 1)
        for cluster in _options(config.cluster, clusters):
            yield {
                "split_k": split_k,
                "cluster": cluster,
                "split_k_workspace": exceeds_cluster and backend == "mma",
            }


def _multicast_clusters(m: int, n: int, problem: Problem) -> list[tuple[int, int]]:
    """The clusters in which a tile may gain by multicast."""
    if problem.w_format:
        # Most of a stage is x.
        return [(1, 2)] if m >= 128 else []
    if problem.kind == "batched":
        return [(2, 1)] if m * n >= 128 * 160 else []
    # Pairs along N serve where tiles do not pair up along M.
    return [(2, 1), (1, 2)] if m + n >= 192 else []


def _layouts(
    backend: Mainloop, mma_tile: tuple[int, int], swap_ab: bool, problem: Problem, split_k: int
) -> Iterator[dict[str, Any]]:
    """The ways for warps to share a tile, and for CTAs to share an SM."""
    parts = (problem.parts, 1) if swap_ab else (1, problem.parts)
    a, b = mma_tile[0] // parts[0], mma_tile[1] // parts[1]
    if backend == "mma":
        fragments_in_a_row_block = 1 if swap_ab else max(problem.row_block // 8, 1)
        layout = _mma_warp_layout(a, b // fragments_in_a_row_block, mma_tile)
        has_room = not (problem.scale_block or problem.w_format or problem.row_block)
        paired = LARGE_WARP_TILES[1] if has_room and mma_tile == LARGE_WARP_TILES[0] else layout
        for ctas_per_sm, warps in ((1, layout), (2, paired), (4, layout)):
            yield {"warp_layout": warps, "ctas_per_sm": ctas_per_sm}
        return
    warpgroups = 2 if a % 128 == 0 or mma_tile == GATE_UP_EXCHANGE_TILE else 1
    # Decoding waits on its own latencies, which more warps hide.
    max_ctas = 1 if warpgroups > 1 else 3 if problem.w_format else 2 if split_k == 1 else 1
    for ctas_per_sm in range(1, max_ctas + 1):
        yield {"warp_layout": (warpgroups, 1), "ctas_per_sm": ctas_per_sm}
    if split_k == 1 and math.prod(mma_tile) >= 64 * 128 and not problem.w_format:
        yield {"warp_layout": (1, 1), "ping_pong": True}


@functools.cache
def _mma_warp_layout(a: int, b: int, mma_tile: tuple[int, int]) -> tuple[int, int]:
    """Warps along A and B, where each can take a multiple of 16 out of `a` and of 8 out of `b`."""
    max_warps = 8 if math.prod(mma_tile) > 64 * 128 else 4
    layouts = [
        (along_a, along_b)
        for along_a, along_b in itertools.product((1, 2, 3, 4, 8), (1, 2, 4, 8))
        if along_a * along_b <= max_warps and a % (16 * along_a) == 0 and b % (8 * along_b) == 0
    ]

    def rank(layout: tuple[int, int]) -> tuple[float, ...]:
        """More warps come first, and then the warp tiles that read less shared memory."""
        return -math.prod(layout), mma_tile[0] / layout[0] + mma_tile[1] / layout[1], layout[1]

    return min(layouts, key=rank, default=(1, 1))
