"""The cost model: how many cycles a workload should take.

A GEMM is as slow as its slowest resource: the busiest SM, memory, L2, or the power that the chip
may draw. `python -m benchmarks.fit` fits the coefficients to a card's timings.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.plan import Plan
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.workload import Workload, workload

COEFFICIENTS = Path(__file__).with_name("coefficients")


def rank(plans: Sequence[Plan], problem: Problem, target: Target) -> list[Plan]:
    """The plans, fastest first."""
    each = [workload(plan, problem, target) for plan in plans]
    predicted = cycles(Workload(*np.array(each, float).T), coefficients(target.arch))
    return [plans[index] for index in np.argsort(predicted, kind="stable")]


def microseconds(plan: Plan, problem: Problem, target: Target) -> float:
    predicted = cycles(workload(plan, problem, target), coefficients(target.arch))
    return float(predicted / target.megahertz)


def copy_microseconds(size: int, target: Target) -> float:
    """For a kernel that only moves `size` bytes."""
    start = coefficients(target.arch)["start"]
    return (start + size / target.memory_bytes_per_cycle) / target.megahertz


@functools.cache
def coefficients(arch: str) -> Mapping[str, float]:
    """An architecture that has not been fitted gets the H100's."""
    own = COEFFICIENTS / f"{arch}.json"
    return json.loads((own if own.exists() else own.with_stem("sm_90a")).read_text("utf-8"))


def cycles(w: Workload, c: Mapping[str, Any]) -> Any:
    """Only arithmetic, so that it takes numbers and NumPy arrays, and JAX can differentiate it."""

    def slowest(*times: Any, sharpness: Any = c["step_sharpness"]) -> Any:
        """A soft maximum, since limits that are near each other both tell."""
        return sum((time / 1e3 + 1e-9) ** sharpness for time in times) ** (1 / sharpness) * 1e3

    def either(condition: Any, if_true: Any, if_false: Any) -> Any:
        return condition * if_true + (1 - condition) * if_false

    def by_mainloop(name: str) -> Any:
        return either(w.is_wgmma, c[f"wgmma_{name}"], c[f"mma_{name}"])

    # One stage: how long it occupies the SM, and how long it takes even with the SM to itself.
    mma = w.mma_cycles * either(w.is_wgmma, 1, c["mma_slowdown"])
    # Without TMA, the warps that multiply also issue the loads.
    mma += (1 - w.is_wgmma) * w.loaded_bytes * c["mma_loaded_byte"]
    smem = (w.smem_bytes + w.loaded_bytes) * c["smem_byte"] + w.scaled_rows * c["scaled_row"]
    load = w.zero_rows * c["zero_row"] + w.straddling_bytes * c["straddling_byte"]
    # Decoding competes with the tensor cores for the registers' ports, so their times partly add.
    decoding = w.decoding_instructions * c["decoding_instruction"]
    decoding += w.decoded_wgmmas * c["decoded_wgmma"] + w.is_weight_only * mma * c["decoding_mma"]
    occupied = slowest(mma, smem, load, decoding)
    # A warpgroup does one thing at a time, so only a second one can hide its promotion.
    promotion = w.column_promotions * c["column_promotion"]
    serial = slowest(mma, w.smem_bytes * c["smem_byte"], sharpness=16) + promotion
    wgmma_latency = w.is_scaled * serial / w.overlapping_warpgroups
    latency = by_mainloop("stage") + either(w.is_wgmma, wgmma_latency, mma + smem)
    latency += decoding * (c["decoding_serial"] + c["decoding_latency"] / w.decoding_warps)
    latency = slowest(latency, c["load_latency"] / (w.stages - 1))
    latency *= 1 + w.is_narrow * c["narrow"]
    # A few warps cannot issue mma.sync as fast as the tensor cores take it.
    latency += (1 - w.is_wgmma) * mma / w.warps * c["mma_issue"]
    latency = either(w.double_buffers, occupied * c["double_buffered"], latency)

    # The busiest SM.
    full_waves = slowest((w.busiest_tiles - w.last_wave_tiles) * occupied, (w.waves - 1) * latency)
    mainloop = (full_waves + slowest(w.last_wave_tiles * occupied, latency)) * w.k_steps
    store_byte = either(w.stores_whole_sectors, c["sector_store_byte"], c["direct_store_byte"])
    epilogue = (
        by_mainloop("tile")
        + w.tma_store_bytes * c["tma_store_byte"]
        + w.direct_store_bytes * store_byte
        + w.direct_input_bytes * c["direct_input_byte"]
        + w.instructions * c["instruction"]
        + w.exchanges_gate_up * c["gate_up_exchange"]
    )
    beside_wgmma = epilogue * c["ping_pong_slowdown"]
    overlapped = slowest(mainloop, (mainloop + (w.busiest_tiles - 1) * beside_wgmma) / 2)
    restarts = (w.waves - 1) * (w.split_k_launches > 0) * c["split_k_restart"]
    sm = either(
        w.ping_pong, overlapped + beside_wgmma / 2, mainloop + w.waves * epilogue + restarts
    )

    # The whole chip.
    steps = w.tiles_per_sm * w.k_steps
    gather = w.gathered_bytes * either(w.gathers_widely, c["wide_gather_power"], c["gather_power"])
    power = steps * (smem * c["smem_power"] + promotion * c["promotion_power"] + gather)
    memory = w.memory_cycles * (
        1
        + w.w_is_cached * c["cached_w"]
        + w.short_runs * either(w.is_weight_only, c["decoding_short_runs"], c["short_runs"])
        + w.megabytes_in_flight * c["megabyte_in_flight"]
        # Decoding holds a stage for long, which leaves a short ring little to load into.
        + w.is_weight_only * c["decoding_short_ring"] / (w.stages - 1) ** 2
    )
    l2 = steps * w.l2_bytes * c["l2_byte"]

    # What nothing overlaps.
    end_stages = either(w.is_weight_only, c["decoding_end_stages"], c["end_stages"])
    ends = c["start"] + occupied * end_stages + w.multicasts * c["multicast"]
    ends += w.is_weight_only * c["decoding_start"]
    ends += w.is_ragged * sm / w.waves * c["ragged_tail"]
    ends += w.split_k_launches**2 * c["split_k"] + w.split_k_bytes * c["split_k_byte"]
    return slowest(sm, memory, l2, power, sharpness=c["sharpness"]) + ends
