"""`tune`: measuring a program's plans on this GPU."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from jax_gemm._src.api import isolation, measurement
from jax_gemm._src.api.measurement import Timing, Trial
from jax_gemm._src.api.programs import steps_on_gpu
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning import records
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.ranking import ranked_plans, sm100_plans
from jax_gemm._src.tuning.tunings import Entry, Tunings

# How many of each GEMM's plans are timed, in the cost model's order; and as many of `sm100`'s.
PLANS = 8
# The untuned plan stays unless another beats it by more than timings vary.
MARGIN = 1.02

_Timings = dict[tuple[Problem, Config], list[Timing]]


def tune(function: Callable[..., Any]) -> Callable[..., Tunings]:
    """Wraps `function` to time the best few plans of each of its GEMMs, backward ones included.

    It keeps the fastest plan whose result matches the reference. Each GEMM runs by itself on random
    operands and routing, so the arguments may be `ShapeDtypeStruct`s. This needs a GPU that nothing
    else is using, and JAX's profiler.

    On a GPU with tcgen05 it tries `sm100`'s plans too, in a child process that may hang or fault.

    Example:
        >>> tune_layer = jg.tune(layer)  # Then: tune_layer(x, w).save("tunings.json")
    """

    @functools.wraps(function, updated=())
    def tuned(*args: Any, **kwargs: Any) -> Tunings:
        gpu = measurement.local_gpu()
        trials = measurement.trials_in(steps_on_gpu(function, args, kwargs))
        timings = _time_here(trials, gpu)
        for message in _add_sm100_timings(timings, trials, gpu):
            warnings.warn(message, stacklevel=2)
        entries = []
        for trial in trials:
            own = timings.get((trial.problem, trial.config), [])
            _warn_of_wrong_plans(trial, own)
            if any(timing.is_right for timing in own):
                entries.append(_entry(trial, own, gpu))
        return Tunings(entries)

    return tuned


def _time_here(trials: list[Trial], gpu: Target) -> _Timings:
    """All but `sm100`'s plans, which have not run on hardware. It omits a GEMM that fails."""
    timings: _Timings = {}
    safe = []
    for trial in trials:
        ranked = ranked_plans(trial.problem, gpu, trial.config)
        if plans := [plan for plan in ranked if plan.backend != "sm100"][:PLANS]:
            safe.append(trial._replace(plans=plans))
        else:
            timings[trial.problem, trial.config] = []
    for trial, found in itertools.chain.from_iterable(measurement.run(safe) if safe else ()):
        timings[trial.problem, trial.config] = found
    return timings


def _add_sm100_timings(timings: _Timings, trials: list[Trial], gpu: Target) -> list[str]:
    """Times each plan beside the GEMM's fastest so far. Returns the warnings."""
    jobs, messages = [], []
    for trial in trials:
        plans = sm100_plans(trial.problem, gpu, trial.config)[:PLANS]
        if plans and (key := (trial.problem, trial.config)) in timings:
            right = [timing for timing in timings[key] if timing.is_right]
            baseline = min(right, key=lambda timing: timing.microseconds, default=None)
            jobs.append(isolation.Job(trial._replace(plans=plans), baseline))
    for (trial, _), outcome in zip(jobs, isolation.run(jobs), strict=True):
        timings[trial.problem, trial.config] += outcome.timings
        messages += outcome.warnings
    return messages


def _entry(trial: Trial, timings: list[Timing], gpu: Target) -> Entry:
    untuned = ranked_plans(trial.problem, gpu, trial.config)[0]
    right = [timing for timing in timings if timing.is_right]
    best = min(right, key=lambda t: t.microseconds / (MARGIN if t.plan == untuned else 1))
    return Entry(
        gpu=str(gpu.name),
        arch=gpu.arch,
        problem=records.to_json(trial.problem),
        config=records.to_json(trial.config),
        plan=str(best.plan),
        microseconds=best.microseconds,
        untuned_microseconds=next((t.microseconds for t in timings if t.plan == untuned), 0.0),
    )


def _warn_of_wrong_plans(trial: Trial, timings: list[Timing]) -> None:
    if wrong := [f"{t.plan} (error {t.error:.2g})" for t in timings if not t.is_right]:
        warnings.warn(
            f"jax_gemm.tune left out plans of {trial.name} that do not match the reference: "
            f"{', '.join(wrong)}. Unless its epilogue has jumps, please report this as a bug.",
            stacklevel=3,
        )
