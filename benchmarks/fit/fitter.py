"""Finds the coefficients under which the planner's choices lose the least time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

from benchmarks.fit.timings import Gemm
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning import cost
from jax_gemm._src.tuning.ranking import ranked_plans
from jax_gemm._src.tuning.workload import Workload, workload

# The planner is taken to choose at random among plans whose predictions are about this close.
_TEMPERATURE = 0.01
# Beside the time that choices lose: errors in the ratios of a GEMM's plans, and in their times.
_RATIO_WEIGHT, _TIME_WEIGHT = 0.3, 0.05
_BENCHMARK_WEIGHT = 3.0
_UNTIMED_PLANS = 24


class Fitter:
    """Holds the GEMMs' plans as arrays `[GEMMs, plans]`, padded with plans that were not timed."""

    def __init__(self, gemms: Sequence[Gemm], gpu: Target) -> None:
        width = max(len(gemm.microseconds) for gemm in gemms) + _UNTIMED_PLANS
        workloads, cycles = [], []
        for _, problem, config, microseconds in gemms:
            plans = ranked_plans(problem, gpu, config)
            plans = tuple(sorted(plans, key=lambda plan: str(plan) not in microseconds))
            times = [microseconds.get(str(plan), np.nan) * gpu.megahertz for plan in plans]
            own = [workload(plan, problem, gpu) for plan in plans[:width]]
            # A GEMM with few plans is filled up with one that no coefficients would choose.
            workloads.append((own + [own[0]._replace(k_steps=1e6)] * width)[:width])
            cycles.append((times + [np.nan] * width)[:width])
        self.workloads = Workload(*np.moveaxis(np.array(workloads, float), -1, 0))
        self.is_timed = ~np.isnan(cycles)
        self.log_cycles = np.log(np.nan_to_num(cycles, nan=1))
        # As in `planner_loss`, a plan that was not timed counts as the slowest that was.
        lost = np.log(cycles / np.nanmin(cycles, 1, keepdims=True))
        self.lost = np.where(self.is_timed, lost, np.nanmax(lost, 1, keepdims=True))
        weights = np.array([_BENCHMARK_WEIGHT if g.role == "benchmark" else 1 for g in gemms])
        self.weights = weights / weights.sum()

    def objective(self, coefficients: Mapping[str, Array]) -> Array:
        predicted = jnp.log(cost.cycles(self.workloads, coefficients))
        lost = (jax.nn.softmax(-predicted / _TEMPERATURE) * self.lost).sum(1)
        errors = predicted - self.log_cycles
        bias = errors.mean(1, where=self.is_timed, keepdims=True)
        ratios = _soft_abs(errors - bias).mean(1, where=self.is_timed)
        losses = lost + _RATIO_WEIGHT * ratios + _TIME_WEIGHT * _soft_abs(bias[:, 0])
        return jnp.dot(self.weights, losses)

    def fit(self, start: Mapping[str, float], steps: int = 400) -> dict[str, float]:
        """Searches in the logarithms, so that every coefficient stays positive."""
        initial = np.log(list(start.values()))

        @jax.jit
        @jax.value_and_grad
        def objective(logs: Array) -> Array:
            # A pull towards the start keeps the fit from chasing single GEMMs.
            pull = 3e-4 * jnp.square(logs - initial).sum()
            return 100 * (self.objective(dict(zip(start, jnp.exp(logs), strict=True))) + pull)

        bounds = [
            np.log([1, 12]) if "sharpness" in name else (log - 6, log + 4)
            for name, log in zip(start, initial, strict=True)
        ]
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            found = scipy.optimize.minimize(
                objective, initial, jac=True, bounds=bounds, options={"maxiter": steps}
            )
        return {name: float(f"{c:.3g}") for name, c in zip(start, np.exp(found.x), strict=True)}


def _soft_abs(a: Array) -> Array:
    return jnp.sqrt(a * a + 1e-4)
