"""`shard_map`, and `jit` on explicit and Auto meshes, in value and gradient against jax.numpy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import reference
from support.inputs import block_scaled, normal
from support.meshes import AUTO, EXPLICIT, cpu_mesh, placed
from support.running import QUICK_ON_CPU, custom_calls
from support.twins import CASES, E, M, assert_matches, in_float64, split_floats, value_and_gradients

import jax_gemm as jg


@functools.cache
def expected(name):
    return in_float64(value_and_gradients(CASES[name].twin), CASES[name].inputs())


def run_on(mesh, function, arrays, specs):
    """The result, and the program that each device ran."""
    with jax.set_mesh(mesh):
        arrays = placed(mesh, arrays, specs)
        compiled = jax.jit(function).lower(arrays).compile(QUICK_ON_CPU)
        return compiled(arrays), compiled.as_text()


ROWS, MODEL = "rows", "model"
# The operands' shardings, out_sharding, and the result's sharding.
LOCAL = [
    ("gemm", {"x": P(ROWS), "w": P(MODEL)}, None, P(ROWS, MODEL)),
    ("gemm", {"x": P((ROWS, MODEL))}, None, P((ROWS, MODEL), None)),
    ("gemm", {"x": P(ROWS, MODEL), "w": P(None, MODEL)}, P(ROWS), P(ROWS, None)),
    ("gemm-kn", {"x": P(None, ROWS), "w": P(ROWS, MODEL)}, P(None, MODEL), P(None, MODEL)),
    ("grouped", {"x": P(ROWS), "w": P(MODEL)}, None, P(ROWS, None)),
    ("grouped", {"x": P(None, MODEL), "w": P(ROWS, None, MODEL)}, P(), P(None, None)),
    ("grouped-kn", {"x": P(ROWS), "w": P(None, None, MODEL)}, None, P(ROWS, MODEL)),
    ("planes", {"x": P(None, ROWS), "w": P(MODEL)}, None, P(ROWS, None)),
    ("fp8", {"x": P(ROWS), "w": P(MODEL)}, None, P(ROWS, MODEL)),
    ("grouped-fp8", {"x": P(None, MODEL), "w": P(ROWS, None, MODEL)}, P(), P(None, None)),
    (
        "fused",
        {"x": P(ROWS, MODEL), "w": P(None, MODEL), "scale": P(ROWS), "residual": P(ROWS)},
        P(ROWS),
        P(ROWS, None),
    ),
    ("grouped-fused", {"x": P(ROWS), "scale": P(ROWS), "residual": P(ROWS)}, None, P(ROWS, None)),
    ("grouped-fused", {"w": P(ROWS), "bias": P(ROWS)}, None, P(None, None)),
]
# Something must move between devices here, in the forward or the backward pass.
COMMUNICATING = [
    ("gemm", {"x": P(ROWS), "w": P(None, ROWS)}, None, P(ROWS, None)),
    ("gemm", {"x": P(ROWS), "w": P(ROWS)}, P(ROWS), P(ROWS, None)),
    ("gemm", {"x": P(None, MODEL), "w": P(None, MODEL)}, P(ROWS, MODEL), P(ROWS, MODEL)),
    ("planes", {"w": P(None, MODEL)}, None, P(None, MODEL)),
    ("fused", {"x": P(ROWS), "w": P(MODEL), "bias": P(MODEL)}, None, P(ROWS, MODEL)),
    ("grouped-fused", {"w": P(None, MODEL), "residual": P(ROWS)}, None, P(ROWS, MODEL)),
]


@pytest.mark.parametrize("row", LOCAL + COMMUNICATING, ids=lambda row: f"{row[0]} {row[1]}")
def test_explicit_mesh(row):
    name, specs, out_sharding, result_spec = row
    case, mesh = CASES[name], cpu_mesh()
    function = value_and_gradients(case.with_options(out_sharding=out_sharding))
    actual, program = run_on(mesh, function, case.inputs(), specs)
    assert_matches(actual, expected(name))
    for key, a in actual.items():
        spec = result_spec if key == "value" else specs.get(key, P())
        assert a.sharding.is_equivalent_to(NamedSharding(mesh, spec), a.ndim), key
    if row in LOCAL:
        assert "all-gather" not in program
        assert "all-to-all" not in program


@pytest.mark.parametrize(
    ("name", "mapped", "out_sharding"),
    [("gemm", ["x", "w"], None), ("grouped-fused", ["x", "offsets"], P(None, None))],
)
def test_vmap_over_a_sharded_axis(name, mapped, out_sharding):
    case = CASES[name]
    examples = [case.inputs(seed) for seed in range(4)]
    arrays = examples[0] | {key: np.stack([each[key] for each in examples]) for key in mapped}

    def transform(function):
        axes = {key: 0 if key in mapped else None for key in arrays}
        over_batch = jax.vmap(lambda arrays: function(**arrays), [axes])
        return value_and_gradients(lambda **arrays: over_batch(arrays))

    ours = transform(case.with_options(out_sharding=out_sharding))
    actual, program = run_on(cpu_mesh(), ours, arrays, dict.fromkeys(mapped, P(ROWS)))
    assert_matches(actual, in_float64(transform(case.twin), arrays))
    assert actual["value"].sharding.spec[0] == ROWS
    assert "all-gather" not in program


def test_sharded_rows_with_group_sizes():
    arrays = {
        "x": normal((M, 64)),
        "w": normal((E, 32, 64)),
        "group_sizes": np.int32([5, -1, 30, 9]),
    }
    y, _ = run_on(cpu_mesh(), lambda a: jg.grouped_gemm(**a), arrays, {"x": P(ROWS), "w": P(MODEL)})
    reference.assert_grouped_gemm(np.asarray(y), arrays["x"], arrays["w"], [0, 5, 5, 35, 44])


def test_a_mesh_of_one_device_and_axes_of_size_one():
    arrays = {"x": normal((1, 1, 256)), "w": normal((256, 256))}
    specs = {"x": P(ROWS), "w": P(MODEL)}
    actual, _ = run_on(cpu_mesh(shape=(1, 1)), value_and_gradients(jg.gemm), arrays, specs)
    assert_matches(actual, in_float64(value_and_gradients(CASES["gemm"].twin), arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_the_kernels_run_on_a_mesh_of_one_gpu(manual):
    case, mesh = CASES["grouped-fused"], jax.make_mesh((1,), (ROWS,), devices=jax.devices()[:1])
    specs = dict.fromkeys(("x", "scale", "residual"), P(ROWS))
    function = shard_mapped(case.ours, specs, P(ROWS)) if manual else case.ours
    with jax.set_mesh(mesh):
        arrays = placed(mesh, case.inputs(), specs)
        lowered = jax.jit(value_and_gradients(function)).lower(arrays)
        actual = lowered.compile()(arrays)
    assert {call.target for call in custom_calls(lowered.as_text())} == {"grouped", "grouped_wgrad"}
    assert_matches(actual, expected("grouped-fused"))


def test_eager_calls_need_no_mesh_in_context():
    arrays = CASES["gemm"].inputs()
    y = jg.gemm(**placed(cpu_mesh(), arrays, {"x": P(ROWS), "w": P(MODEL)}))
    assert y.sharding.spec == P(ROWS, MODEL)
    reference.assert_gemm(np.asarray(y), **arrays)


@pytest.mark.parametrize(("name", "sharded"), [("gemm", "w"), ("fp8", "x"), ("grouped", "x")])
def test_an_operand_that_lies_on_no_mesh_counts_as_replicated(name, sharded):
    case, mesh = CASES[name], cpu_mesh()
    arrays = case.inputs()
    arrays |= placed(mesh, {sharded: arrays[sharded]}, {sharded: P(ROWS)})
    with jax.set_mesh(mesh):
        actual = jax.jit(value_and_gradients(case.ours), compiler_options=QUICK_ON_CPU)(arrays)
    assert_matches(actual, expected(name))
    assert actual["x" if sharded == "w" else "w"].sharding.is_fully_replicated


@pytest.mark.parametrize("name", ["gemm", "grouped"])
def test_reduced_operands_and_unreduced_results_have_gradients(name):
    def multiply(x, w, **routing):
        w = jax.sharding.reshard(w, P(*jax.typeof(w).sharding.spec, reduced={ROWS}))
        y = CASES[name].ours(x, w, **routing, out_sharding=P(ROWS, unreduced={MODEL}))
        return jax.sharding.reshard(y, P(ROWS))

    specs = {"x": P(ROWS, MODEL), "w": P(None, MODEL) if name == "gemm" else P(None, None, MODEL)}
    actual, _ = run_on(cpu_mesh(), value_and_gradients(multiply), CASES[name].inputs(), specs)
    # The value is a sum of rounded terms, so it is no single GEMM.
    assert_matches(actual | {"value": None}, expected(name) | {"value": None})


@pytest.mark.parametrize("batch", [(), (4,)])
def test_a_reduced_weight_gets_an_unreduced_gradient(batch):
    def multiply(x, w):
        w = jax.sharding.reshard(w, P(reduced={ROWS}))
        return jg.gemm(x.reshape(*batch, -1, x.shape[-1]), w).reshape(M, -1)

    arrays = CASES["gemm"].inputs()
    actual, _ = run_on(cpu_mesh(), value_and_gradients(multiply), arrays, {"x": P(ROWS)})
    assert_matches(actual, expected("gemm"))


def test_a_sharded_k_is_summed_in_float32_and_may_stay_unreduced():
    arrays = {"x": normal((M, 256)), "w": normal((64, 256))}

    def both(arrays):
        later = jg.gemm(**arrays, out_dtype=jnp.float32, out_sharding=P(unreduced={ROWS}))
        assert jax.typeof(later).sharding.spec.unreduced == {ROWS}
        return jg.gemm(**arrays, out_sharding=P()), jax.sharding.reshard(later, P())

    (now, later), _ = run_on(cpu_mesh(), both, arrays, dict.fromkeys(arrays, P(None, ROWS)))
    reference.assert_gemm(np.asarray(later), **arrays)
    reference.assert_close(np.asarray(now), reference.gemm(**arrays), 2e-3)  # One rounding.


@pytest.mark.parametrize(
    ("specs", "out_sharding", "message"),
    [
        ({"x": P(None, ROWS), "w": P(None, ROWS)}, None, "contracted.*pass out_sharding"),
        ({"x": P(ROWS), "w": P(ROWS)}, None, "mesh axis twice: pass out_sharding"),
        ({}, P("heads"), "only explicit mesh axes.*'heads'"),
        ({}, P(None, None, ROWS), "3 entries, but the result has 2 axes"),
        ({}, P(unreduced={ROWS}), "unreduced over"),
    ],
)
def test_an_ambiguous_or_impossible_sharding_is_an_error(specs, out_sharding, message):
    with pytest.raises(ValueError, match=message):
        run_on(
            cpu_mesh(),
            lambda a: jg.gemm(**a, out_sharding=out_sharding),
            CASES["gemm"].inputs(),
            specs,
        )


def sharded_fp8_weights(axis_type, columns, scales_spec):
    x, w = block_scaled((16, 256), (1, 128)), block_scaled((columns, 256), (128, 128))

    def multiply(arrays):
        return jg.fp8_gemm(x, jg.BlockScaled(**arrays, block=w.block))

    mesh = cpu_mesh(axis_type, axis_type, shape=(1, 8))
    arrays = {"values": w.values, "scales": w.scales}
    y, _ = run_on(mesh, multiply, arrays, {"values": P(MODEL), "scales": scales_spec})
    reference.assert_gemm(np.asarray(y), x, w, reference.FROM_FP8)


@pytest.mark.parametrize(
    ("axis_type", "columns", "scales_spec"),
    [(EXPLICIT, 1024, P(MODEL)), (EXPLICIT, 1024, P()), (AUTO, 1536, P())],
)
def test_sharded_fp8_weights(axis_type, columns, scales_spec):
    sharded_fp8_weights(axis_type, columns, scales_spec)


def test_a_shard_boundary_inside_a_scale_block_is_an_error():
    with pytest.raises(ValueError, match=r"1536.*8 ways.*inside a scale block of 128"):
        sharded_fp8_weights(EXPLICIT, 1536, P())


@pytest.mark.parametrize(
    ("name", "model"), [("fused", AUTO), ("grouped", AUTO), ("grouped", EXPLICIT)]
)
def test_auto_mesh(name, model):
    case = CASES[name]
    specs = {"x": P(ROWS), "w": P(MODEL)}
    actual, _ = run_on(cpu_mesh(AUTO, model), value_and_gradients(case.ours), case.inputs(), specs)
    assert_matches(actual, expected(name))


def data_parallel(function):
    """Each device has some rows, and all have the weights."""

    def local(**arrays):
        if "offsets" in arrays:
            arrays["offsets"] -= lax.axis_index(ROWS) * (M // 4)
        return function(**arrays)

    x_spec = P(None, ROWS) if function is CASES["planes"].ours else P(ROWS)
    return local, {"x": x_spec, "scale": P(ROWS), "residual": P(ROWS)}, P(ROWS)


def column_parallel(function):
    return function, {"w": P(MODEL) if function is jg.gemm else P(None, MODEL)}, P(None, MODEL)


def expert_parallel(function):
    def local(expert_ids, **arrays):
        first = lax.axis_index(ROWS) * (E // 4)
        return lax.psum(function(**arrays, expert_ids=expert_ids - first), ROWS)

    return local, {"w": P(ROWS)}, P()


def shard_mapped(local, specs, out_spec, **options):
    def call(**arrays):
        in_specs = {name: specs.get(name, P()) for name in arrays}
        return jax.shard_map(
            lambda own: local(**own), in_specs=(in_specs,), out_specs=out_spec, **options
        )(arrays)

    return call


@pytest.mark.parametrize(
    ("name", "scheme"),
    [(name, data_parallel) for name in CASES if "-kn" not in name]
    + [("gemm", column_parallel), ("grouped-fp8", column_parallel), ("grouped", expert_parallel)],
)
def test_shard_map(name, scheme):
    local, specs, out_spec = scheme(CASES[name].ours)
    function = value_and_gradients(shard_mapped(local, specs, out_spec))
    actual, _ = run_on(cpu_mesh(), function, CASES[name].inputs(), specs)
    assert_matches(actual, expected(name))


@pytest.mark.parametrize("options", [{"check_vma": False}, {"axis_names": {ROWS}}])
def test_shard_map_unchecked_or_over_part_of_an_explicit_mesh(options):
    local, specs, out_spec = data_parallel(jg.grouped_gemm)
    function = value_and_gradients(shard_mapped(local, specs, out_spec, **options))
    rest = {"w": P(None, MODEL)} if "axis_names" in options else {}
    # In float32, since XLA:CPU aborts on a 16-bit psum over part of a mesh, whoever asks for it.
    floats, routing = split_floats(CASES["grouped"].inputs())
    arrays = {name: a.astype(np.float32) for name, a in floats.items()} | routing
    actual, _ = run_on(cpu_mesh(), function, arrays, specs | rest)
    for name, a in actual.items():
        reference.assert_close(np.asarray(a), expected("grouped")[name])


def test_a_replicated_weight_in_a_scan_under_shard_map_has_its_gradient_summed_once():
    def layers(gemm):
        def run(x, w):
            return lax.scan(lambda _, x: (None, gemm(x, w)), None, jnp.stack([x, 2 * x]))[1]

        return run

    arrays, specs = CASES["gemm"].inputs(), {"x": P(ROWS)}
    function = value_and_gradients(shard_mapped(layers(jg.gemm), specs, P(None, ROWS)))
    actual, _ = run_on(cpu_mesh(), function, arrays, specs)
    assert_matches(actual, in_float64(value_and_gradients(layers(CASES["gemm"].twin)), arrays))
