"""Checks and times plans on this GPU, for `tune` and for the cost model's fitter.

Each GEMM runs alone, with L2 emptied first. Its time is its kernel's, as the profiler reports it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_gemm._src.api import random_operands
from jax_gemm._src.backends import xla
from jax_gemm._src.core import fallback, target
from jax_gemm._src.core.config import Config
from jax_gemm._src.jit.nvrtc import CompileError
from jax_gemm._src.ops.expansion import Step
from jax_gemm._src.ops.gemm import Gemm
from jax_gemm._src.ops.operation import Operation
from jax_gemm._src.ops.rules import bind
from jax_gemm._src.tuning import cost
from jax_gemm._src.tuning.plan import Plan
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.tunings import choosing

REPEATS = 5
# The relative error that any row of a result may have. Rounding to FP8 is allowed four times this.
MAX_ERROR = 2e-2
COMPILING_THREADS = 32  # They mostly wait for NVRTC's.

_EVICTED_BYTES = 256 * 2**20  # twice the largest L2
_TRIALS_IN_A_PROFILE = 16
_GEMM_KERNEL = re.compile(r"jax_gemm_(mma|sm90|sm100)_")
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Trial(NamedTuple):
    """One GEMM on one device, given the types of its operands, and the plans to time it with."""

    name: str
    operation: Operation[Any]
    operands: Any
    problem: Problem
    config: Config
    plans: Sequence[Plan] = ()


class Timing(NamedTuple):
    plan: Plan
    microseconds: float
    error: float

    @property
    def is_right(self) -> bool:
        return self.error <= MAX_ERROR


class Programs(NamedTuple):
    """A trial's programs. The shared ones make operands, poison, the reference and the error."""

    shared: list[Future[Any]]
    plans: dict[Plan, Future[Any]]


class _Measured(NamedTuple):
    plan: Plan
    times: list[float]  # empty until the profile is read
    error: float


def local_gpu() -> target.Target:
    gpu = target.local()
    if gpu is None:
        raise RuntimeError("tuning times kernels, so it needs an NVIDIA GPU, and JAX sees none")
    if gpu != target.current():
        raise RuntimeError(f"tuning times kernels on the local GPU, so unset {target.VARIABLE}")
    return gpu


def trials_in(steps: Iterable[Step]) -> list[Trial]:
    """Each distinct GEMM among a program's steps, with no plans yet."""
    trials = {}
    for step in steps:
        if step.launch and step.launch.selection and (expansion := step.expansion):
            problem, config, _ = step.launch.selection
            name = fallback.describe(expansion.operation.name, *expansion.multiplied)
            types = _kernel_types(expansion.operation, expansion.operands)
            trials[problem, config] = Trial(name, expansion.operation, types, problem, config)
    return list(trials.values())


def _kernel_types(operation: Operation[Any], operands: Any) -> Any:
    """FP8 operands come quantised, or the reference would round them at other ties."""
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), operands)
    if not (isinstance(operation, Gemm) and operation.block):
        return types
    with jax.set_mesh(None):
        own = jax.eval_shape(lambda own: operation.for_backend(own, xla)[1], types)
    # A quantised w stays as it is, since its format decides what the epilogue reads.
    return types._replace(x=own.x, w=types.w if types.w.format else own.w)


def run(trials: Sequence[Trial]) -> Generator[list[tuple[Trial, list[Timing]]], None, None]:
    """Yields the trials in order, a few at a time, each with the timings of its plans.

    A trial that fails, for lack of memory say, is left out with a warning.
    """
    import tqdm  # Here, so that importing the package needs only JAX.

    pool = ThreadPoolExecutor(COMPILING_THREADS)
    waiting = ((trial, programs_of(trial, trial.plans, pool, compile_program)) for trial in trials)
    started = collections.deque(itertools.islice(waiting, 2 * _TRIALS_IN_A_PROFILE))
    progress = tqdm.tqdm(desc="jax_gemm: timing plans", total=len(trials), unit="GEMM")

    def next_few() -> Iterator[tuple[Trial, Programs]]:
        for _ in range(min(len(started), _TRIALS_IN_A_PROFILE)):
            # Later trials compile meanwhile, so the cores work while the GPU or the caller does.
            started.extend(itertools.islice(waiting, 1))
            yield started.popleft()
            progress.update()

    try:
        while started:
            yield _profile(next_few())
    finally:
        progress.close()
        pool.shutdown(cancel_futures=True)


