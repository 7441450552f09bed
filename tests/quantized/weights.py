"""Random weights in each format, whose elements have a variance near 1 / K."""

import dataclasses

import jax
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from support.inputs import block_scaled

import jax_gemm as jg

PACKED = {
    "mxfp4": {"format": "mxfp4", "group_size": 32},
    "nvfp4": {"format": "nvfp4", "group_size": 16},
    "int4": {"format": "int4", "group_size": 32},
    "int4 with zeros": {"format": "int4", "group_size": 64},
}
BLOCK_SCALED = {
    "fp8": ((128, 128), np.float32),
    "fp8 per channel": ((1, None), bfloat16),
    "fp8 per tensor": ((None, None), np.float16),
    "mxfp8": ((1, 32), float8_e8m0fnu),
}
FORMATS = [*PACKED, *BLOCK_SCALED]


def natural(shape, name, seed=0, group_size=None):
    """The arguments of `from_codes`."""
    rng, options = np.random.default_rng([seed, *shape]), dict(PACKED[name])
    options["group_size"] = group_size or options["group_size"]
    *rows, k = shape
    groups = (*rows, k // options["group_size"])
    scales = rng.uniform(0.1, 0.5, groups) * max(k, 1) ** -0.5
    own = {
        "mxfp4": {"scales": scales.astype(float8_e8m0fnu)},
        "nvfp4": {
            "scales": (scales * 300).astype(float8_e4m3fn),
            "multiplier": rng.uniform(0.002, 0.004, rows).astype(np.float32),
        },
        "int4": {"scales": scales.astype(bfloat16)},
        "int4 with zeros": {
            "scales": scales.astype(np.float32),
            "zeros": rng.integers(0, 17, groups, np.int32),
        },
    }[name]
    return {"codes": rng.integers(0, 256, (*rows, k // 2), np.uint8), **own, **options}


def weight(shape, name, seed=0, group=None):
    """With NumPy leaves. `group` replaces the format's own group size or block."""
    if name in PACKED:
        return jax.device_get(jg.PackedWeight.from_codes(**natural(shape, name, seed, group)))
    block, dtype = BLOCK_SCALED[name]
    w = block_scaled(shape, group or block, seed=seed)
    return dataclasses.replace(w, scales=(w.scales * 2 * max(shape[-1], 1) ** -0.5).astype(dtype))
