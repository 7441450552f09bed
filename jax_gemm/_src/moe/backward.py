"""The backward pass, on one device and with no batch axes."""

from __future__ import annotations

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gemm._src.core.config import for_gradient
from jax_gemm._src.core.formats import TRAINING_BLOCK, Fp8Block, activation_block
from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.moe import fusions
from jax_gemm._src.moe.forward import Experts, MoeOperands, Residuals, forward
from jax_gemm._src.ops import straight_through
from jax_gemm._src.ops.batched import BatchedGemm
from jax_gemm._src.ops.combine import Combine, RowsAndWeights, has_expert, row_weights
from jax_gemm._src.ops.expert_rows import ByGroup, ExpertSums
from jax_gemm._src.ops.fp8 import is_worth_transposing
from jax_gemm._src.ops.gemm import GemmOperands, fp8_gradient
from jax_gemm._src.ops.grouped import GroupedGemm, GroupedWgrad, WgradOperands
from jax_gemm._src.ops.operation import summed_like, vary_alike
from jax_gemm._src.ops.ordering import computed_together
from jax_gemm._src.ops.row_blocks import can_share_cotangent
from jax_gemm._src.ops.rules import bind


def differentiable(
    experts: Experts, wanted: frozenset[str], operands: MoeOperands, dtype: np.dtype
) -> Array:
    """The layer, with a backward pass that computes the gradients of `wanted` and no others."""

    types = jax.tree.map(jax.typeof, operands)

    def with_residuals(operands: MoeOperands) -> tuple[Array, tuple[MoeOperands, Residuals]]:
        x = Operand(operands.x)
        if experts.fp8_gradients:
            x, operands = _quantized_once(experts, operands)
        y, residuals = forward(experts, operands, dtype, kept_x=x)
        return y, (operands, residuals)

    def backward(kept: tuple[MoeOperands, Residuals], cotangent: Array) -> tuple[MoeOperands]:
        # Under shard_map the operands are kept as given, since a scan would stack a varying copy.
        leaves, tree = jax.tree.flatten((kept[0], kept[1].x))
        operands, x = jax.tree.unflatten(tree, vary_alike(leaves))
        residuals = kept[1]._replace(x=x)
        found = _Backward(experts, operands, residuals, cotangent).gradients(wanted, types)
        found = {name: summed_like(own, getattr(types, name)) for name, own in found.items()}
        return (MoeOperands._make(map(found.get, MoeOperands._fields)),)

    layer = jax.custom_vjp(lambda operands: forward(experts, operands, dtype)[0])
    layer.defvjp(with_residuals, backward)
    return layer(operands)


def _quantized_once(experts: Experts, operands: MoeOperands) -> tuple[Operand, MoeOperands]:
    """x and the weights in FP8, for both passes. Of the 16-bit x, only the type stays."""
    kept = functools.partial(straight_through.kept, config=experts.config, fp8_gradients=True)
    rows = operands.expert_ids.size // experts.shards

    def weight(w: Operand) -> Operand:
        return kept(w, TRAINING_BLOCK, transposes=is_worth_transposing(w, rows))

    assert experts.gate_up_block
    return kept(Operand(operands.x), activation_block(experts.gate_up_block)), operands._replace(
        x=operands.x[:0],
        w_gate_up=tuple(map(weight, operands.w_gate_up)),
        w_down=weight(operands.w_down),
    )