def time_alone(programs: Programs, rest: float) -> list[Timing]:
    """The timings of one trial's compiled plans. Any failure is raised."""
    with _profiling() as (evicted, launches):
        measured = _run(programs, rest, evicted, launches)
    return _timings(measured)


def rest_for(trial: Trial) -> float:
    """Seconds between launches. Otherwise the GPU's power limit would slow the later plans."""
    return 2e-6 * cost.microseconds(trial.plans[0], trial.problem, target.current())


def programs_of(
    trial: Trial, plans: Sequence[Plan], pool: ThreadPoolExecutor, build: Callable[..., Any]
) -> Programs:
    """Starts building them. `build` takes what `compile_program` does.

    The programs pass lists of arrays, so that they can be exported.
    """
    types, tree = jax.tree.flatten(trial.operands)
    maker = random_operands.maker(trial.operation, trial.operands, trial.problem)

    def make_operands(noise: Array) -> list[Array]:
        return jax.tree.leaves(maker(noise))

    def make_poison() -> Any:
        x = [jnp.zeros(a.shape, a.dtype) for a in jax.tree.leaves(trial.operands[0])]
        return x, [jnp.full(a.shape, jnp.nan, a.dtype) for a in results]

    def reference(operands: list[Array]) -> list[Array]:
        in_xla = trial.operation.but(config=Config(backend="xla"))
        results = bind(in_xla, jax.tree.unflatten(tree, operands))
        if not getattr(trial.operation, "skips_unrouted", False):
            return results
        written = random_operands.rows_with_experts(trial.operation, results[0].shape[-2])
        return [a.at[..., written:, :].set(jnp.nan) for a in results]

    def gemm(operands: list[Array], unused: list[Array]) -> list[Array]:
        return bind(trial.operation, jax.tree.unflatten(tree, operands))

    with jax.set_mesh(None):
        results = jax.eval_shape(reference, types)
    shared = [
        pool.submit(build, make_operands, [random_operands.NOISE]),
        pool.submit(build, make_poison, []),
        pool.submit(build, reference, [types]),
        pool.submit(build, _error, [results, results]),
    ]
    own = {plan: pool.submit(build, gemm, [types, results], True, plan) for plan in plans}
    return Programs(shared, own)


def compile_program(
    function: Callable[..., Any],
    types: Sequence[Any],
    donates_results: bool = False,
    plan: Plan | None = None,
) -> Any:
    """With `donates_results`, it writes into the buffers of its second argument."""
    jitted = jax.jit(function, donate_argnums=(1,) * donates_results, keep_unused=True)
    with forcing(plan):
        return jitted.lower(*types).compile(_UNTUNED)


@contextlib.contextmanager
def forcing(plan: Plan | None) -> Iterator[None]:
    """A context in which to lower one device's GEMM with `plan`."""
    with jax.set_mesh(None), choosing(plan and (lambda *_: plan)):
        yield


def _profile(trials: Iterable[tuple[Trial, Programs]]) -> list[tuple[Trial, list[Timing]]]:
    """Runs trials under one profiler session, since each takes long to start and to read."""
    finished = []
    with _profiling() as (evicted, launches):
        for trial, programs in trials:
            try:
                finished.append((trial, _run(programs, rest_for(trial), evicted, launches)))
            except (jax.errors.JaxRuntimeError, CompileError) as error:
                warnings.warn(f"jax_gemm could not time {trial.name}: {error}", stacklevel=5)
    return [(trial, _timings(measured)) for trial, measured in finished]


