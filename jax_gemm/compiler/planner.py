"""From a problem and a GPU to a plan: enumerate, filter, and rank by the cost model."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from jax_gemm.compiler import blackwell, cost
from jax_gemm.compiler.completion import complete
from jax_gemm.compiler.plan import (
    MAX_CLUSTER,
    TRADING_SIDES,
    Plan,
    ceil_div,
    working_plans,
)
from jax_gemm.compiler.problem import Problem
from jax_gemm.compiler.target import Target
from jax_gemm.config import Config

Backend = Literal["mma", "sm90"]
T = TypeVar("T")

# Tile extents along the tensor cores' A and B sides.
_SIDES = {
    "sm90": ((64, 128, 256), (16, 32, 48, 64, 96, 128, 144, 160, 192, 208, 256)),
    "mma": ((16, 32, 48, 64, 128), (8, 16, 32, 64, 128, 256)),
}
_SPLITS = (1, 2, 3, 4, 8)
_MOST_GATHERED_ROWS = 128  # The copying warps keep their indices in registers.


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, target: Target, config: Config) -> Plan:
    """The plan that the cost model expects to be fastest, among those that `config` allows."""
    if config.backend == "sm100":
        if blackwell.serves(problem, target):
            return blackwell.choose(problem, target, config)
        config = Config(backend="mma", pdl=config.pdl, batch_invariant=config.batch_invariant)
    return min(
        candidates(problem, target, config), key=lambda plan: cost.cycles(plan, problem, target)
    )


def candidates(problem: Problem, target: Target, config: Config) -> list[Plan]:
    """The working plans that `config` allows. A `ValueError` says why, if there are none."""
    return working_plans(
        _outlines(problem, target, config),
        lambda outline: complete(outline, problem, target, config),
        f"{_describe(config)} cannot serve this call",
    )


def _describe(config: Config) -> str:
    chosen = {name: value for name, value in vars(config).items() if value != vars(Config())[name]}
    return f"Config({', '.join(f'{name}={value!r}' for name, value in chosen.items())})"


def _options(forced: T | None, free: Sequence[T]) -> Sequence[T]:
    return free if forced is None else (forced,)


def _backends(target: Target, config: Config) -> Sequence[Backend]:
    if config.backend in ("mma", "sm90"):
        return (config.backend,)
    if target.capability != 90:
        return ("mma",)
    # The mainloops round differently, so M must not choose between them.
    return ("sm90",) if config.batch_invariant else ("sm90", "mma")


def _outlines(problem: Problem, target: Target, config: Config) -> Iterator[Plan]:
    """The choices that the cost model ranks."""
    backends = _backends(target, config)
    for backend, swap_ab in itertools.product(backends, _options(config.swap_ab, (False, True))):
        tiles = _tiles(backend, swap_ab, problem, len(backends) == 1)
        if config.batch_invariant and config.split_k not in (None, 1):
            # K is split between stages, so M must not choose their depth.
            tiles = [tile for tile in tiles if tile[2] == problem.swizzle_elements]
        for tile in _options(config.tile, tiles):
            sides = (tile[1], tile[0]) if swap_ab else (tile[0], tile[1])
            for team in _teams(backend, tile, problem, target, config):
                for layout in _layouts(backend, sides, swap_ab, problem, team["split_k"]):
                    yield Plan(
                        backend=backend,
                        tile=tile,
                        swap_ab=swap_ab,
                        stages=config.stages or 2,
                        # Started early, `mma`'s blocks crowd onto the first free multiprocessors.
                        pdl=backend == "sm90" if config.pdl is None else config.pdl,
                        **team,
                        **layout,
                    )


def _tiles(
    backend: Backend, swap_ab: bool, problem: Problem, is_sole_backend: bool
) -> list[tuple[int, int, int]]:
    heights, widths = reversed(_SIDES[backend]) if swap_ab else _SIDES[backend]
    rows = problem.m if problem.x_k_major else max(problem.m, 64)
    if problem.gathered == "x" and problem.x_k_major:
        rows = min(rows, _MOST_GATHERED_ROWS)
    if backend == "mma" and not is_sole_backend:
        # Beside `sm90` it wins only by starting sooner: with a few 16-bit rows and a short K.
        if not swap_ab or rows > 16 or problem.k > 256 or problem.scale_block:
            return []
        heights, widths = (16,), (32, 48, 64)
    tallest = min((height for height in heights if height >= rows), default=heights[-1])
    return [
        (m, n, k)
        for m, n in itertools.product(heights, widths)
        if m <= tallest and m + n <= 384 and (backend == "mma" or n >= 32)
        for k in _depths(backend, m + n, problem, is_sole_backend)
    ]


def _depths(backend: Backend, rows: int, problem: Problem, may_lack_room: bool) -> list[int]:
    """A stage of few rows is deep: it reads longer runs of memory, and passes fewer barriers."""
    most = 4 if backend == "mma" and rows <= 64 else 2 if rows <= 192 else 1
    least = problem.swizzle_elements
    depths = [least * i for i in (1, 2, 4) if i == 1 or (i <= most and least * i < 2 * problem.k)]
    return depths if may_lack_room else depths[-1:]


def _teams(
    backend: Backend, tile: tuple[int, int, int], problem: Problem, target: Target, config: Config
) -> Iterator[dict[str, Any]]:
    """The ways for thread blocks to share a tile."""
    m, n, k = tile
    tiles = problem.batch * ceil_div(problem.m, m) * ceil_div(problem.n, n)
    # A split must find idle multiprocessors, and it changes the order of the sum.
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
            clusters += _pairs(m, n, problem)
        in_scratch = split_k > (MAX_CLUSTER if target.has_clusters else 1)
        for cluster in _options(config.cluster, clusters):
            yield {
                "split_k": split_k,
                "cluster": cluster,
                "sums_in_scratch": in_scratch and backend == "mma",
            }


def _pairs(m: int, n: int, problem: Problem) -> list[tuple[int, int]]:
    """The clusters in which a tile may gain by multicast."""
    if problem.operation == "batched":
        return [(2, 1)] if m * n >= 128 * 160 else []
    # Pairs along N serve where tiles do not pair up along M.
    return [(2, 1), (1, 2)] if m + n >= 192 else []


def _layouts(
    backend: Backend, sides: tuple[int, int], swap_ab: bool, problem: Problem, split_k: int
) -> Iterator[dict[str, Any]]:
    """The ways for warps to share a tile, and blocks a multiprocessor."""
    parts = (problem.parts, 1) if swap_ab else (1, problem.parts)
    a, b = sides[0] // parts[0], sides[1] // parts[1]
    if backend == "mma":
        units = _warp_grid(a, b // max(problem.row_block // 8, 1), sides)
        for blocks_per_sm in (1, 2, 4):
            yield {"units": units, "blocks_per_sm": blocks_per_sm}
        return
    if a % 128 == 0 or sides == TRADING_SIDES:
        yield {"units": (2, 1)}
    else:
        yield {"units": (1, 1)}
        if split_k == 1:
            yield {"units": (1, 1), "blocks_per_sm": 2}
    if split_k == 1 and math.prod(sides) >= 64 * 128:
        yield {"units": (1, 1), "ping_pong": True}


@functools.cache
def _warp_grid(a: int, b: int, sides: tuple[int, int]) -> tuple[int, int]:
    """Warps along A and B, where each can take a multiple of 16 out of `a` and of 8 out of `b`."""
    most_warps = 8 if math.prod(sides) > 64 * 128 else 4
    grids = [
        (along_a, along_b)
        for along_a, along_b in itertools.product((1, 2, 3, 4, 8), (1, 2, 4, 8))
        if along_a * along_b <= most_warps and a % (16 * along_a) == 0 and b % (8 * along_b) == 0
    ]
    # The most warps, and then the squarest shares, which read the least shared memory.
    return min(
        grids,
        key=lambda grid: (-math.prod(grid), sides[0] / grid[0] + sides[1] / grid[1], grid[1]),
        default=(1, 1),
    )
