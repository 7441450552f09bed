"""`tune` tries `sm100`'s plans in a child process, and tunings may name them."""

import functools
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stand_in_gpu
from support.running import on_gpu, without_compiling

import jax_gemm as jg
from benchmarks.lowering import kernel_names
from jax_gemm._src.api import isolation, measurement
from jax_gemm._src.api import tune as tune_module
from jax_gemm._src.api.measurement import Timing
from jax_gemm._src.api.programs import steps_on_gpu
from jax_gemm._src.core import target
from jax_gemm._src.core.worker import CallFailed, Worker
from jax_gemm._src.jit import source
from jax_gemm._src.tuning import records
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.ranking import ranked_plans, sm100_plans
from jax_gemm._src.tuning.tunings import Entry, choosing

B200 = target.named("sm_100a")
PROBLEM = Problem(kind="batched", dtype=jnp.dtype(jnp.bfloat16), m=32, n=64, k=128)
X, W = (jax.ShapeDtypeStruct((rows, PROBLEM.k), PROBLEM.dtype) for rows in (PROBLEM.m, PROBLEM.n))
DEFAULT, SM100 = jg.Config(), jg.Config(backend="sm100")
MMA_PLANS, SM100_PLANS = (ranked_plans(PROBLEM, B200, config) for config in (DEFAULT, SM100))


def gemm(config):
    return functools.partial(jg.gemm, config=config)


def plan_of(config=DEFAULT):
    [record] = jg.explain(gemm(config))(X, W)
    return record.plan


def tunings_of(plan, config=DEFAULT, arch="sm_100a"):
    problem, fields = records.to_json(PROBLEM), records.to_json(config)
    return jg.Tunings([Entry("NVIDIA B200", arch, problem, fields, str(plan), 5.0, 6.0)])


@pytest.fixture
def b200(monkeypatch):
    """One on which `mma`'s first plan takes 20 microseconds, and its second 10."""

    def run(trials):
        assert all(plan.backend == "mma" for trial in trials for plan in trial.plans)
        yield [(t, [Timing(t.plans[0], 20.0, 0.0), Timing(t.plans[1], 10.0, 0.0)]) for t in trials]

    monkeypatch.setenv("JAX_GEMM_TARGET", "sm_100a")
    monkeypatch.setattr(measurement, "local_gpu", lambda: B200)
    monkeypatch.setattr(measurement, "run", run)


def test_a_saved_plan_applies_under_the_default_config(b200, tmp_path):
    tunings_of(SM100_PLANS[1]).save(tmp_path / "tunings.json")
    assert plan_of() == str(MMA_PLANS[0])
    with jg.Tunings.load(tmp_path / "tunings.json"), without_compiling():
        assert plan_of() == str(SM100_PLANS[1])
        lowered = jax.jit(gemm(None)).trace(X, W).lower(lowering_platforms=("cuda",))
        assert [name.split("_")[2] for name in kernel_names(lowered.as_text())] == ["sm100"]
        assert plan_of(jg.Config(backend="mma")) == str(MMA_PLANS[0])


