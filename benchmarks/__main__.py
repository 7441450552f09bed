"""Times jax_gemm beside stock JAX and those installed of PyTorch, DeepGEMM, SonicMoE and Humming.

Every result is checked before it is timed. Filters take shell patterns, as in
`python -m benchmarks --suites 'grouped*' --cases 'qwen*' --skip ragged_dot`.
"""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import json
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

import jax_gemm as jg
from benchmarks import cases, optional_peers, report, runner, suites, timing
from benchmarks.contender import Contender
from benchmarks.optional_torch import torch, torch_shares_device
from benchmarks.results import H100, CaseResult, Ceilings


def main(argv: Sequence[str]) -> int:
    """Returns 1 if any contender failed."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        lineups = _lineups(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.case_file == cases.DEFAULT_FILE and jax.default_backend() != "gpu":
        parser.error("the default cases need a GPU, and JAX sees none; --case-file takes others")
    if not torch_shares_device():
        _progress("PyTorch is not installed for this device, so its peers are left out.")

    clock = options.clock or timing.default_clock()
    method = runner.Method(options.repeats, options.pause, options.max_chain, clock)
    device = jax.devices()[0].device_kind
    known_ceilings = H100 if device == "NVIDIA H100 80GB HBM3" else None
    ceilings = Ceilings(*options.ceilings) if options.ceilings else known_ceilings
    setting = {
        "command": shlex.join(["python", "-m", "benchmarks", *argv]),
        "device": device,
        "versions": _versions(),
        "method": dataclasses.asdict(method),
        "ceilings": ceilings and ceilings._asdict(),
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()

    def on_compiled(done: int, total: int) -> None:
        if done % 25 == 0 or done == total:
            _progress(f"{time.monotonic() - start:4.0f} s  compiled {done} of {total} programs")

    results: list[CaseResult] = []
    for result in runner.run(lineups, method, on_compiled):
        results.append(result)
        _save(options.output, setting, results, ceilings)
        position = f"[{len(results)}/{len(lineups)}]"
        _progress(f"{time.monotonic() - start:4.0f} s  {position} {report.summary(result)}")
    print(report.markdown(results, ceilings))
    return int(any(outcome.failure for result in results for outcome in result.outcomes.values()))


def _versions() -> dict[str, str]:
    pytorch = {"PyTorch": torch.__version__} if torch else {}
    return (
        {"jax_gemm": jg.__version__, "JAX": jax.__version__} | pytorch | optional_peers.versions()
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    patterns: dict[str, Any] = {"nargs": "+", "metavar": "PATTERN", "default": []}
    add, method = parser.add_argument, runner.Method()
    add("--suites", **patterns, help=f"of {', '.join(suites.SUITES)}; by default all")
    add("--cases", **patterns, help="by default all")
    add("--contenders", **patterns, help="by default all but some variants of ours")
    add("--skip", **patterns, help="contenders to leave out")
    add(
        "--configs",
        nargs="+",
        metavar="JSON",
        default=[],
        help="""also time ours with each of these Configs, such as '{"backend": "mma"}'""",
    )
    add("--case-file", type=Path, default=cases.DEFAULT_FILE, help="in the form of cases.json")
    add(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        help="OUTPUT.json and OUTPUT.md are written after every case (default: %(default)s)",
    )
    add("--repeats", type=_positive, default=method.repeats, help="(default: %(default)s)")
    add("--pause", type=float, default=method.pause, help="idle seconds before each chain")
    add("--max-chain", type=_positive, default=method.max_chain, help="max calls in one chain")
    add("--clock", choices=timing.CLOCKS, help="whose profiler to use; by default the first there")
    add(
        "--ceilings",
        nargs=3,
        type=float,
        metavar=("BF16", "FP8", "MEMORY"),
        help="the card's best TFLOP/s and TB/s, for the roofline; known for the H100 80GB HBM3",
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _lineups(options: argparse.Namespace) -> list[runner.Lineup]:
    everything = {case: suites.contenders(case) for case in cases.load(options.case_file)}
    names = [contender.name for entrants in everything.values() for contender in entrants]
    _require_matches("suite", options.suites, (case.suite for case in everything))
    _require_matches("case", options.cases, (case.name for case in everything))
    _require_matches("contender", options.contenders + options.skip, names)
    configs = dict(map(_named_config, options.configs))

    def is_wanted(contender: Contender) -> bool:
        asked = _matches(contender.name, options.contenders)
        return (
            (asked if options.contenders else not contender.optional)
            and not _matches(contender.name, options.skip)
            and contender.installed
            and (contender.runs_as == "jit" or torch_shares_device())
        )

    lineups: list[runner.Lineup] = []
    for case, entrants in everything.items():
        chosen = list(filter(is_wanted, entrants))
        chosen += [entrants[0].configured(name, config) for name, config in configs.items()]
        in_suites = _matches(case.suite, options.suites or ["*"])
        if chosen and in_suites and _matches(case.name, options.cases or ["*"]):
            lineups.append((case, chosen))
    if not lineups:
        raise ValueError("together, the filters leave nothing to run")
    return lineups


def _named_config(text: str) -> tuple[str, jg.Config]:
    try:
        fields = json.loads(text)
        config = jg.Config(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{text} is not a Config in JSON: {error}") from error
    return f"ours({', '.join(f'{key}={value}' for key, value in fields.items())})", config


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _require_matches(kind: str, patterns: Iterable[str], names: Iterable[str]) -> None:
    known = list(dict.fromkeys(names))
    for pattern in patterns:
        if not fnmatch.filter(known, pattern):
            raise ValueError(f"no {kind} matches {pattern!r}; there are {', '.join(known)}")


def _save(
    stem: Path, setting: dict[str, Any], results: Sequence[CaseResult], ceilings: Ceilings | None
) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    heading = f"# Benchmarks\n\n`{setting['command']}` on {setting['device']}, {versions}.\n\n"
    contents = {
        "json": json.dumps(setting | {"cases": results}, default=vars),
        "md": heading + report.markdown(results, ceilings),
    }
    for suffix, text in contents.items():
        draft = Path(f"{stem}.draft")  # Renamed, so that a killed run leaves whole files.
        draft.write_text(text)
        draft.replace(f"{stem}.{suffix}")


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
