"""Jobs for the kernels that decode w. In the layout "kn" they contract its rows, as dgrads do."""

import jax
import numpy as np
from quantized.weights import weight
from support import reference
from support.inputs import normal
from support.reference import f64

from jax_gemm._src.api.weights import as_operand
from jax_gemm._src.backends import cuda
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue import trace_program
from jax_gemm._src.epilogue.fusion import Fusion, Input, Result
from kernels.jobs import BF16, EXPERTS, F32, IDS, OFFSETS, ROWS, Job

BOUND = reference.WEIGHT_ONLY
# A weight's K is whole groups, and its N is free.
_SIZES = {"nk": (1111, 576), "kn": (1088, 333)}


def _weight(leading, format, layout, sizes=None, seed=0):
    """And what it is worth, as `[..., n, k]` of the GEMM. A format may come with its group."""
    name, group = (format, None) if isinstance(format, str) else format
    n, k = sizes or _SIZES[layout]
    w = weight((*leading, n, k) if layout == "nk" else (*leading, k, n), name, seed, group)
    return w, f64(w) if layout == "nk" else f64(w).mT


def dense(format, m=300, *, layout="nk", dtype=BF16, sizes=None):
    w, worth = _weight((2,), format, layout, sizes)
    x = normal((2, m, worth.shape[-1]), dtype)

    def function(config, x, w):
        options = {"w_layout": layout, "fusion": Fusion.identity(dtype), "config": config}
        return cuda.batched_gemm(Operand(x), as_operand("w", w), **options)

    return Job(function, (x, w), lambda results: reference.assert_gemm(results[0], x, worth, BOUND))


def _grouped(x, weights, worth, fusion, *, layout="nk", gathered=False, is_sum=False):
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32) if gathered else None

    def function(config, x, weights, offsets, ids, rows):
        w, w2, *_ = *(as_operand("w", own) for own in weights), None
        x, x2 = map(Operand, jax.numpy.split(x, 2, 1)) if is_sum else (Operand(x), None)
        options = {"w_layout": layout, "x_rows": rows, "fusion": fusion, "config": config}
        return cuda.grouped_gemm(x, w, Groups(offsets, ids), x2=x2, w2=w2, **options)

    def check(results):
        picked = x[rows] if gathered else x
        reference.assert_grouped_gemm(results[0], picked, worth, OFFSETS, IDS, BOUND)

    return Job(function, (x, weights, OFFSETS, IDS, rows), check)


def grouped(format, *, layout="nk", gathered=False, sizes=None):
    w, worth = _weight((EXPERTS,), format, layout, sizes)
    x = normal((ROWS, worth.shape[-1]))
    return _grouped(x, [w], worth, Fusion.identity(BF16), layout=layout, gathered=gathered)


def gated(format, *, is_pair=False, width=323):
    if is_pair:
        made = (_weight((EXPERTS,), format, "nk", (width, 320), seed) for seed in range(2))
        weights, (gate, up) = zip(*made, strict=True)
    else:
        w, worth = _weight((EXPERTS,), format, "nk", (2 * width, 320))
        weights, (gate, up) = [w], np.split(worth, 2, 1)
    fusion = Fusion((Result(BF16),), trace_program(lambda g, u: g - 2 * u, [F32, F32]), gated=True)
    return _grouped(normal((ROWS, 320)), weights, gate - 2 * up, fusion, gathered=True)


def pair_of_terms(format):
    made = (_weight((EXPERTS,), format, "kn", (320, 171), seed) for seed in range(2))
    weights, worths = zip(*made, strict=True)
    x, worth = normal((ROWS, 342)), np.concatenate(worths, 2)
    return _grouped(x, weights, worth, Fusion.identity(BF16), layout="kn", is_sum=True)


def row_sums(format):
    """As in a layer's first dgrad."""
    w, worth = _weight((EXPERTS,), format, "kn", (320, 208))
    x, other = normal((ROWS, 208)), normal((ROWS, 2 * 320))
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32)
    fusion = Fusion(
        (Result(BF16, "halves"), Result(F32, "row_sum")),
        trace_program(lambda y, a, b: (y * a, y * b, y * y), [F32, BF16, BF16]),
        (Input(halves=True),),
    )

    def function(config, x, w, offsets, ids, other, rows):
        options = {"w_layout": "kn", "x_rows": rows, "fusion": fusion, "config": config}
        operands = Operand(x), as_operand("w", w), Groups(offsets, ids)
        return cuda.grouped_gemm(*operands, inputs=[other], **options)

    def check(results):
        y = reference.grouped_gemm(x[rows], worth, OFFSETS, IDS)
        reference.assert_close(results[0], np.tile(y, 2) * f64(other), BOUND)
        reference.assert_close(results[1], (y * y).sum(1, keepdims=True), BOUND)

    return Job(function, (x, w, OFFSETS, IDS, other, rows), check)
