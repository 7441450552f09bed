"""Inputs for `moe`, and its value and gradients from a loop over experts in float64 NumPy."""

import functools

import jax
import numpy as np
from ml_dtypes import bfloat16
from support import reference
from support.inputs import normal, with_nan
from support.reference import f64
from support.running import compile_for, run

import jax_gemm as jg

# The relative error in norm of a whole layer, in value and in every gradient.
FROM_16_BIT, FROM_FP8 = 1e-2, 6e-2
T, H, I, E, TOP_K = 70, 256, 128, 5, 3  # noqa: E741
PER_TOKEN = ("x", "expert_ids", "router_weights")
WEIGHTS = ("w_gate_up", "w_down")
BIASES = ("gate_up_bias", "down_bias")


def inputs(tokens=(T,), hidden=H, width=I, experts=E, top_k=TOP_K, *, dtype=bfloat16, **options):
    """`moe`'s arrays by name. Ids repeat within a token. Options: seed, biases, gated."""
    seed, columns = options.get("seed", 0), width * (1 + options.get("gated", True))
    rng = np.random.default_rng(seed)
    shapes = {"w_gate_up": (experts, columns, hidden), "w_down": (experts, hidden, width)}
    arrays = {
        "x": normal((*tokens, hidden), dtype, seed=seed),
        "expert_ids": rng.integers(0, max(experts, 1), (*tokens, top_k), np.int32),
        "router_weights": rng.uniform(0.05, 1, (*tokens, top_k)).astype(np.float32),
    }
    for index, (name, shape) in enumerate(shapes.items()):
        arrays[name] = normal(shape, dtype, seed=2 * seed + index, scale=max(shape[2], 1) ** -0.5)
        if options.get("biases"):
            arrays[BIASES[index]] = normal(shape[:2], dtype, seed=2 * seed + index, scale=0.5)
    return arrays


def in_fp8(arrays, **blocks):
    """`arrays`, with the named weights quantised."""
    return arrays | {
        name: jax.tree.map(lambda w, b=b: jax.device_get(jg.quantize(w, b)), arrays[name])
        for name, b in blocks.items()
    }


def in_pairs(arrays, *names):
    """`arrays`, with each of the named ones as a pair (gate, up)."""
    return arrays | {name: tuple(np.split(arrays[name], 2, axis=1)) for name in names}


def from_parts(x, w_gate_up, w_down, expert_ids, router_weights, **options):
    """The layer as a user builds it from `route`, two grouped GEMMs and `combine`."""
    biases = [options.pop(name, None) for name in BIASES]
    first, second = (
        jg.grouped_fp8_gemm if isinstance(w, jg.BlockScaled) else jg.grouped_gemm
        for w in (w_gate_up, w_down)
    )
    routing = jg.route(expert_ids, len(jax.tree.leaves(w_down)[0]))
    hidden = first(x, w_gate_up, gather=routing, bias=biases[0], glu=jg.swiglu, **options)
    y = second(hidden, w_down, routing.offsets, bias=biases[1], **options)
    return jg.combine(y, routing, router_weights)


def cotangent_for(x):
    return normal(x.shape, x.dtype, seed=99)


def swiglu(gate, up):
    """The value, and its derivatives in the gate and in up."""
    sigmoid = 1 / (1 + np.exp(-gate))
    return gate * sigmoid * up, sigmoid * (1 + gate * (1 - sigmoid)) * up, gate * sigmoid


def _joined(a):
    return np.concatenate([f64(half) for half in a], 1) if isinstance(a, tuple) else f64(a)


