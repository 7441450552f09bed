"""Wrong arguments raise at trace time, naming the argument, what came and what was expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.inputs import block_scaled, normal

import jax_gemm as jg

X, W, EXPERTS, PLANES = (
    normal((8, 128)),
    normal((32, 128)),
    normal((2, 32, 128)),
    normal((2, 8, 128)),
)
X8, W8 = block_scaled((8, 256), (1, 128)), block_scaled((128, 256), (128, 128))
OFFSETS = [0, 3, 8]


def grouped(*routing, **keywords):
    return jg.grouped_gemm(X, EXPERTS, *routing, **keywords)


def planes(splits, x=PLANES):
    return jg.grouped_gemm(x, EXPERTS, OFFSETS, plane_splits=splits)


VALUE_ERRORS = {
    r"same K.*K=128.*K=64": lambda: jg.gemm(X, W[:, :64]),
    r'pass w_layout="kn"': lambda: jg.gemm(X, W.T),
    r"x must have shape \[..., M, K\] or \[K\], got \(\)": lambda: jg.gemm(X[0, 0], W),
    r"w must have shape \[..., N, K\], got \(128,\)": lambda: jg.gemm(X, W[0]),
    r"\(3, 8, 128\).*\(2, 32, 128\) must broadcast": lambda: jg.gemm(normal((3, 8, 128)), EXPERTS),
    r"w_layout must be.*'NK'": lambda: jg.gemm(X, W, w_layout="NK"),
    r"bias must have shape \(32,\), got \(1, 32\)": lambda: jg.gemm(X, W, bias=normal((1, 32))),
    r"\(32,\) or \(2, 32\), got \(3, 32\)": lambda: grouped(OFFSETS, bias=normal((3, 32))),
    r"N must be even, got 31": lambda: jg.gemm(X, W[:31], glu=jg.swiglu),
    r"out_sharding.*needs a mesh": lambda: jg.gemm(X, W, out_sharding=P("x")),
    r"x must have shape \[M, K\]": lambda: jg.grouped_gemm(PLANES, EXPERTS, OFFSETS),
    r"w must have shape \[E, N, K\]": lambda: jg.grouped_gemm(X, W, OFFSETS),
    r"offsets or group_sizes, got neither": lambda: grouped(),
    r"offsets or group_sizes, got both": lambda: grouped(OFFSETS, group_sizes=[3, 5]),
    r"G=1 groups.*E=2 experts": lambda: grouped([0, 8]),
    r"G \+ 1 entries, got none": lambda: grouped([], []),
    r"expert_ids must have.*G=2.*got 3": lambda: grouped(OFFSETS, [0, 1, 0]),
    r"offsets must have one axis": lambda: grouped([OFFSETS]),
    r"offsets must not decrease, got 5 and then 3": lambda: grouped([0, 5, 3]),
    r"offsets must not be negative, got -1": lambda: grouped(np.array([-1, 5, 8])),
    r"offsets must end within the M=8.*9": lambda: grouped((0, 5, 9)),
    r"group_sizes must not be negative": lambda: grouped(group_sizes=[4, -1]),
    r"group_sizes must end within": lambda: grouped(
        group_sizes=np.array([2**31 - 1] * 2, np.int32)
    ),
    r"strictly increase inside \(0, N=32\), got \(32,\)": lambda: planes((32,)),
    r"strictly increase.*\(8, 8\)": lambda: planes((8, 8)),
    r"P=3 planes": lambda: planes((8, 16)),
    r"x must have shape \[P, M, K\]": lambda: planes((8,), X),
    r"x.block must be": lambda: jg.fp8_gemm(W8, W8),
    r"w.block must be": lambda: jg.fp8_gemm(X8, block_scaled((8, 256), (1, 64))),
    r"same bk": lambda: jg.fp8_gemm(block_scaled((8, 256), (1, 64)), W8),
    r"x.scales must have shape \(8, 2\).*got \(2, 8\)": lambda: jg.fp8_gemm(
        jg.BlockScaled(X8.values, X8.scales.T, X8.block), W8
    ),
    r"block must be two positive": lambda: jg.BlockScaled(None, None, (0, 128)),
    r"got a scalar": lambda: jg.quantize(X[0, 0]),
    r"lhs must be \[M, K\] and rhs \[E, K, N\]": lambda: jg.ragged_dot(X, EXPERTS, [3, 5]),
    r"group_offset must be a scalar": lambda: jg.ragged_dot(
        X, EXPERTS.mT, [3, 5], group_offset=[0, 1]
    ),
}

TYPE_ERRORS = {
    r"x must be bfloat16, float16 or float32, got int32": lambda: jg.gemm(X.astype(np.int32), W),
    r"w must be.*in a BlockScaled": lambda: jg.fp8_gemm(X8, W8.values),
    r"x must be an array, got list": lambda: jg.gemm([1.0] * 128, W),
    r"x is a BlockScaled: use fp8_gemm": lambda: jg.gemm(X8, W8),
    r"out_dtype must be.*int8": lambda: jg.gemm(X, W, out_dtype=jnp.int8),
    r"out_dtype must be.*'bf'": lambda: jg.gemm(X, W, out_dtype="bf"),
    r"config must be a jax_gemm.Config, got dict": lambda: jg.gemm(X, W, config={"stages": 2}),
    r"out_sharding must be": lambda: jg.gemm(X, W, out_sharding="x"),
    r"bias must have a floating dtype": lambda: jg.gemm(X, W, bias=np.arange(32)),
    r"epilogue must be a function, got str": lambda: jg.gemm(X, W, epilogue="gelu"),
    r"epilogue must return one floating": lambda: jg.gemm(X, W, epilogue=lambda y: y > 0),
    r"glu must return one floating": lambda: jg.gemm(X, W, glu=lambda gate, up: (gate, up)),
    r"epilogue must return one floating array": lambda: jg.gemm(
        X, W, glu=lambda gate, up: jax.nn.softmax(gate) * up, epilogue=lambda y: None
    ),
    r"offsets must have an integer dtype, got float": lambda: grouped(jnp.zeros(3)),
    r"expert_ids must have an integer dtype, got bool": lambda: grouped(OFFSETS, [True, False]),
    r"plane_splits must be a tuple of Python ints": lambda: planes(jnp.array([8])),
    r"w.values must be float8_e4m3fn, got bfloat16": lambda: jg.fp8_gemm(
        X, jg.BlockScaled(W, W8.scales, W8.block)
    ),
    r"w.scales must be bfloat16, float16, float32, float8_e8m0fnu or uint8, got int32": lambda: (
        jg.fp8_gemm(X8, jg.BlockScaled(W8.values, W8.scales.astype(np.int32), W8.block))
    ),
    r"block must be a pair of ints": lambda: jg.quantize(X, 128),
    r"a must have a floating dtype": lambda: jg.quantize(np.arange(4)),
    r"dequantize needs a floating dtype": lambda: X8.dequantize(jnp.int32),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_the_error_names_its_cause(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        jax.eval_shape((VALUE_ERRORS | TYPE_ERRORS)[message])


@pytest.mark.parametrize("gemm", [jg.gemm, jax.jit(jg.gemm)], ids=["eager", "jit"])
def test_debug_nans_names_the_operation(gemm):
    x = jnp.full((2, 8), np.nan, jnp.bfloat16)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\) .* in \w*gemm"):
        gemm(x, x)
