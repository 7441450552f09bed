"""Indexing, stacking, storing and sharding quantised weights."""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.inputs import normal
from support.meshes import cpu_mesh
from support.reference import f64

import jax_gemm as jg
from quantized.weights import FORMATS, PACKED, weight

SHAPE = (3, 4, 6, 64)
LEADING = [
    np.s_[1],
    np.s_[1:, -1],
    np.s_[None],
    np.s_[..., ::-1, :, :],
    np.s_[np.array([2, 0]), np.array([1, 1])],
    np.s_[np.eye(3, 4, dtype=bool)],
]
ROWS = [np.s_[:, :, 0::2], np.s_[..., 1::2, :], np.s_[0, :, 5], np.s_[2, 1, np.array([4, 4, 0])]]


@pytest.mark.parametrize("name", FORMATS)
def test_indexing(name):
    w = weight(SHAPE, name)
    for index in LEADING + ROWS * (name in PACKED):
        assert w[index].shape == f64(w)[index].shape
        np.testing.assert_array_equal(f64(w[index]), f64(w)[index])


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
def test_a_traced_index_and_stacking(name):
    layers = [weight(SHAPE[1:], name, seed) for seed in range(3)]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    assert stack.shape == SHAPE
    found = jax.jit(lambda w, i: w[i].dequantize())(stack, 2)
    np.testing.assert_array_equal(found, f64(layers[2]).astype(np.float32))


@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_what_cannot_be_indexed(name):
    w = weight(SHAPE, name)
    for index in (np.s_[..., :32], np.s_[..., None], np.s_[0, 0, 0], np.s_[0, 0, 0, 0, 0]):
        with pytest.raises(IndexError, match=type(w).__name__):
            w[index]
    with pytest.raises(TypeError, match="not iterable"):
        list(w)


def test_the_leaves_names_tell_formats_apart():
    names = {
        name: [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)]
        for name in PACKED
        for w in [weight(SHAPE, name)]
    }
    assert names == {
        "mxfp4": [".mxfp4_v1_codes", ".mxfp4_v1_scales"],
        "nvfp4": [".nvfp4_v1_codes", ".nvfp4_v1_scales", ".nvfp4_v1_multiplier"],
        "int4": [".int4_v1_codes", ".int4_v1_scales"],
        "int4 with zeros": [f".int4_asymmetric_v1_{leaf}" for leaf in ("codes", "scales", "zeros")],
    }


def test_a_leafs_key_leads_to_it():
    w = weight(SHAPE, "int4 with zeros")
    assert all(getattr(w, key.name) is leaf for (key,), leaf in jax.tree.leaves_with_path(w))
    assert not hasattr(w, "int4_v1_codes")


@pytest.mark.parametrize("name", FORMATS)
def test_pickles(name):
    w = weight(SHAPE, name)
    np.testing.assert_array_equal(f64(pickle.loads(pickle.dumps(w))), f64(w))


def test_orbax_restores_into_the_same_format_and_no_other(tmp_path):
    checkpointer = pytest.importorskip(
        "orbax.checkpoint", exc_type=ImportError
    ).StandardCheckpointer()
    weights = {name: jax.device_put(weight(SHAPE, name)) for name in PACKED}
    checkpointer.save(tmp_path / "step", weights)
    checkpointer.wait_until_finished()
    for name, w in checkpointer.restore(tmp_path / "step", weights).items():
        np.testing.assert_array_equal(f64(w), f64(weights[name]))
    with pytest.raises(ValueError, match="int4_v1"):
        checkpointer.restore(tmp_path / "step", weights | {"int4 with zeros": weights["int4"]})


@pytest.mark.parametrize("name", FORMATS)
def test_each_shard_is_a_weight(name):
    w, spec = weight((2, 256, 256), name), P("a", "b", "c")
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("a", "b", "c"), devices=jax.devices("cpu"))):
        specs = w.partition_specs(spec)
        placed = jax.device_put(w, specs)
        by_shard = jax.shard_map(lambda w: w.dequantize(), in_specs=(specs,), out_specs=spec)
        for found in jax.jit(lambda w: (by_shard(w), w.dequantize()))(placed):
            assert jax.typeof(found).sharding.spec == spec
            np.testing.assert_array_equal(found, f64(w).astype(np.float32))


@pytest.mark.parametrize(
    "quantize",
    [
        lambda w: jg.quantize_weight(w, "nvfp4"),
        lambda w: jg.quantize_weight(w, "int4", group_size=32, zeros=True),
        lambda w: jg.quantize(w, (1, None)),
        lambda w: jg.quantize(w, (None, None)),
    ],
    ids=["nvfp4", "int4", "per channel", "per tensor"],
)
def test_quantising_a_sharded_weight(quantize):
    w, spec = normal((8, 64)), P("rows", "model")
    with jax.set_mesh(cpu_mesh()):
        found = quantize(jax.device_put(w, spec))
        assert jax.tree.map(lambda a: jax.typeof(a).sharding.spec, found) == found.partition_specs(
            spec
        )
    with jax.default_device(jax.devices("cpu")[0]):  # A GPU divides less exactly.
        np.testing.assert_array_equal(f64(found), f64(quantize(w)))
