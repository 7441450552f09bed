"""Every plan that can serve a problem, in the cost model's order."""

from __future__ import annotations

import dataclasses
import functools

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning import cost, derived, sm80_sm90, sm100
from jax_gemm._src.tuning.constraints import spills
from jax_gemm._src.tuning.plan import Plan
from jax_gemm._src.tuning.problem import Problem


@functools.lru_cache(maxsize=1024)
def ranked_plans(problem: Problem, target: Target, config: Config) -> tuple[Plan, ...]:
    """Every working plan that `config` allows, fastest first. If none, a `ValueError` says why."""
    if config.backend == "sm100":
        candidates, derive, rank = sm100.candidates, sm100.derive, sm100.rank
    else:
        candidates, derive, rank = sm80_sm90.candidates, derived.derive, cost.rank

    plans, reasons = [], {}
    for candidate in candidates(problem, target, config):
        plan = derive(candidate, problem, target, config)
        if isinstance(plan, Plan):
            plans.append(plan)
        elif (candidate.backend, candidate.swap_ab) not in reasons:
            reasons[candidate.backend, candidate.swap_ab] = plan
    if not plans:
        why = "; ".join(dict.fromkeys(reasons.values()))
        raise ValueError(f"{_describe(config)} cannot serve this call: {why}")
    ranked = rank(plans, problem, target)
    # The model has no term for spills, so only a `Config` or a measurement picks such a plan.
    default = min(ranked, key=lambda plan: spills(plan, problem))
    return (default, *(plan for plan in ranked if plan is not default))


def sm100_plans(problem: Problem, target: Target, config: Config) -> tuple[Plan, ...]:
    """Those that a tuning may name, fastest first. `config` need not ask for that backend."""
    # The mainloops round differently, so under `batch_invariant` M must not choose between them.
    is_open = config.backend is None and not config.batch_invariant
    if not (is_open or config.backend == "sm100"):
        return ()
    try:
        plans = ranked_plans(problem, target, dataclasses.replace(config, backend="sm100"))
    except ValueError:  # The GPU has no tcgen05, or `config` forces what this mainloop lacks.
        return ()
    return tuple(plan for plan in plans if plan.backend == "sm100")


def _describe(config: Config) -> str:
    chosen = {name: value for name, value in vars(config).items() if value != vars(Config())[name]}
    return f"Config({', '.join(f'{name}={value!r}' for name, value in chosen.items())})"
