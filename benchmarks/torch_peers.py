"""The peers that PyTorch brings: cuBLAS, CUTLASS and a compiled MoE layer.

Each takes one set of JAX operands, lays them out as its library wants at no charge, and returns the
call to time. Memory is shared through DLPack. A call whose result is not laid out as ours is
returns a function that does that, also at no charge.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.operands import GemmOperands, GradientOperands, LayerOperands
from benchmarks.optional_torch import torch, torch_has_gpu
from benchmarks.timing import Call

Tensor = Any


def cublas(o: GemmOperands) -> Call:
    return functools.partial(torch.matmul, shared(o.x), shared(o.w).mT)


def cublas_blockwise(o: GemmOperands) -> Call:
    rows = len(o.x.values)
    x, x_scales = (shared(_padded_rows(a)) for a in (o.x.values, o.x.scales))
    w, w_scales = shared(o.w.values), shared(o.w.scales)
    x_scales = x_scales.T.contiguous().T  # Column-major.
    return lambda: torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.bfloat16)[:rows]


def cutlass(o: GemmOperands) -> Call:
    ends = _group_ends(o.group_sizes)
    return functools.partial(torch._grouped_mm, shared(o.x), shared(o.w).mT, offs=ends)


def cutlass_weight_gradient(o: GradientOperands) -> Call:
    # With the ragged axis outermost in both operands, groups may start at any row.
    ends = _group_ends(o.group_sizes)
    return functools.partial(torch._grouped_mm, shared(o.dy).T, shared(o.x), offs=ends)


def compiled_layer(o: LayerOperands) -> Call:
    arrays = o.x, o.w_gate_up, o.w_down, o.router_weights, o.expert_ids
    return functools.partial(_compiled_layer(), *map(shared, arrays))


def compiled_training_step(o: LayerOperands) -> Call:
    trained = [shared(a).requires_grad_() for a in (o.x, o.w_gate_up, o.w_down, o.router_weights)]
    expert_ids, dy = shared(o.expert_ids), shared(o.dy)

    def step() -> tuple[Tensor, ...]:
        y = _compiled_layer()(*trained, expert_ids)
        return y, *torch.autograd.grad(y, trained, dy)

    return step


def chain(calls: Sequence[Call], *, graphed: bool) -> Call:
    """One call that makes all of `calls` and returns their results; as a CUDA graph if asked."""

    def run_all() -> list[Any]:
        return [call() for call in calls]

    return _Graph(run_all) if graphed and torch_has_gpu() else run_all


def shared(a: jax.Array) -> Tensor:
    return torch.from_dlpack(a.block_until_ready())


def to_jax(result: Any) -> Any:
    result = result() if callable(result) else result
    return jax.tree.map(lambda tensor: jnp.from_dlpack(tensor.detach().contiguous()), result)


def release_memory() -> None:
    if torch_has_gpu():
        torch.cuda.empty_cache()


class _Graph:
    def __init__(self, call: Call) -> None:
        self._call = call  # It keeps the operands alive: the graph holds only their addresses.
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            call()  # Makes the handles and workspaces, which a capture cannot.
        # JAX's own threads go on calling CUDA, which the default mode would count against us.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._results = call()

    def __call__(self) -> Any:
        self._graph.replay()
        return self._results


@functools.cache
def _capture_stream() -> Any:
    return torch.cuda.Stream()


@functools.cache
def _compiled_layer() -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = 256  # Each case is a compilation, and the default is 8.
    return torch.compile(_layer, dynamic=False, fullgraph=True)


def _layer(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, router_weights: Tensor, expert_ids: Tensor
) -> Tensor:
    tokens, top_k = expert_ids.shape
    sorted_ids, order = torch.sort(expert_ids.flatten(), stable=True)
    experts = torch.arange(len(w_down), dtype=expert_ids.dtype, device=x.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top_k], w_gate_up.mT, offs=ends).float().chunk(2, -1)
    hidden = (torch.nn.functional.silu(gate) * up).to(x.dtype)
    y = torch._grouped_mm(hidden, w_down.mT, offs=ends)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (y[rows.view(tokens, top_k)].float() * router_weights[..., None]).sum(1).to(x.dtype)


def _group_ends(group_sizes: Any) -> Tensor:
    return shared(group_sizes).cumsum(0, dtype=torch.int32)


def _padded_rows(a: jax.Array) -> jax.Array:
    """cuBLAS's blockwise GEMM refuses odd numbers of rows."""
    missing = -len(a) % 16
    return jnp.pad(a, ((0, missing), (0, 0))) if missing else a
