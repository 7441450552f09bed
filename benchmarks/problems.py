"""What contenders compute: for each problem its inputs, its minimum cost, and a check of a result.

The checks compare samples of the result with float32 stock JAX. They stop a wrong kernel from being
timed; the tests, not these tolerances, hold the library to its stated accuracy.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import operands
from benchmarks.cases import Grouped
from benchmarks.operands import dequantized

_einsum = functools.partial(jnp.einsum, precision="highest")

_SAMPLED_ROWS = 128
_SAMPLES_PER_GROUP = 16


class Cost(NamedTuple):
    """The work that no implementation can avoid."""

    flops: int
    bytes: int
    fp8: bool = False


@dataclasses.dataclass(frozen=True)
class Gemm:
    inputs: operands.GemmInputs
    activation: Literal["bias-gelu", "swiglu"] | None = None

    @property
    def tolerance(self) -> float:
        # An x that is quantised inside the call is compared with its exact value.
        return 6e-2 if self.inputs.w_format == "fp8" and not self.inputs.fp8_x else 1e-2

    @property
    def cost(self) -> Cost:
        inputs, shape = self.inputs, self.inputs.shape
        if isinstance(shape, Grouped):
            rows, matrices = shape.m, int(np.count_nonzero(shape.group_sizes))
        else:
            rows, matrices = shape.batch * shape.m, shape.batch
        x_bytes = rows * shape.k * (1 if inputs.fp8_x else 2)
        w_bytes = operands.weight_bytes(matrices * shape.n * shape.k, inputs.w_format)
        traffic = x_bytes + w_bytes + rows * self._columns * 2
        return Cost(2 * rows * shape.n * shape.k, traffic, inputs.w_format == "fp8")

    def result_like(self, o: operands.GemmOperands) -> Any:
        x = o.x.values if self.inputs.fp8_x else o.x
        return jax.ShapeDtypeStruct((*x.shape[:-1], self._columns), jnp.bfloat16)

    def error(self, o: operands.GemmOperands, y: Array) -> Array:
        shape, x = self.inputs.shape, dequantized(o.x)
        labels = f"...mk,...{self.inputs.w_layout}->...mn"
        if isinstance(shape, Grouped):
            rows, expected = _sampled_groups(labels, x, o.w, shape)
        else:
            rows = _spread(shape.m, _SAMPLED_ROWS)
            expected = _einsum(labels, x[..., rows, :], dequantized(o.w))
        return _worst_error(y[..., rows, :], self.activate(expected, o.bias))

    def activate(self, accumulator: Array, bias: Array) -> Array:
        accumulator = accumulator.astype(jnp.float32)
        if self.activation == "bias-gelu":
            return jax.nn.gelu(accumulator + bias)
        return swiglu(accumulator) if self.activation == "swiglu" else accumulator

    @property
    def _columns(self) -> int:
        return self.inputs.shape.n // (2 if self.activation == "swiglu" else 1)


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    inputs: operands.GradientInputs
    tolerance = 1e-2

    @property
    def cost(self) -> Cost:
        shape = self.inputs.shape
        elements = shape.m * (shape.n + shape.k) + shape.experts * shape.n * shape.k
        return Cost(2 * shape.m * shape.n * shape.k, 2 * elements)

    def result_like(self, o: operands.GradientOperands) -> Any:
        shape = self.inputs.shape
        return jax.ShapeDtypeStruct((shape.experts, shape.n, shape.k), o.x.dtype)

    def error(self, o: operands.GradientOperands, dw: Array) -> Array:
        columns = _spread(self.inputs.shape.n, _SAMPLES_PER_GROUP)
        rows = jnp.arange(len(o.x))[:, None]
        ends = jnp.cumsum(o.group_sizes)
        in_group = (ends - o.group_sizes <= rows) & (rows < ends)
        dy = in_group[:, :, None] * dequantized(o.dy)[:, None, columns]
        return _worst_error(dw[:, columns], _einsum("men,mk->enk", dy, dequantized(o.x)))


@dataclasses.dataclass(frozen=True)
class InputGradient:
    """A grouped GEMM's dx, in 16 bits whatever the format of its frozen weight."""

    inputs: operands.FrozenInputs
    tolerance = 1e-2

    @property
    def cost(self) -> Cost:
        forward = Gemm(operands.GemmInputs(self.inputs.shape, w_format=self.inputs.w_format))
        return forward.cost._replace(fp8=False)

    def result_like(self, o: operands.FrozenOperands) -> Any:
        return jax.ShapeDtypeStruct((self.inputs.shape.m, self.inputs.shape.k), o.dy.dtype)

    def error(self, o: operands.FrozenOperands, dx: Array) -> Array:
        rows, expected = _sampled_groups("mn,nk->mk", dequantized(o.dy), o.w, self.inputs.shape)
        return _worst_error(dx[rows], expected)


