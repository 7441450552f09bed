"""`moe` on an Auto mesh, where it takes the layout that it would on an explicit one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.meshes import AUTO, cpu_mesh, placed
from support.running import QUICK_ON_CPU, custom_calls, lower_for_cuda, without_compiling

import jax_gemm as jg
from moe import layers
from moe.layers import WEIGHTS
from moe.layouts import BOTH, FEW, LAYOUTS, ROWS, H, check, experts, inputs, local_sizes, tokens

long = functools.partial(pytest.param, marks=pytest.mark.long)
MESH = cpu_mesh(AUTO, AUTO)


@pytest.mark.parametrize("name", [n if n == "two axes of tokens" else long(n) for n in LAYOUTS])
def test_a_layout_matches_one_device(name):
    specs, shape, _ = LAYOUTS[name]
    check(inputs(shape), specs, mesh=MESH)


@pytest.mark.parametrize("name", LAYOUTS)
def test_what_each_device_gets(name):
    specs, shape, sizes = LAYOUTS[name]
    assert local_sizes(inputs(shape), specs, MESH) == sizes


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.checkpoint], ids=["kept", "checkpoint"])
def test_a_scanned_model_trains_on_local_tokens_with_no_mesh_in_context(wrap):
    def loss(weights, x):
        def layer(x, own):
            scores, ids = lax.top_k(jax.nn.softmax(x[:, :8].astype(jnp.float32)), 2)
            return x + jg.moe(x, **own, expert_ids=ids, router_weights=scores), None

        return lax.scan(wrap(layer), x, weights)[0].sum()

    arrays = inputs(pairs=())
    stacks = {name: np.stack([arrays[name]] * 2) for name in WEIGHTS}
    weights = placed(MESH, stacks, {"w_gate_up": P(None, None, None, ROWS)})
    x = placed(MESH, arrays, tokens(ROWS))["x"]
    with without_compiling():
        calls = custom_calls(lower_for_cuda(jax.grad(loss), weights, x))
    # With a checkpoint or without, the backward pass runs the first GEMM once more.
    forward, backward = ["unsorted", "unsorted"], ["route", "grouped", "grouped"]
    backward += ["grouped_wgrad", "grouped_wgrad", "grouped", "combine"]
    assert [call.target for call in calls] == forward + backward
    assert {call.results[0][0] for call in calls if call.target == "combine"} == {(FEW // 4, H)}


@pytest.mark.long
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_vmap_and_the_gradient(order):
    arrays = inputs()
    cotangent, xs = layers.cotangent_for(arrays["x"]), np.stack([arrays["x"], -arrays["x"]])
    if order == "vmap of grad":

        def step(own):
            each = jax.vmap(lambda x: layers.with_gradients()(own | {"x": x}, cotangent))
            return jax.tree.map(lambda a: a[1], each(xs))
    else:

        def second(x, **own):
            return jax.vmap(lambda x: jg.moe(x, **own))(jnp.stack([-x, x]))[1]

        def step(own):
            return layers.with_gradients(second)(own | {"x": -own["x"]}, cotangent)

    own = placed(MESH, arrays, tokens(BOTH) | experts(ROWS))
    found = jax.jit(step, compiler_options=QUICK_ON_CPU)(own)
    layers.assert_matches(found, layers.expected(arrays | {"x": -arrays["x"]}))


@pytest.mark.long
def test_vmap_of_the_gradient_of_a_batch_of_tokens():
    arrays = inputs((4, 4))
    cotangent, xs = layers.cotangent_for(arrays["x"]), np.stack([-arrays["x"], arrays["x"]])

    def step(own):
        each = jax.vmap(lambda x: layers.with_gradients()(own | {"x": x}, cotangent))
        return jax.tree.map(lambda a: a[1], each(xs))

    found = jax.jit(step, compiler_options=QUICK_ON_CPU)(placed(MESH, arrays, tokens(ROWS)))
    layers.assert_matches(found, layers.expected(arrays))


@pytest.mark.long
def test_without_jit():
    arrays = inputs()
    own = placed(MESH, arrays, tokens(ROWS) | experts(ROWS))
    found = layers.with_gradients()(own, layers.cotangent_for(arrays["x"]))
    layers.assert_matches(found, layers.expected(arrays))


def test_a_second_derivative_is_refused():
    own = placed(MESH, inputs(), tokens(ROWS))

    def loss(x):
        return jnp.square(jg.moe(**own | {"x": x})).sum()

    with pytest.raises(TypeError, match="first derivatives in reverse mode only"):
        jax.eval_shape(jax.grad(lambda x: jax.grad(loss)(x).sum()), own["x"])
