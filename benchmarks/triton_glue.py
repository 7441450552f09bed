"""The small kernels that make an MoE layer of a peer's two GEMMs, each a launch or two.

A pair is a (token, slot) of `expert_ids`, named by its index in `expert_ids.ravel()`.
"""
# mypy: allow-untyped-defs, disable-error-code="import-not-found, import-untyped"

from typing import Any, NamedTuple

import triton
import triton.language as tl

Tensor = Any

_MIN_CHUNK, _MAX_CHUNK = 128, 2048  # Pairs for one program; no fewer than it has threads.
_COLUMNS = 1024  # For one program.


class Sorted(NamedTuple):
    """Pairs in the order of their experts, with each expert's rows padded to whole tiles."""

    offsets: Tensor  # [E + 1]
    pairs: Tensor  # Each row's pair; in the padding, the number of pairs.
    rows: Tensor  # Each pair's row.
    tile_experts: Tensor  # Not written for tiles of one row.


def sort(expert_ids: Tensor, experts: int, tile: int) -> Sorted:
    m = expert_ids.numel()
    capacity = m + min(m, experts) * (tile - 1)
    result = Sorted(*map(expert_ids.new_empty, (experts + 1, capacity, m, capacity // tile)))
    chunk = min(max(triton.next_power_of_2(m), _MIN_CHUNK), _MAX_CHUNK)
    chunks, bins = triton.cdiv(m, chunk), triton.next_power_of_2(experts)
    counts = expert_ids.new_empty((chunks, bins))
    if chunks > 1:
        _count[(chunks,)](expert_ids, counts, m, chunk, bins)
    sizes = chunk, triton.next_power_of_2(chunks), bins, triton.next_power_of_2(tile)
    _place[(experts, chunks)](expert_ids, counts, *result, m, tile, *sizes)
    return result


def gather(x: Tensor, pairs: Tensor, top_k: int) -> Tensor:
    result = x.new_empty((len(pairs), x.shape[1]))
    _gather[_grid(result)](x, pairs, result, top_k, x.shape[1], _COLUMNS)
    return result


def swiglu(gate_up: Tensor) -> Tensor:
    result = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    _swiglu[_grid(result)](gate_up, result, result.shape[1], _COLUMNS)
    return result


def combine(y: Tensor, router_weights: Tensor, rows: Tensor | None) -> Tensor:
    """Each token's weighted sum. Without `rows`, y is in the order of the pairs."""
    tokens, top_k = router_weights.shape
    result = y.new_empty((tokens, y.shape[1]))
    _combine[_grid(result)](y, router_weights, rows, result, top_k, y.shape[1], _COLUMNS)
    return result


def _grid(result: Tensor) -> tuple[int, int]:
    return len(result), triton.cdiv(result.shape[1], _COLUMNS)


@triton.jit
def _count(expert_ids, counts, m, CHUNK: tl.constexpr, BINS: tl.constexpr):
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    ids = tl.load(expert_ids + pair, pair < m, 0)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), _histogram(ids, pair < m, BINS))


@triton.jit
def _histogram(ids, valid, BINS: tl.constexpr):
    """Ids that are not valid are 0, and are taken off that bin."""
    surplus = tl.sum(tl.where(valid, 0, 1))
    return tl.histogram(ids, BINS) - tl.where(tl.arange(0, BINS) == 0, surplus, 0)


@triton.jit
def _place(
    expert_ids,
    counts,
    offsets,
    pairs,
    rows,
    tile_experts,
    m,
    tile,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BINS: tl.constexpr,
    MAX_TILE: tl.constexpr,
):
    """One program places one expert's pairs of one chunk."""
    expert, chunk, bins = tl.program_id(0), tl.program_id(1), tl.arange(0, BINS)
    pair = chunk * CHUNK + tl.arange(0, CHUNK)
    ids = tl.load(expert_ids + pair, pair < m, 0)
    if CHUNKS == 1:
        sizes = _histogram(ids, pair < m, BINS)
        earlier = 0
    else:
        chunks = tl.arange(0, CHUNKS)
        exists = chunks[:, None] < tl.num_programs(1)
        sizes = tl.sum(tl.load(counts + chunks[:, None] * BINS + bins[None, :], exists, 0), 0)
        earlier = tl.sum(tl.load(counts + chunks * BINS + expert, chunks < chunk, 0))
    start = tl.sum(tl.where(bins < expert, tl.cdiv(sizes, tile) * tile, 0))
    size = tl.sum(tl.where(bins == expert, sizes, 0))

    is_own = (ids == expert) & (pair < m)
    row = start + earlier + tl.cumsum(is_own.to(tl.int32), 0) - 1
    tl.store(pairs + row, pair, is_own)
    tl.store(rows + pair, row, is_own)
    if chunk == 0:
        end = start + tl.cdiv(size, tile) * tile
        tl.store(offsets + expert, start)
        tl.store(offsets + expert + 1, end, expert == tl.num_programs(0) - 1)
        if MAX_TILE > 1:
            padding = start + size + tl.arange(0, MAX_TILE)
            tl.store(pairs + padding, m, padding < end)
            for index in range(start // tile, end // tile):
                tl.store(tile_experts + index, expert)


@triton.jit
def _gather(x, pairs, result, TOP_K: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    token = tl.load(pairs + row) // TOP_K
    tl.store(result + row * N + column, tl.load(x + token * N + column, column < N), column < N)


@triton.jit
def _swiglu(gate_up, result, N: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(gate_up + row * 2 * N + column, column < N).to(tl.float32)
    up = tl.load(gate_up + row * 2 * N + N + column, column < N).to(tl.float32)
    tl.store(result + row * N + column, gate * tl.sigmoid(gate) * up, column < N)


@triton.jit
def _combine(y, weights, rows, result, TOP_K: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr):
    token, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        row = pair if rows is None else tl.load(rows + pair)
        total += tl.load(weights + pair) * tl.load(y + row * N + column, column < N).to(tl.float32)
    tl.store(result + token * N + column, total, column < N)
