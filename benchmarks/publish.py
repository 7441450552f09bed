"""Stores runs in benchmarks/runs, then rewrites the docs' tables of peers and their chart.

Each case takes its time from the latest run that has it. With no run given, it only rewrites.
"""

from __future__ import annotations

import argparse
import collections
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import cases, chart, stored_runs
from benchmarks.results import H100
from benchmarks.stored_runs import PEERS, Comparison

ROOT = Path(__file__).parents[1]
PAGES = "README.md", "docs/performance.md"
CHART = "docs/speed.svg"

_SUITES = {
    "decode": "Dense, up to 64 rows",
    "dense": "Dense, more rows",
    "grouped-decode": "Grouped, up to 512 rows",
    "grouped": "Grouped, more rows",
    "grouped-wgrad": "Grouped, weight gradient",
    "fp8": "FP8, dense",
    "fp8-grouped": "FP8, grouped",
    "moe": "MoE layer, forward",
    "moe-train": "MoE layer, training",
    "moe-fp8": "MoE layer, FP8",
    "w4": "4-bit weights, dense",
    "w4-grouped": "4-bit weights, grouped",
    "w4-moe": "4-bit weights, MoE layer",
}
# The comment names a table. One of cases also names its suites.
_REGION = re.compile(r"<!-- table: (.+) -->\n(?s:.*?)<!-- end -->")

Suites = dict[str, dict[str, Comparison]]


def compared_suites(folder: Path) -> Suites:
    found = stored_runs.comparisons(folder)
    suites: Suites = {suite: {} for suite in _SUITES}
    for case in cases.load():
        if case.suite in suites and (comparison := found.get((case.suite, case.name))):
            suites[case.suite][case.name] = comparison
    return {suite: named for suite, named in suites.items() if named}


def with_tables(page: str, folder: Path) -> str:
    """The page, with each marked table made afresh."""
    suites = compared_suites(folder)

    def region(marked: re.Match[str]) -> str:
        match marked[1].split():
            case ["headline"]:
                table = _headline(suites)
            case ["summary"]:
                table = _summary(suites)
            case ["behind"]:
                table = _behind(suites)
            case ["runs"]:
                table = _runs(suites, folder)
            case ["cases", *names]:
                table = _cases({name: suites.get(name, {}) for name in names})
            case _:
                raise ValueError(f"there is no table named {marked[1]!r}")
        return f"<!-- table: {marked[1]} -->\n\n{table}\n\n<!-- end -->"

    return _REGION.sub(region, page)


def speedups(suites: Suites) -> dict[str, list[float]]:
    return {_SUITES[suite]: [c.speedup for c in named.values()] for suite, named in suites.items()}


def _headline(suites: Suites) -> str:
    rows = [
        [_SUITES[suite], ", ".join(_fastest_peers(named.values())), _spread(named.values())[0]]
        for suite, named in suites.items()
    ]
    return _table(["Work", "Fastest peer, depending on the case", "Speed-up"], rows, words=2)


def _summary(suites: Suites) -> str:
    rows = []
    for suite, named in suites.items():
        peers = ", ".join(f"{peer} ({n})" for peer, n in _fastest_peers(named.values()).items())
        together = sum(c.peers[c.fastest].same_run for c in named.values())
        mean, low, high = _spread(named.values())
        rows.append([f"`{suite}`", peers, f"**{mean}**", low, high, f"{together} of {len(named)}"])
    titles = [
        "Suite",
        "Fastest peer, and in how many cases",
        "Speed-up",
        "Min",
        "Max",
        "In one run",
    ]
    return _table(titles, rows, words=2)


def _behind(suites: Suites) -> str:
    rows = [
        [f"{suite} / {name}", PEERS[c.fastest] + _mark(c, c.fastest), f"{1 / c.speedup - 1:.0%}"]
        for suite, named in suites.items()
        for name, c in named.items()
        if 1 / c.speedup >= 1.01
    ]
    return _table(["Case", "Peer", "We take longer by"], rows, words=2) if rows else "None."


def _runs(suites: Suites, folder: Path) -> str:
    rows = []
    for file, run in stored_runs.load(folder).items():
        used = [suite for suite, named in suites.items() for c in named.values() if c.run == file]
        if used:
            versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
            counts = ", ".join(f"`{suite}` ({n})" for suite, n in collections.Counter(used).items())
            rows.append([f"[{file}](../benchmarks/runs/{file})", versions, counts])
    return _table(["Run", "Versions", "Cases whose time it gives"], rows, words=3)


def _cases(suites: Suites) -> str:
    found = {f"{suite} / {name}": c for suite, named in suites.items() for name, c in named.items()}
    peers = [peer for peer in PEERS if any(peer in c.peers for c in found.values())]
    rows = [
        [
            name,
            f"{c.ours:.1f}",
            *(_time(c, peer) for peer in peers),
            f"{c.speedup:.2f}",
            f"{H100.min_microseconds(c.cost) / c.ours:.0%}",
        ]
        for name, c in found.items()
    ]
    return _table(["Case", "Ours", *(PEERS[p] for p in peers), "Speed-up", "Of roofline"], rows)


def _fastest_peers(comparisons: Iterable[Comparison]) -> dict[str, int]:
    return dict(collections.Counter(PEERS[c.fastest] for c in comparisons).most_common())


def _spread(comparisons: Iterable[Comparison]) -> list[str]:
    ratios = [c.speedup for c in comparisons]
    return [f"{summary(ratios):.2f}" for summary in (statistics.geometric_mean, min, max)]


def _time(c: Comparison, peer: str) -> str:
    if peer not in c.peers:
        return ""
    time = f"{c.peers[peer].microseconds:.1f}"
    return (f"**{time}**" if peer == c.fastest else time) + _mark(c, peer)


def _mark(c: Comparison, peer: str) -> str:
    return "" if c.peers[peer].same_run else " †"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], words: int = 1) -> str:
    """The first `words` columns are aligned left, and the rest right."""
    rule = ["---"] * words + ["--:"] * (len(titles) - words)
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows))


def main(argv: Sequence[str], root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="the JSON of runs, oldest first")
    folder = root / "benchmarks" / "runs"
    try:
        for path in parser.parse_args(argv).runs:
            stored_runs.add(folder, path)
        for path in map(root.joinpath, PAGES):
            path.write_text(with_tables(path.read_text("utf-8"), folder), "utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    device = stored_runs.peer_times(folder)["device"]
    chart.save(chart.speed_figure(speedups(compared_suites(folder)), device), root / CHART)


if __name__ == "__main__":
    main(sys.argv[1:])
