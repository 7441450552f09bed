"""`explain` lists a program's operations as the lowering will see them, without compiling."""

import functools
import inspect
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.meshes import AUTO, cpu_mesh
from support.running import cuda_target, lower_for_cuda, without_compiling

import jax_gemm as jg
from benchmarks.lowering import kernel_names
from jax_gemm._src.jit import cache


def array(*shape, dtype=jnp.bfloat16, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


X, W, SQUARE = array(64, 128), array(256, 128), array(128, 128)
FLOAT32 = array(64, 128, dtype=jnp.float32), array(256, 128, dtype=jnp.float32)


@pytest.fixture(autouse=True)
def target():
    with cuda_target():
        yield


def project(x, w):
    return jg.gemm(x, w)  # marked


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    [offset] = (i for i, line in enumerate(lines) if "# marked" in line)
    return first + offset


def with_gradients(function):
    return jax.value_and_grad(lambda *a: jnp.square(function(*a)).sum(), (0, 1))


def test_a_record_describes_its_gemm():
    [record] = jg.explain(project)(X, W)
    assert (record.file, record.line) == (__file__, line_of(project))
    assert (record.operation, record.shapes) == ("gemm", ("bfloat16[64,128]", "bfloat16[256,128]"))
    assert record.plan.split()[1] in record.kernels[0]
    assert (record.fallback, record.copies) == (None, ())
    [large] = jg.explain(project)(array(8192, 8192), array(8192, 8192))
    assert 0 < 50 * record.microseconds < large.microseconds


def test_arguments_may_be_arrays_types_or_keywords():
    x = jnp.ones(X.shape, X.dtype)
    assert jg.explain(project)(X, W) == jg.explain(project)(x, w=W)


def test_the_plan_follows_the_config():
    config = jg.Config(backend="mma", tile=(32, 64, 64), stages=3, swap_ab=False, split_k=16)
    [record] = jg.explain(functools.partial(jg.gemm, config=config))(
        array(8, 4096), array(64, 4096)
    )
    assert record.plan.startswith("mma 32x64x64 stages=3 split_k=16")
    assert record.kernels == (record.kernels[0], record.kernels[0] + "_finish")


def scanned(x, w):
    return lax.scan(lambda x, _: (project(x, w), None), x, length=3)[0]


@jax.custom_vjp
def custom(x, w):
    return project(x, w)


custom.defvjp(lambda x, w: (project(x, w), (x, w)), lambda r, g: jax.vjp(project, *r)[1](g))
jitted = jax.jit(project)


@pytest.mark.parametrize(
    ("function", "forward", "with_backward"),
    [
        (project, 1, 3),
        (jitted, 1, 3),
        (lambda x, w: jitted(jitted(x, w), w), 2, 6),
        (scanned, 1, 3),
        (jax.checkpoint(lambda x, w: jnp.sin(project(x, w))), 1, 4),
        (lambda x, w: jax.vmap(project, (0, None))(x.reshape(2, 32, 128), w), 1, 3),
    ],
    ids=["bare", "jit", "jit twice", "scan", "checkpoint", "vmap"],
)
def test_every_gemm_has_the_users_line(function, forward, with_backward):
    for own, count in ((function, forward), (with_gradients(function), with_backward)):
        records = jg.explain(own)(X, SQUARE)
        assert [(r.file, r.line) for r in records] == [(__file__, line_of(project))] * count


def test_a_custom_backward_rule_has_one_of_the_users_lines():
    def caller(x, w):
        return custom(x, w)  # marked

    forward, dgrad, wgrad = jg.explain(with_gradients(caller))(X, SQUARE)
    assert forward.line == line_of(project)
    # Which of the two depends on JAX's version.
    assert dgrad.line == wgrad.line in (line_of(project), line_of(caller))
    assert forward.file == dgrad.file == wgrad.file == __file__


def test_equal_calls_keep_their_own_lines_backward_too():
    def two(x, w):
        x = jg.gemm(x, w)  # marked
        return jg.gemm(x, w)

    lines = [r.line - line_of(two) for r in jg.explain(with_gradients(two))(X, SQUARE)]
    assert lines == [0, 1, 1, 1, 0, 0]


def test_what_a_gpu_would_not_run_is_left_out():
    def function(x, w):
        jg.fp8_gemm(x, w)
        return lax.platform_dependent(x, w, cpu=jg.fp8_gemm, default=jg.gemm)

    assert [r.operation for r in jg.explain(function)(X, W)] == ["gemm"]


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_shapes_are_those_of_one_device(manual):
    mesh, specs = cpu_mesh(), (P("rows"), P("model"))
    x, w = (
        array(*a.shape, sharding=NamedSharding(mesh, s)) for a, s in zip((X, W), specs, strict=True)
    )
    mapped = jax.shard_map(project, mesh=mesh, in_specs=specs, out_specs=P("rows", "model"))
    with jax.set_mesh(mesh):
        records = jg.explain(with_gradients(mapped if manual else project))(x, w)
    assert records[0].shapes == ("bfloat16[16,128]", "bfloat16[128,128]")
    assert [(r.line, r.fallback) for r in records] == [(line_of(project), None)] * 3


SIZES = array(2, dtype=jnp.int32)
EXPERTS32 = array(2, 128, 64, dtype=jnp.float32)


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (jg.gemm, FLOAT32, [("gemm", "not float32")]),
        (
            functools.partial(jg.gemm, config=jg.Config(backend="xla")),
            (X, W),
            [("gemm", 'Config(backend="xla") asks')],
        ),
        (
            functools.partial(jg.gemm, epilogue=jax.nn.softmax),
            (X, W),
            [("gemm", None), ("epilogue", "reduce_max")],
        ),
        (
            lambda x, w: jg.dot_general(x, w, (([1], [1]), ([], []))),
            FLOAT32,
            [("dot_general", "runs as lax.dot_general: the operands are float32")],
        ),
        (
            jg.ragged_dot,
            (FLOAT32[0], EXPERTS32, SIZES),
            [("grouped_gemm", "runs in XLA: the operands are float32")],
        ),
    ],
    ids=["float32", "xla", "epilogue", "dot_general", "ragged_dot"],
)
def test_a_fallback_has_its_reason_and_no_warning(function, args, expected):
    with warnings.catch_warnings(action="error"):
        records = jg.explain(function)(*args)
    for record, (operation, reason) in zip(records, expected, strict=True):
        assert (record.operation, record.file) == (operation, __file__)
        assert bool(record.kernels) == bool(record.plan) == (reason is None)
        assert record.fallback is None if reason is None else reason in record.fallback


