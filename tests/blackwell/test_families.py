"""Each kind of `sm100` kernel, run on the model, against float64."""

import functools
import random

import pytest
from support.running import run

import jax_gemm as jg
from blackwell.families import FAMILIES
from blackwell.modelling import modelled_b200, needs_hopper


def check_on_model(job, config):
    with modelled_b200() as modelled:
        results = run(functools.partial(job.function, config), *job.arguments)
    assert len(modelled) == 1
    job.check(results)


@needs_hopper
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_is_right_on_the_model(family):
    check_on_model(family.make_job(), family.config)


def random_config(rng, known):
    """Some jobs allow few tiles, so one time in ten it keeps that of a known config."""
    swap_ab = rng.choice((False, True))
    a, b = rng.choice((32, 64, 128, 128, 256)), rng.choice((*range(16, 257, 16), 64, 128, 128, 256))
    tile = (*((b, a) if swap_ab else (a, b)), rng.choice((64, 128, 256)))
    if rng.random() < 0.1:
        tile, swap_ab = known.tile, known.swap_ab
    return jg.Config(
        backend="sm100",
        tile=tile,
        swap_ab=swap_ab,
        cluster=(rng.choice((1, 1, 2, 2, 3, 4, 6)), rng.choice((1, 1, 2, 2, 3, 4))),
        stages=rng.choice((None, 2, 3)),
        pdl=rng.choice((False, True)),
    )


@pytest.mark.long
@needs_hopper
@pytest.mark.parametrize("attempt", range(2))
@pytest.mark.parametrize("name", FAMILIES)
def test_any_tuning_that_the_planner_accepts_is_right(name, attempt, seed):
    job, rng = FAMILIES[name].make_job(), random.Random(f"{name} {attempt} {seed}")
    for _ in range(1000):
        config = random_config(rng, FAMILIES[name].config)
        try:
            check_on_model(job, config)
        except ValueError as error:
            assert "cannot serve this call" in str(error)
        except Exception as error:
            error.add_note(str(config))
            raise
        else:
            return
    pytest.fail("no tuning was accepted")
