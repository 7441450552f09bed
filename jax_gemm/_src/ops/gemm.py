"""`Gemm`: what the batched and the grouped GEMM share. That is quantised operands and epilogues."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.backends.xla import fusion as reference_fusion
from jax_gemm._src.core import shardings
from jax_gemm._src.core.config import for_gradient
from jax_gemm._src.core.formats import (
    FP8,
    Fp8Block,
    activation_block,
    scales_shape,
    stored_block,
)
from jax_gemm._src.core.operands import Groups, Operand, Routing
from jax_gemm._src.epilogue import derivative
from jax_gemm._src.epilogue.fusing import scaling_columns
from jax_gemm._src.epilogue.fusion import MAX_INPUTS, Fusion
from jax_gemm._src.ops import fp8, straight_through
from jax_gemm._src.ops.labels import result_types, sharded_like
from jax_gemm._src.ops.linear import (
    Multilinear,
    jvp_where_nonzero,
    refuse_higher_derivatives,
    rounded,
    transposed,
)
from jax_gemm._src.ops.operation import Output, has_leaves, vary_alike
from jax_gemm._src.ops.rules import bind


class GemmOperands(NamedTuple):
    """The arrays of a GEMM.

    Attributes:
        groups, gather: for a grouped GEMM. With `gather`, row m multiplies `x[gather.tokens[m]]`.
        inputs: the arrays that the fusion reads.
        x2, w2: a grouped GEMM's second operands, as `Backend` has them. They have no derivative.
    """

    x: Operand
    w: Operand
    groups: Groups | None = None
    gather: Routing | None = None
    inputs: tuple[Any, ...] = ()
    x2: Operand | None = None
    w2: Operand | None = None

    def bare(self) -> GemmOperands:
        """Those of the GEMM with nothing fused."""
        return self._replace(inputs=())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemm(Multilinear[GemmOperands]):
    """x times w, then `fusion`.

    Attributes:
        w_layout: "nk" or "kn".
        fusion: the elementwise work on the float32 accumulator. It can be differentiated if it has
            one result, a matrix.
        block: makes it an FP8 GEMM, whose lowering brings w into blocks of (bn, bk), and x into
            (1, bk). Without it, a quantised w makes it weight-only.
        fp8_gradients: the derivatives of an FP8 GEMM are FP8 GEMMs too.
        is_gradient: it is one of those. It counts as linear, and its operands may be tiny.
        has_both_gradients: its cotangent goes to a dgrad and to a wgrad.
        keeps_accumulator: the accumulator is a last result, for the fusion's derivative.
    """

    result_axes = "mn"
    weights = ("w", "w2")

    w_layout: str = "nk"
    fusion: Fusion
    block: Fp8Block | None = None
    fp8_gradients: bool = False
    is_gradient: bool = False
    has_both_gradients: bool = False
    keeps_accumulator: bool = False

    def input_axes(self) -> tuple[str, ...]:
        return tuple("en" if read.per_group else "mn" for read in self.fusion.inputs)

    @abc.abstractmethod
    def rows(self, operands: GemmOperands) -> int:
        """M."""

    def columns(self, operands: GemmOperands) -> int:
        """N."""
        halves = 2 if operands.w2 and not operands.x2 else 1
        return halves * operands.w.shape[self.w_layout.index("n") - 2]

    def outputs(self, operands: GemmOperands) -> list[Output]:
        m, n = self.rows(operands), self.columns(operands)
        width, float32, outputs = n // self.fusion.parts, np.dtype(np.float32), []
        for result in self.fusion.results:
            shape = (m, 1 if result.kind == "row_sum" else result.parts * width)
            outputs.append(Output(shape, result.dtype))
            if result.kind == "quantized":
                outputs.append(Output(scales_shape(shape, (1, result.block)), float32))
        return outputs + [Output((m, n), float32)] * self.keeps_accumulator

    def bare(self) -> Self:
        """The float32 GEMM with nothing fused."""
        return self.but(fusion=Fusion.identity(np.float32), keeps_accumulator=False)

    # Lowering

    def kernel_dtypes(self, operands: GemmOperands) -> tuple[np.dtype, ...]:
        if self.block:
            return (FP8,)
        return tuple(a.dtype for a in (operands.x, operands.w) if a.format is None)

    def for_backend(self, operands: GemmOperands, backend: Backend) -> tuple[Fusion, GemmOperands]:
        """The fusion and the operands as a backend takes them, on one device."""
        operands, keeps = self._batched_alike(operands), self.keeps_accumulator
        fusion = derivative.keeping_accumulator(self.fusion) if keeps else self.fusion
        if self.block is None:
            return fusion, operands._replace(w=operands.w.but(source=None, transposed=None))
        block = self.block
        if self._is_per_channel(operands.w) and len(operands.inputs) < MAX_INPUTS:
            fusion, operands = _channel_scales_in_epilogue(fusion, operands)
        elif operands.w.format and operands.w.format.block[0] == 1 and self.w_layout == "nk":
            block = 1, block[1]

        def weight(w: Operand) -> Operand:
            stored = stored_block(block, self.w_layout)
            transposes = self.w_layout == "kn" and self._is_worth_transposing(operands)
            return fp8.quantized(
                w, stored, backend, is_gradient=self.is_gradient, transposes=transposes
            )

        return fusion, operands._replace(
            x=self.quantized_x(operands.x, backend),
            w=weight(operands.w),
            w2=operands.w2 and weight(operands.w2),
        )

    def quantized_x(self, x: Operand, backend: Backend) -> Operand:
        assert self.block
        return fp8.quantized(x, activation_block(self.block), backend, is_gradient=self.is_gradient)

    def _is_worth_transposing(self, operands: GemmOperands) -> bool:
        rows = math.prod(self.batch_shape(operands)) * self.rows(operands)
        return fp8.is_worth_transposing(operands.w, rows)

    def _is_per_channel(self, w: Operand) -> bool:
        return self.w_layout == "nk" and w.format is not None and w.format.block == fp8.PER_CHANNEL

    def summed_afterwards(self, operands: GemmOperands, backend: Backend) -> list[Array]:
        """`lower`, for a kernel that cannot contract the `summed_axes` itself."""
        [terms] = self.unrounded().but(summed_axes=()).lower(operands, backend)
        return [terms.sum(self.summed_axes, keepdims=True).astype(self.fusion.results[0].dtype)]

    def _batched_alike(self, operands: GemmOperands) -> GemmOperands:
        """With one batch for all arrays of x and x2, and one for those of w and w2.

        A kernel indexes each set together, but `vmap` may map scales alone, or half of a pair.
        """
        rank = len(self.batch_shape(operands))

        def alike(*arrays: Any) -> Any:
            batch = lax.broadcast_shapes(*(a.shape[:rank] for a in jax.tree.leaves(arrays)))
            return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[rank:]), arrays)

        (x, x2), (w, w2) = alike(operands.x, operands.x2), alike(operands.w, operands.w2)
        return operands._replace(x=x, w=w, x2=x2, w2=w2)

    # Sharding

    def unrounded(self) -> Self:
        return self.bare()

    def can_shard(self, operands: GemmOperands, letter: str, shards: int) -> bool:
        if letter not in self.w_layout:
            return True
        w, axis = operands.w, self.w_layout.index(letter) - 2
        # The lowering cuts K into blocks for x's sake, and N only if it quantises w.
        is_cut = self.block and (letter == "k" or w.format is None)
        step = self.block["nk".index(letter)] if self.block and is_cut else 1
        return w.can_split(axis, shards) and w.shape[axis] % (shards * step) == 0

    def decomposed_for(
        self, operands: GemmOperands, sharded: Iterable[str | int]
    ) -> list[Array] | None:
        """Fused work must wait for a sum across devices, or for the other half of a gated pair."""
        waits_for = {"k", "e", "n"} if self.fusion.gated else {"k", "e"}
        if self.fusion.program is None or waits_for.isdisjoint(sharded):
            return None
        return self.unfused(operands)

    def unfused(self, operands: GemmOperands) -> list[Array]:
        """The results from the bare GEMM, with the fused work left to XLA."""
        [accumulator] = bind(self._bare_for(operands), operands.bare())
        return self._finish(accumulator, operands)

    def _bare_for(self, operands: GemmOperands) -> Self:
        """The bare GEMM, sharded as this call's results are."""
        sharding = result_types(self, operands)[0].sharding
        return sharded_like(sharding, self.bare(), operands.bare())

    def _finish(self, accumulator: Array, operands: GemmOperands) -> list[Array]:
        """The results from the float32 accumulator, in differentiable JAX."""
        types = result_types(self, operands)
        sharding = types[0].sharding
        inputs = [
            shardings.reshard(a, shardings.fitted(sharding, a.shape))
            for a in self.inputs_by_row(operands, sharding)
        ]
        accumulator, *inputs = vary_alike([accumulator, *inputs])
        results = [*reference_fusion.apply(self.fusion, accumulator, inputs), accumulator]
        return [_conform(a, wanted) for a, wanted in zip(results, types, strict=False)]

    def inputs_by_row(self, operands: GemmOperands, sharding: Any) -> list[Array]:
        """The fusion's inputs, each ready to broadcast against the result."""
        return list(operands.inputs)

    # Differentiation

    def jvp(self, operands: GemmOperands, tangents: GemmOperands) -> tuple[list[Array], list[Any]]:
        if operands.w2 or [result.kind for result in self.fusion.results] != ["matrix"]:
            refuse_higher_derivatives()
        fp8.refuse_quantized_tangents(
            "an FP8 GEMM" if self.block else self.name, operands, tangents
        )
        if self.block and not self.is_gradient:
            operands = self._quantized_once(operands, self.block)
        if self.fusion.program is None:
            return super().jvp(operands, tangents)

        d_accumulator = None
        if has_leaves(tangents.bare()):
            d_accumulator = self._bare_for(operands).tangent(operands.bare(), tangents.bare())
        nonzero = (d_accumulator, *tangents.inputs)

        keeping = self.but(keeps_accumulator=True)
        accumulator_type = result_types(keeping, operands)[1]
        if self.keeps_accumulator or derivative.reads_accumulator(
            self.fusion, tuple(map(has_leaves, nonzero))
        ):
            *results, accumulator = bind(keeping, operands)
            results += [accumulator] * self.keeps_accumulator
        else:
            results, accumulator = bind(self, operands), None

        def push_forward(accumulator: Any, operands: GemmOperands, nonzero: Any) -> list[Array]:
            if accumulator is None:
                accumulator = ad.zeros_like_aval(accumulator_type)
            if nonzero[0] is not None:
                nonzero = (_conform(nonzero[0], accumulator_type), *nonzero[1:])

            def finish(values: tuple[Array, ...]) -> list[Array]:
                return self._finish(values[0], operands._replace(inputs=values[1:]))

            return jvp_where_nonzero(finish, (accumulator, *operands.inputs), nonzero)[1]

        # The checkpoint keeps the accumulator alone for the backward pass, not each step's value.
        checkpointed = jax.checkpoint(push_forward, prevent_cse=False)
        return results, checkpointed(accumulator, operands, nonzero)

    def _quantized_once(self, operands: GemmOperands, block: Fp8Block) -> GemmOperands:
        kept = functools.partial(
            straight_through.kept, config=self.config, fp8_gradients=self.fp8_gradients
        )
        x = kept(operands.x, activation_block(block))
        # Of two FP8 passes, one sums along w's rows.
        sums_along_rows = self.fp8_gradients or self.w_layout == "kn"
        transposes = sums_along_rows and self._is_worth_transposing(operands)
        w = kept(operands.w, stored_block(block, self.w_layout), transposes=transposes)
        return operands._replace(x=x, w=w)

    def tangent(self, operands: GemmOperands, tangents: GemmOperands) -> Array:
        if self.block is None:
            if (source := tangents.w.source) is not None:
                tangents = tangents._replace(w=Operand(source.astype(operands.x.dtype)))
            return super().tangent(operands, tangents)
        if self.fp8_gradients:
            has_both = has_leaves(tangents.x) and has_leaves(tangents.w)
            linear = self.but(is_gradient=True, has_both_gradients=has_both)
            return Multilinear.tangent(linear, operands, tangents)
        in_16_bits = self.but(block=None, config=for_gradient(self.config))

        def of_x(tangent: Array) -> Array:
            """A weight-only GEMM, and so is its transpose."""
            return bind(in_16_bits, operands._replace(x=Operand(tangent.astype(jnp.bfloat16))))[0]

        # Dequantising is left to the backward pass, so that only FP8 is kept until then.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_w(tangent: Array, rest: GemmOperands) -> Array:
            x, w = straight_through.in_bfloat16(rest.x), tangent.astype(jnp.bfloat16)
            return bind(in_16_bits, rest._replace(x=Operand(x), w=Operand(w)))[0]

        terms = [of_x(tangent) for tangent in jax.tree.leaves(tangents.x)]
        terms += [of_w(tangent, operands) for tangent in jax.tree.leaves(tangents.w)]
        return sum(terms[1:], terms[0])

    def transpose(self, cotangents: list[Array], operands: GemmOperands) -> GemmOperands:
        if self.block and not self.is_gradient:
            raise TypeError(
                "an FP8 GEMM is not linear, so it has no transpose: use jax.vjp for its "
                "straight-through gradient"
            )
        if self.fusion.program is not None:
            return transposed(self.unfused, cotangents, operands)
        (name, target), [cotangent] = self.only_unknown(operands), cotangents
        if not self.block:
            # A quantised weight is decoded to x's dtype.
            other = operands.x if name == "w" else target if operands.w.format else operands.w
            cotangent = rounded(cotangent, other, target)
        if name == "x":
            return operands._replace(x=Operand(self.dgrad(cotangent, operands)))
        return operands._replace(w=Operand(self.wgrad(cotangent, operands)))

    @abc.abstractmethod
    def dgrad(self, cotangent: Array, operands: GemmOperands) -> Array:
        """The cotangent of x, of which `operands` has the type, for the bare GEMM."""

    @abc.abstractmethod
    def wgrad(self, cotangent: Array, operands: GemmOperands) -> Array:
        """The same for w."""


