"""The peers that are libraries of their own, and run where they are installed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import re
from typing import Any

from benchmarks import problems
from benchmarks.cases import Dense
from benchmarks.contender import Contender
from benchmarks.optional_torch import torch_has_gpu

_DISTRIBUTIONS = {"DeepGEMM": "deep_gemm", "Humming": "humming-kernels", "SonicMoE": "sonic-moe"}


def deepgemm(problem: problems.Gemm) -> list[Contender]:
    """In each layout that fits the problem, without and with PDL."""
    shape = problem.inputs.shape
    layouts = {"deepgemm-contiguous": "contiguous", "deepgemm-masked": "masked"}
    if isinstance(shape, Dense):
        layouts = {"deepgemm": "dense"} if shape.batch == 1 else {}
    return [
        Contender(
            name + suffix,
            problem,
            functools.partial(_prepare, "deepgemm_peer", "gemm", layout, pdl),
            "graph",
            installed=_is_installed("deep_gemm"),
        )
        for name, layout in layouts.items()
        for suffix, pdl in (("", False), ("-pdl", True))
    ]


def humming(problem: problems.Gemm | problems.MoE) -> list[Contender]:
    """In each layout that fits the problem."""
    shape = problem.inputs.shape
    layouts = {"humming-indexed": "indexed", "humming-contiguous": "grouped_contiguous"}
    if isinstance(shape, Dense):
        has_partial_block = problem.inputs.w_format == "fp8" and shape.n % 128
        layouts = {} if has_partial_block else {"humming": "dense"}
    function = "layer" if isinstance(problem, problems.MoE) else "gemm"
    return [
        Contender(
            name,
            problem,
            functools.partial(_prepare, "humming_peer", function, layout=layout),
            "graph",
            installed=_is_installed("humming"),
        )
        for name, layout in layouts.items()
    ]


def sonicmoe(problem: problems.MoE) -> Contender:
    function = "training_step" if problem.trained else "layer"
    prepare = functools.partial(_prepare, "sonicmoe_peer", function)
    return Contender("sonicmoe", problem, prepare, "launches", installed=_is_installed("sonicmoe"))


def library(contender: str) -> str:
    """A contender's name, less its layout and its setting."""
    return re.sub("(-contiguous|-indexed|-masked|-pdl)+$", "", contender)


def versions() -> dict[str, str]:
    found = {}
    for name, distribution in _DISTRIBUTIONS.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(distribution)
    return found


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None and torch_has_gpu()


def _prepare(module: str, function: str, *arguments: Any, **keywords: Any) -> Any:
    """Imports a peer's module only as it runs, since that needs its library."""
    peer = importlib.import_module(f"benchmarks.{module}")
    return getattr(peer, function)(*arguments, **keywords)
