"""Random operands, made on the device.

Each builder is a hashable description whose `build(noise(seed))` gives one set of arrays:

    jax.jit(GemmInputs(Dense(m=16, n=4096, k=4096)).build)(noise(0))
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_gemm as jg
from benchmarks.cases import Dense, Grouped, Layer, Matrix

ACTIVATION_BLOCK = (1, 128)
WEIGHT_BLOCK = (128, 128)


class Packing(NamedTuple):
    """A `PackedWeight`'s static fields."""

    format: str
    group_size: int
    has_zeros: bool = False


# A weight's format is "bf16", "fp8" (in blocks of WEIGHT_BLOCK) or one of these.
PACKINGS = {
    "mxfp4": Packing("mxfp4", 32),
    "nvfp4": Packing("nvfp4", 16),
    "int4-g32": Packing("int4", 32),
    "int4-g128": Packing("int4", 128),
    "uint4-g128-zeros": Packing("int4", 128, has_zeros=True),
}

# Large operands repeat their noise, since a random generator takes long to compile for each shape.
# The period is prime, so that no two rows are equal.
NOISE = jax.ShapeDtypeStruct((5, 1_048_573), jnp.float32)


@jax.jit
def noise(seed: int) -> Array:
    """Standard normal values: one row for each operand."""
    return jax.random.normal(jax.random.key(seed), NOISE.shape, NOISE.dtype)


class GemmOperands(NamedTuple):
    x: Any  # An array or a BlockScaled.
    w: Any  # Either of those, or a PackedWeight.
    bias: Array
    group_sizes: Array | None


class GradientOperands(NamedTuple):
    x: Array
    dy: Array
    group_sizes: Array


class FrozenOperands(NamedTuple):
    dy: Array
    w: Any
    group_sizes: Array


class BackwardOperands(NamedTuple):
    x: Array
    w: Array
    dy: Array
    group_sizes: Array | None


class LayerOperands(NamedTuple):
    x: Array
    w_gate_up: Any  # An array or a quantised weight, as is w_down; or a pair of arrays.
    w_down: Any
    expert_ids: Array
    router_weights: Array
    dy: Array
    adapters: tuple[Array, ...] = ()  # LoRA's a and b for w_gate_up, and then for w_down.


@dataclasses.dataclass(frozen=True)
class GemmInputs:
    shape: Dense | Grouped
    w_layout: str = "nk"
    w_format: str = "bf16"
    fp8_x: bool = False

    def build(self, noise: Array) -> GemmOperands:
        shape = self.shape
        if isinstance(shape, Grouped):
            x_axes, w_axes = [], [shape.experts]
            sizes = jnp.array(shape.group_sizes, jnp.int32)
        else:
            x_axes = w_axes = [shape.batch] if shape.batch > 1 else []
            sizes = None
        x = _normal(noise[0], (*x_axes, shape.m, shape.k))
        return GemmOperands(
            x=quantized(x, ACTIVATION_BLOCK) if self.fp8_x else x,
            w=weights(noise[1], (*w_axes, shape.n, shape.k), self.w_format, self.w_layout),
            bias=_normal(noise[2], (shape.n,)),
            group_sizes=sizes,
        )


@dataclasses.dataclass(frozen=True)
class GradientInputs:
    shape: Grouped

    def build(self, noise: Array) -> GradientOperands:
        shape = self.shape
        return GradientOperands(
            x=_normal(noise[0], (shape.m, shape.k)),
            dy=_normal(noise[1], (shape.m, shape.n)),
            group_sizes=jnp.array(shape.group_sizes, jnp.int32),
        )


@dataclasses.dataclass(frozen=True)
class FrozenInputs:
    shape: Grouped
    w_format: str = "bf16"

    def build(self, noise: Array) -> FrozenOperands:
        _, w, _, sizes = GemmInputs(self.shape, w_format=self.w_format).build(noise)
        assert sizes is not None
        return FrozenOperands(_normal(noise[0], (self.shape.m, self.shape.n)), w, sizes)


@dataclasses.dataclass(frozen=True)
class BackwardInputs:
    shape: Dense | Grouped

    def build(self, noise: Array) -> BackwardOperands:
        x, w, _, sizes = GemmInputs(self.shape).build(noise)
        return BackwardOperands(x, w, _normal(noise[2], (*x.shape[:-1], self.shape.n)), sizes)


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    shape: Layer
    w_layout: str = "nk"
    w_format: str = "bf16"
    is_pair: bool = False
    lora_rank: int = 0

    def build(self, noise: Array) -> LayerOperands:
        shape = self.shape
        experts, hidden, width = shape.experts, shape.hidden, shape.width
        w_gate_up = weights(noise[1], (experts, 2 * width, hidden), self.w_format, self.w_layout)
        rank = self.lora_rank
        adapters = ((rank, hidden), (2 * width, rank), (rank, width), (hidden, rank))
        return LayerOperands(
            x=_normal(noise[0], (shape.tokens, hidden)),
            w_gate_up=tuple(jnp.split(w_gate_up, 2, axis=1)) if self.is_pair else w_gate_up,
            w_down=weights(noise[2], (experts, hidden, width), self.w_format, self.w_layout),
            expert_ids=jnp.asarray(routings(shape)[0]),
            router_weights=jax.nn.softmax(jnp.resize(noise[3], (shape.tokens, shape.top_k))),
            dy=_normal(noise[4], (shape.tokens, hidden)),
            adapters=tuple(
                _normal(noise[index, ::-1], (experts, n, k), 0.5 * k**-0.5)
                for index, (n, k) in enumerate(adapters if rank else ())
            ),
        )


