"""SonicMoE 0.1.2, a bfloat16 MoE layer that tunes itself on its first call.

As in `torch_peers`, each function takes one set of JAX operands and returns the call to time.
"""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import functools
from typing import Any

from sonicmoe.enums import ActivationType
from sonicmoe.functional import TC_topk_router_metadata_triton, _DownProjection, _UpProjection

from benchmarks.operands import LayerOperands
from benchmarks.optional_torch import torch
from benchmarks.timing import Call
from benchmarks.torch_peers import Tensor, shared


def layer(o: LayerOperands) -> Call:
    return functools.partial(_layer, _tensors(o), shared(o.expert_ids))


def training_step(o: LayerOperands) -> Call:
    trained = [tensor.requires_grad_() for tensor in _tensors(o)]
    expert_ids, dy = shared(o.expert_ids), shared(o.dy)

    def step() -> Any:
        y = _layer(trained, expert_ids)
        dx, dw1, dw2, d_router = torch.autograd.grad(y, trained, dy)
        return lambda: (
            y,
            dx,
            _regroup(dw1.permute(2, 0, 1), (-1, 2)),
            dw2.permute(2, 0, 1),
            d_router,
        )

    return step


def _tensors(o: LayerOperands) -> list[Tensor]:
    """Its weights are `[N, K, E]` views, and their gate and up rows alternate."""
    w1, w2 = _regroup(shared(o.w_gate_up), (2, -1)), shared(o.w_down)
    return [shared(o.x), w1.permute(1, 2, 0), w2.permute(1, 2, 0), shared(o.router_weights)]


def _regroup(w: Tensor, shape: tuple[int, int]) -> Tensor:
    """Each expert's rows, read as a matrix of `shape` and transposed."""
    return w.unflatten(1, shape).transpose(1, 2).flatten(1, 2)


def _layer(tensors: list[Tensor], expert_ids: Tensor) -> Tensor:
    """`moe_TC_softmax_topk_layer` less its router.

    The public function that takes a routing lets `top_k` vary by token, on a path of its own.
    """
    x, w1, w2, router_weights = tensors
    (tokens, top_k), pairs, experts = expert_ids.shape, expert_ids.numel(), w2.shape[-1]
    sizes, offsets, *indices = map(expert_ids.new_empty, (experts, experts + 1, *[pairs] * 3))
    TC_topk_router_metadata_triton(expert_ids, experts, sizes, offsets, *indices)
    common = top_k, *indices, None, False, ActivationType.SWIGLU  # No `top_k` for each token.
    is_inference, is_concatenated = not x.requires_grad, False
    hidden, gate_up = _UpProjection.apply(
        x, w1, None, offsets, pairs, *common, is_inference, is_concatenated
    )
    return _DownProjection.apply(
        hidden, gate_up, w2, None, router_weights, offsets, tokens, *common
    )
