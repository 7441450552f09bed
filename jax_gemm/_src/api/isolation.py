"""Checks and times plans that may hang or fault, in a child process.

This process lowers the programs, which compiles their kernels, and the child only runs them. So
it needs none of the user's code, and NVRTC's time does not count against its limit.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jax_gemm._src.api import measurement
from jax_gemm._src.api.measurement import Programs, Timing, Trial
from jax_gemm._src.backends.cuda import extension
from jax_gemm._src.core import jax_internals
from jax_gemm._src.core.worker import CallFailed, Worker
from jax_gemm._src.jit.nvrtc import CompileError
from jax_gemm._src.tuning.plan import Plan

# In seconds: to check and time one plan; and to start JAX, and compile and run the reference.
PLAN_TIME_LIMIT = 20.0
SETUP_TIME_LIMIT = 180.0


class Job(NamedTuple):
    """A trial, and the timing in this process of a safe plan that it has to beat."""

    trial: Trial
    baseline: Timing | None

    @property
    def safe_plans(self) -> list[Plan]:
        return [self.baseline.plan] if self.baseline else []


class Outcome(NamedTuple):
    """The timings are on the baseline's scale. A warning says what was left out, and why."""

    timings: list[Timing]
    warnings: list[str]


class _Exported(NamedTuple):
    pickled: bytes
    donates_results: bool


def run(jobs: Sequence[Job]) -> list[Outcome]:
    import tqdm  # Here, so that importing the package needs only JAX.

    if not jobs:
        return []
    pool = ThreadPoolExecutor(measurement.COMPILING_THREADS)
    try:
        exports = [
            measurement.programs_of(job.trial, [*job.safe_plans, *job.trial.plans], pool, _export)
            for job in jobs
        ]
        with contextlib.closing(Worker(SETUP_TIME_LIMIT, _only_this_gpu())) as worker:
            progress = tqdm.tqdm(jobs, "jax_gemm: timing plans in a child process", unit="GEMM")
            return [_run(worker, *each) for each in zip(progress, exports, strict=True)]
    finally:
        pool.shutdown(cancel_futures=True)


def _run(worker: Worker, job: Job, exports: Programs) -> Outcome:
    def call(time_limit: float, *plans: Plan) -> list[Timing]:
        shared = [export.result() for export in exports.shared]
        own = {plan: exports.plans[plan].result() for plan in (*job.safe_plans, *plans)}
        worker.time_limit = time_limit
        return worker.call(_time_in_child, shared, own, measurement.rest_for(job.trial))

    outcome, is_set_up = Outcome([], []), False
    for index, plan in enumerate(job.trial.plans):
        try:
            if not is_set_up:
                # Without the plan, so that it is not blamed for a child that cannot run anything.
                call(SETUP_TIME_LIMIT)
        except (CallFailed, CompileError) as failure:
            outcome.warnings.append(_setup_warning(job, len(job.trial.plans) - index, failure))
            break
        try:
            *beside, timing = call(PLAN_TIME_LIMIT, plan)
        except (CallFailed, CompileError) as failure:
            outcome.warnings.append(
                f"jax_gemm.tune left out the plan {plan} of {job.trial.name}, which hung or "
                f"failed: {failure}"
            )
            is_set_up = False
        else:
            # The two took turns on the GPU, so their ratio holds whatever its clock did.
            scale = job.baseline.microseconds / beside[0].microseconds if job.baseline else 1
            microseconds = round(timing.microseconds * scale, 2)
            outcome.timings.append(timing._replace(microseconds=microseconds))
            is_set_up = True
    return outcome


def _setup_warning(job: Job, plans: int, failure: Exception) -> str:
    return (
        f"jax_gemm.tune could not try {plans} plans of {job.trial.name}, since its child process "
        f"did not run the reference: {failure}\nThat process shares the GPU with this one. If it "
        "lacks memory, tune with XLA_PYTHON_CLIENT_PREALLOCATE=false."
    )


def _only_this_gpu() -> dict[str, str]:
    """The child's environment. JAX may have been told to use other GPUs than CUDA's first."""
    ordinal = jax.local_devices()[0].local_hardware_id or 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[ordinal] if visible else str(ordinal)}


def _export(
    function: Callable[..., Any],
    types: Sequence[Any],
    donates_results: bool = False,
    plan: Plan | None = None,
) -> _Exported:
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in extension.targets()]
    with measurement.forcing(plan):
        exported = jax.export.export(jax.jit(function), disabled_checks=allowed)(*types)
    return _Exported(jax_internals.pickled_export(exported), donates_results)


def _time_in_child(
    shared: list[_Exported], plans: dict[Plan, _Exported], rest: float
) -> list[Timing]:
    compiled = {plan: _start_compiling(export) for plan, export in plans.items()}
    return measurement.time_alone(Programs(list(map(_start_compiling, shared)), compiled), rest)


@functools.lru_cache(maxsize=16)  # A GEMM's plans share most of their programs.
def _start_compiling(export: _Exported) -> Future[Any]:
    function, types = jax_internals.unpickled_export(export.pickled)
    return _threads().submit(measurement.compile_program, function, types, export.donates_results)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(measurement.COMPILING_THREADS)
