"""One way to solve a problem, and how it is timed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax_gemm as jg
from benchmarks import problems


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to solve a problem.

    Attributes:
        function: in JAX, from one set of operands to the result; ours also take `config`. In
            PyTorch, from one set of operands to the call that gives the result.
        runs_as: a jitted chain, a CUDA graph, or PyTorch's own launches with their gaps left out.
        versus: one entry per ratio to report, naming the contenders whose best time it is against.
        optional: runs only when asked for.
        installed: False for a peer that this machine lacks, which is left out.
    """

    name: str
    problem: problems.Problem
    function: Callable[..., Any]
    runs_as: Literal["jit", "graph", "launches"] = "jit"
    versus: tuple[tuple[str, ...], ...] = ()
    optional: bool = False
    installed: bool = True

    def configured(self, name: str, config: jg.Config) -> Contender:
        """A copy of one of ours that runs with `config`, to be compared with the original."""
        function = functools.partial(self.function, config=config)
        return dataclasses.replace(self, name=name, function=function, versus=((self.name,),))
