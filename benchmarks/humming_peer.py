"""Humming, with its own heuristics: 4-bit weights with bfloat16 activations, and blockwise FP8.

As in `torch_peers`, each function takes one set of JAX operands and returns the call to time.
A `layout` is Humming's GEMM type. "grouped_contiguous" takes rows that are sorted by expert;
"indexed" reads and writes them through indices, which are padded to whole tiles for each expert.
"""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from humming.forward import humming_forward, may_process_input
from humming.ops import get_stream_k_locks_numel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config
from jax import Array

import jax_gemm as jg
from benchmarks import triton_glue
from benchmarks.operands import GemmOperands, LayerOperands
from benchmarks.optional_torch import torch
from benchmarks.timing import Call
from benchmarks.torch_peers import Tensor, shared

# Humming's names for the types of a format's codes and scales.
_DTYPES = {
    "mxfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0"},
    "nvfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e4m3", "weight_scale_2_type": "tensor"},
    "int4": {"b_dtype": "uint4", "bs_dtype": "bfloat16"},
}
_FP8_W = {"b_dtype": "float8e4m3", "weight_scale_group_size": 128, "weight_scale_group_size_n": 128}
_FP8_X = {"a_dtype": "float8e4m3", "input_scale_group_size": 128}
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "a / (1.f + __expf(-a)) * b"}
# As vLLM asks for, so that a shape like 2880 can have large tiles.
_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}


def gemm(o: GemmOperands, layout: str) -> Call:
    is_fp8 = isinstance(o.x, jg.BlockScaled)
    x, scales = map(shared, (o.x.values, o.x.scales)) if is_fp8 else (shared(o.x), None)
    kernel = _Kernel(o.w, len(x), layout)
    if o.group_sizes is None:
        return functools.partial(kernel, x, scales)
    sizes = np.asarray(o.group_sizes)
    expert_ids = torch.tensor(np.repeat(np.arange(len(sizes)), sizes)).to(x.device, torch.int32)
    order = triton_glue.sort(expert_ids, len(sizes), kernel.tile)
    return functools.partial(kernel, x, scales, order)


def layer(o: LayerOperands, layout: str) -> Call:
    x, expert_ids, router_weights = map(shared, (o.x, o.expert_ids, o.router_weights))
    experts, top_k = o.w_down.shape[0], expert_ids.shape[1]
    gate_up, down = (_Kernel(w, expert_ids.numel(), layout) for w in (o.w_gate_up, o.w_down))

    def indexed() -> Tensor:
        order = triton_glue.sort(expert_ids, experts, gate_up.tile)
        hidden = down.swiglu(gate_up(x, None, order, top_k))
        if down.tile != gate_up.tile:
            order = triton_glue.sort(expert_ids, experts, down.tile)
        return triton_glue.combine(down(*hidden, order), router_weights, None)

    def contiguous() -> Tensor:
        order = triton_glue.sort(expert_ids, experts, 1)
        hidden = down.swiglu(gate_up(triton_glue.gather(x, order.pairs, top_k), None, order))
        return triton_glue.combine(down(*hidden, order), router_weights, order.rows)

    return indexed if layout == "indexed" else contiguous


class _Weight:
    """A quantised weight's values as Humming stores them."""

    def __init__(self, w: jg.PackedWeight | jg.BlockScaled) -> None:
        self._source = w  # Its id is a key in `_WEIGHTS`, so it must live as long.
        if isinstance(w, jg.BlockScaled):
            schemas = HummingWeightSchema(**_FP8_W), HummingInputSchema(**_FP8_X)
            tensors = {
                "weight": shared(w.values).view(torch.int32),
                "weight_scale": shared(w.scales),
            }
        else:
            groups = {"weight_scale_group_size": w.group_size, "has_zero_point": w.has_zeros}
            schemas = HummingWeightSchema(**_DTYPES[w.format], **groups), None
            tensors = {name: shared(a) for name, a in _checkpoint_tensors(w).items()}
            if w.format == "mxfp4":
                tensors["weight_scale"] = tensors["weight_scale"].view(torch.float8_e8m0fnu)
        *experts, n, k = w.shape
        self.config, self.tensors = prepare_and_transform_humming_tensors(
            tensors, n, k, *schemas, *experts, **_PADDING, torch_dtype=torch.bfloat16
        )
        device = tensors["weight"].device
        self.locks = torch.zeros(get_stream_k_locks_numel(), dtype=torch.int32, device=device)
        torch.cuda.synchronize()  # Before JAX takes back the memory of `tensors`.


# Both layouts, and all links of a chain that share a weight, share one copy of it.
_WEIGHTS: weakref.WeakValueDictionary[int, _Weight] = weakref.WeakValueDictionary()


class _Kernel:
    """The GEMM that Humming chooses for `m` rows."""

    def __init__(self, w: jg.PackedWeight | jg.BlockScaled, m: int, layout: str) -> None:
        self._weight = _WEIGHTS[id(w)] = _WEIGHTS.get(id(w)) or _Weight(w)
        self._layout = layout
        self._tuning = get_heuristics_config(self._weight.config, shape_m=m, gemm_type=layout)
        self.tile = self._tuning["block_shape"][0] if layout == "indexed" else 1

    def swiglu(self, gate_up: Tensor) -> tuple[Tensor, Tensor | None]:
        """This GEMM's x and its scales. In FP8, one kernel of Humming's makes both."""
        if not self._weight.config.input_quant_mode.should_quantize:
            return triton_glue.swiglu(gate_up), None
        return may_process_input(self._weight.config, gate_up, **_SWIGLU)[:2]

    def __call__(
        self, x: Tensor, scales: Tensor | None, order: Any = None, top_k: int = 1
    ) -> Tensor:
        """With FP8 weights, an x that has no `scales` is quantised first."""
        routing: dict[str, Any] = {}
        if self._layout == "grouped_contiguous":
            routing.update(expert_layout=order.offsets)
        elif self._layout == "indexed":
            routing.update(sorted_ids=order.pairs, expert_ids=order.tile_experts)
            routing.update(num_tokens_padded=order.offsets[-1:], top_k=top_k)
        return humming_forward(
            self._weight.config,
            x,
            input_scale=scales,
            **self._weight.tensors,
            **routing,
            locks=self._weight.locks,
            compute_config={"gemm_type": self._layout},
            tuning_config=self._tuning,
        )


@jax.jit
def _checkpoint_tensors(w: jg.PackedWeight) -> dict[str, Array]:
    """What Humming loads: codes packed along K, and zero points along N."""
    # Nibble j of word c holds code 8j + c of a run of 32, as docs/quantized.md defines.
    words = w.codes.reshape(*w.shape[:-1], -1, 1, 8).astype(jnp.int32)
    codes = words >> 4 * jnp.arange(4)[:, None] & 15
    tensors = {"weight": _pack(codes).reshape(*w.shape[:-1], -1), "weight_scale": w.scales.mT}
    if w.has_zeros:
        tensors["zero_point"] = _pack(w.zeros.reshape(*w.zeros.shape[:-1], -1, 8)).mT
    if w.multiplier is not None:
        tensors["weight_scale_2"] = w.multiplier[..., 0, 0].ravel()  # One for each matrix.
    return tensors


def _pack(nibbles: Array) -> Array:
    """`[..., 8]` as one int32 each, with the first in the lowest bits."""
    shifted = (nibbles[..., index].astype(jnp.int32) << 4 * index for index in range(8))
    return functools.reduce(operator.or_, shifted)