class _Backward:
    """One backward pass. Rows with no expert may hold anything, NaN too: no sum reads them."""

    def __init__(
        self, experts: Experts, operands: MoeOperands, residuals: Residuals, cotangent: Array
    ) -> None:
        self.experts, self.operands = experts, operands
        self.cotangent = cotangent.astype(operands.x.dtype)
        self.routing, self.preactivation, self.x = residuals
        self.groups = Groups(self.routing.offsets)
        self.config = for_gradient(experts.config)
        self.row_weights = row_weights(operands.router_weights, self.routing)

    def gradients(self, wanted: frozenset[str], types: MoeOperands) -> dict[str, Any]:
        """`types` are those of the layer's arguments, whose weights may be kept quantised."""
        operands, is_nk = self.operands, self.experts.w_layout == "nk"
        # The pre-activation's cotangent comes in the parts that w_gate_up does.
        parts = ["d_gate", "d_up"] if len(operands.w_gate_up) == 2 else ["d_preactivation"]
        readers = {part: {"x", "w_gate_up", "gate_up_bias"} for part in parts} | {
            "weighted_hidden": {"w_down"},
            "d_weight": {"router_weights"},
            "d_hidden": {"captures"},
        }
        shares_cotangent = self._can_share(self.experts.down_block) and "w_down" in wanted
        names = tuple(row for row in readers if wanted & readers[row])
        rows = self._through_activation(names, shares_cotangent)
        d_preactivation = [rows[part] for part in parts if part in rows]
        shares_parts = self._can_share(self.experts.gate_up_block) and {"x", "w_gate_up"} <= wanted

        found: dict[str, Any] = {}
        wgrad = functools.partial(self._wgrad, in_fp8=self.experts.fp8_gradients)
        if "w_down" in wanted:
            hidden, shared = rows["weighted_hidden"], "by_token" if shares_cotangent else None
            dw = wgrad(
                hidden, Operand(self.cotangent), types.w_down.dtype, not is_nk, shared=shared
            )
            found["w_down"] = Operand(dw)
        if "w_gate_up" in wanted:
            dtype, shared = types.w_gate_up[0].dtype, "by_row" if shares_parts else None
            dws = (wgrad(part, self.x, dtype, is_nk, shared=shared) for part in d_preactivation)
            found["w_gate_up"] = tuple(map(Operand, dws))
        if "gate_up_bias" in wanted:
            found["gate_up_bias"] = self._gate_up_bias_gradient(d_preactivation)
        if "down_bias" in wanted:
            found["down_bias"] = self._down_bias_gradient()
        if "router_weights" in wanted:
            found["router_weights"] = self._router_gradient(rows["d_weight"])
        if "captures" in wanted:
            found["captures"] = fusions.capture_gradients(
                self.experts.activation,
                operands.captures,
                self.preactivation,
                rows["d_hidden"],
                has_expert(self.routing),
            )
        if "x" in wanted:
            # x's rows are the largest temporary. Made last, they reuse the others' memory.
            if not shares_parts:
                d_preactivation, found = computed_together((d_preactivation, found))
            found["x"] = self._dgrad(d_preactivation, shares_parts)
        return found

    def _can_share(self, block: Fp8Block | None) -> bool:
        """Whether one pass can quantise a cotangent for the dgrad and the wgrad of that GEMM."""
        return self.experts.fp8_gradients and can_share_cotangent(block)

    def _through_activation(self, names: tuple[str, ...], shares_x: bool) -> dict[str, Array]:
        """These results of `fusions.derivative`, from the dgrad of the second GEMM."""
        if not names:
            return {}
        experts, dtype = self.experts, self.operands.x.dtype
        fusion = fusions.derivative(experts.activation, experts.gated, dtype, names)
        gemm = self._dgrad_gemm(experts.down_block, fusion, shares_x)
        inputs = (self.preactivation, self.row_weights, *self.operands.captures)
        x, w = Operand(self.cotangent), self.operands.w_down
        operands = GemmOperands(x, w, self.groups, self.routing, inputs)
        return dict(zip(names, bind(gemm, operands), strict=True))

    def _wgrad(
        self,
        by_row: Array,
        by_token: Operand,
        dtype: np.dtype,
        h_is_last: bool,
        *,
        in_fp8: bool = False,
        shared: str | None = None,
    ) -> Array:
        """Each expert's sum over its rows `[M, C]`, of each times its token's `[T, H]`."""
        side: dict[str, Literal["a", "b"]] = (
            {"by_row": "a", "by_token": "b"} if h_is_last else {"by_token": "a", "by_row": "b"}
        )
        wgrad = GroupedWgrad(
            experts=self.groups.count,
            dtype=dtype,
            gathered=side["by_token"],
            in_fp8=in_fp8,
            shared=side[shared] if shared else None,
            expert_shards=self.experts.shards,
            config=self.config,
        )
        factors = {side["by_row"]: Operand(by_row), side["by_token"]: by_token}
        return bind(wgrad, WgradOperands(factors["a"], factors["b"], self.groups, self.routing))[0]

    def _dgrad(self, d_preactivation: list[Array], shares_x: bool) -> Array:
        dtype = self.operands.x.dtype
        gemm = self._dgrad_gemm(self.experts.gate_up_block, Fusion.identity(dtype), shares_x)
        terms = list(zip(map(Operand, d_preactivation), self.operands.w_gate_up, strict=True))
        if gemm.block and len(terms) == 2:
            # Only the 16-bit kernels add two GEMMs in one accumulator.
            [first], [second] = (bind(gemm.bare(), GemmOperands(*t, self.groups)) for t in terms)
            by_row = (first + second).astype(dtype)
        else:
            (x, w), (x2, w2) = terms[0], terms[1] if terms[1:] else (None, None)
            [by_row] = bind(gemm, GemmOperands(x, w, self.groups, x2=x2, w2=w2))
        combine = Combine(dtype=dtype, config=self.config)
        return bind(combine, RowsAndWeights(by_row, None, self.routing))[0]

    def _gate_up_bias_gradient(self, d_preactivation: list[Array]) -> tuple[Array, ...]:
        biases = self.operands.gate_up_bias
        sums = ExpertSums(experts=self.groups.count, dtype=biases[0].dtype, config=self.config)
        parts = [bind(sums, ByGroup(part, self.groups))[0] for part in d_preactivation]
        if len(parts) != len(biases):
            parts = jnp.split(jnp.concatenate(parts, 1), len(biases), axis=1)
        return tuple(parts)

    def _down_bias_gradient(self) -> Array:
        """Each expert's sum of cotangent times router weight, the weight taken digit by digit."""
        digits, base = _digits(self.row_weights, self.cotangent.dtype)
        sums = self._wgrad(digits, Operand(self.cotangent), np.dtype(np.float32), True)
        places = np.float32(base) ** -np.arange(digits.shape[1], dtype=np.float32)
        return (sums * places[None, :, None]).sum(1).astype(self.operands.down_bias.dtype)

    def _router_gradient(self, by_row: Array) -> Array:
        gradient = pick(by_row[:, 0], self.routing.rows)
        if (bias := self.operands.down_bias) is None:
            return gradient
        dtype, exponents = self.cotangent.dtype, jnp.zeros(len(bias), jnp.int32)
        if dtype == jnp.float16 != bias.dtype:
            # A power of two brings each expert's bias into float16's range.
            exponents = jnp.frexp(jnp.abs(bias).max(1, initial=0).astype(jnp.float32))[1]
            bias = jnp.ldexp(bias.astype(jnp.float32), -exponents[:, None])
        gemm = BatchedGemm(fusion=Fusion.identity(np.float32), config=self.config)
        [by_expert] = bind(gemm, GemmOperands(Operand(self.cotangent), Operand(bias.astype(dtype))))
        by_expert *= jnp.ldexp(jnp.float32(1), exponents)
        return gradient + jax.vmap(pick)(by_expert, self.operands.expert_ids)

    def _dgrad_gemm(self, block: Fp8Block | None, fusion: Fusion, shares_x: bool) -> GroupedGemm:
        """For the forward GEMM that has this `block`."""
        in_fp8 = fp8_gradient(block if self.experts.fp8_gradients else None)
        w_layout = self.experts.w_layout[::-1]
        return GroupedGemm(
            w_layout=w_layout,
            shares_x=shares_x,
            skips_unrouted=self.experts.skips_unrouted,
            expert_shards=self.experts.shards,
            fusion=fusion,
            config=self.config,
            **in_fp8,
        )


def _digits(a: Array, dtype: np.dtype) -> tuple[Array, float]:
    """Float32 `[M, 1]` as columns of `dtype` and a base: `a` is exactly `Σ column_i / base**i`."""
    info = jnp.finfo(dtype)
    bits, digits = info.nmant + 1, []
    for _ in range(0, 24, bits):
        # XLA would remove a cast to 16 bits and back.
        digit = lax.reduce_precision(a, exponent_bits=info.nexp, mantissa_bits=info.nmant)
        digits.append(digit.astype(dtype))
        a = (a - digit) * 2.0**bits
    return jnp.concatenate(digits, axis=1), 2.0**bits