def expected(arrays, glu=swiglu, cotangent=None, activation=None):
    """The result under "value", and each floating array's gradient under its name."""
    function, parts = (activation, 1) if activation else (glu, 2)
    cotangent = f64(cotangent_for(arrays["x"]) if cotangent is None else cotangent)
    ids = np.asarray(arrays["expert_ids"])
    a = {name: _joined(array) for name, array in arrays.items() if name != "expert_ids"}
    for weight, bias in zip(WEIGHTS, BIASES, strict=True):
        a.setdefault(bias, np.zeros(a[weight].shape[:2]))
    found = {name: np.zeros_like(array) for name, array in a.items()}
    found["value"] = np.zeros_like(a["x"])

    for expert, (w_gate_up, w_down) in enumerate(zip(a["w_gate_up"], a["w_down"], strict=True)):
        pairs = np.nonzero(ids == expert)
        if not len(pairs[-1]):
            continue
        tokens, weights = pairs[:-1], a["router_weights"][pairs][:, None]
        x, d_value = (
            np.broadcast_to(b[tokens], (len(weights), len(w_down))) for b in (a["x"], cotangent)
        )
        preactivation = x @ w_gate_up.T + a["gate_up_bias"][expert]
        hidden, *slopes = function(*np.split(preactivation, parts, 1))
        y = hidden @ w_down.T + a["down_bias"][expert]
        d_y = d_value * weights
        d_pre = np.tile(d_y @ w_down, parts) * np.concatenate(slopes, 1)
        np.add.at(found["value"][None], (0 * pairs[-1], *tokens), weights * y)
        np.add.at(found["x"][None], (0 * pairs[-1], *tokens), d_pre @ w_gate_up)
        found["router_weights"][pairs] = (d_value * y).sum(1)
        found["w_gate_up"][expert], found["gate_up_bias"][expert] = d_pre.T @ x, d_pre.sum(0)
        found["w_down"][expert], found["down_bias"][expert] = d_y.T @ hidden, d_y.sum(0)
    return in_pairs(found, *(name for name in arrays if isinstance(arrays[name], tuple)))


def trainable(arrays):
    return [
        name
        for name, a in arrays.items()
        if name != "expert_ids"
        and not isinstance(a[0] if isinstance(a, tuple) else a, jg.BlockScaled | jg.PackedWeight)
    ]


def with_gradients(layer=jg.moe, wanted=None, **keywords):
    """`(arrays, cotangent) ->` the value and the gradients, named as in `expected`."""

    def both(arrays, cotangent):
        primals = {name: arrays[name] for name in wanted or trainable(arrays)}
        y, pullback = jax.vjp(lambda primals: layer(**arrays | primals, **keywords), primals)
        return {"value": y, **pullback(cotangent)[0]}

    return both


def train(arrays, layer=jg.moe, *, kernels=True, **keywords):
    both = with_gradients(layer, **keywords)
    return run(both, arrays, cotangent_for(arrays["x"]), kernels=kernels)


def assert_matches(found, wanted, bound=FROM_16_BIT):
    for name, actual in found.items():
        try:
            jax.tree.map(
                lambda a, b: reference.assert_close(np.asarray(a), b, bound), actual, wanted[name]
            )
        except AssertionError as error:
            error.add_note(f"in {name}")
            raise


def check(arrays, layer=jg.moe, bound=FROM_16_BIT, **keywords):
    """Holds the value and the gradients to the loop's, and returns them."""
    found = train(arrays, layer, **keywords)
    assert_matches(found, expected(arrays), bound)
    for name, actual in found.items():
        own = arrays["x" if name == "value" else name]
        assert jax.tree.map(np.result_type, actual) == jax.tree.map(np.result_type, own)
    return found


# From random ids below E, those of each kind of routing.
_INT32 = np.iinfo(np.int32)
ROUTINGS = {
    "random": lambda ids: ids,
    "one expert": lambda ids: np.full_like(ids, 3),
    "repeated in a token": lambda ids: np.repeat(ids[:, :1], ids.shape[1], 1),
    "some invalid": lambda ids: np.int32([0, -1, _INT32.max, E - 1, E])[ids],
    "all invalid": lambda ids: np.int32([-1, E, _INT32.min, _INT32.max, -E])[ids],
}


def check_every_routing(arrays, layer=jg.moe, bound=FROM_16_BIT, *, kernels, **references):
    """One compiled training step on each kind of routing, with NaN in what it leaves out."""
    cotangent = cotangent_for(arrays["x"])
    step = compile_for(with_gradients(layer), arrays, cotangent, kernels=kernels)
    for routing in ROUTINGS.values():
        own = arrays | {"expert_ids": routing(arrays["expert_ids"])}
        poisoned = with_nan_where_unrouted(own)
        found = step(poisoned, cotangent)
        assert_matches(found, expected(own, **references), bound)
        jax.tree.map(reference.assert_same_bits, step(poisoned, cotangent), found)
    for name, actual in found.items():
        own = arrays["x" if name == "value" else name]
        assert jax.tree.map(np.result_type, actual) == jax.tree.map(np.result_type, own)


def with_nan_where_unrouted(arrays, skipped=()):
    ids = arrays["expert_ids"]
    invalid, unused = (ids < 0) | (ids >= E), ~np.isin(np.arange(E), ids)
    where = {"x": invalid.all(1), "router_weights": invalid}
    where |= {name: unused for name in WEIGHTS + BIASES if name in arrays.keys() - skipped}
    return arrays | {
        name: jax.tree.map(functools.partial(with_nan, index=index), arrays[name])
        for name, index in where.items()
    }
