"""The forward pass of a decoding step: two GEMMs, with no kernel to route, quantise or combine.

Each (token, slot) pair reads its expert by itself, so pairs that share one read it again.
"""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_gemm._src.core.config import forced_choices
from jax_gemm._src.core.operands import Operand
from jax_gemm._src.epilogue.fusing import fuse
from jax_gemm._src.moe import fusions
from jax_gemm._src.moe.forward import Experts, MoeOperands
from jax_gemm._src.ops.gemm import GemmOperands
from jax_gemm._src.ops.rules import bind
from jax_gemm._src.ops.unsorted import UnsortedGemm, as_groups

_MAX_PAIRS = 32
# Reading this much again takes about as long as the launches that are saved.
_MAX_REPEATED_BYTES = 8 * 2**20

_F32 = np.dtype(np.float32)


def pays(experts: Experts, operands: MoeOperands) -> bool:
    """Whether it should be faster than sorting the pairs, and may round otherwise."""
    (tokens, top_k), count = operands.expert_ids.shape, operands.w_down.shape[0]
    weights = [w.values for w in (*operands.w_gate_up, operands.w_down)]
    sizes = [tokens, top_k, *(size for w in weights for size in w.shape)]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return False
    # A tile or a cluster that the user chose is for grouped GEMMs.
    if set(forced_choices(experts.config)) - {"pdl"} or experts.shards > 1:
        return False
    if tokens * top_k > _MAX_PAIRS:
        return False
    repeats = math.comb(tokens, 2) * top_k**2 / count
    return repeats * sum(w.nbytes for w in weights) / count <= _MAX_REPEATED_BYTES


def forward(experts: Experts, operands: MoeOperands, dtype: np.dtype) -> Array:
    x, ids, biases = operands.x, operands.expert_ids, operands.gate_up_bias
    (w, *second), (groups, gather) = operands.w_gate_up, as_groups(ids)
    gemm = functools.partial(UnsortedGemm, w_layout=experts.w_layout, config=experts.config)

    # Between two FP8 GEMMs, the second quantises what the first has not rounded.
    hidden_dtype = _F32 if experts.gate_up_block and experts.down_block else x.dtype
    bias_dtypes = tuple(bias.dtype for bias in biases)
    fusion = fusions.activation(
        experts.activation, experts.gated, hidden_dtype, bias_dtypes, None, False
    )
    up = gemm(block=experts.gate_up_block, fusion=fusion)
    inputs = (*biases, *operands.captures)
    [hidden] = bind(up, GemmOperands(Operand(x), w, groups, gather, inputs, None, *second))

    accumulator = jax.core.ShapedArray((ids.size, x.shape[1]), _F32)
    fused = fuse(accumulator, bias=operands.down_bias, glu=None, epilogue=None, out_dtype=_F32)
    down = gemm(block=experts.down_block, fusion=fused.fusion)
    [y] = bind(down, GemmOperands(Operand(hidden), operands.w_down, groups, None, (*fused.inputs,)))

    # A token's rows are adjacent, so XLA can fuse their sum into whatever reads the result.
    has_expert = (ids >= 0) & (ids < operands.w_down.shape[0])
    terms = y.reshape(*ids.shape, -1) * jnp.where(has_expert, operands.router_weights, 0)[..., None]
    # Term by term, since XLA may reorder a reduction.
    first, *rest = jnp.unstack(terms, axis=1)
    return sum(rest, first).astype(dtype)
