"""Runs cases: compiles everything side by side, then checks and times one case at a time.

A contender is timed on a chain of calls over distinct operands, so that L2 is cold and the first
launch counts for little.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import jax
import jax.numpy as jnp

import jax_gemm as jg
from benchmarks import operands, problems, timing, torch_peers
from benchmarks.cases import Case
from benchmarks.contender import Contender
from benchmarks.results import H100, CaseResult, Outcome

Lineup = tuple[Case, Sequence[Contender]]

# A chain lasts about this long at the roofline: short enough to stay under the power limit.
_CHAIN_MICROSECONDS = 500
_MIN_CHAIN = 3
# A chain whose operands would take more memory than this reuses them, in rotation.
_OPERAND_BYTES = 8 * 2**30

# Making and checking operands is not timed, so it is not worth tuning.
_UNTIMED_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# Or XLA would launch in another way under its own profiler than it does for users.
_TIMED_OPTIONS = {"xla_enable_command_buffers_during_profiling": True}


@dataclasses.dataclass(frozen=True)
class Method:
    repeats: int = 5
    pause: float = 0.03
    max_chain: int = 48
    clock: str | None = None


def run(
    lineups: Sequence[Lineup],
    method: Method,
    on_compiled: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[CaseResult]:
    """Yields each case's result as it is measured. A contender's failure is part of the result."""
    programs = _compile_all(lineups, method, on_compiled)
    for case, contenders in lineups:
        yield CaseResult(case.suite, case.name, _run_case(contenders, programs, method))
        torch_peers.release_memory()


def _chain_length(problem: problems.Problem, method: Method) -> int:
    wanted = math.ceil(_CHAIN_MICROSECONDS / H100.min_microseconds(problem.cost))
    if isinstance(problem, problems.MoE) and len(operands.routings(problem.inputs.shape)) > 1:
        wanted = len(operands.routings(problem.inputs.shape))
    return min(max(wanted, _MIN_CHAIN), method.max_chain)


def _links(inputs: operands.Inputs, length: int, build: Callable[[int], Any]) -> list[Any]:
    """The operands of each call in a chain. `build` makes the set for a seed, once."""
    size = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(_builder(inputs).out_info))
    sets = max(_OPERAND_BYTES // size, _MIN_CHAIN)
    links = [build(index % sets) for index in range(length)]
    if not isinstance(inputs, operands.LayerInputs):
        return links
    routings = itertools.cycle(map(jnp.asarray, operands.routings(inputs.shape)))
    return [link._replace(expert_ids=next(routings)) for link in links]


def _compile_all(
    lineups: Sequence[Lineup], method: Method, on_compiled: Callable[[int, int], None]
) -> dict[Hashable, Future[Any]]:
    """The program for each set of inputs, each problem's check, and each JAX contender.

    All finish before any timing starts, since XLA's autotuner runs kernels on the GPU.
    """
    jobs: dict[Hashable, Callable[[], Any]] = {}
    for _, contenders in lineups:
        for contender in contenders:
            problem = contender.problem
            jobs[problem.inputs] = functools.partial(_compile_builder, problem.inputs)
            jobs[problem] = functools.partial(_compile_check, problem)
            if contender.runs_as == "jit":
                length = _chain_length(problem, method)
                jobs[contender] = functools.partial(_compile_chain, contender, length)
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        warnings.simplefilter("error", jg.FallbackWarning)  # Never time a fallback as a kernel.
        programs = {key: pool.submit(job) for key, job in jobs.items()}
        try:
            for done, _future in enumerate(as_completed(programs.values()), 1):
                on_compiled(done, len(programs))
        finally:
            pool.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for the whole queue.
    return programs


@functools.cache
def _builder(inputs: operands.Inputs) -> Any:
    return jax.jit(inputs.build).trace(operands.NOISE)


def _compile_builder(inputs: operands.Inputs) -> Any:
    return _builder(inputs).lower().compile(_UNTIMED_OPTIONS)


def _compile_check(problem: problems.Problem) -> Any:
    link = _builder(problem.inputs).out_info
    return jax.jit(problem.error).lower(link, problem.result_like(link)).compile(_UNTIMED_OPTIONS)


def _compile_chain(contender: Contender, length: int) -> tuple[Any, int | None]:
    """The chain's program, and for an MoE layer the bytes of one call's temporaries."""
    link = _builder(contender.problem.inputs).out_info
    once = jax.jit(contender.function)  # Traced and lowered once; XLA inlines it.
    chain = jax.jit(lambda links: [once(link) for link in links])
    program = chain.lower([link] * length).compile(_TIMED_OPTIONS)
    if not isinstance(contender.problem, problems.MoE):
        return program, None
    memory: Any = (program if length == 1 else once.lower(link).compile()).memory_analysis()
    return program, memory.temp_size_in_bytes


def _run_case(
    contenders: Sequence[Contender], programs: dict[Hashable, Future[Any]], method: Method
) -> dict[str, Outcome]:
    @functools.cache  # Contenders share operands, which are freed when the case is over.
    def link(inputs: operands.Inputs, seed: int) -> Any:
        return programs[inputs].result()(operands.noise(seed))

    outcomes, calls = {}, {}
    for contender in contenders:
        problem = contender.problem
        outcome = Outcome(problem.cost, contender.versus, _chain_length(problem, method))
        outcomes[contender.name] = outcome
        try:
            links = _links(problem.inputs, outcome.chain, functools.partial(link, problem.inputs))
            calls[contender] = _checked_chain(contender, links, programs, outcome)
        except Exception as error:
            outcome.fail(error)
    if not calls:
        return outcomes
    try:
        timings = timing.measure(
            calls, repeats=method.repeats, pause=method.pause, clock=method.clock
        )
    except Exception as error:
        for contender in calls:
            outcomes[contender.name].fail(error)
    else:
        for contender, chain_timing in timings.items():
            outcomes[contender.name].record(chain_timing, gaps=contender.runs_as != "launches")
    return outcomes


def _checked_chain(
    contender: Contender, links: list[Any], programs: dict[Hashable, Future[Any]], outcome: Outcome
) -> timing.Call:
    """The call that runs `contender` over `links`, once its last result has proved right."""
    call: timing.Call
    if contender.runs_as == "jit":
        program, outcome.temporary_bytes = programs[contender].result()
        call = functools.partial(program, links)
        result = timing.finish(call)[-1]
    else:
        calls = [contender.function(link) for link in links]
        call = torch_peers.chain(calls, graphed=contender.runs_as == "graph")
        result = torch_peers.to_jax(timing.finish(call)[-1])
    problem = contender.problem
    error = float(programs[problem].result()(links[-1], result))
    if not error <= problem.tolerance:
        raise ArithmeticError(f"wrong result: relative error {error:.2g} > {problem.tolerance:g}")
    outcome.error = error
    return call
