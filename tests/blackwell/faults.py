"""Mistakes that ptxas would accept, to plant in the kernels' source.

`python -m blackwell.faults NAME` runs one on the model. A trap leaves its process with no GPU.
"""

import functools
import sys
from typing import NamedTuple

import jax

from blackwell.families import FAMILIES
from blackwell.modelling import modelled_b200

RIGHT, WRONG = "the result is right", "the result is wrong"


class Fault(NamedTuple):
    file: str
    correct: str
    faulty: str
    symptom: str  # a regular expression
    family: str = "dense"

    def plant(self, headers):
        assert headers[self.file].count(self.correct) == 1
        return {**headers, self.file: headers[self.file].replace(self.correct, self.faulty)}


_DESCRIPTORS, _ACCUMULATOR = "ptx/tcgen05_descriptors.cuh", "sm100/accumulator.cuh"
_ISSUER, _DECODER = "sm100/mma_issuer.cuh", "sm100/weight_decoder.cuh"
_STAGE_COMMIT = "commit<Traits::kClusterSize>(pipeline_.empty[state_.stage], 0);"
# An MMA that strays from its stage may find TMA at work there.
_MISREAD = f"{WRONG}|an operand changed"

FAULTS = {
    "none": Fault("sm100/gemm.cuh", "#pragma once", "#pragma once", RIGHT),
    "wrong-stride": Fault(_DESCRIPTORS, "8 * kSwizzleBytes", "0", WRONG),
    "wrong-major-bit": Fault(_DESCRIPTORS, "!b_k_major", "b_k_major", _MISREAD),
    "hopper-descriptor": Fault(_DESCRIPTORS, "kVersion = 1", "kVersion = 0", "is malformed"),
    "wrong-phase": Fault(
        _ACCUMULATOR,
        "accumulators_.consumer_wait(state_);",
        "accumulators_.full[state_.stage].wait(state_.phase ^ 1);",
        "before its MMA is known to be complete",
    ),
    "dropped-commit": Fault(_ISSUER, _STAGE_COMMIT, "", "deadlock"),
    "arrival-for-a-commit": Fault(
        _ISSUER,
        _STAGE_COMMIT,
        "pipeline_.empty[state_.stage].arrive_as_warp();",
        "an operand changed",
    ),
    "accumulator-not-released": Fault(_ACCUMULATOR, "empty.arrive_as_warp();", "", "deadlock"),
    "memory-not-freed": Fault(
        "sm100/gemm.cuh", "smem.accumulators.free();", "{}", "leaks tensor memory"
    ),
    "loads-not-awaited": Fault(
        _ACCUMULATOR,
        "ptx::tcgen05_wait_for_loads();\n#pragma unroll",
        "\n#pragma unroll",
        "before it has waited for its loads",
    ),
    "missing-fence": Fault(
        _ACCUMULATOR,
        "__syncwarp();\n    ptx::tcgen05_fence_after_sync();",
        "__syncwarp();",
        "a load follows its barrier with no fence",
    ),
    "other-warps-lanes": Fault(
        "sm100/traits.cuh",
        "warp % kBlockQuarters * 2 + warp / 4 % 2",
        "warp % 4",
        "only its own lanes",
    ),
    "pair-signals-own-cta": Fault(
        "sm100/pair_loader.cuh",
        "ptx::mapa(mbarrier, Traits::leader())",
        "ptx::mapa(mbarrier, Traits::rank())",
        "deadlock",
        family="dense-pair",
    ),
    "missing-proxy-fence": Fault(
        _ISSUER, "ptx::fence_async_proxy();", "{}", "no proxy fence", family="gather"
    ),
    "ws-dropped": Fault(_ISSUER, "Traits::kWs>", "false>", "without .ws, only", family="ws-32-fp8"),
    "ws-narrowed": Fault(
        "sm100/traits.cuh",
        " && !kWs ? round_up",
        " ? round_up",
        "no .ws MMA",
        family="ws-64-swapped",
    ),
    "transposed-a": Fault(
        _ISSUER, "A::kKMajor || Traits::kWeightOnly", "false", "cannot be transposed", family="int4"
    ),
    "store-to-other-lanes": Fault(
        _DECODER,
        "Traits::first_lane()",
        "Traits::first_lane() ^ 32",
        "its own lanes",
        family="int4",
    ),
    "stores-not-awaited": Fault(
        _DECODER, "ptx::tcgen05_wait_for_stores();", "", "waited for its stores", family="int4"
    ),
    "last-quarter-not-awaited": Fault(
        _ISSUER,
        "decoded_state_, k / kRunK",
        "decoded_state_, 0",
        "known to be stored",
        family="int4",
    ),
    "mma-not-fenced": Fault(
        _ISSUER, "ptx::tcgen05_fence_after_sync();", "", "A's barrier with no fence", family="int4"
    ),
    "decoded-stage-not-acquired": Fault(
        _DECODER, "decoded_.producer_acquire(state_);", "", "may still be reading", family="int4"
    ),
    "store-not-fenced": Fault(
        _DECODER,
        "ptx::tcgen05_fence_after_sync();",
        "",
        "a store follows its barrier",
        family="int4",
    ),
    "accumulator-not-acquired": Fault(
        _ISSUER,
        "if (!filling_) accumulators_.producer_acquire(accumulator_state_);",
        "",
        "may still be loading",
    ),
    "accumulator-not-fenced": Fault(
        _ISSUER, "ptx::tcgen05_fence_after_sync();", "", "accumulator's barrier with no fence"
    ),
    "peers-loads-not-fenced": Fault(
        _ACCUMULATOR,
        "ptx::tcgen05_fence_before_sync();",
        "if (Traits::rank() == Traits::leader()) ptx::tcgen05_fence_before_sync();",
        "may still be loading",
        family="dense-pair",
    ),
    "a-over-the-accumulator": Fault(
        _DECODER, "Traits::kAccumulatorColumns + ", "", "in separate columns", family="int4"
    ),
    "odd-n-with-decoded-a": Fault(
        _ISSUER, "width(rows)", "width(rows) - 8", "N is a multiple of 16", family="int4"
    ),
    "odd-n-with-transposed-fp8": Fault(
        _DESCRIPTORS,
        "n / 8 << 17",
        "1 << 16 | (n - 8) / 8 << 17",
        "a transposed 8-bit B",
        family="fp8-64",
    ),
    "misaligned-matrix": Fault(_DESCRIPTORS, "offset / 16", "offset / 16 + 8", "swizzle's pattern"),
    "half-freed": Fault(
        _ACCUMULATOR,
        "(base, Traits::kAllocatedColumns)",
        "(base, Traits::kAllocatedColumns / 2)",
        "not one allocation",
    ),
}


def main(name):
    fault = FAULTS[name]
    family = FAMILIES[fault.family]
    job = family.make_job()
    with modelled_b200(fault.plant):
        results = jax.jit(functools.partial(job.function, family.config))(*job.arguments)
    results = jax.device_get(results)
    try:
        job.check(results)
    except AssertionError:
        print(WRONG)
    else:
        print(RIGHT)


if __name__ == "__main__":
    main(sys.argv[1])
