"""The examples of `moe` run, and match their references."""

import json

import jax
import numpy as np
import pytest

from moe.examples import example
from moe.layers import FROM_16_BIT, FROM_FP8


def test_each_sharding_matches_one_device():
    errors = example("moe_sharded").main(jax.devices("cpu"))
    assert len(errors) == 4
    assert all(error < FROM_16_BIT for error in errors.values())


@pytest.mark.flax
def test_a_language_model_learns_as_its_twin_does():
    pytest.importorskip("optax")
    ours, twin = example("moe_language_model").main(depth=1, steps=40)
    assert ours[-1] < 0.7 * ours[0]
    np.testing.assert_allclose(ours, twin, rtol=1e-2)


@pytest.mark.long
@pytest.mark.flax
def test_a_model_of_text_learns_in_fp8_as_in_bfloat16(tmp_path):
    pytest.importorskip("optax")
    path, sizes = tmp_path / "losses.json", ["--depth=1", "--hidden=32", "--batch=1"]
    example("moe_fp8_training").main(["--steps=20", *sizes, f"--output={path}"])
    twin, in_fp8 = json.loads(path.read_text())["runs"].values()
    assert in_fp8["losses"] != twin["losses"]
    assert in_fp8["held_out_loss"] < 0.95 * in_fp8["losses"][0]
    np.testing.assert_allclose(in_fp8["losses"], twin["losses"], rtol=2e-2)


@pytest.mark.flax
def test_a_model_of_text_traces_in_fp8():
    pytest.importorskip("optax")
    from flax import nnx

    own = example("moe_fp8_training")
    model = nnx.eval_shape(lambda: own.ByteModel(own.LAYERS["FP8"], 1, 32, nnx.Rngs(0)))
    texts = own.batches(own.python_documentation(), steps=3, batch=1)
    traced = jax.jit(own.train, static_argnums=0).trace(*nnx.split(model), *texts)
    assert [result.shape for result in traced.out_info] == [(3,), ()]
    assert "f8_e4m3fn" in str(traced.jaxpr)


@pytest.mark.flax
def test_held_out_text_is_never_trained_on():
    pytest.importorskip("optax")
    batches = example("moe_fp8_training").batches
    training, held_out = batches(np.random.default_rng(0).bytes(10_000), steps=100, batch=2)
    assert not {bytes(row) for row in training[:, 0]} & {bytes(row) for row in held_out[:, 0]}
    with pytest.raises(ValueError, match="at least 2,580 bytes"):
        batches(b"Too short.", steps=1, batch=2)


@pytest.mark.parametrize("width", [256, 160])
def test_an_fp8_checkpoint_is_served(width):
    pytest.importorskip("safetensors")
    assert example("moe_fp8_checkpoint").main(width) < FROM_FP8