@dataclasses.dataclass(frozen=True)
class Backward:
    """A dense GEMM's two gradients, (dx, dw)."""

    inputs: operands.BackwardInputs
    tolerance = 1e-2

    @property
    def cost(self) -> Cost:
        forward = Gemm(operands.GemmInputs(self.inputs.shape)).cost
        return Cost(2 * forward.flops, 2 * forward.bytes)

    def result_like(self, o: operands.BackwardOperands) -> Any:
        return o.x, o.w

    def error(self, o: operands.BackwardOperands, result: tuple[Array, Array]) -> Array:
        x, w, dy = map(dequantized, (o.x, o.w, o.dy))
        errors = []
        for actual, left, right in zip(result, (dy, dy.mT), (w, x), strict=True):
            rows = _spread(actual.shape[-2], _SAMPLED_ROWS)
            expected = _einsum("...ij,...jk->...ik", left[..., rows, :], right)
            errors.append(_worst_error(actual[..., rows, :], expected))
        return jnp.maximum(*errors)


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """A GEMM's result and both gradients, (y, dx, dw). With `fp8`, all three GEMMs run in FP8."""

    inputs: operands.BackwardInputs
    fp8: bool = False

    @property
    def tolerance(self) -> float:
        return 6e-2 if self.fp8 else 1e-2

    @property
    def cost(self) -> Cost:
        forward = Gemm(operands.GemmInputs(self.inputs.shape)).cost
        return Cost(3 * forward.flops, 3 * forward.bytes, self.fp8)

    def result_like(self, o: operands.BackwardOperands) -> Any:
        return o.dy, o.x, o.w

    def error(self, o: operands.BackwardOperands, result: tuple[Array, Array, Array]) -> Array:
        shape, (x, w, dy, sizes), (y, dx, dw) = self.inputs.shape, o, result
        forward = Gemm(operands.GemmInputs(shape))
        errors = [forward.error(operands.GemmOperands(x, w, jnp.zeros(shape.n), sizes), y)]
        if isinstance(shape, Grouped):
            assert sizes is not None
            dgrad = InputGradient(operands.FrozenInputs(shape))
            wgrad = WeightGradient(operands.GradientInputs(shape))
            errors.append(dgrad.error(operands.FrozenOperands(dy, w, sizes), dx))
            errors.append(wgrad.error(operands.GradientOperands(x, dy, sizes), dw))
        else:
            errors.append(Backward(self.inputs).error(o, (dx, dw)))
        return jnp.stack(errors).max()


@dataclasses.dataclass(frozen=True)
class GatedStep:
    """A grouped GEMM with swiglu, and the gradients of half its result's square: (y, dx, dw)."""

    inputs: operands.GemmInputs
    tolerance = 2e-2

    @property
    def cost(self) -> Cost:
        forward = Gemm(self.inputs, "swiglu").cost
        return Cost(3 * forward.flops, 3 * forward.bytes)

    def result_like(self, o: operands.GemmOperands) -> Any:
        return Gemm(self.inputs, "swiglu").result_like(o), o.x, o.w

    def error(self, o: operands.GemmOperands, result: tuple[Array, Array, Array]) -> Array:
        shape, (y, dx, dw) = self.inputs.shape, result
        assert isinstance(shape, Grouped)
        # The gradients are checked on the last group that has rows.
        expert = np.flatnonzero(shape.group_sizes)[-1]
        rows = slice(shape.m - shape.group_sizes[expert], shape.m)
        expected, pull_back = jax.vjp(
            lambda x, w: swiglu(_einsum("mk,nk->mn", x, w)),
            dequantized(o.x[rows]),
            dequantized(o.w[expert]),
        )
        expected_dx, expected_dw = pull_back(expected)
        errors = [
            _worst_error(dx[rows], expected_dx),
            _worst_error(dw[None, expert], expected_dw[None]),
        ]
        return jnp.stack([Gemm(self.inputs, "swiglu").error(o, y), *errors]).max()


