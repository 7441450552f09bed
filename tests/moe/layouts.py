"""Specs that shard `moe`'s arrays by name, and a check of a training step that is sharded so."""

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.meshes import cpu_mesh, placed
from support.running import QUICK_ON_CPU, custom_calls, lower_for_cuda, without_compiling

import jax_gemm as jg
from moe import layers
from moe.layers import BIASES, PER_TOKEN, WEIGHTS

ROWS, MODEL = "rows", "model"
BOTH = (ROWS, MODEL)
H, WIDTH, EXPERTS, TOP_K = 32, 48, 8, 3
# Tokens that are fewer bytes than the weights, and tokens that are more.
FEW, MANY = 16, 1024


def tokens(*axes):
    return dict.fromkeys(PER_TOKEN, P(*axes))


def experts(axis):
    return dict.fromkeys(WEIGHTS + BIASES, P(axis))


def width(axis, experts=None):
    specs = dict.fromkeys(("w_gate_up", "gate_up_bias"), P(experts, axis))
    return specs | {"w_down": P(experts, None, axis), "down_bias": P(experts)}


def weights_along_h(axis):
    return {"w_gate_up": P(None, None, axis), "w_down": P(None, axis)}


# The specs, the shape of the tokens, and one device's tokens, experts and width.
LAYOUTS = {
    "data parallel": (tokens(BOTH), (FEW,), (2, 8, 48)),
    "FSDP": (tokens(BOTH) | weights_along_h(BOTH), (FEW,), (2, 8, 48)),
    "experts": (experts(BOTH), (FEW,), (16, 1, 48)),
    "width": (width(MODEL), (FEW,), (16, 8, 24)),
    "width of w_down alone": ({"w_down": P(None, None, MODEL)}, (FEW,), (16, 8, 24)),
    "experts and width": (width(MODEL, ROWS), (FEW,), (16, 2, 24)),
    "tokens beside width": (tokens(ROWS) | width(MODEL), (FEW,), (4, 8, 24)),
    "tokens to experts": (tokens(BOTH) | experts(BOTH), (FEW,), (16, 1, 48)),
    "experts to tokens": (tokens(BOTH) | experts(BOTH), (MANY,), (128, 8, 48)),
    "tokens to width": (tokens(BOTH) | width(MODEL), (FEW,), (4, 8, 24)),
    "width to tokens": (tokens(BOTH) | width(MODEL), (4 * MANY,), (512, 8, 48)),
    "tokens over their major axis": (tokens(BOTH) | experts(ROWS), (FEW,), (8, 2, 48)),
    "two axes of tokens": (tokens(ROWS, MODEL) | width(MODEL, ROWS), (4, 4), (16, 2, 24)),
    "a part of the experts' axes": (tokens(ROWS) | experts(BOTH), (MANY,), (256, 4, 48)),
}


def inputs(shape=(FEW,), pairs=("w_gate_up", "gate_up_bias"), size=WIDTH, hidden=H, **options):
    arrays = layers.inputs(shape, hidden, size, EXPERTS, TOP_K, biases=True, **options)
    return layers.in_pairs(arrays, *pairs)


def trained(arrays, specs, layer=jg.moe, mesh=None, routings=(lambda ids: ids,), **keywords):
    """For each routing, its arrays and what a training step finds. Gradients lie as arrays do."""
    step = jax.jit(layers.with_gradients(layer, **keywords), compiler_options=QUICK_ON_CPU)
    with jax.set_mesh(mesh := mesh or cpu_mesh()):
        cotangent = placed(mesh, {"x": layers.cotangent_for(arrays["x"])}, specs)["x"]
        owns = [arrays | {"expert_ids": routing(arrays["expert_ids"])} for routing in routings]
        results = [step(placed(mesh, own, specs), cotangent) for own in owns]
    for name, found in results[0].items() if not mesh.auto_axes else ():
        wanted = NamedSharding(mesh, specs.get("x" if name == "value" else name, P()))
        assert all(a.sharding.is_equivalent_to(wanted, a.ndim) for a in jax.tree.leaves(found))
    return zip(owns, results, strict=True)


def check(arrays, specs, layer=jg.moe, mesh=None, bound=layers.FROM_16_BIT, twin=None, **keywords):
    """With random ids, with all tokens on the last device's expert, and with ids out of range."""
    routings = (
        lambda ids: ids,
        lambda ids: np.full_like(ids, EXPERTS - 1),
        lambda ids: 2 * ids - 3,
    )
    for own, found in trained(arrays, specs, layer, mesh, routings, **keywords):
        layers.assert_matches(found, layers.expected(own, **twin or {}), bound)


def lowered(arrays, specs, mesh=None, **keywords):
    with jax.set_mesh(mesh := mesh or cpu_mesh()), without_compiling():
        return lower_for_cuda(lambda own: jg.moe(**own, **keywords), placed(mesh, arrays, specs))


def local_sizes(arrays, specs, mesh=None, **keywords):
    """The tokens, experts and width that each device's kernels get."""
    calls = custom_calls(lowered(arrays, specs, mesh, **keywords))
    down = [call for call in calls if call.target in ("grouped", "grouped_fp8", "unsorted")][-1]
    count, _, size = down.operands[1][0]
    return down.results[0][0][0] // TOP_K, count, size
