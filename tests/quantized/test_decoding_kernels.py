"""Every code meets every scale inside the kernels, forward and in x's gradient."""

import functools

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from support.reference import f64
from support.running import run

import jax_gemm as jg

pytestmark = pytest.mark.gpu

K = 32
BYTES = np.arange(256, dtype=np.uint8)


def each_with_each(codes, scales):
    """Weights of one row each, so that no NaN spreads. A row repeats one code."""
    codes, scales = np.meshgrid(codes, scales)
    return np.repeat(codes.reshape(-1, 1, 1), K, 2), scales.reshape(-1, 1, 1)


def packed(format, scales, **options):
    codes, scales = each_with_each(BYTES[:16], scales)
    codes, scales = codes[..., ::2] * 17, scales.repeat(2 if format == "nvfp4" else 1, 2)
    return jg.PackedWeight.from_codes(codes, scales, format, **options)


def int4(dtype):
    scales = np.array([0.25, -7, 2.0**-24, 2.0**-14, np.nan], dtype).repeat(17)
    zeros = np.tile(np.arange(17), 5).repeat(16).reshape(-1, 1, 1)
    return packed("int4", scales, group_size=K, zeros=zeros)


WEIGHTS = {
    "mxfp4": lambda: packed("mxfp4", BYTES),
    "nvfp4": lambda: packed("nvfp4", BYTES.view(float8_e4m3fn), multiplier=0.5),
    "int4, bfloat16 scales": lambda: int4(bfloat16),
    "int4, float16 scales": lambda: int4(np.float16),
    "int4, float32 scales": lambda: int4(np.float32),
    "fp8": lambda: jg.BlockScaled(*each_with_each(BYTES.view(float8_e4m3fn), BYTES), (1, K)),
}


@pytest.mark.parametrize("dtype", [bfloat16, pytest.param(np.float16, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", WEIGHTS)
def test_is_exact(name, dtype, backend_config):
    w = jax.device_get(WEIGHTS[name]())
    count = w.shape[0]

    def both(x, cotangent, w):
        gemm = functools.partial(jg.gemm, w=w, out_dtype=np.float32, config=backend_config)
        y, pullback = jax.vjp(gemm, x)
        return y, *pullback(cotangent)

    y, dx = run(both, np.full((count, 1, K), 1 / K, dtype), np.ones((count, 1, 1), np.float32), w)
    with np.errstate(over="ignore", invalid="ignore"):
        worth = f64(f64(w).astype(np.float32).astype(dtype))
    np.testing.assert_array_equal(f64(y), worth[..., :1])
    np.testing.assert_array_equal(f64(dx), worth)