@contextlib.contextmanager
def _profiling() -> Iterator[tuple[Array, list[list[float]]]]:
    """Yields an array that fills L2, and a list of where each launch's time is to go afterwards."""
    launches: list[list[float]] = []
    with jax.set_mesh(None), _gemm_durations() as durations:
        yield jnp.zeros(_EVICTED_BYTES // 4, jnp.float32), launches
    if len(durations) != len(launches):
        raise RuntimeError(
            f"the profiler saw {len(durations)} of jax_gemm's GEMM kernels, for {len(launches)} "
            "launches. It needs CUPTI, and no other thread or profiler may use the GPU."
        )
    for times, duration in zip(launches, durations, strict=True):
        times.append(duration)


def _run(
    programs: Programs, rest: float, evicted: Array, launches: list[list[float]]
) -> list[_Measured]:
    """Checks and times each plan."""

    def launch(plan: Any, operands: Any, results: Any, times: list[float]) -> Any:
        results = jax.block_until_ready(plan(operands, results))
        launches.append(times)
        return results

    compiled = {plan: program.result() for plan, program in programs.plans.items()}
    make_operands, make_poison, reference, error = (each.result() for each in programs.shared)
    operands = make_operands(random_operands.noise())
    expected, measured = jax.block_until_ready(reference(operands)), []
    for plan, program in compiled.items():
        results = None  # Freed first, since they may fill a quarter of the memory.
        # A plan writes into the buffers that it is given, so what it fails to write stays NaN.
        zeros, results = make_poison()
        results = launch(program, operands, results, [])
        measured.append(_Measured(plan, [], float(error(results, expected))))
        # A padded result passes through a temporary, where the next plan must not find it.
        results = launch(program, zeros + operands[len(zeros) :], results, [])

    for plan, times, _ in measured * REPEATS:
        time.sleep(rest)
        # Under PDL, a kernel's time would include waiting for the one before it.
        evicted.sum().block_until_ready()
        results = launch(compiled[plan], operands, results, times)
    return measured


def _timings(measured: list[_Measured]) -> list[Timing]:
    return [Timing(m.plan, round(statistics.median(m.times), 2), m.error) for m in measured]


def _error(results: list[Array], expected: list[Array]) -> Array:
    """The worst error of any row, relative to that row or to the mean one, whichever is larger."""
    worst = []
    for actual, wanted in zip(results, expected, strict=True):
        allowance = 4 if wanted.dtype.itemsize == 1 else 1
        actual, wanted = actual.astype(jnp.float32), wanted.astype(jnp.float32)
        # An epilogue may turn random operands into NaN.
        is_defined = jnp.isfinite(wanted)
        squares = jnp.square(jnp.where(is_defined, wanted, 0)).sum(-1)
        errors = jnp.square(jnp.where(is_defined, actual - wanted, 0)).sum(-1)
        relative = jnp.sqrt(errors / jnp.maximum(squares, squares.mean() + 1e-30)) / allowance
        worst.append(jnp.where(jnp.isnan(relative), jnp.inf, relative).max())
    return jnp.stack(worst).max()


@contextlib.contextmanager
def _gemm_durations() -> Iterator[list[float]]:
    """Yields a list that afterwards holds the microseconds of each GEMM that was launched."""
    durations: list[float] = []
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield durations
            time.sleep(0.02)  # The profiler drops what seems to end after it, by the GPU's clock.
        [path] = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    kernels = sorted(
        (event.start_ns, event.duration_ns, event.name)
        for plane in profile.planes
        for line in plane.lines
        if plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
        for event in line.events
        if _GEMM_KERNEL.match(event.name)
    )
    last_end = 0.0
    for start, nanoseconds, name in kernels:
        if name.endswith("_finish") and durations:
            # Under PDL it starts early, and that overlap counts once.
            durations[-1] += (start + nanoseconds - max(start, last_end)) / 1e3
        else:
            durations.append(nanoseconds / 1e3)
        last_end = start + nanoseconds