@dataclasses.dataclass(frozen=True)
class MatrixInputs:
    shape: Matrix

    def build(self, noise: Array) -> Array:
        return _normal(noise[0], (self.shape.rows, self.shape.columns))


Inputs = GemmInputs | GradientInputs | FrozenInputs | BackwardInputs | LayerInputs | MatrixInputs


@functools.cache
def routings(shape: Layer) -> np.ndarray:
    """[routings, tokens, top_k]: distinct experts, drawn with the layer's odds (Gumbel top-k).

    With few tokens the time depends on how many experts a draw hits, so there are several draws.
    """
    count, odds = 16 if shape.tokens <= 16 else 1, shape.expert_load * shape.devices
    gumbel = np.random.default_rng(0).gumbel(size=(count, shape.tokens, len(odds)))
    scores = np.log(odds) + gumbel
    return np.argsort(-scores, axis=-1)[..., : shape.top_k].astype(np.int32)


def weight_bytes(elements: float, w_format: str) -> int:
    """A 4-bit weight's scales and zero points count too."""
    if w_format not in PACKINGS:
        return round(elements * {"bf16": 2, "fp8": 1}[w_format])
    packing = PACKINGS[w_format]
    per_group = (2 if packing.format == "int4" else 1) + packing.has_zeros
    return round(elements * (0.5 + per_group / packing.group_size))


def quantized(a: Array, block: tuple[int, int]) -> jg.BlockScaled:
    """Stock JAX's way to quantise, so that no operand depends on the kernels being timed."""
    blocks = _in_blocks(a.astype(jnp.float32), block)
    scales = jnp.maximum(jnp.abs(blocks).max(axis=(-3, -1), keepdims=True), 1e-4) / 448
    values = _from_blocks((blocks / scales).astype(jnp.float8_e4m3fn), a.shape)
    return jg.BlockScaled(values, scales.squeeze((-3, -1)), block)


def dequantized(a: Any, dtype: Any = jnp.float32) -> Array:
    """What an array or a quantised one is worth, again without the kernels."""
    if isinstance(a, jg.PackedWeight):
        return a.dequantize(dtype)
    if not isinstance(a, jg.BlockScaled):
        return a.astype(dtype)
    block = (a.block[0] or a.shape[-2], a.block[1] or a.shape[-1])
    blocks = _in_blocks(a.values.astype(jnp.float32), block) * a.scales[..., None, :, None]
    return _from_blocks(blocks.astype(dtype), a.values.shape)


def _normal(noise: Array, shape: tuple[int, ...], scale: float = 1.0) -> Array:
    return jnp.resize((noise * scale).astype(jnp.bfloat16), shape)


def weights(noise: Array, shape: tuple[int, ...], w_format: str, layout: str = "nk") -> Any:
    """[..., N, K] weights that keep the result's variance at 1, stored in `layout`."""
    if w_format in PACKINGS:
        return _packed(noise, shape, PACKINGS[w_format])
    *leading, n, k = shape
    w = _normal(noise, shape if layout == "nk" else (*leading, k, n), k**-0.5)
    return quantized(w, WEIGHT_BLOCK) if w_format == "fp8" else w


def _packed(noise: Array, shape: tuple[int, ...], packing: Packing) -> jg.PackedWeight:
    """Uniform codes, made as the stored leaves so that no wider copy of the weight exists."""
    *leading, n, k = shape
    by_group = (*leading, k // packing.group_size, n)
    bits = jax.lax.bitcast_convert_type(noise, jnp.uint32)  # The low ones are uniform.
    leaves: dict[str, Any] = {"codes": jnp.resize(bits.astype(jnp.uint16), (*leading, n, k // 4))}
    code_rms = 4.6 if packing.format == "int4" else 2.9
    typical, spread = k**-0.5 / code_rms, jnp.exp2(noise[::-1] / 3)
    if packing.format == "mxfp4":
        scales = jnp.round(jnp.log2(typical * spread) + 127).astype(jnp.uint8)
    elif packing.format == "nvfp4":
        scales = (64 * spread).astype(jnp.float8_e4m3fn)
        leaves["multiplier"] = jnp.full((*leading, 1, n), typical / 64, jnp.float32)
    else:
        scales = (typical * spread).astype(jnp.bfloat16)
    if packing.has_zeros:
        leaves["zeros"] = jnp.resize((6 + (bits >> 16) % 4).astype(jnp.uint8), by_group)
    return jg.PackedWeight(scales=jnp.resize(scales, by_group), **leaves, **packing._asdict())


def _in_blocks(a: Array, block: tuple[int, int]) -> Array:
    """[..., R, K] as [..., row blocks, rows, column blocks, columns], padded with zeros."""
    *leading, rows, columns = a.shape
    padding = [(0, 0)] * len(leading) + [(0, -rows % block[0]), (0, -columns % block[1])]
    a = jnp.pad(a, padding)
    return a.reshape(*leading, a.shape[-2] // block[0], block[0], -1, block[1])


def _from_blocks(blocks: Array, shape: tuple[int, ...]) -> Array:
    *leading, rows, columns = shape
    padded_rows = blocks.shape[-4] * blocks.shape[-3]
    return blocks.reshape(*leading, padded_rows, -1)[..., :rows, :columns]