@pytest.mark.parametrize(
    ("config", "arch", "local"),
    [
        (DEFAULT, "sm_100a", "sm_90a"),
        (DEFAULT, "sm_90a", "sm_90a"),
        (DEFAULT, "sm_120", "sm_120"),
        (jg.Config(batch_invariant=True), "sm_100a", "sm_100a"),
        (jg.Config(backend="mma"), "sm_100a", "sm_100a"),
        (jg.Config(split_k=2), "sm_100a", "sm_100a"),
        (jg.Config(stages=SM100_PLANS[0].stages - 1), "sm_100a", "sm_100a"),
    ],
)
def test_it_is_skipped_where_the_gpu_or_the_config_forbids_it(config, arch, local, monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TARGET", local)
    untuned = plan_of(config)
    with (
        pytest.warns(UserWarning, match="skipped 1 of 1"),
        tunings_of(SM100_PLANS[0], config, arch),
    ):
        assert plan_of(config) == untuned


def test_forced_choices_hold_for_sm100_too():
    plans = sm100_plans(PROBLEM, B200, jg.Config(stages=3, swap_ab=True))
    assert {(p.backend, p.stages, p.swap_ab) for p in plans} == {("sm100", 3, True)}


@pytest.mark.skipif(on_gpu(), reason="the CPU stands in for a B200")
def test_a_real_child_outlives_plans_that_are_wrong_crash_or_hang(b200, monkeypatch):
    wrong, crashes, right, hangs = SM100_PLANS[:4]
    # The child's GPU is slower by a factor of three.
    behaviours = {MMA_PLANS[1]: 30.0, wrong: 1.0, crashes: "crashes", right: 24.0, hangs: "hangs"}
    bind, children = measurement.bind, []

    def bind_with_fault(operation, operands):
        is_wrong = choosing.value and choosing.value() == wrong
        return [a.at[3].set(0) if is_wrong else a for a in bind(operation, operands)]

    class OnStandIn(Worker):
        def call(self, function, shared, plans, rest):
            self.time_limit = 120
            children.append(super().call(os.getpid))
            self.time_limit = 0.2 if hangs in plans else 120
            return super().call(stand_in_gpu.call, function, behaviours, shared, plans, rest)

    monkeypatch.setattr(tune_module, "PLANS", 4)
    monkeypatch.setattr(measurement, "bind", bind_with_fault)
    monkeypatch.setattr(isolation, "Worker", OnStandIn)
    with pytest.warns(UserWarning) as caught:
        [entry] = jg.tune(jg.gemm)(X, W)

    assert (entry.plan, entry.microseconds, entry.untuned_microseconds) == (str(right), 8.0, 20.0)
    assert_warned(
        caught,
        f"plan {crashes} of gemm.*: the process ended with status 3",
        f"plan {hangs} of gemm.*: no answer in 0.2 s",
        rf"do not match the reference: {wrong} \(",
    )
    assert len(set(children)) == 2
    for child in children:
        with pytest.raises(ProcessLookupError):
            os.kill(child, 0)


def assert_warned(caught, *patterns):
    ours = [warning for warning in caught if str(warning.message).startswith("jax_gemm")]
    assert len(ours) == len(patterns), [str(warning.message) for warning in ours]
    for warning, pattern in zip(ours, patterns, strict=True):
        assert re.search(pattern, str(warning.message)) and warning.filename == __file__


def tune_with_no_child(answer, config=DEFAULT):
    """`answer` gives each plan's microseconds, or raises."""

    def call(self, function, shared, plans, rest):
        return [Timing(plan, answer(plan), 0.0) for plan in plans]

    with mock.patch.object(Worker, "call", call), mock.patch.object(isolation, "_export"):
        return list(jg.tune(gemm(config))(X, W))


def test_a_slower_plan_is_not_kept(b200):
    [entry] = tune_with_no_child(lambda plan: 6.0 if plan.backend == "sm100" else 5.0)
    assert (entry.plan, entry.microseconds) == (str(MMA_PLANS[1]), 10.0)


def test_a_child_that_cannot_start_blames_no_plan(b200):
    with pytest.warns(UserWarning) as caught:
        [entry] = tune_with_no_child(mock.Mock(side_effect=CallFailed("RESOURCE_EXHAUSTED")))
    assert entry.plan == str(MMA_PLANS[1])
    assert_warned(caught, "could not try 8 plans of gemm.*RESOURCE_EXHAUSTED\n.*PREALLOCATE=false")


def test_with_sm100_in_the_config_even_the_untuned_plan_may_hang(b200):
    def answer(plan):
        assert plan.backend == "sm100"
        if plan == SM100_PLANS[0]:
            raise CallFailed("no answer")
        return 3.0 if plan == SM100_PLANS[5] else 4.0

    with pytest.warns(UserWarning) as caught:
        [entry] = tune_with_no_child(answer, SM100)
    assert_warned(caught, f"plan {SM100_PLANS[0]} of gemm")
    assert (entry.microseconds, entry.untuned_microseconds) == (3.0, 0.0)
    with jg.Tunings([entry]):
        assert plan_of(SM100) == str(SM100_PLANS[5])


RUN = "{ Kernel::run(p); }"
# What replaces a kernel's body. The loop gives up after a minute, in case its process is not ended.
IDLE, TRAP = "{}", '{ asm volatile("trap;"); }'
HANG = "{ for (long long start = clock64(); clock64() - start < 100000000000LL;) {} }"


@pytest.mark.gpu
def test_on_a_gpu_it_outlives_kernels_that_are_wrong_trap_or_hang(monkeypatch):
    """This GPU's own plans stand in for `sm100`'s."""
    [trial] = measurement.trials_in(steps_on_gpu(jg.gemm, (X, W), {}))
    ranked = ranked_plans(trial.problem, target.current(), trial.config)
    untuned, idle, traps, right, hangs = ranked[:5]
    bodies, write = {idle: IDLE, traps: TRAP, hangs: HANG}, source.gemm

    def write_with_fault(plan, *rest):
        kernel = write(plan, *rest)
        assert RUN in kernel.text
        return kernel._replace(text=kernel.text.replace(RUN, bodies.get(plan, RUN)))

    class Impatient(Worker):
        def call(self, function, shared, plans, rest):
            self.time_limit = 4 if hangs in plans else self.time_limit
            return super().call(function, shared, plans, rest)

    monkeypatch.setattr(source, "gemm", write_with_fault)
    monkeypatch.setattr(isolation, "Worker", Impatient)
    monkeypatch.setattr(tune_module, "ranked_plans", lambda *_: ranked[:1])
    monkeypatch.setattr(tune_module, "sm100_plans", lambda *_: ranked[1:5])
    monkeypatch.setattr(tune_module, "MARGIN", 1e-9)  # So the untuned plan loses.
    with pytest.warns(UserWarning) as caught:
        tunings = jg.tune(jg.gemm)(X, W)

    assert_warned(
        caught,
        f"plan {traps} of gemm.* hung or failed",
        f"plan {hangs} of gemm.*: no answer in 4 s",
        rf"do not match the reference: {idle} \(",
    )
    [entry] = tunings
    assert entry.plan == str(right) != str(untuned)
    assert 0.05 < entry.microseconds / entry.untuned_microseconds < 20
    with tunings:
        y = jax.jit(gemm(None))(np.ones(X.shape, X.dtype), np.ones(W.shape, W.dtype))
    assert (np.asarray(y) == PROBLEM.k).all()
