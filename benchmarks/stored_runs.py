"""The results behind the docs: runs of `python -m benchmarks`, and peers' times from elsewhere."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.optional_peers import library
from benchmarks.problems import Cost

# The libraries that do the same job as ours, and their names in the docs.
PEERS = {
    "xla": "XLA",
    "cublas": "cuBLAS",
    "cublas-blockwise": "cuBLAS blockwise",
    "cutlass": "CUTLASS",
    "deepgemm": "DeepGEMM",
    "torch-compile": "`torch.compile`",
    "sonicmoe": "SonicMoE",
    "humming": "Humming",
    "machete": "Machete",
    "marlin": "Marlin",
    "triton-kernels": "triton_kernels",
    "vllm-triton": "vLLM Triton",
}

_KEPT = "cost", "chain", "microseconds", "repeats", "error", "temporary_bytes"
_MAX_KERNEL_NAME = 60  # C++ templates run to thousands of characters.


class PeerTime(NamedTuple):
    microseconds: float
    same_run: bool  # As ours.


class Comparison(NamedTuple):
    """One case's latest time, and that of each peer in its best layout."""

    run: str
    ours: float
    cost: Cost
    peers: dict[str, PeerTime]

    @property
    def fastest(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.fastest].microseconds / self.ours


def load(folder: Path) -> dict[str, Any]:
    """Each run by its file's name, oldest first."""
    return {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("[0-9]*.json"))}


def peer_times(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "peers.json").read_text())


def comparisons(folder: Path) -> dict[tuple[str, str], Comparison]:
    """By suite and case. A peer that a case's latest run lacks keeps its time from before."""
    known = peer_times(folder)["microseconds"]
    found = {}
    for file, run in load(folder).items():
        for case in run["cases"]:
            outcomes = case["outcomes"]
            timed: dict[str, float] = {}
            for name in sorted(outcomes, key=lambda name: outcomes[name]["microseconds"]):
                if library(name) in PEERS:
                    timed.setdefault(library(name), outcomes[name]["microseconds"])
            times = known.setdefault(f"{case['suite']}/{case['name']}", {})
            times.update(timed)
            if times and (ours := outcomes.get("ours")):
                peers = {peer: PeerTime(time, peer in timed) for peer, time in times.items()}
                comparison = Comparison(file, ours["microseconds"], Cost(*ours["cost"]), peers)
                found[case["suite"], case["name"]] = comparison
    return found


def add(folder: Path, path: Path) -> None:
    """Stores a compact copy of a run as the latest, with a line for each case."""
    run, device = json.loads(path.read_text()), peer_times(folder)["device"]
    if run["device"] != device:
        raise ValueError(f"{path} is from {run['device']}, and the stored times are from {device}")
    lines = [json.dumps(_compact(case), separators=(",", ":")) for case in run.pop("cases")]
    run["command"] = re.sub(r" --output[ =]\S+", "", run["command"])
    number = max((int(name.partition("-")[0]) for name in load(folder)), default=0) + 1
    text = json.dumps(run).removesuffix("}") + ', "cases": [\n' + ",\n".join(lines) + "\n]}\n"
    (folder / f"{number:03}-{path.stem}.json").write_text(text)


def _compact(case: dict[str, Any]) -> dict[str, Any]:
    outcomes = {}
    for name, outcome in case["outcomes"].items():
        if outcome["microseconds"]:
            kernels: dict[str, float] = {}
            for kernel, time in outcome["kernels"].items():
                kernels[kernel[:_MAX_KERNEL_NAME]] = (
                    kernels.get(kernel[:_MAX_KERNEL_NAME], 0) + time
                )
            outcomes[name] = {key: outcome[key] for key in _KEPT if outcome[key]} | {
                "kernels": kernels
            }
        elif name == "ours":  # Leaving it out would keep an older time in the docs.
            raise ValueError(f"ours failed on {case['suite']}/{case['name']}: {outcome['failure']}")
    rounded = json.loads(json.dumps(outcomes), parse_float=lambda text: float(f"{float(text):.6g}"))
    return case | {"outcomes": rounded}
