"""A small Flax NNX language model with MoE layers, trained beside a twin in stock JAX.

`python examples/moe_language_model.py` runs it, given flax and optax. `moe_fp8_training.py` trains
a larger one on real text, in FP8.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

import jax_gemm as jg

VOCABULARY, HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 64, 64, 8, 2
BATCH, LENGTH = 8, 16

Experts = Callable[[Array, Array, Array, Array, Array], Array]


def stock_moe(x: Array, w_gate_up: Array, w_down: Array, ids: Array, weights: Array) -> Array:
    """What `jg.moe` computes, by running every expert on every token."""
    x, w_gate_up, w_down = (a.astype(jnp.float32) for a in (x, w_gate_up, w_down))
    gate, up = jnp.split(jnp.einsum("...h,eih->...ei", x, w_gate_up), 2, axis=-1)
    y = jnp.einsum("...ei,ehi->...eh", jax.nn.silu(gate) * up, w_down)
    return jnp.einsum("...k,...ke,...eh->...h", weights, jax.nn.one_hot(ids, EXPERTS), y)


class Block(nnx.Module):
    """Causal attention, then experts. Parameters are float32, and the experts run in bfloat16."""

    def __init__(self, experts: Experts, hidden: int, width: int, rngs: nnx.Rngs) -> None:
        initial = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2, batch_axis=0)
        self.experts = experts
        self.attention_norm = nnx.RMSNorm(hidden, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, hidden, decode=False, rngs=rngs)
        self.experts_norm = nnx.RMSNorm(hidden, rngs=rngs)
        self.router = nnx.Linear(hidden, EXPERTS, use_bias=False, rngs=rngs)
        self.w_gate_up = nnx.Param(initial(rngs.params(), (EXPERTS, 2 * width, hidden)))
        self.w_down = nnx.Param(initial(rngs.params(), (EXPERTS, hidden, width)))

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        normed = self.experts_norm(x)
        weights, ids = lax.top_k(jax.nn.softmax(self.router(normed)), TOP_K)
        operands = normed, self.w_gate_up[...], self.w_down[...]
        return x + self.experts(*(a.astype(jnp.bfloat16) for a in operands), ids, weights)


class Model(nnx.Module):
    def __init__(self, experts: Experts, depth: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, HIDDEN, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(experts, HIDDEN, WIDTH, rngs) for _ in range(depth)))
        self.norm = nnx.RMSNorm(HIDDEN, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        return self.embed.attend(self.norm(self.blocks(self.embed(tokens))))


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, text: Array) -> Array:
    def loss_of(model: Model) -> Array:
        logits = model(text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(experts: Experts, depth: int, steps: int) -> np.ndarray:
    """The loss at each step, on text in which each token is 1, 2 or 3 more than the last."""
    model = Model(experts, depth, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    starts = rng.integers(0, VOCABULARY, (steps, BATCH, 1))
    texts = (starts + rng.integers(1, 4, (steps, BATCH, LENGTH + 1)).cumsum(-1)) % VOCABULARY
    return np.array([train_step(model, optimizer, text) for text in texts])


def main(depth: int = 2, steps: int = 200) -> tuple[np.ndarray, np.ndarray]:
    ours, twin = train(jg.moe, depth, steps), train(stock_moe, depth, steps)
    for step in range(0, steps, 20):
        print(f"step {step:3}: loss {ours[step]:.3f}, and {twin[step]:.3f} in stock JAX")
    return ours, twin


if __name__ == "__main__":
    main()
