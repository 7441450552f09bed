"""Lowers every operation for an H100 with the installed package, which needs no GPU."""

import os
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp

import jax_gemm as jg
from jax_gemm._src.jit import nvrtc

os.environ["JAX_GEMM_TARGET"] = "sm_90a"
warnings.simplefilter("error", jg.FallbackWarning)

package = Path(jg.__file__).parent
assert "site-packages" in package.parts, f"{package} is not the installed package"
assert (package / "py.typed").exists()


def grouped(x: jax.Array, w: jax.Array) -> jax.Array:
    return jg.grouped_gemm(x, w, group_sizes=[200, 56])


def in_fp8(x: jax.Array, w: jax.Array) -> jax.Array:
    return jg.grouped_fp8_gemm(x, w, group_sizes=[200, 56], fp8_gradients=True).sum()


def layer(x: jax.Array, w: jax.Array) -> jax.Array:
    ids = jnp.zeros((len(x), 2), jnp.int32)
    return jg.moe(x, w, w[:, :128].mT, ids, jnp.ones(ids.shape))


def parts(x: jax.Array, w: jax.Array) -> jax.Array:
    routing = jg.route(jnp.zeros((len(x), 2), jnp.int32), len(w))
    return jg.combine(jg.grouped_gemm(x, w, gather=routing), routing)


def pair(x: jax.Array, w: jax.Array) -> jax.Array:
    ids = jnp.zeros((len(x), 2), jnp.int32)
    return jg.moe(x, (w, w), w.mT, ids, jnp.ones(ids.shape))


# Each call, after the custom calls that it must become.
OPERATIONS = [
    ("batched", lambda x, w: jg.gemm(x, w, epilogue=jax.nn.gelu)),
    ("grouped", grouped),
    ("grouped_wgrad", jax.grad(lambda x, w: grouped(x, w).sum(), argnums=1)),
    ("fp8", jg.fp8_gemm),
    ("grouped_fp8", lambda x, w: jg.grouped_fp8_gemm(x, w, group_sizes=[200, 56])),
    ("batched", lambda x, w: jg.gemm(x, jg.quantize_weight(w, "mxfp4"))),
    ("quantize_columns grouped_fp8_wgrad", jax.grad(in_fp8, argnums=1)),
    ("unsorted", lambda x, w: layer(x[:1], w)),
    ("quantize", lambda x, w: jg.quantize(x)),
    *(("route grouped combine", function) for function in (layer, parts, pair)),
]

x = jax.ShapeDtypeStruct((256, 512), jnp.bfloat16)
w = jax.ShapeDtypeStruct((2, 256, 512), jnp.bfloat16)
for targets, operation in OPERATIONS:
    text = jax.jit(operation).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    for target in targets.split():
        assert f"@jax_gemm_{target}(" in text, f"jax_gemm_{target} is missing"
print(f"Lowered {len(OPERATIONS)} operations on JAX {jax.__version__}, NVRTC {nvrtc.version()}")
