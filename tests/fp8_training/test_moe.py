"""`moe(fp8=True)`, against the loop over experts in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from ml_dtypes import bfloat16
from moe import layers, layouts
from moe.examples import example
from moe.layers import WEIGHTS
from support import reference
from support.meshes import AUTO, cpu_mesh
from support.running import run

import jax_gemm as jg
from fp8_training.bounds import LAYER, MIN_ERROR

long = functools.partial(pytest.param, marks=pytest.mark.long)


def test_every_gradient_meets_the_bound_with_tiny_cotangents_and_nan_in_what_is_left_out():
    arrays = layers.inputs(biases=True)
    arrays["expert_ids"][arrays["expert_ids"] == 2] = -1
    arrays["expert_ids"][0] = layers.E
    cotangent = layers.cotangent_for(arrays["x"]) * bfloat16(1e-12)
    wanted = layers.expected(arrays, cotangent=cotangent)
    arrays["x"][0] = arrays["w_gate_up"][2] = arrays["w_down"][2] = np.nan
    found = run(layers.with_gradients(fp8=True), arrays, cotangent)
    layers.assert_matches(found, wanted, LAYER)
    for name in ("value", "x", *WEIGHTS):
        assert found[name].dtype == bfloat16
        with pytest.raises(AssertionError):
            reference.assert_close(found[name], wanted[name], MIN_ERROR)


@pytest.mark.parametrize("form", ["pair", long("joined"), long("ungated")])
def test_weights_stored_as_kn_of_any_width(form):
    arrays = layers.inputs(hidden=136, width=72, gated=form != "ungated")
    arrays = layers.in_pairs(arrays, *["w_gate_up"] * (form == "pair"))
    keywords = {"activation": jnp.square} if form == "ungated" else {}

    def layer(**own):
        swapped = jax.tree.map(jnp.matrix_transpose, {name: own[name] for name in WEIGHTS})
        return jg.moe(**own | swapped, w_layout="kn", fp8=True, **keywords)

    twin = {"activation": lambda up: (up**2, 2 * up)} if keywords else {}
    layers.assert_matches(layers.train(arrays, layer), layers.expected(arrays, **twin), LAYER)


@pytest.mark.long
@pytest.mark.parametrize("block", [(128, 128), (1, None), (None, None)])
def test_a_frozen_weight_beside_a_trained_one(block):
    arrays = layers.in_fp8(layers.inputs(), w_gate_up=block)
    layers.assert_matches(layers.train(arrays, fp8=True), layers.expected(arrays), LAYER)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::jax_gemm.FallbackWarning")
def test_an_activation_that_cannot_fuse():
    def glu(gate, up):
        return jg.swiglu(gate, up) + 0 * up.max(-1, keepdims=True)

    arrays = layers.inputs()
    layers.assert_matches(layers.train(arrays, fp8=True, glu=glu), layers.expected(arrays), LAYER)


@pytest.mark.long
@pytest.mark.parametrize("mesh", [cpu_mesh(), cpu_mesh(AUTO, AUTO)], ids=["explicit", "auto"])
def test_on_a_mesh(mesh):
    specs = layouts.tokens(layouts.BOTH) | layouts.width(layouts.MODEL, layouts.ROWS)
    layouts.check(layouts.inputs((64,), size=256), specs, mesh=mesh, bound=LAYER, fp8=True)


@pytest.mark.long
def test_expert_parallelism():
    arrays = layouts.inputs((64,))

    @jax.shard_map(in_specs=P("rows"), out_specs=P("rows"))
    def layer(own):
        return jg.moe(**own, fp8=True, expert_axis="rows", exchange="all_to_all")

    layouts.check(arrays, dict.fromkeys(arrays, P("rows")), lambda **own: layer(own), bound=LAYER)


@pytest.mark.parametrize(
    ("quantize", "kind", "message"),
    [
        (lambda w: jg.quantize(w, (1, 128)), ValueError, r"fp8=True cannot take w_down in blocks"),
        (lambda w: jg.quantize(w, (32, 32)), ValueError, "w_down.block must be.*fp8=False"),
        (lambda w: jg.quantize_weight(w, "mxfp4"), TypeError, "w_down must be.*fp8=False"),
    ],
)
def test_a_weight_that_cannot_run_in_fp8_is_an_error(quantize, kind, message):
    def layer(own):
        return jg.moe(**own | {"w_down": quantize(own["w_down"])}, fp8=True)

    with pytest.raises(kind, match=message):
        jax.eval_shape(layer, layers.inputs())


@pytest.mark.long
@pytest.mark.flax
def test_the_example_language_model_learns_as_it_does_in_bfloat16():
    pytest.importorskip("optax")
    train = functools.partial(example("moe_language_model").train, depth=2, steps=1000)
    in_fp8, twin = (train(functools.partial(jg.moe, fp8=fp8)) for fp8 in (True, None))
    print(f"Mean loss of the last 100 steps: {in_fp8[-100:].mean()}, and {twin[-100:].mean()}")
    assert in_fp8[-100:].mean() < 0.5 * in_fp8[0]
    np.testing.assert_allclose(in_fp8[-100:].mean(), twin[-100:].mean(), rtol=1e-2)
