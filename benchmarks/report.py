"""Results as Markdown: one table for each suite."""

from __future__ import annotations

import itertools
import statistics
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.results import CaseResult, Ceilings, Outcome

# Outside this range the kernels' own times do not explain the span.
_USUAL_BUSY_SHARE = (0.75, 1.1)

_LEGEND = (
    "Times are microseconds per call. `a vs b` is b's time over a's, so above 1 means that a is "
    "faster; of several peers, the best in each case counts."
)


class _Column(NamedTuple):
    title: str
    values: list[float | None]  # One for each case.
    style: str
    averaged: bool = False


def markdown(results: Sequence[CaseResult], ceilings: Ceilings | None) -> str:
    lines = [_LEGEND]
    for suite in dict.fromkeys(result.suite for result in results):
        cases = [result for result in results if result.suite == suite]
        lines += ["", f"## {suite}", "", *_table(cases, ceilings)]
        if notes := list(_notes(cases)):
            lines += ["", *notes]
    return "\n".join(lines) + "\n"


def summary(result: CaseResult) -> str:
    """One case on one line, and a further line for each note on it."""
    times = ", ".join(
        f"{name} {outcome.microseconds:.1f}"
        for name, outcome in result.outcomes.items()
        if outcome.microseconds is not None
    )
    return "\n".join([f"{result.suite}/{result.name}: {times}", *_notes([result])])


def _table(cases: Sequence[CaseResult], ceilings: Ceilings | None) -> list[str]:
    columns = [column for column in _columns(cases, ceilings) if any(column.values)]
    if not columns:
        return ["Nothing was timed."]
    rows = [["case", *(column.title for column in columns)], ["---", *["--:"] * len(columns)]]
    for index, case in enumerate(cases):
        rows.append([case.name, *(_cell(column.values[index], column.style) for column in columns)])
    rows.append(["geometric mean", *map(_mean_cell, columns)])
    return [f"| {' | '.join(row)} |" for row in rows]


def _columns(cases: Sequence[CaseResult], ceilings: Ceilings | None) -> Iterator[_Column]:
    def each(name: str, value: Callable[[Outcome, float], float | None]) -> list[float | None]:
        outcomes = [case.outcomes.get(name) for case in cases]
        return [value(o, o.microseconds) if o and o.microseconds else None for o in outcomes]

    versus: dict[str, list[tuple[tuple[str, ...], ...]]] = {}
    for case in cases:
        for name, outcome in case.outcomes.items():
            versus.setdefault(name, []).append(outcome.versus)
    times = {name: each(name, lambda _, time: time) for name in versus}
    for name in versus:
        yield _Column(name, times[name], ".1f")
    for name, comparisons in versus.items():
        for by_case in itertools.zip_longest(*comparisons, fillvalue=()):
            wanted = dict.fromkeys(itertools.chain(*by_case))  # Some peers lack some shapes.
            if peers := [peer for peer in wanted if peer in times]:
                ratios = [_ratio(case, name, peers) for case in cases]
                yield _Column(f"{name} vs {', '.join(peers)}", ratios, ".3f", averaged=True)
    yield _Column("TFLOP/s", each("ours", lambda o, time: o.cost.flops / time / 1e6), ".0f")
    yield _Column("TB/s", each("ours", lambda o, time: o.cost.bytes / time / 1e6), ".2f")
    if ceilings:
        shares = each("ours", lambda o, time: ceilings.min_microseconds(o.cost) / time)
        yield _Column("of roofline", shares, ".0%", averaged=True)
    for name in versus:
        megabytes = each(name, lambda o, _: o.temporary_bytes and o.temporary_bytes / 1e6)
        yield _Column(f"{name} temporaries, MB", megabytes, ".0f")


def _ratio(case: CaseResult, name: str, peers: Sequence[str]) -> float | None:
    """None if any of them failed: that peer might have been the best."""
    time = case.outcomes[name].microseconds if name in case.outcomes else None
    peer_times = [case.outcomes[peer].microseconds for peer in peers if peer in case.outcomes]
    known = [peer_time for peer_time in peer_times if peer_time]
    return min(known) / time if time and known and len(known) == len(peer_times) else None


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _mean_cell(column: _Column) -> str:
    if not column.averaged:
        return ""
    known = [value for value in column.values if value]
    mean = f"**{statistics.geometric_mean(known):{column.style}}**"
    total = len(column.values)
    return mean if len(known) == total else f"{mean} ({len(known)} of {total})"


def _notes(cases: Sequence[CaseResult]) -> Iterator[str]:
    low, high = _USUAL_BUSY_SHARE
    for case in cases:
        for name, outcome in case.outcomes.items():
            share = outcome.busy_share
            if outcome.failure:
                yield f"- {case.name}: {name} FAILED. {textwrap.shorten(outcome.failure, 400)}"
            elif share is not None and not low <= share <= high:
                cause = "they overlapped" if share > high else "the GPU waited between them"
                yield f"- {case.name}: {name}'s kernels add up to {share:.0%} of its time; {cause}."