def fp8_gradient(block: Fp8Block | None) -> dict[str, Any]:
    """The fields that make a dgrad an FP8 GEMM, if its forward GEMM has a `block`."""
    return {"block": block[::-1], "fp8_gradients": True, "is_gradient": True} if block else {}


def _channel_scales_in_epilogue(
    fusion: Fusion, operands: GemmOperands
) -> tuple[Fusion, GemmOperands]:
    """A scale that is the same all along K can wait until the sum is complete."""
    (w, scales), w2 = fp8.without_channel_scales(operands.w), None
    if operands.w2:
        w2, up_scales = fp8.without_channel_scales(operands.w2)
        scales = jnp.concatenate([scales, up_scales], -1)
    is_grouped = operands.groups is not None
    inputs = (*operands.inputs, scales if is_grouped else scales[..., None, :])
    return scaling_columns(fusion, is_grouped), operands._replace(w=w, w2=w2, inputs=inputs)


def _conform(a: Array, wanted: Any) -> Array:
    """`a` broadcast to the shape of the type `wanted`, and sharded as it is."""
    sharding = shardings.explicit_sharding(wanted)
    if a.shape == wanted.shape:
        return shardings.reshard(a, sharding)
    return lax.broadcast_in_dim(a, wanted.shape, range(a.ndim), out_sharding=sharding)
