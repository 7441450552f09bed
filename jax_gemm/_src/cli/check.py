"""Runs every GEMM against float64, each under a time limit. Paste the output into a report."""

from __future__ import annotations

import contextlib
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

import jax_gemm
from jax_gemm._src.backends import cuda
from jax_gemm._src.cli import check_cases as cases
from jax_gemm._src.cli.startup import start_jax
from jax_gemm._src.core import target
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.worker import CallFailed, Worker
from jax_gemm._src.jit import nvrtc
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.select import select

TIME_LIMIT = 60.0

# On a GPU, enough for a CTA to wrap around its pipeline and its buffers.
_ROWS_ON_GPU, _ROWS_ELSEWHERE = 6007, 67
_ROW = "{:<27} {:<11} {:>8} {:>8}  {}"
_MAINLOOP = re.compile(r'name = "jax_gemm_(mma|sm90|sm100)_')


class Machine(NamedTuple):
    facts: dict[str, str]
    why_no_gpu: str | None
    refusal: str | None = None  # why the chosen backend cannot run here
    fp8_refusal: str | None = None


class Outcome(NamedTuple):
    mainloops: list[str]
    error: float
    bound: float


def run(backend: Any = None, time_limit: float = TIME_LIMIT) -> int:
    """Prints the report. Returns 1 if anything failed."""
    with contextlib.closing(Worker(time_limit)) as worker:
        try:
            machine = worker.call(describe_machine, backend)
        except CallFailed as failure:
            print(f"FAILED to start JAX {jax.__version__}: {failure}")
            return 1
        for name, fact in machine.facts.items():
            print(f"{name:<9} {fact}")
        if machine.refusal:
            print(f"\nFAILED: {machine.refusal}")
            return 1

        print("\n" + _ROW.format("call", "ran on", "error", "bound", ""), flush=True)
        rows = _ROWS_ELSEWHERE if machine.why_no_gpu else _ROWS_ON_GPU
        passed = []
        for name, make in cases.all_cases(backend).items():
            if "fp8" in name and machine.fp8_refusal:
                print(_ROW.format(name, "", "", "", f"skipped: {machine.fp8_refusal}"))
            else:
                passed.append(_report(worker, name, make, rows, backend))

    print(f"\n{sum(passed)} of {len(passed)} passed.")
    if machine.why_no_gpu:
        print("JAX sees no GPU, so this checked the XLA backend and no kernel.")
        print(machine.why_no_gpu)
    return int(not all(passed))


def _report(worker: Worker, name: str, make: cases.MakeCase, rows: int, backend: Any) -> bool:
    try:
        mainloops, error, bound = worker.call(measure, make, rows, Config(backend=backend))
    except CallFailed as failure:
        print(_ROW.format(name, "", "", "", f"FAILED: {failure}"), flush=True)
        return False
    mainloops = mainloops or ["xla"]
    if backend and backend not in mainloops:
        verdict = f"FAILED: it did not run on {backend}"
    else:
        verdict = "ok" if error <= bound else "FAILED: the result is wrong"
    print(
        _ROW.format(name, "+".join(mainloops), f"{error:.1e}", f"{bound:.0e}", verdict), flush=True
    )
    return verdict == "ok"


def measure(make: cases.MakeCase, rows: int, config: Config) -> Outcome:
    """The worst relative error among a case's results."""
    start_jax()  # After a failure, this is a new process.
    case = make(rows, config)
    lowered = jax.jit(case.function).lower(*case.arguments)
    results = lowered.compile()(*case.arguments)
    errors = [
        np.linalg.norm(np.asarray(actual).astype(np.float64) - expected) / np.linalg.norm(expected)
        for actual, expected in zip(*map(jax.tree.leaves, (results, case.expected)), strict=True)
    ]
    # Unlike Python's max, NumPy's keeps a NaN.
    error = float(np.max(errors))
    return Outcome(sorted(set(_MAINLOOP.findall(lowered.as_text()))), error, case.bound)


def describe_machine(backend: Any) -> Machine:
    why_no_gpu = start_jax()
    device, has_gpu = jax.devices()[0], why_no_gpu is None
    gpu = f"none; JAX runs on {device.device_kind}"
    if has_gpu:
        gpu = f"{device.device_kind}, {device.core_count} SMs; kernels for {target.current().arch}"
    facts = {
        "GPU": gpu,
        "driver": _driver() if has_gpu else "none",
        "NVRTC": _nvrtc(),
        "JAX": f"{jax.__version__}, jaxlib {jaxlib.__version__}",
        "Python": platform.python_version(),
        "jax_gemm": jax_gemm.__version__,
    }
    if backend in (None, "xla"):
        return Machine(facts, why_no_gpu)
    if not has_gpu:
        refusal = f"backend {backend!r} needs an NVIDIA GPU, and JAX sees none. {why_no_gpu}"
        return Machine(facts, why_no_gpu, refusal)
    return Machine(facts, None, _refusal(backend), cuda.refusal(jnp.float8_e4m3fn))


def _refusal(backend: Any) -> str | None:
    problem = Problem(kind="batched", dtype=np.dtype(jnp.bfloat16), m=128, n=128, k=128)
    try:
        select(problem, target.current(), Config(backend=backend))
    except ValueError as error:
        return str(error)
    return cuda.refusal(problem.dtype)


def _driver() -> str:
    parts = []
    with contextlib.suppress(OSError):
        text = Path("/proc/driver/nvidia/version").read_text("utf-8")
        parts += re.findall(r"\d+\.\d+[.\d]*", text)[:1]
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda.bindings import driver

        _, version = driver.cuDriverGetVersion()
        parts.append(f"CUDA {version // 1000}.{version % 1000 // 10}")
    return ", ".join(parts) or "unknown"


def _nvrtc() -> str:
    try:
        nvrtc.version()
    except RuntimeError:
        return "did not load"
    return nvrtc.release()
