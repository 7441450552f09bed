"""Expert parallelism: tokens go to their experts' devices, and partial results come back.

Each of D devices has T tokens. Every exchange gives the local layer D * T, which is room for the
most skewed routing. An exchange is linear, so JAX transposes it for the backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_gemm._src.core import shardings
from jax_gemm._src.core.config import Config, for_gradient
from jax_gemm._src.core.indexing import pick
from jax_gemm._src.core.operands import Routing
from jax_gemm._src.moe.forward import MoeOperands
from jax_gemm._src.ops.combine import Combine, Dispatch, RowsAndWeights, TokensAndWeights
from jax_gemm._src.ops.route import route
from jax_gemm._src.ops.rules import bind
from jax_gemm._src.ops.transfer import Runs, transfer

Move = Callable[[Array], Array]


class Exchange(NamedTuple):
    """Two linear maps, each the transpose of the other."""

    send: Move  # [T, C] to [D * T, C], with zeros where no token arrives
    collect: Move  # [D * T, C] to [T, C], the sum over the devices that a token went to


def expert_parallel(
    layer: Callable[[MoeOperands, np.dtype], Array],
    operands: MoeOperands,
    dtype: np.dtype,
    *,
    axis: str,
    exchange: str,
    config: Config,
) -> Array:
    """This device's tokens through all devices' experts. `layer` runs the experts of one device."""
    x, experts = operands.x, operands.w_down.shape[0]
    if x.size == 0 or operands.expert_ids.size == 0:
        return layer(operands, dtype)
    tokens, ids, weights = (
        a.reshape(-1, a.shape[-1]) for a in (x, operands.expert_ids, operands.router_weights)
    )
    send, collect = EXCHANGES[exchange](ids, experts, axis, for_gradient(config))
    # Ids travel plus one, so that the zeros where no token arrives name no expert.
    local_ids = send(ids + 1) - (1 + lax.axis_index(axis) * experts)
    local = operands._replace(x=send(tokens), expert_ids=local_ids, router_weights=send(weights))
    partial = layer(local, jnp.promote_types(x.dtype, dtype))
    return collect(partial).astype(dtype).reshape(x.shape)


def _all_gather(ids: Array, experts: int, axis: str, config: Config) -> Exchange:
    # Where only some axes are manual, JAX before 0.12 cannot lower a reduce-scatter on an explicit
    # mesh, and XLA:CPU aborts on a 16-bit one.
    mesh = shardings.mesh_of(ids)
    if len(mesh.manual_axes) == len(mesh.axis_names) and not config.batch_invariant:
        return Exchange(
            functools.partial(lax.all_gather, axis_name=axis, tiled=True),
            functools.partial(lax.psum_scatter, axis_name=axis, tiled=True),
        )
    # The order of a reduce-scatter's sum can depend on its size and on a row's place. An all-to-all
    # moves as many bytes, and leaves the sum to `Combine`.
    devices = lax.axis_size(axis)
    everywhere = lax.broadcasted_iota(jnp.int32, (len(ids), devices), 1)
    swap = functools.partial(
        lax.all_to_all, axis_name=axis, split_axis=0, concat_axis=0, tiled=True
    )
    return _sorted_by_device(route(everywhere, devices, config), swap, swap, config)


def _all_to_all(ids: Array, experts: int, axis: str, config: Config) -> Exchange:
    tokens, devices = len(ids), lax.axis_size(axis)
    routing = route(_destinations(ids, experts, devices), devices, config)
    starts, sizes = routing.offsets[:-1], jnp.diff(routing.offsets)
    peer_starts, peer_sizes = lax.all_to_all(jnp.stack([starts, sizes]), axis, 1, 1, tiled=True)
    sent = Runs(starts, sizes, peer_starts)
    # Device d's tokens arrive from row d * T on, so a sender needs no other sender's sizes.
    places = jnp.arange(devices, dtype=jnp.int32) * tokens
    arrived = Runs(places, peer_sizes, lax.broadcast(lax.axis_index(axis) * tokens, (devices,)))
    move = functools.partial(transfer, axis=axis, max_size=tokens)
    out = functools.partial(move, source=sent, target=arrived, length=devices * tokens)
    back = functools.partial(move, source=arrived, target=sent, length=len(routing.tokens))
    return _sorted_by_device(routing, out, back, config)


def _destinations(ids: Array, experts: int, devices: int) -> Array:
    """`[T, min(top_k, D)]`: the devices that have a token's experts, in order, padded with D."""
    first = jnp.arange(devices, dtype=jnp.int32)[None, :, None] * experts
    is_needed = ((ids[:, None] >= first) & (ids[:, None] < first + experts)).any(2)
    needed_so_far = jnp.cumsum(is_needed, 1, dtype=jnp.int32)
    slots = jnp.arange(min(ids.shape[1], devices), dtype=jnp.int32)[None, :, None]
    # Slot j holds the first device at which that count passes j.
    return (needed_so_far[:, None] <= slots).sum(2, dtype=jnp.int32)


def _sorted_by_device(routing: Routing, out: Move, back: Move, config: Config) -> Exchange:
    """From a routing whose experts are devices, and collectives that move its rows.

    A token's partial results and gradients are summed in float32, in the order of the devices.
    """

    def send(a: Array) -> Array:
        if jnp.issubdtype(a.dtype, jnp.integer):
            return out(pick(a, routing.tokens))
        # Unlike indexing, this has no scatter-add in its transpose.
        dispatch = Dispatch(dtype=a.dtype, config=config)
        return out(bind(dispatch, TokensAndWeights(a, None, routing))[0])

    def collect(a: Array) -> Array:
        combine = Combine(dtype=a.dtype, config=config)
        return bind(combine, RowsAndWeights(back(a), None, routing))[0]

    return Exchange(send, collect)


EXCHANGES = {"all_gather": _all_gather, "all_to_all": _all_to_all}