@dataclasses.dataclass(frozen=True)
class MoE:
    """The layer's result y; with operands that are `trained`, y and then the gradient of each."""

    inputs: operands.LayerInputs
    trained: tuple[str, ...] = ()
    fp8: bool = False  # Every GEMM runs in FP8, from 16-bit weights.

    @property
    def tolerance(self) -> float:
        if self.fp8:
            return 1.2e-1
        return 1e-1 if self.inputs.w_format == "fp8" else 2e-2

    @property
    def cost(self) -> Cost:
        shape, w_format = self.inputs.shape, self.inputs.w_format
        per_expert = 3 * shape.hidden * shape.width
        routings = operands.routings(shape)
        used = statistics.fmean(len(np.unique(ids[ids < shape.experts])) for ids in routings)
        traffic = (
            operands.weight_bytes(used * per_expert, w_format) + 4 * shape.tokens * shape.hidden
        )
        passes = 1 + ("x" in self.trained) + ("w_down" in self.trained)
        fp8 = self.fp8 or w_format == "fp8"
        return Cost(passes * 2 * shape.m * per_expert, passes * traffic, fp8)

    def result_like(self, o: operands.LayerOperands) -> Any:
        return (o.x, *(getattr(o, name) for name in self.trained)) if self.trained else o.x

    def error(self, o: operands.LayerOperands, result: Any) -> Array:
        return self._training_error(o, result) if self.trained else self._forward_error(o, result)

    def _forward_error(self, o: operands.LayerOperands, y: Array) -> Array:
        tokens = _spread(self.inputs.shape.tokens, _SAMPLED_ROWS)
        x, ids, weights = dequantized(o.x[tokens]), o.expert_ids[tokens], o.router_weights[tokens]

        def share(expert: Array) -> Array:  # One at a time, so that float32 weights fit in memory.
            own = jax.tree.map(lambda a: a[expert, None], (o.w_gate_up, o.w_down))
            return _dense_layer(x, *map(self._as_nk, own), ids - expert, weights)

        shares = jax.lax.map(share, jnp.arange(self.inputs.shape.experts))
        return _worst_error(y[tokens], shares.sum(axis=0))

    def _training_error(self, o: operands.LayerOperands, result: Any) -> Array:
        shape = self.inputs.shape
        x, dy = dequantized(o.x), dequantized(o.dy)
        w_gate_up, w_down = self._as_nk(o.w_gate_up), self._as_nk(o.w_down)
        if o.adapters:
            a_up, b_up, a_down, b_down = map(dequantized, o.adapters)
            w_gate_up += _einsum("enr,erk->enk", b_up, a_up)
            w_down += _einsum("enr,erk->enk", b_down, a_down)

        # The result, and the gradients of x and the router, are checked on some tokens.
        tokens = _spread(shape.tokens, _SAMPLED_ROWS)
        expected, pull_back = jax.vjp(
            lambda x, weights: _dense_layer(x, w_gate_up, w_down, o.expert_ids[tokens], weights),
            x[tokens],
            o.router_weights[tokens],
        )
        found = dict(zip(("y", *self.trained), result, strict=True))
        expected_dx, expected_d_router = pull_back(dy[tokens])

        # The layer is a sum over hidden units, so a layer of a few units gives their gradients.
        units = _spread(shape.width, _SAMPLES_PER_GROUP)
        gates_and_ups = np.concatenate([units, shape.width + units])
        _, pull_back = jax.vjp(
            lambda *weights: _dense_layer(x, *weights, o.expert_ids, o.router_weights),
            w_gate_up[:, gates_and_ups],
            w_down[:, :, units],
        )
        expected_dw_gate_up, expected_dw_down = pull_back(dy)
        errors = [
            _worst_error(found["y"][tokens], expected),
            _worst_error(found["x"][tokens], expected_dx),
            _worst_error(found["router_weights"][None, tokens], expected_d_router[None]),
        ]
        if "w_down" in found:
            dw_gate_up, dw_down = self._as_nk(found["w_gate_up"]), self._as_nk(found["w_down"])
            errors.append(_worst_error(dw_gate_up[:, gates_and_ups], expected_dw_gate_up))
            errors.append(_worst_error(dw_down[:, :, units], expected_dw_down))
        if "adapters" in found:
            _, db_up, da_down, _ = found["adapters"]
            expected_db_up = _einsum("enk,erk->enr", expected_dw_gate_up, a_up)
            errors.append(_worst_error(db_up[:, gates_and_ups], expected_db_up))
            expected_da_down = _einsum("enr,enk->erk", b_down, expected_dw_down)
            errors.append(_worst_error(da_down[:, :, units], expected_da_down))
        return jnp.stack(errors).max()

    def _as_nk(self, w: Any) -> Array:
        w = jnp.concatenate(w, axis=1) if isinstance(w, tuple) else w
        return dequantized(w) if self.inputs.w_layout == "nk" else dequantized(w).mT


