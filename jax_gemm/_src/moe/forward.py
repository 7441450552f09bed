"""The forward pass, on one device and with no batch axes.

A *row* is a (token, slot) pair. There are M = T * top_k, sorted by expert.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_gemm._src.core.config import Config, for_gradient
from jax_gemm._src.core.formats import Format, Fp8Block
from jax_gemm._src.core.operands import Groups, Operand, Routing
from jax_gemm._src.epilogue import Program
from jax_gemm._src.epilogue.fusing import fuse
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.moe import fusions
from jax_gemm._src.ops.combine import Combine, RowsAndWeights, row_weights
from jax_gemm._src.ops.gemm import GemmOperands
from jax_gemm._src.ops.grouped import GroupedGemm
from jax_gemm._src.ops.route import route
from jax_gemm._src.ops.rules import bind

# By this name a checkpoint policy can save or offload the pre-activation.
PREACTIVATION = "moe_preactivation"


class MoeOperands(NamedTuple):
    """`moe`'s arrays, and those that its activation captures.

    `w_gate_up` and `gate_up_bias` each hold a joined array, or the gate's and the up half.
    """

    x: Any
    w_gate_up: tuple[Operand, ...]
    w_down: Operand
    gate_up_bias: tuple[Any, ...]
    down_bias: Any
    expert_ids: Any
    router_weights: Any
    captures: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Experts:
    """What is static about a layer's experts.

    Attributes:
        program: the activation, of (gate, up, *captures) or if ungated of (up, *captures). None if
            it cannot be fused.
        gate_up_block, down_block: `Gemm.block` for each of the two GEMMs.
        fp8_gradients: the backward GEMMs are in FP8 too.
        shards: over how many devices the experts that the tokens name lie.
    """

    program: Program | None
    gated: bool
    w_layout: str
    gate_up_block: Fp8Block | None
    down_block: Fp8Block | None
    fp8_gradients: bool
    config: Config
    shards: int = 1

    @property
    def activation(self) -> Program:
        assert self.program is not None
        return self.program

    @property
    def skips_unrouted(self) -> bool:
        """JAX reads every row to differentiate an unfused layer, and to look for NaN."""
        is_debugging = jax.debug_nans.value or jax.debug_infs.value
        return self.program is not None and not is_debugging

    def gemm(self, block: Fp8Block | None, fusion: Fusion) -> GroupedGemm:
        """One of the forward pass."""
        return GroupedGemm(
            w_layout=self.w_layout,
            block=block,
            fp8_gradients=self.fp8_gradients,
            skips_unrouted=self.skips_unrouted,
            expert_shards=self.shards,
            fusion=fusion,
            config=self.config,
        )


class Residuals(NamedTuple):
    """All that the backward pass keeps beside the layer's own arguments."""

    routing: Routing
    preactivation: Any  # [M, 2I] or if ungated [M, I], bias included, in the rows with an expert
    x: Operand  # as the first GEMM read it


def forward(
    experts: Experts, operands: MoeOperands, dtype: np.dtype, *, kept_x: Operand | None = None
) -> tuple[Array, Residuals]:
    """The result. With `kept_x`, which stands in for x, the residuals have the pre-activation."""
    routing = route(operands.expert_ids, operands.w_down.shape[0], for_gradient(experts.config))
    x = kept_x or Operand(operands.x)
    hidden, preactivation = _up(experts, operands, x, routing, keep=kept_x is not None)
    return down(experts, operands, routing, hidden, dtype), Residuals(routing, preactivation, x)


def _up(
    experts: Experts, operands: MoeOperands, x: Operand, routing: Routing, keep: bool
) -> tuple[Operand, Array | None]:
    """The first GEMM, which gathers the tokens and applies the activation."""
    (w, *second), biases = operands.w_gate_up, operands.gate_up_bias
    # Between two FP8 GEMMs, the first quantises for the second. But an up half that starts amid a
    # scale block has so many scales that they leave the kernel no registers for that.
    width = operands.w_down.shape[experts.w_layout.index("k") - 2]
    is_aligned = second or not experts.gated or width % 16 == 0
    quantizes = experts.gate_up_block and is_aligned
    block = experts.down_block[1] if quantizes and experts.down_block else None
    fusion = fusions.activation(
        experts.activation,
        experts.gated,
        operands.x.dtype,
        tuple(bias.dtype for bias in biases),
        block,
        keep,
    )
    gemm = experts.gemm(experts.gate_up_block, fusion)
    groups, inputs = Groups(routing.offsets), (*biases, *operands.captures)
    results = bind(gemm, GemmOperands(x, w, groups, routing, inputs, None, *second))
    preactivation = checkpoint_name(results.pop(), PREACTIVATION) if keep else None
    if block:
        return Operand(results[0], results[1], format=Format("fp8", (1, block))), preactivation
    return Operand(results[0]), preactivation


def down(
    experts: Experts, operands: MoeOperands, routing: Routing, hidden: Operand, out_dtype: np.dtype
) -> Array:
    """The second GEMM, and the combine."""
    dtype, weights, weigh = operands.x.dtype, operands.router_weights, None
    if dtype == jnp.float16:
        # An expert's output may leave float16's range and still, once weighted, lie inside it.
        weights, weigh = None, row_weights(operands.router_weights, routing).__mul__
    accumulator = jax.core.ShapedArray((hidden.shape[0], operands.x.shape[1]), np.float32)
    fused = fuse(accumulator, bias=operands.down_bias, glu=None, epilogue=weigh, out_dtype=dtype)
    gemm, groups = experts.gemm(experts.down_block, fused.fusion), Groups(routing.offsets)
    [y] = bind(gemm, GemmOperands(hidden, operands.w_down, groups, inputs=tuple(fused.inputs)))
    combine = Combine(dtype=out_dtype, config=for_gradient(experts.config))
    return bind(combine, RowsAndWeights(y, weights, routing))[0]
