import contextlib
import dataclasses
import functools
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gemm as jg
from benchmarks import cases, gpt_oss, operands, report, runner, suites, timing
from benchmarks.__main__ import main
from benchmarks.problems import Cost, Gemm
from benchmarks.results import H100, CaseResult, Outcome

SMALL_FILE = Path(__file__).with_name("small_cases.json")
SMALL = {case.suite: case for case in cases.load(SMALL_FILE)}


@pytest.fixture(scope="module", autouse=True)
def noise_is_drawn_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operands, "noise", functools.cache(operands.noise))
        yield


@pytest.fixture
def run_command(tmp_path):
    def run(*arguments):
        quick = ["--repeats=2", "--pause=0", "--max-chain=1", f"--case-file={SMALL_FILE}"]
        status = main([*quick, f"--output={tmp_path / 'run'}", *arguments])
        saved = json.loads((tmp_path / "run.json").read_text())
        return status, saved["cases"], (tmp_path / "run.md").read_text()

    return run


@pytest.mark.parametrize("suite", SMALL)
def test_every_contender_is_checked_and_timed(run_command, suite):
    # These have no CPU twin, or take too long to compile.
    skipped = ["cublas-blockwise", "deepgemm*", "humming*", "sonicmoe", "torch-compile"]
    chain = 2 if suite == "moe-fp8" else 1  # A longer chain takes longer to compile.
    status, (case,), table = run_command(
        "--suites", suite, f"--max-chain={chain}", "--contenders=*", "--skip", *skipped
    )
    assert [outcome["failure"] for outcome in case["outcomes"].values() if outcome["failure"]] == []
    assert status == 0
    for name, outcome in case["outcomes"].items():
        assert outcome["microseconds"] > 0 and outcome["error"] > 0
        assert f"| {name} |" in table
    assert bool(case["outcomes"]["ours"]["temporary_bytes"]) == ("moe" in suite)


