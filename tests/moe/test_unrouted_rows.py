"""A layer spends nothing on the rows whose expert is on another device."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.inputs import abstract
from support.meshes import cpu_mesh
from support.running import cuda_target, on_gpu

import jax_gemm as jg
from jax_gemm._src.api.programs import steps_on_gpu
from jax_gemm._src.backends import xla
from moe import layers
from moe.layers import E


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_what_they_hold_reaches_nothing(dtype):
    """On a GPU they hold the NaN that the memory is filled with. Here the reference writes it."""
    arrays = layers.inputs(biases=True, dtype=dtype, tokens=(61,))
    arrays["expert_ids"] = np.random.default_rng(0).integers(-E, 2 * E, arrays["expert_ids"].shape)
    grouped_gemm, skipped = xla.grouped_gemm, []

    def poisoning(x, w, groups, *, skips_unrouted, **options):
        results = grouped_gemm(x, w, groups, **options)
        skipped.append(skips_unrouted)
        is_routed = jnp.arange(len(results[0]))[:, None] < groups.bounds[-1]
        return [jnp.where(is_routed, a, jnp.nan) for a in results]

    with mock.patch.object(xla, "grouped_gemm", poisoning):
        layers.check(arrays)
    assert on_gpu() or skipped == [True] * 4


def test_they_are_written_while_jax_looks_for_nan():
    with (
        jax.debug_nans(True),
        mock.patch.object(xla, "grouped_gemm", wraps=xla.grouped_gemm) as gemm,
    ):
        layers.check(layers.inputs(tokens=(59,)))
    assert not any(call.kwargs["skips_unrouted"] for call in gemm.call_args_list)
    assert on_gpu() or gemm.called


def expert_parallel(*arrays):
    layer = functools.partial(jg.moe, expert_axis="rows")
    return jax.shard_map(layer, in_specs=P("rows"), out_specs=P("rows"))(*arrays)


@pytest.mark.parametrize(("layer", "tokens"), [(expert_parallel, P("rows")), (jg.moe, P())])
def test_the_planner_expects_a_devices_share(layer, tokens):
    def step(x, w_gate_up, w_down, ids, weights):
        y, pullback = jax.vjp(lambda *own: layer(*own, ids, weights), x, w_gate_up, w_down)
        return pullback(y)

    with jax.set_mesh(cpu_mesh(shape=(8, 1))), cuda_target():
        arguments = (
            abstract(512, 256, sharding=tokens),
            abstract(32, 256, 256, sharding=P("rows")),
            abstract(32, 256, 128, sharding=P("rows")),
            abstract(512, 4, dtype=jnp.int32, sharding=tokens),
            abstract(512, 4, sharding=tokens),
        )
        launches = [each.launch for each in steps_on_gpu(step, arguments, {}) if each.launch]
    problems = [launch.selection.problem for launch in launches if launch.selection]
    assert [p.k if p.kind == "grouped_wgrad" else p.m for p in problems] == [512 * 4 // 8] * 6
