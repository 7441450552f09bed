"""What the parts of a layer, and `moe` with a pair or with no gate, become on CUDA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies
from programs.buffers import Memory
from programs.deviceless import compile_for_h100
from support.inputs import abstract, abstract_fp8
from support.running import cuda_target, custom_calls, lower_for_cuda, operations, without_compiling

import jax_gemm as jg
from moe import layers
from moe.layers import TOP_K, H, T, from_parts, in_pairs, inputs

ROWS, WIDTH = T * TOP_K, 48
FORWARD = ["route", "grouped", "grouped", "combine"]
ARRAYS = inputs(width=WIDTH, biases=True)
PAIR = in_pairs(ARRAYS, "w_gate_up", "gate_up_bias")
UNGATED = inputs(width=WIDTH, biases=True, gated=False)
LAYERS = {
    "parts": (from_parts, ARRAYS),
    "joined": (jg.moe, ARRAYS),
    "pair": (jg.moe, PAIR),
    "ungated": (functools.partial(jg.moe, activation=jax.nn.gelu), UNGATED),
    "unfusable": (functools.partial(jg.moe, glu=lambda gate, up: gate * up[:, ::-1]), ARRAYS),
}
NAME = "moe_preactivation"


@pytest.fixture(autouse=True)
def _empty_kernels():
    with without_compiling():
        yield


def targets(text):
    return [call.target for call in custom_calls(text)]


def lower_training(layer, arrays):
    return lower_for_cuda(layers.with_gradients(layer), arrays, arrays["x"])


@pytest.mark.parametrize("name", ["parts", "pair", "ungated"])
def test_the_forward_pass_is_four_kernels_and_nothing_else(name):
    layer, arrays = LAYERS[name]
    text = lower_for_cuda(lambda own: layer(**own), arrays)
    assert targets(text) == FORWARD
    assert set(operations(text)) == {"custom_call"}
    first = custom_calls(text)[1]
    assert (first.operands[0], first.results[0]) == (((T, H), "bf16"), ((ROWS, WIDTH), "bf16"))


def test_fp8_quantises_the_tokens_and_not_their_copies():
    arrays = inputs()
    arrays["w_gate_up"] = abstract_fp8(*arrays["w_gate_up"].shape, rows=128)
    text = lower_for_cuda(lambda own: from_parts(**own), arrays)
    assert targets(text) == ["route", "quantize", "grouped_fp8", "grouped", "combine"]
    assert custom_calls(text)[1].operands == [((T, H), "bf16")]


def test_the_parts_scatter_nothing_in_either_mode():
    floats = {name: ARRAYS[name] for name in layers.trainable(ARRAYS)}
    layer = functools.partial(from_parts, expert_ids=ARRAYS["expert_ids"])
    jvp = lower_for_cuda(lambda own: jax.jvp(lambda own: layer(**own), [own], [own]), floats)
    for text in (jvp, lower_training(from_parts, ARRAYS)):
        assert "combine" in targets(text)
        assert not {"scatter", "sort", "dot_general"} & set(operations(text))


def test_training_a_gathered_gemm_copies_no_tokens():
    def loss(x, w, ids):
        return jg.grouped_gemm(x, w, gather=jg.route(ids, len(w)), glu=jg.swiglu).sum()

    operands = (ARRAYS[name] for name in ("x", "w_gate_up", "expert_ids"))
    text = lower_for_cuda(jax.grad(loss, (0, 1)), *operands)
    assert sorted(targets(text)) == ["combine", "grouped", "grouped", "grouped_wgrad", "route"]
    # The only [T * top_k, H] array is x's gradient, on its way to the combine.
    assert [c.target for c in custom_calls(text) if ((ROWS, H), "bf16") in c.operands] == [
        "combine"
    ]
    assert "gather" not in operations(text)


def test_vmap_launches_each_part_once():
    stacked = jax.tree.map(lambda a: np.stack([a, a]), ARRAYS)
    text = lower_for_cuda(jax.vmap(layers.with_gradients(from_parts)), stacked, stacked["x"])
    assert targets(text) == targets(lower_training(from_parts, ARRAYS))
    assert "scatter" not in operations(text)


def test_a_pair_is_never_concatenated():
    arrays = {name: a for name, a in PAIR.items() if name != "down_bias"}
    text = lower_training(jg.moe, arrays)
    assert not {"concatenate", "pad", "scatter"} & set(operations(text))
    assert targets(text).count("grouped") == 4


@pytest.mark.xla_gpu
@pytest.mark.parametrize("training", [False, True])
def test_a_pair_takes_no_more_memory_than_a_joined_weight(training):
    tokens, hidden, width, experts, top_k = 8192, 2048, 768, 128, 8
    x, half = abstract(tokens, hidden), abstract(experts, width, hidden)
    rest = {
        "x": x,
        "w_down": abstract(experts, hidden, width),
        "expert_ids": abstract(tokens, top_k, dtype=jnp.int32),
        "router_weights": abstract(tokens, top_k, dtype=jnp.float32),
    }
    step = layers.with_gradients() if training else lambda arrays, _: jg.moe(**arrays)
    pair, joined = (
        compile_for_h100(step, rest | {"w_gate_up": w}, x)
        for w in ((half, half), abstract(experts, 2 * width, hidden))
    )
    assert pair.temporary_bytes <= joined.temporary_bytes + 2**20
    assert all(array.nbytes < half.size for array in Memory(pair).written_by_xla())
    if not training:
        assert pair.temporary_bytes < 2 * half.size


@pytest.mark.filterwarnings("ignore:.*runs it between:jax_gemm.FallbackWarning")
@pytest.mark.parametrize("name", ["joined", "pair", "ungated", "unfusable"])
def test_saving_the_preactivation_by_name_spares_the_first_gemm(name):
    layer, arrays = LAYERS[name]

    def first_gemms(policy):
        calls = custom_calls(lower_training(jax.checkpoint(layer, policy=policy), arrays))
        weight = (jax.tree.leaves(arrays["w_gate_up"])[0].shape, "bf16")
        return sum(call.operands[:2] == [((T, H), "bf16"), weight] for call in calls)

    assert first_gemms(policies.save_only_these_names(NAME)) == 1
    assert first_gemms(policies.save_only_these_names("another")) == 2


def test_the_preactivation_can_be_offloaded():
    policy = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[NAME],
        offload_src="device",
        offload_dst="pinned_host",
    )
    text = lower_training(jax.checkpoint(jg.moe, policy=policy), PAIR)
    assert targets(text).count("grouped") == 4
    assert any("pinned_host" in s and f"{ROWS}x{2 * WIDTH}xbf16" in s for s in text.splitlines())


def test_an_export_of_the_parts_takes_and_returns_a_routing():
    def function(routing, x, w, ids):
        y = jg.combine(jg.grouped_gemm(x, w, gather=routing), routing)
        return y, jg.route(ids, len(w))

    ids = ARRAYS["expert_ids"]
    operands = (
        jax.eval_shape(lambda: jg.route(ids, layers.E)),
        ARRAYS["x"],
        ARRAYS["w_gate_up"],
        ids,
    )
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_gemm_{name}") for name in FORWARD]
    with cuda_target():
        export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=allowed)
        exported = export(*operands)
    assert targets(exported.mlir_module()) == ["grouped", "combine", "route"]
    assert exported.out_tree == jax.tree.structure((0, operands[0]))