def test_configs_add_contenders(run_command):
    config = '{"batch_invariant": true}'
    _, _, table = run_command("--suites=decode", "--contenders=ours", "--configs", config)
    assert "| ours(batch_invariant=True) vs ours |" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suites=dence"], "no suite matches 'dence'; there are decode, dense"),
        (["--skip=cublass"], "no contender matches 'cublass'"),
        (["--suites=dense", "--cases=ragged"], "nothing to run"),
        (["--configs", '{"tiles": 1}'], "is not a Config"),
        (["--repeats=0"], "positive integer"),
        (["--case-file=missing.json"], "missing.json"),
    ],
)
def test_bad_arguments_are_named(run_command, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run_command(*arguments)
    assert message in capsys.readouterr().err


def test_a_failure_is_recorded_and_the_others_are_timed():
    ours = suites.contenders(SMALL["grouped"])[0]

    def one_wrong_row(o):
        return ours.function(o).at[33].multiply(1.1)  # The group that has a single row.

    def one_nan(o):
        return ours.function(o).at[0, 0].set(jnp.nan)

    def falls_back(o):
        warnings.warn("left the kernels", jg.FallbackWarning, stacklevel=1)
        return ours.function(o)

    faulty = [
        dataclasses.replace(ours, name=function.__name__, function=function)
        for function in (one_wrong_row, one_nan, falls_back)
    ]
    method = runner.Method(repeats=1, pause=0, max_chain=2)
    (result,) = runner.run([(SMALL["grouped"], [*faulty, ours])], method)
    outcomes = result.outcomes
    assert "wrong result" in outcomes["one_wrong_row"].failure
    assert "wrong result" in outcomes["one_nan"].failure
    assert outcomes["falls_back"].failure == "FallbackWarning: left the kernels"
    assert [name for name, outcome in outcomes.items() if outcome.microseconds] == ["ours"]


def test_the_training_check_sees_every_gradient():
    [stock] = [c for c in suites.contenders(SMALL["moe-train"]) if c.name == "ragged_dot"]
    problem, error = stock.problem, jax.jit(stock.problem.error)
    link = jax.jit(problem.inputs.build)(operands.noise(0))
    right = jax.jit(stock.function)(link)
    assert error(link, right) < problem.tolerance
    for index in range(5):
        wrong = tuple(a * 1.1 if i == index else a for i, a in enumerate(right))
        assert error(link, wrong) > problem.tolerance


@pytest.mark.long
@pytest.mark.parametrize("like", ["dense", "grouped"])
def test_the_fp8_training_check_sees_the_result_and_both_gradients(like):
    ours, _ = suites.contenders(dataclasses.replace(SMALL[like], suite="fp8-train"))
    problem, error = ours.problem, jax.jit(ours.problem.error)
    link = jax.jit(problem.inputs.build)(operands.noise(0))
    right = jax.jit(ours.function)(link)
    assert 1e-2 < error(link, right) < problem.tolerance  # bfloat16 would be closer.
    for index in range(3):
        wrong = tuple(a * 1.1 if i == index else a for i, a in enumerate(right))
        assert error(link, wrong) > problem.tolerance


@pytest.mark.parametrize("like", ["dense", "moe"])
def test_training_in_fp8_runs_beside_bfloat16(like):
    entrants = suites.contenders(dataclasses.replace(SMALL[like], suite="fp8-train"))
    for contender, fp8 in zip(entrants, (True, False), strict=True):
        link = jax.eval_shape(contender.problem.inputs.build, operands.NOISE)
        assert ("f8_e4m3fn" in str(jax.make_jaxpr(contender.function)(link))) == fp8
        assert contender.problem.cost.fp8 == fp8


def test_gpt_oss_decodes(capsys):
    gpt_oss.main(["--layers=2", "--experts=4", "--hidden=64", "--repeats=1", "--tokens=2"])
    assert "A step of 2: " in capsys.readouterr().out


def test_the_default_cases_cover_every_suite_and_spare_ragged_dot_the_large_ones():
    lineups = {case: [c.name for c in suites.contenders(case)] for case in cases.load()}
    assert {case.suite for case in lineups} == set(suites.SUITES)
    small = [
        c.name for c, names in lineups.items() if c.suite == "grouped" and "ragged_dot" in names
    ]
    assert small == ["mixtral-down-m8192"]


def test_a_peer_enters_only_the_shapes_that_it_takes():
    def peers(suite, shape):
        return suites.contenders(cases.Case(suite, "case", shape))[0].versus[0]

    assert peers("dense", cases.Dense(8, 64, 128)) == ("xla", "cublas", "deepgemm", "deepgemm-pdl")
    assert peers("dense", cases.Dense(8, 64, 128, batch=2)) == ("xla", "cublas")
    assert "humming" in peers("fp8", cases.Dense(8, 256, 128))
    assert "humming" not in peers("fp8", cases.Dense(8, 192, 128))


def test_routing_picks_distinct_experts_by_their_odds():
    (ids,) = operands.routings(cases.Layer(20_000, 2, 8, 8, (0.7, 0.2, 0.1)))
    assert (ids[:, 0] != ids[:, 1]).all()
    np.testing.assert_allclose(np.bincount(ids[:, 0]) / len(ids), [0.7, 0.2, 0.1], atol=0.01)


@pytest.mark.parametrize("w_format", operands.PACKINGS)
def test_the_cost_counts_a_packed_weights_leaves(w_format):
    inputs = operands.GemmInputs(cases.Dense(m=0, n=64, k=256), w_format=w_format)
    w = jax.eval_shape(inputs.build, operands.NOISE).w
    leaves = jax.tree.leaves([w.codes, w.scales, w.zeros])
    assert Gemm(inputs).cost.bytes == sum(a.size * a.dtype.itemsize for a in leaves)


@pytest.mark.parametrize(("suite", "w_format"), [("w4", None), ("w4", "fp8"), ("dense", "mxfp4")])
def test_a_format_must_fit_its_suite(suite, w_format):
    with pytest.raises(ValueError, match=f"suite '{suite}' takes .* format"):
        suites.contenders(cases.Case(suite, "case", cases.Dense(1, 64, 128), w_format))


def test_a_large_layer_of_few_tokens_rotates_its_weights_under_16_routings():
    [case] = [c for c in cases.load() if (c.suite, c.name) == ("w4-moe", "gptoss120b-t1")]
    problem = suites.contenders(case)[0].problem
    length = runner._chain_length(problem, runner.Method())
    links = runner._links(problem.inputs, length, lambda seed: operands.LayerOperands(*[seed] * 6))
    assert [link.w_down for link in links] == [index % 5 for index in range(16)]
    assert len({str(link.expert_ids) for link in links}) == 16


def test_the_table_compares_with_the_best_peer():
    def case(name, **times):
        cost = Cost(flops=820_000_000, bytes=0)  # One microsecond at the roofline.
        outcomes = {peer: Outcome(cost, (), 1, time) for peer, time in times.items()}
        outcomes["ours"].versus = (("a", "b", "not run"),)
        return CaseResult("suite", name, outcomes)

    results = [
        case("first", ours=2, a=4, b=6),
        case("second", ours=8, a=80, b=64),
        case("third", ours=4, a=1, b=None),
        case("lacks b", ours=4, a=16),
    ]
    assert report.markdown(results, H100).splitlines()[-7:] == [
        "| case | ours | a | b | ours vs a, b | TFLOP/s | of roofline |",
        "| --- | --: | --: | --: | --: | --: | --: |",
        "| first | 2.0 | 4.0 | 6.0 | 2.000 | 410 | 50% |",
        "| second | 8.0 | 80.0 | 64.0 | 8.000 | 102 | 12% |",
        "| third | 4.0 | 1.0 |  |  | 205 | 25% |",
        "| lacks b | 4.0 | 16.0 |  | 4.000 | 205 | 25% |",
        "| geometric mean |  |  |  | **4.000** (3 of 4) |  | **25%** |",
    ]


def test_both_loss_curves_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    own = {"losses": [3.0, 2.0, 1.0] * 4, "final_loss": 2.0, "held_out_loss": 2.5}
    chart.draw({"device": "cpu", "runs": {"bfloat16": own, "FP8": own}}, tmp_path / "loss.svg")
    assert (tmp_path / "loss.svg").read_text().count("ends at 2.000, held out 2.500") == 2


def timeline(names):
    return [timing.Kernel(10 * index, 4, name) for index, name in enumerate(names)]


def test_kernels_belong_to_the_call_between_their_markers():
    runs = timing.split_at_markers(timeline("||aab|a|")[::-1], calls=2)
    assert [[kernel.name for kernel in run] for run in runs] == [["a", "a", "b"], ["a"]]


@pytest.mark.parametrize("names", ["", "||a||", "||a|a", "||a|a|a|"])
def test_a_timeline_that_does_not_fit_the_calls_is_an_error(names):
    with pytest.raises(RuntimeError, match="for 2 calls"):
        timing.split_at_markers(timeline(names), calls=2)


def test_a_profile_gives_each_call_its_span_and_its_kernels(monkeypatch):
    launched = []

    @contextlib.contextmanager
    def session():
        launched.clear()
        kernels = []
        yield kernels
        kernels += timeline(launched)

    monkeypatch.setitem(timing._PROFILERS, "torch", (session, lambda: launched.append("|")))
    calls = {"one": lambda: launched.extend("a"), "three": lambda: launched.extend("aab")}
    timings = timing.measure(calls, repeats=2, pause=0, clock="torch")
    assert timings["one"] == (0.004, 0.004, (0.004, 0.004), {"a": 0.004})
    assert timings["three"] == (0.024, 0.012, (0.024, 0.024), {"a": 0.008, "b": 0.004})


def test_each_call_gets_its_own_time():
    small, large = jnp.ones((64, 64)), jnp.ones((1024, 1024))
    calls = {"large": lambda: large @ large @ large, "small": lambda: small @ small}
    timings = timing.measure(calls, repeats=3, pause=0)
    assert timings["large"].busy > timings["small"].busy > 0
    assert len(timings["small"].spans) == 3
