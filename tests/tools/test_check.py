"""`jax-gemm check`."""

import jax
import pytest
from support.running import on_gpu

import jax_gemm as jg
from jax_gemm._src.cli import check as command
from jax_gemm._src.cli import check_cases as cases
from jax_gemm._src.cli import main as cli


def rows_of(output):
    return {line[:27].strip(): line[27:] for line in output.splitlines()}


ON_ANY_DEVICE = ("gemm, bias, glu, epilogue", "grouped_fp8_gemm")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in ON_ANY_DEVICE else pytest.mark.gpu)
        for n in cases.all_cases(None)
    ],
)
def test_a_case_is_within_its_bound(name):
    outcome = command.measure(cases.all_cases(None)[name], 67, jg.Config())
    assert 0 < outcome.error <= outcome.bound
    assert bool(outcome.mainloops) == on_gpu()


def right(rows, config):
    return cases.gemm(13, config)


def wrong(rows, config):
    case = right(rows, config)
    return case._replace(expected=case.expected * 1.01)


def not_a_number(rows, config):
    case = right(rows, config)
    return case._replace(
        function=lambda x, w: (case.function(x, w), x * float("nan")),
        expected=(case.expected, case.arguments[0].astype(float)),
    )


def raises(rows, config):
    raise RuntimeError("no such luck")


class InThisProcess(command.Worker):
    """Saves the seconds that another process takes to import JAX."""

    def call(self, function, *arguments):
        return function(*arguments)


def check(monkeypatch, capsys, chosen, *options, worker=InThisProcess):
    monkeypatch.setattr(command, "Worker", worker)
    monkeypatch.setattr(cases, "all_cases", lambda backend: {f.__name__: f for f in chosen})
    status = cli.main(["check", *options])
    return status, capsys.readouterr().out


def test_the_report_names_the_machine(monkeypatch, capsys):
    status, output = check(monkeypatch, capsys, [right])
    assert status == 0
    labels = [line.split()[0] for line in output.splitlines()[:4]]
    assert labels == ["GPU", "driver", "NVRTC", "JAX"]
    assert jax.__version__ in output and jax.devices()[0].device_kind in output
    assert ("no kernel" in output) != on_gpu()


def test_each_failure_is_reported_and_the_rest_still_run(monkeypatch, capsys):
    chosen = [wrong, not_a_number, right, raises]
    status, output = check(monkeypatch, capsys, chosen, worker=command.Worker)
    rows = rows_of(output)
    assert status == 1 and "1 of 4 passed" in output
    assert rows["wrong"].endswith("FAILED: the result is wrong")
    assert rows["not_a_number"].endswith("FAILED: the result is wrong")
    assert rows["right"].endswith("ok")
    assert rows["raises"].endswith("FAILED: RuntimeError: no such luck")


def on_xla(rows, config):
    return right(rows, jg.Config(backend="xla"))


def test_the_xla_backend_never_passes_for_a_kernel(monkeypatch, capsys):
    status, output = check(monkeypatch, capsys, [on_xla], "--backend", "mma")
    assert status == 1
    assert ("did not run on mma" if on_gpu() else "needs an NVIDIA GPU") in output


@pytest.mark.gpu
def test_a_backend_that_the_gpu_lacks_is_refused_once(monkeypatch, capsys):
    lacking = "sm90" if jax.devices()[0].compute_capability != "9.0" else "sm100"
    status, output = check(monkeypatch, capsys, [right, on_xla], "--backend", lacking)
    assert status == 1
    assert output.count("FAILED") == 1 and f"backend '{lacking}' needs" in output


@pytest.mark.parametrize("option", [("--backend", "sm80"), ("--time-limit", "0")])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", *option])
    assert f"argument {option[0]}" in capsys.readouterr().err