def test_an_old_gpu_falls_back(monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TARGET", "sm_75")
    [record] = jg.explain(project)(X, W)
    assert "need sm_80 or later" in record.fallback
    assert record.kernels == ()


def test_an_auto_mesh_is_seen_in_arguments_in_jit_and_in_the_context():
    mesh = cpu_mesh(AUTO, AUTO)
    rows = NamedSharding(mesh, P("rows"))
    found = [
        jg.explain(project)(array(64, 128, sharding=rows), W),
        jg.explain(jax.jit(project, in_shardings=(rows, None)))(X, W),
    ]
    with jax.set_mesh(mesh):
        constrained = functools.partial(jax.lax.with_sharding_constraint, shardings=P("rows"))
        found.append(jg.explain(lambda x, w: constrained(project(x, w)))(X, W))
    for [record] in found:
        assert record.shapes[0] == "bfloat16[16,128]"
        assert record.kernels
        assert record.fallback is None


def test_copies_belong_to_the_gemm_that_needs_them():
    def three(x, w):
        return project(x, w), project(x[:, :100], w[:50, :100]), project(x, w[:8])

    assert [r.copies for r in jg.explain(three)(X, W)] == [
        (),
        (
            "pads bfloat16[64,100] to bfloat16[64,104]",
            "pads bfloat16[50,100] to bfloat16[50,104]",
            "trims bfloat16[64,56] to bfloat16[64,50]",
        ),
        (),
    ]


def test_an_fp8_gemm_lists_its_quantisers():
    records = jg.explain(jg.fp8_gemm)(X, W)
    assert [r.operation for r in records] == ["quantize", "quantize", "fp8_gemm"]
    assert [r.shapes for r in records[:2]] == [("bfloat16[64,128]",), ("bfloat16[256,128]",)]


def test_the_pass_that_two_gradients_share_is_listed_once():
    def loss(x, w):
        offsets = jnp.zeros(3, jnp.int32)
        return jg.grouped_fp8_gemm(x, w, offsets, fp8_gradients=True).sum()

    records = jg.explain(jax.grad(loss, (0, 1)))(X, array(2, 256, 128))
    passes = [r.shapes[0] for r in records if r.operation == "quantize_columns"]
    assert passes == ["bfloat16[64,256]", "float8_e4m3fn[64,128]"]


def test_a_pair_of_weights_shares_passes_but_two_layers_do_not():
    @jax.jit
    def layer(x, weights, choices):
        return jg.moe(x, *weights, *choices, fp8=True)

    def loss(x, *rest):
        return layer(layer(x, *rest), *rest).sum()

    weights = (array(2, 256, 128),) * 2, array(2, 128, 256)
    choices = array(64, 2, dtype=jnp.int32), array(64, 2)
    records = jg.explain(jax.grad(loss, (0, 1)))(X, weights, choices)
    # In each layer: x, the hidden rows, and the cotangents of the gate, of up and of the result.
    assert sum(r.operation == "quantize_columns" for r in records) == 2 * 5


def test_it_prints_as_a_table():
    records = jg.explain(lambda a, b: (project(*a), project(*b)))((X, W), FLOAT32)
    header, kernel, fallback = str(records).splitlines()
    assert header.split() == ["where", "operation", "shapes", "predicted", "runs", "as"]
    assert kernel.startswith(f"test_explain.py:{line_of(project)}  gemm ")
    assert f"{records[0].microseconds:.1f} us" in kernel
    column = header.index("runs as")
    assert (kernel[column:], fallback[column:]) == (records[0].plan, records[1].fallback)
    assert repr(records) == str(records)


@jax.value_and_grad
def training_step(w, x):
    x = jg.gemm(x, w["dense"])
    logits = jg.gemm(x.astype(jnp.float32), w["router"].astype(jnp.float32))
    scores, ids = lax.top_k(logits, 2)
    y = jg.moe(x, w["gate_up"], w["down"], ids, jax.nn.softmax(scores))
    return jnp.square(y.astype(jnp.float32)).sum()


WEIGHTS = {
    "dense": SQUARE,
    "router": array(4, 128),
    "gate_up": array(4, 256, 128),
    "down": array(4, 128, 128),
}


def test_it_compiles_nothing():
    with mock.patch.object(cache, "cubin") as cubin, jax.transfer_guard("disallow"):
        records = jg.explain(training_step)(WEIGHTS, X)
    assert {"route", "combine", "grouped_wgrad"} < {r.operation for r in records}
    cubin.assert_not_called()


@pytest.mark.filterwarnings("ignore::jax_gemm.FallbackWarning")
def test_its_kernels_are_those_of_the_lowered_module():
    listed = {r.kernels[0] for r in jg.explain(training_step)(WEIGHTS, X) if r.kernels}
    with without_compiling():
        module = lower_for_cuda(lambda *a: training_step(*a), WEIGHTS, X)
    assert len(listed) > 6
    assert listed == set(kernel_names(module))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::jax_gemm.FallbackWarning")
def test_its_kernels_are_those_that_the_profiler_sees(tmp_path):
    args = jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype), (WEIGHTS, X))
    records, step = jg.explain(training_step)(*args), jax.jit(training_step)
    jax.block_until_ready(step(*args))
    with jax.profiler.trace(tmp_path):
        for _ in range(3):  # The profiler may drop the kernels at either end.
            jax.block_until_ready(step(*args))
    [path] = Path(tmp_path).rglob("*.xplane.pb")
    seen = {
        event.name
        for plane in jax.profiler.ProfileData.from_file(str(path)).planes
        for line in plane.lines
        if plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
        for event in line.events
        if event.name.startswith("jax_gemm_")
    }
    assert seen == {name for record in records for name in record.kernels}
    assert ["not float32" in r.fallback for r in records if not r.kernels] == [True] * 3