@dataclasses.dataclass(frozen=True)
class Quantize:
    inputs: operands.MatrixInputs
    tolerance = 4e-2  # Rounding to three bits of mantissa costs about 2.7e-2.

    @property
    def cost(self) -> Cost:
        elements = self.inputs.shape.rows * self.inputs.shape.columns
        return Cost(0, 3 * elements + 4 * elements // operands.ACTIVATION_BLOCK[1])

    def result_like(self, a: Array) -> Any:
        return jax.eval_shape(lambda a: operands.quantized(a, operands.ACTIVATION_BLOCK), a)

    def error(self, a: Array, result: Any) -> Array:
        return _worst_error(dequantized(result), dequantized(a))


Problem = (
    Gemm | WeightGradient | InputGradient | Backward | TrainingStep | GatedStep | MoE | Quantize
)


def swiglu(gate_and_up: Array) -> Array:
    gate, up = jnp.split(gate_and_up.astype(jnp.float32), 2, axis=-1)
    return jax.nn.silu(gate) * up


def _dense_layer(*arrays: Array) -> Array:
    """The MoE layer with every token sent to every expert, at weight zero where not routed."""
    x, w_gate_up, w_down, expert_ids, router_weights = arrays
    weights = (jax.nn.one_hot(expert_ids, len(w_down)) * router_weights[..., None]).sum(axis=1)
    hidden = swiglu(_einsum("th,eih->tei", x, w_gate_up)) * weights[..., None]
    return _einsum("tei,ehi->th", hidden, w_down)


def _sampled_groups(labels: str, a: Array, w: Any, shape: Grouped) -> tuple[np.ndarray, Array]:
    """Some rows of each group that has any, and their results. It decodes one expert at a time."""
    sizes = np.array(shape.group_sizes)
    used = np.flatnonzero(sizes)
    ends = np.cumsum(sizes)[used]
    rows = np.linspace(ends - sizes[used], ends - 1, _SAMPLES_PER_GROUP, axis=1).astype(int)
    results = jax.lax.map(
        lambda group: _einsum(labels, group[0], dequantized(w[group[1]])), (a[rows], used)
    )
    return rows, results


def _worst_error(actual: Array, expected: Array) -> Array:
    """The largest relative error of any slice along the first axis: a row, a batch or a group."""
    axes = tuple(range(1, expected.ndim))
    squared_error = jnp.square(actual - expected).sum(axes)
    errors = jnp.sqrt(squared_error / jnp.maximum(jnp.square(expected).sum(axes), 1e-30))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()  # A maximum may drop NaN.


def _spread(size: int, count: int) -> np.ndarray:
    """At most `count` indices below `size`, the first and the last among them."""
    return np.linspace(0, size - 1, min(size, count)).astype(int)
