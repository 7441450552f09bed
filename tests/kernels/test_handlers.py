"""A hand-made custom call gets an error that names what is wrong, never a crash."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.inputs import block_scaled, int32, normal
from support.reference import assert_gemm

import jax_gemm as jg
from jax_gemm._src.backends import cuda
from jax_gemm._src.core import target
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue.fusion import Fusion

pytestmark = pytest.mark.gpu

X, W, EXPERTS = normal((48, 128)), normal((64, 128)), normal((2, 64, 128))
CALLS = {
    "batched": lambda: jg.gemm(X, W, bias=normal((64,))),
    "grouped": lambda: jg.grouped_gemm(X, EXPERTS, int32(0, 9, 48), int32(1, 0)),
    "fp8": lambda: jg.fp8_gemm(
        block_scaled((48, 128), (1, 128)), block_scaled((64, 128), (64, 128))
    ),
    "wgrad": lambda: jax.grad(lambda w: jg.grouped_gemm(X, w, int32(0, 9, 48)).sum())(EXPERTS),
    "quantize": lambda: jg.quantize(X),
    "square": lambda: jg.gemm(X, normal((128, 128))),
    "residual": lambda: jg.gemm(X, W, epilogue=lambda y: y + normal((48, 64))),
    "permute": lambda: cuda.combine(X, np.zeros((48, 1), np.int32), None, X.dtype),
    "pair": lambda: cuda.grouped_gemm(
        *(Operand(X), Operand(EXPERTS), Groups(int32(0, 9, 48))),
        **{"x2": Operand(X), "w2": Operand(EXPERTS), "fusion": Fusion.identity(X.dtype)},
        config=jg.Config(),
    ),
    "route": lambda: cuda.route(np.zeros((24, 2), np.int32), 4),
    "combine": lambda: cuda.combine(
        X, np.zeros((24, 2), np.int32), np.ones((24, 2), np.float32), X.dtype
    ),
}


def run_tampered(case, tamper):
    """Runs one of `CALLS` after `tamper` has changed the parts of its custom call."""
    ffi_call, real_results = jax.ffi.ffi_call, []

    def tampering(name, results):
        def call(*arguments, **attributes):
            parts = {"name": name, "results": list(results), "arguments": list(arguments)}
            parts |= attributes
            tamper(parts)
            aliases = parts.pop("aliases", None)
            call = ffi_call(parts.pop("name"), parts.pop("results"), input_output_aliases=aliases)
            real_results.extend(results)
            # The operation's own result types, computed from what the tampered call wrote.
            written = call(*parts.pop("arguments"), **parts)[0].ravel()[0]
            return [jnp.full(result.shape, written, result.dtype) for result in results]

        return call

    with mock.patch.object(jax.ffi, "ffi_call", tampering):
        compiled = jax.jit(lambda: CALLS[case]()).lower()
    assert real_results
    return jax.block_until_ready(compiled.compile()())


def argument(index, change):
    def tamper(parts):
        parts["arguments"][index] = change(parts["arguments"][index])

    return tamper


def result(shape, dtype=jnp.bfloat16):
    return lambda parts: parts["results"].__setitem__(0, jax.ShapeDtypeStruct(shape, dtype))


def field(name, value):
    return lambda parts: parts.update({name: value})


def kernel(**changes):
    return lambda parts: parts.update(kernel=dict(parts["kernel"]) | changes)


def as_grouped(parts):
    parts["name"] = "jax_gemm_grouped"
    parts["skips_unrouted"] = np.bool_(False)
    del parts["experts"]


REFUSALS = {
    "x's dtype": ("batched", argument(0, lambda x: x.astype(jnp.float16)), r"x \(.*must have type"),
    "x's rank": ("batched", argument(0, lambda x: x[0]), r"x \(.*at least 2 axes"),
    "an empty x": ("batched", argument(0, lambda x: x[:0]), r"x \(.*must not be empty"),
    "unaligned rows": ("batched", argument(0, lambda x: x[:, :100]), "multiple of 16 bytes"),
    "two Ks": ("batched", argument(1, lambda w: w[:, :64]), "must have the same K"),
    "a short bias": ("batched", argument(2, lambda bias: bias[:, :32]), "an epilogue operand"),
    "no bias": ("batched", lambda parts: parts["arguments"].pop(), "operand is missing"),
    "a spare argument": ("batched", lambda parts: parts["arguments"].append(X), "1 arguments too"),
    "a small result": ("batched", result((47, 64)), "must have 48 rows of 64"),
    "the result's dtype": ("batched", result((48, 64), jnp.float32), r"result \(.*must have type"),
    "no workers": ("batched", field("workers", np.int64(0)), "workers is out of range"),
    "a summed axis": ("batched", field("summed_axes", np.uint32(4)), "summed_axes names an axis"),
    "a zero repeat": ("batched", field("repeats", int32(0)), "repeats must be positive"),
    "many constants": ("batched", field("constants", np.ones(65, np.float32)), "64 constants"),
    "another release": ("batched", kernel(build="0.0.1"), "lowered by jax_gemm 0.0.1.*export it"),
    "no cubin": ("batched", kernel(name="new", cubin=b"text"), "is not a cubin"),
    "a wrong name": ("batched", kernel(name="missing"), "could not find the named kernel"),
    "few ids": ("grouped", argument(3, lambda ids: ids[:1]), r"expert_ids \(.*1 rows of 2"),
    "float ids": ("grouped", argument(3, lambda ids: ids.astype(float)), "must have type"),
    "a matrix for w": ("grouped", argument(1, lambda w: w[0]), r"w \(.*must have 3 axes"),
    "two planes": ("grouped", argument(0, lambda x: jnp.stack([x, x])), "must hold 1 planes"),
    "a short second x": ("pair", argument(3, lambda x: x[1:]), r"second x \(.*48 rows of 128"),
    "no second w": ("pair", lambda parts: parts["arguments"].pop(), "second w is missing"),
    "few scales": ("fp8", argument(2, lambda scales: scales[:5]), r"x_scales \(.*48 rows of 1"),
    "a wrong block": ("fp8", field("block_n", np.int32(32)), "block_n must be 1, 64 or 128"),
    "no experts": ("wgrad", field("experts", np.int32(0)), "experts must be positive"),
    "more experts": ("wgrad", field("experts", np.int32(3)), "one group for each of 3 experts"),
    "another call's kernel": ("wgrad", as_grouped, "belongs to another custom call"),
    "few values": ("quantize", result((47, 128), jnp.float8_e4m3fn), "48 rows of 128"),
    "a's dtype": ("quantize", argument(0, lambda a: a.astype(float)), r"a \(.*must have type"),
    "more ids": ("route", argument(0, lambda ids: jnp.tile(ids, 2)), r"pairs \(.*1 rows of 96"),
    "much padding": ("batched", field("padding", np.int32(16)), "padding is out of range"),
    "x in place": ("square", field("aliases", {0: 0}), r"result \(.*overlaps x"),
    "a residual in place": ("residual", field("aliases", {2: 0}), "overlaps an epilogue operand"),
    "ids in place": ("route", field("aliases", {0: 3}), r"rows \(.*overlaps expert_ids"),
    "y in place": ("permute", field("aliases", {0: 0}), r"result \(.*overlaps y"),
    "few weights": ("combine", argument(2, lambda a: a[:5]), r"weights \(.*24 rows of 2"),
}


@pytest.mark.parametrize(("case", "tamper", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refuses(case, tamper, message):
    if case in ("fp8", "quantize") and not target.current().has_fp8:
        pytest.skip("this GPU has no FP8")
    with pytest.raises(Exception, match=f"jax_gemm: .*{message}"):
        run_tampered(case, tamper)


def test_a_kernel_for_another_gpu_is_refused_and_the_next_call_works():
    other = "sm_90a" if target.current().capability // 10 == 8 else "sm_80"
    with (
        mock.patch.dict(os.environ, JAX_GEMM_TARGET=other),
        pytest.raises(Exception, match=r"built for another architecture.*JAX_GEMM_TARGET"),
    ):
        jax.block_until_ready(jax.jit(lambda x, w: jg.gemm(x, w))(X, W))
    assert_gemm(np.asarray(jax.jit(lambda x, w: jg.gemm(x, w))(X, W)), X, W)
