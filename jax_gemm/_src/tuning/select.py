"""`select`: the one place where a plan is chosen."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning.plan import Plan
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.ranking import ranked_plans
from jax_gemm._src.tuning.tunings import active_chooser

_MAX_ROWS_TO_SPLIT = 256


class Selection(NamedTuple):
    """What `select` was asked, and its answer."""

    problem: Problem
    config: Config
    plan: Plan


def select(problem: Problem, target: Target, config: Config) -> Plan:
    """The tuned plan if there is one, and else the one that is predicted to be fastest."""
    chooser = active_chooser()
    tuned = chooser(problem, target, config) if chooser else None
    return tuned or ranked_plans(problem, target, config)[0]


def select_for_share(problem: Problem, shards: int, target: Target, config: Config) -> Selection:
    """For the rows that one of `shards` devices can expect, though it may get them all."""
    expected = problem.with_share_of_rows(shards)
    if expected.m < problem.m > _MAX_ROWS_TO_SPLIT and config.split_k is None:
        # A split launches CTAs for the largest number of tiles, of which most would be empty.
        config = dataclasses.replace(config, split_k=1)
    return Selection(expected, config, select(expected, target, config))
