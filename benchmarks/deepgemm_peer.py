"""DeepGEMM 2.6, in bfloat16 and blockwise FP8.

As in `torch_peers`, `gemm` takes one set of JAX operands and returns the call to time. DeepGEMM
wants a grouped x padded: "contiguous" pads each group to whole tiles, and "masked" pads them all to
the size of the largest. Neither the padding nor its removal from the result is timed.
"""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

from typing import Any, NamedTuple

import deep_gemm
import numpy as np

import jax_gemm as jg
from benchmarks.operands import GemmOperands
from benchmarks.optional_torch import torch
from benchmarks.timing import Call
from benchmarks.torch_peers import Tensor, shared

_FUNCTIONS = {
    "dense": "{}_gemm_nt",
    "contiguous": "m_grouped_{}_gemm_nt_contiguous",
    "masked": "m_grouped_{}_gemm_nt_masked",
}


def gemm(layout: str, pdl: bool, o: GemmOperands) -> Call:
    is_fp8 = isinstance(o.w, jg.BlockScaled)
    function = getattr(deep_gemm, _FUNCTIONS[layout].format("fp8" if is_fp8 else "bf16"))
    values = shared(o.x.values if is_fp8 else o.x)
    padding = _padding(layout, o, values.device)
    if is_fp8:
        x_scales = padding.add(shared(o.x.scales))
        x = padding.add(values), deep_gemm.get_mn_major_tma_aligned_tensor(x_scales)
        w = shared(o.w.values), shared(o.w.scales)
    else:
        x, w = padding.add(values), shared(o.w)

    def call() -> Any:
        y = values.new_empty((*padding.shape, o.w.shape[-2]), dtype=torch.bfloat16)
        deep_gemm.set_pdl(pdl)
        function(x, w, y, *padding.arguments)
        return lambda: padding.remove(y)

    return call


class _Padding(NamedTuple):
    shape: tuple[int, ...]  # Of the padded rows.
    rows: Tensor | None = None  # Where each real row is among them.
    arguments: tuple[Any, ...] = ()  # What tells DeepGEMM so.

    def add(self, a: Tensor) -> Tensor:
        if self.rows is None:
            return a
        as_bytes = a.view(torch.uint8)  # PyTorch cannot index FP8.
        padded = as_bytes.new_zeros((*self.shape, as_bytes.shape[1]))
        padded.flatten(0, -2)[self.rows] = as_bytes
        return padded.view(a.dtype)

    def remove(self, y: Tensor) -> Tensor:
        return y if self.rows is None else y.flatten(0, -2)[self.rows]


def _padding(layout: str, o: GemmOperands, device: Any) -> _Padding:
    if o.group_sizes is None:
        return _Padding(o.x.shape[:1])
    sizes, tile = np.asarray(o.group_sizes), deep_gemm.get_mk_alignment_for_contiguous_layout()
    padded = -(-sizes // tile) * tile
    if layout == "masked":
        padded[:] = padded.max()
    groups = np.repeat(np.arange(len(sizes), dtype=np.int32), padded)
    is_real = np.arange(len(groups)) < (np.cumsum(padded) - padded + sizes)[groups]
    rows = torch.tensor(np.flatnonzero(is_real), device=device)
    if layout == "masked":
        expected_m = max(round(sizes.mean()), 1)
        return _Padding((len(sizes), int(padded[0])), rows, (shared(o.group_sizes), expected_m))
    row_groups = torch.tensor(np.where(is_real, groups, -1), device=device)
    return _Padding((len(groups),), rows, (row_groups,))
