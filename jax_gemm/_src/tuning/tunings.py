"""`Tunings`: measured plans, their file, and what puts them in force."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax

from jax_gemm._src.core import target as targets
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.target import Target
from jax_gemm._src.tuning import records
from jax_gemm._src.tuning.plan import Plan
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.ranking import ranked_plans, sm100_plans

VARIABLE = "JAX_GEMM_TUNINGS"
VERSION = 1
_FORMAT = "jax_gemm tunings"

# Gives a plan that works, or None to leave the choice to the cost model.
Chooser = Callable[[Problem, Target, Config], Plan | None]

# `with choosing(chooser):` puts it in force, and into the key of jit's cache.
choosing = jax.make_user_context()

_entered = threading.local()
_resolving = threading.Lock()  # so that threads issue one warning between them


class Entry(NamedTuple):
    """One GEMM's fastest plan on one GPU, as the file holds it."""

    gpu: str
    arch: str
    problem: dict[str, Any]
    config: dict[str, Any]
    plan: str
    microseconds: float
    untuned_microseconds: float


class Tunings:
    """The plans that `tune` found fastest. They apply inside `with tunings:`.

    A process whose `JAX_GEMM_TUNINGS` names their file uses them everywhere. A plan applies only
    to the GPU, the shapes and the `Config` that it was measured with. Plans are chosen when a
    program is lowered, so the `with` goes around the call of a jitted function, not inside it.

    Example:
        >>> with jg.Tunings():  # Or jg.Tunings.load(path), or what jg.tune returns.
        ...     y = jg.gemm(x, w)
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries = tuple(entries)
        if not all(isinstance(entry, Entry) for entry in self._entries):
            raise TypeError("Tunings takes other tunings' entries. For a file, use Tunings.load")
        self._text = json.dumps([entry._asdict() for entry in self._entries], indent=1)
        self._plans: dict[Target, dict[tuple[Problem, Config], Plan]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tunings) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"<Tunings of {len(self)} GEMMs>"

    def __getstate__(self) -> str:
        """As text, so that a pickle names none of the planner's classes."""
        return self._text

    def __setstate__(self, text: str) -> None:
        Tunings.__init__(self, (Entry(**entry) for entry in json.loads(text)))

    def __enter__(self) -> Self:
        context = choosing(_TunedPlans(self))
        context.__enter__()
        vars(_entered).setdefault("contexts", []).append(context)
        return self

    def __exit__(self, *error: Any) -> None:
        _entered.contexts.pop().__exit__(*error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes them as JSON. A failure leaves any earlier file at `path` as it was."""
        contents = {"format": _FORMAT, "version": VERSION, "entries": json.loads(self._text)}
        file = Path(path).resolve()
        try:
            with tempfile.TemporaryDirectory(dir=file.parent) as folder:
                draft = Path(folder, "tunings.json")
                draft.write_text(json.dumps(contents, indent=1) + "\n", "utf-8")
                draft.replace(file)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. Entries that cannot apply here are skipped with a warning.

        Raises:
            ValueError: the file is damaged, or is not one of tunings.
        """
        try:
            tunings = cls(_parse(json.loads(Path(path).read_bytes())))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid jax_gemm tunings file: {error}") from error
        # With no GPU in sight, the warning waits until a program is lowered for one.
        with contextlib.suppress(RuntimeError):
            tunings._plans_for(targets.current())
        return tunings

    def _plans_for(self, target: Target) -> dict[tuple[Problem, Config], Plan]:
        with _resolving:
            if target in self._plans:
                return self._plans[target]
            local = [e for e in self if e.arch == target.arch and target.name in (None, e.gpu)]
            found = list(filter(None, (_resolve(entry, target) for entry in local)))
            self._plans[target] = dict(found)
        if len(found) < len(self):
            warnings.warn(
                f"jax_gemm skipped {len(self) - len(found)} of {len(self)} tunings: "
                f"{len(self) - len(local)} for another GPU than this {target.name or target.arch}, "
                f"and {len(local) - len(found)} whose plan this release lacks. "
                "Run jax_gemm.tune again to replace them.",
                stacklevel=3,
            )
        return self._plans[target]


@dataclasses.dataclass(frozen=True)
class _TunedPlans:
    """A `Chooser` that is equal for equal tunings, so that they share compiled programs."""

    tunings: Tunings

    def __call__(self, problem: Problem, target: Target, config: Config) -> Plan | None:
        return self.tunings._plans_for(target).get((problem, config))


def active_chooser() -> Chooser | None:
    if choosing.value is not None:
        return choosing.value
    path = os.environ.get(VARIABLE)
    return _from_environment(path) if path else None


@functools.cache
def _from_environment(path: str) -> Chooser:
    try:
        return _TunedPlans(Tunings.load(path))
    except (OSError, ValueError) as error:
        raise ValueError(f"{VARIABLE} names a file that did not load: {error}") from error


def _parse(contents: Any) -> list[Entry]:
    if not isinstance(contents, dict) or contents.get("format") != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}"')
    if not isinstance(contents.get("version"), int) or not isinstance(
        contents.get("entries"), list
    ):
        raise ValueError('it needs an integer "version" and a list of "entries"')
    # Later versions may add keys, and fields of a problem, but keep these.
    number = (int, float)
    types: dict[str, Any] = dict(
        zip(Entry._fields, (str, str, dict, dict, str, number, number), strict=True)
    )
    for index, entry in enumerate(contents["entries"]):
        for name, expected in types.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(name), expected):
                raise ValueError(f'entry {index} has no valid "{name}"')
    return [Entry(*(entry[name] for name in types)) for entry in contents["entries"]]


def _resolve(entry: Entry, target: Target) -> tuple[tuple[Problem, Config], Plan] | None:
    """The entry's plan among today's candidates. The file's text only ever picks one of those."""
    try:
        problem, config = records.problem_from_json(entry.problem), Config(**entry.config)
        plans = ranked_plans(problem, target, config) + sm100_plans(problem, target, config)
    except (TypeError, ValueError, ArithmeticError, LookupError):
        return None
    return next((((problem, config), plan) for plan in plans if str(plan) == entry.plan), None)
