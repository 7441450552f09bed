"""The layer as one primitive.

It binds its GEMMs only once it is lowered or differentiated. By then it has seen every batch axis,
so tokens that share their experts are routed together, and it has been split over the mesh, so
each device routes its own tokens.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core import symbolic
from jax_gemm._src.core.formats import Fp8Block
from jax_gemm._src.core.operands import Operand
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.moe import few_tokens
from jax_gemm._src.moe.backward import differentiable
from jax_gemm._src.moe.forward import Experts, MoeOperands, forward
from jax_gemm._src.moe.reverse_only import reverse_only
from jax_gemm._src.ops import pullback
from jax_gemm._src.ops.fp8 import refuse_quantized_tangents
from jax_gemm._src.ops.gemm import GemmOperands
from jax_gemm._src.ops.linear import jvp_where_nonzero
from jax_gemm._src.ops.operation import Operation, Output, Shard, has_leaves
from jax_gemm._src.ops.partition import partitioned
from jax_gemm._src.ops.shared_weights import with_batch_axes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Moe(Operation[MoeOperands]):
    """x `[*batch, T, H]` through its experts, to a result of `dtype`."""

    name = "moe"
    result_axes = "th"
    is_composite = True
    weights = ("w_gate_up", "w_down")
    main_operands = 3

    experts: Experts
    dtype: np.dtype

    def operand_axes(self, operands: MoeOperands) -> tuple[Any, ...]:
        # i is the width. A shard of a joined 2I would pair gates with gates.
        w, bias = (
            "." if self._is_joined(own) else "i"
            for own in (operands.w_gate_up, operands.gate_up_bias)
        )
        step = 1 if self.experts.w_layout == "nk" else -1
        gate_up = tuple(half.axes("e" + f"{w}."[::step]) for half in operands.w_gate_up)
        down = operands.w_down.axes("e" + ".i"[::step])
        return "th", gate_up, down, f"e{bias}", "e.", "t.", "t.", ".i"

    def _is_joined(self, parts: tuple[Any, ...]) -> bool:
        return self.experts.gated and len(parts) == 1

    def outputs(self, operands: MoeOperands) -> list[Output]:
        return [Output(operands.x.shape[-2:], self.dtype)]

    def lower(self, operands: MoeOperands, backend: Backend) -> list[Array]:
        def layer(own: MoeOperands, dtype: np.dtype) -> Array:
            if few_tokens.pays(self.experts, own):
                return few_tokens.forward(self.experts, own, dtype)
            return forward(self.experts, own, dtype)[0]

        return self.apply(operands, layer)

    def apply(self, operands: MoeOperands, layer: Callable[..., Array]) -> list[Array]:
        """One device's result, from a `layer(operands, dtype)` that knows no batch axes.

        An axis along which only tokens vary joins T. The others are mapped.
        """
        stored, operands = _with_tokens(operands, None, None, None), with_batch_axes(self, operands)
        batch, (tokens, hidden) = self.batch_shape(operands), operands.x.shape[-2:]
        symbolic.require_static("an axis that moe is mapped over", "the batch", batch, slice(None))
        parameters, rank = _with_tokens(operands, None, None, None), len(batch)
        leaves = jax.tree.leaves(parameters)
        joined = [i for i in range(rank) if all(a.shape[i] == 1 for a in leaves)]
        mapped = [i for i in range(rank) if i not in joined]
        front = range(len(mapped))
        outer, inner = [batch[i] for i in mapped], [*(batch[i] for i in joined), tokens]

        def join_tokens(a: Array) -> Array:
            whole = jnp.moveaxis(jnp.broadcast_to(a, batch + a.shape[-2:]), mapped, front)
            return whole.reshape(*outer, math.prod(inner), a.shape[-1])

        def without_shared_axes(a: Array, own: Array) -> Array:
            return own.reshape(*(n for n in a.shape[:rank] if n != 1), *a.shape[rank:])

        function: Callable[..., Array] = functools.partial(layer, dtype=self.dtype)
        for axis in reversed(mapped):
            axes = jax.tree.map(lambda a, i=axis: None if a.shape[i] == 1 else 0, parameters)
            function = jax.vmap(function, [_with_tokens(axes, 0, 0, 0)])
        per_token = map(join_tokens, (operands.x, operands.expert_ids, operands.router_weights))
        unshared = jax.tree.map(without_shared_axes, parameters, stored)
        y = function(_with_tokens(unshared, *per_token))
        return [jnp.moveaxis(y.reshape(*outer, *inner, hidden), front, mapped)]

    def unrounded(self) -> Self:
        return self.but(dtype=np.dtype(np.float32))

    def can_shard(self, operands: MoeOperands, letter: str, shards: int) -> bool:
        if letter == "i":
            return self._width_refusal(operands, shards) is None
        return letter != "h"

    def _width_refusal(self, operands: MoeOperands, shards: int) -> str | None:
        """What it would take to split the width so, if that cannot be done as things are."""
        experts = self.experts
        if experts.program is None:
            return "use an activation that can fuse, since any other may read whole rows"
        if self._is_joined(operands.w_gate_up):
            return "pass w_gate_up as a pair (w_gate, w_up)"

        def can_split(w: Operand, block: Fp8Block | None, letter: str) -> bool:
            gemm = experts.gemm(block, Fusion.identity(self.dtype))
            return gemm.can_shard(GemmOperands(Operand(operands.x), w), letter, shards)

        is_even = can_split(operands.w_gate_up[0], experts.gate_up_block, "n")
        if not (is_even and can_split(operands.w_down, experts.down_block, "k")):
            return "give each device an equal part, in whole scale blocks of both GEMMs"
        return None

    def can_move(self, label: str | int) -> bool:
        return label == "t" or isinstance(label, int)

    def sharding_advice(self, operands: MoeOperands, devices: int) -> str:
        if refusal := self._width_refusal(operands, devices):
            return f"Shard the tokens or the experts instead. To shard the width, {refusal}"
        return "Shard the tokens, the experts or the width instead, alike in all weights"

    def on_shard(
        self, operands: MoeOperands, shards: Mapping[str, Shard]
    ) -> tuple[Self, MoeOperands]:
        own = self
        if experts := shards.get("e"):
            # Other devices' experts fall out of range, and add zero.
            operands = operands._replace(expert_ids=operands.expert_ids - experts.start)
            count = self.experts.shards * experts.whole // max(experts.size, 1)
            own = self.but(experts=dataclasses.replace(self.experts, shards=max(count, 1)))
        if (width := shards.get("i")) and operands.down_bias is not None:
            # The shards' results are summed, so only one of them may add the bias.
            bias = jnp.where(width.start == 0, operands.down_bias, 0)
            operands = operands._replace(down_bias=bias)
        if width and self._is_joined(operands.gate_up_bias):
            cut = functools.partial(lax.dynamic_slice_in_dim, slice_size=width.size, axis=-1)
            halves = jnp.split(operands.gate_up_bias[0], 2, axis=-1)
            operands = operands._replace(gate_up_bias=tuple(cut(a, width.start) for a in halves))
        return own, operands

    def jvp(self, operands: MoeOperands, tangents: MoeOperands) -> tuple[list[Array], list[Any]]:
        refuse_quantized_tangents("moe", operands, tangents)
        wanted = frozenset(name for name, own in tangents._asdict().items() if has_leaves(own))
        whole = functools.partial(self.differentiable, wanted)
        if pullback.must_wait(operands):
            whole = functools.partial(pullback.deferred, self, tangents)
        return jvp_where_nonzero(whole, operands, jax.tree.map(reverse_only, tangents))

    def differentiable(self, wanted: frozenset[str], operands: MoeOperands) -> list[Array]:
        def on_device(own: Self, local: MoeOperands) -> list[Array]:
            return own.apply(local, functools.partial(differentiable, own.experts, wanted))

        return partitioned(on_device, self, operands, for_vjp=True)


def _with_tokens(operands: MoeOperands, x: Any, ids: Any, weights: Any) -> MoeOperands:
    """With the three operands that have a row for each token replaced."""
    return operands._replace(x=x, expert_ids=ids, router_weights=weights)
