"""The docs' tables of peers and their chart, and the stored runs that they are made from."""

import json
import re
import shutil
import statistics

import pytest

from benchmarks import cases, publish, stored_runs
from benchmarks.publish import CHART, PAGES, ROOT

RUNS = ROOT / "benchmarks" / "runs"


@pytest.mark.parametrize("page", PAGES)
def test_the_tables_match_the_stored_runs(page):
    text = (ROOT / page).read_text("utf-8")
    assert "<!-- table: " in text
    assert publish.with_tables(text, RUNS) == text, "run `python -m benchmarks.publish`"


def test_the_chart_matches_the_stored_runs():
    # Its bytes vary with the version of matplotlib, and its words do not.
    speedups = publish.speedups(publish.compared_suites(RUNS))
    words = re.findall(r">([^<>]+)</text>", (ROOT / CHART).read_text("utf-8"))
    means = [f"{statistics.geometric_mean(ratios):.2f}" for ratios in speedups.values()]
    assert [word for word in words if word in speedups] == list(speedups)
    assert " ".join(means) in " ".join(words)


def test_every_stored_peer_time_has_a_case():
    names = {f"{case.suite}/{case.name}" for case in cases.load()}
    assert set(stored_runs.peer_times(RUNS)["microseconds"]) <= names


@pytest.fixture
def root(tmp_path):
    """A copy of the docs, with no run and two peers' times for one case."""
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    (tmp_path / "benchmarks/runs").mkdir(parents=True)
    times = {"dense/square-m4096": {"xla": 30.0, "deepgemm": 5.0}}
    peers = {"device": "a GPU", "microseconds": times}
    (tmp_path / "benchmarks/runs/peers.json").write_text(json.dumps(peers))
    return tmp_path


def write_run(path, times, device="a GPU"):
    rest = dict.fromkeys(["chain", "repeats", "error", "temporary_bytes"]) | {"failure": "wrong"}
    outcomes = {
        name: {"microseconds": time, "cost": [820_000_000, 0, False], "kernels": {}} | rest
        for name, time in times.items()
    }
    case = {"suite": "dense", "name": "square-m4096", "outcomes": outcomes}
    path.write_text(json.dumps({"command": "", "device": device, "versions": {}, "cases": [case]}))
    return str(path)


def test_the_latest_run_counts_and_peers_from_other_runs_are_marked(root):
    first = write_run(root / "z.json", {"ours": 20, "cublas": 25})
    times = {"ours": 10, "ours-kn": 1, "xla": None, "deepgemm": 16, "deepgemm-pdl": 15}
    publish.main([first, write_run(root / "a.json", times)], root)
    row = "| dense / square-m4096 | 10.0 | 30.0 † | 25.0 † | **15.0** | 1.50 | 10% |"
    assert row in (root / "docs/performance.md").read_text("utf-8")
    assert "| DeepGEMM | 1.50 |" in (root / "README.md").read_text("utf-8")
    assert ">1.50<" in (root / CHART).read_text("utf-8")


@pytest.mark.parametrize(
    ("ours", "device", "message"),
    [(None, "a GPU", "ours failed on dense/square-m4096"), (1, "another", "is from another")],
)
def test_a_failed_run_or_another_cards_is_not_stored(root, capsys, ours, device, message):
    with pytest.raises(SystemExit):
        publish.main([write_run(root / "run.json", {"ours": ours}, device)], root)
    assert message in capsys.readouterr().err
    assert not stored_runs.load(root / "benchmarks/runs")
