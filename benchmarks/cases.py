"""The shapes to time.

A case file maps each suite to its named cases. A case is the fields of one of the shapes below, or
the name of the suite that holds them under the same case name. A grouped case may give `m` and
`experts` in place of its group sizes, which are then drawn at random. A case of a weight-only
suite also names its weights' `format`.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

DEFAULT_FILE = Path(__file__).with_name("cases.json")


@dataclasses.dataclass(frozen=True)
class Dense:
    m: int
    n: int
    k: int
    batch: int = 1


@dataclasses.dataclass(frozen=True)
class Grouped:
    n: int
    k: int
    group_sizes: tuple[int, ...]

    @property
    def m(self) -> int:
        return sum(self.group_sizes)

    @property
    def experts(self) -> int:
        return len(self.group_sizes)


@dataclasses.dataclass(frozen=True)
class Layer:
    tokens: int
    top_k: int
    hidden: int
    width: int
    expert_load: tuple[float, ...]  # The odds of each expert being picked.
    devices: int = 1  # Each has as many experts as this one, and the tokens pick among them all.

    @property
    def m(self) -> int:
        return self.tokens * self.top_k // self.devices

    @property
    def experts(self) -> int:
        return len(self.expert_load)


@dataclasses.dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int


Shape = Dense | Grouped | Layer | Matrix


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    name: str
    shape: Shape
    format: str | None = None


def load(path: Path = DEFAULT_FILE) -> list[Case]:
    suites = json.loads(path.read_text())
    cases = []
    for suite, named in suites.items():
        for name, fields in named.items():
            if isinstance(fields, str):
                fields = suites.get(fields, {}).get(name, {})
            shape = _shape(fields, f"{suite}/{name} in {path}")
            cases.append(Case(suite, name, shape, fields.get("format")))
    return cases


def _drawn_groups(m: int, n: int, k: int, experts: int) -> Grouped:
    """Uneven as a trained router is: the busiest of 64 experts gets about 3 times the mean."""
    random = np.random.default_rng(m)
    odds = random.lognormal(0, 0.5, experts)
    return Grouped(n, k, tuple(random.multinomial(m, odds / odds.sum()).tolist()))


def _shape(fields: dict[str, Any], where: str) -> Shape:
    hashable: dict[str, Any] = {
        key: tuple(item) if isinstance(item, list) else item
        for key, item in fields.items()
        if key != "format"
    }
    for kind in (Dense, Grouped, Layer, Matrix, _drawn_groups):
        try:
            return kind(**hashable)
        except TypeError:
            continue
    raise ValueError(f"{where} has fields {list(fields)}, which fit no shape in {__name__}")
