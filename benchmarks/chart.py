"""Draws a run's speed over its peers: a dot for each case, and a bar for each suite's mean.

Given the JSON of `examples/moe_fp8_training.py`, it draws the loss curves instead.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.optional_peers import library

_SMOOTHED_STEPS = 10


def speedups(run: dict[str, Any]) -> dict[str, list[float]]:
    """For each suite, the time of its first peers over ours, in the cases that timed them all."""
    found: dict[str, list[float]] = {}
    names: dict[str, list[str]] = {}
    for case in run["cases"]:
        outcomes = case["outcomes"]
        ran = [
            [name for name in wanted if name in outcomes]
            for wanted in outcomes.get("ours", {}).get("versus", ())
        ]
        if not (peers := next(filter(None, ran), None)):
            continue
        ours, *others = (outcomes[name]["microseconds"] for name in ("ours", *peers))
        if ours and all(others):
            found.setdefault(case["suite"], []).append(min(others) / ours)
            names.setdefault(case["suite"], []).extend(map(library, peers))
    return {f"{suite} vs {', '.join(dict.fromkeys(names[suite]))}": found[suite] for suite in found}


def speed_figure(suites: dict[str, list[float]], device: str) -> Figure:
    if not suites:
        raise ValueError("the run timed ours beside no peer")
    figure = Figure(figsize=(8, 1.2 + 0.34 * len(suites)), layout="constrained")
    axes = figure.subplots()
    means = [statistics.geometric_mean(ratios) for ratios in suites.values()]
    axes.barh(list(suites), [mean - 1 for mean in means], left=1, height=0.6, color="#9ecae1")
    for row, ratios in enumerate(suites.values()):
        axes.plot(ratios, [row] * len(ratios), "o", color="#08519c", markersize=4)
    axes.secondary_yaxis("right").set_yticks(range(len(means)), [f"{m:.2f}" for m in means])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.set_xlabel(f"The fastest peer's time over ours, on {device}")
    return figure


def _loss_figure(run: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    styles = ("#9ecae1", 3.5), ("#08519c", 1)
    for (name, own), (color, width) in zip(run["runs"].items(), styles, strict=True):
        window = min(_SMOOTHED_STEPS, len(own["losses"]))
        means = np.convolve(own["losses"], np.ones(window) / window, "valid")
        label = f"{name}: ends at {own['final_loss']:.3f}, held out {own['held_out_loss']:.3f}"
        axes.plot(window + np.arange(len(means)), means, label=label, color=color, linewidth=width)
    axes.set_xlabel(f"Training step, on {run['device']}")
    axes.set_ylabel(f"Nats per byte, mean of {window} steps")
    axes.legend()
    return figure


def draw(run: dict[str, Any], path: Path) -> None:
    save(_loss_figure(run) if "runs" in run else speed_figure(speedups(run), run["device"]), path)


def save(figure: Figure, path: Path) -> None:
    # Text stays text, and the same run gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jax_gemm"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument(
        "run", type=Path, help="the JSON of `python -m benchmarks`, or the example's"
    )
    parser.add_argument("chart", type=Path, help="the SVG or PNG file to write")
    options = parser.parse_args(argv)
    try:
        draw(json.loads(options.run.read_text()), options.chart)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
