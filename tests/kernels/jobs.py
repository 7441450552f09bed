"""Work for a kernel to do, each with its check against float64.

The shapes leave a partial tile on every axis, and give a persistent CTA several tiles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from support import reference
from support.inputs import block_scaled, int32, normal, offsets_of, with_nan
from support.reference import f64

import jax_gemm as jg
from jax_gemm._src.backends import cuda
from jax_gemm._src.core.formats import Format
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue import trace_program
from jax_gemm._src.epilogue.fusion import Fusion, Input, Result
from jax_gemm._src.ops.row_blocks import RowBlocks

BF16, F32 = np.dtype(bfloat16), np.dtype(np.float32)

# More groups than a warp reads at once; ids that repeat or name no expert; rows outside all groups.
SIZES = [300, 0, 1, 129, 17, 64, 530, 8, *[3, 0, 21] * 10, 257]
OFFSETS = offsets_of(SIZES) + np.int32(5)
IDS = int32(2, 1, 0, -1, 4, 2, 0, 6, *[0, 2, 4] * 10, 1)
ROWS, EXPERTS = int(OFFSETS[-1]) + 70, 6


class Job(NamedTuple):
    function: Callable  # of a Config, then the arguments
    arguments: tuple
    check: Callable  # of the function's result


def _operands(x_shape, w_shape, block, dtype=bfloat16):
    if block:
        return block_scaled(x_shape, (1, block[1])), block_scaled(w_shape, block)
    return normal(x_shape, dtype), normal(w_shape, dtype, scale=w_shape[-1] ** -0.5)


def _operand(a):
    if isinstance(a, jg.BlockScaled):
        return Operand(a.values, a.scales, format=Format("fp8", a.block))
    return Operand(a)


def _batched(x, w, **options):
    return cuda.batched_gemm(_operand(x), _operand(w), **options)


def _grouped(x, w, offsets, ids, **options):
    operands = _operand(x), _operand(w), Groups(offsets, ids)
    return cuda.grouped_gemm(*operands, **options)


def _stored(w, layout):
    if layout == "kn" and isinstance(w, jg.BlockScaled):
        return jg.BlockScaled(w.values.mT, w.scales.mT, w.block[::-1])
    return w if layout == "nk" else w.mT


def _bounds(block):
    return reference.FROM_FP8 if block else reference.FROM_16_BIT


def dense(m=600, n=1112, k=848, *, batch=(), layout="nk", block=None, dtype=bfloat16, out=None):
    x, w = _operands((*batch, m, k), (*batch, n, k), block, dtype)

    def function(config, x, w):
        fusion = Fusion.identity(out or dtype)
        return _batched(x, w, w_layout=layout, fusion=fusion, config=config)

    def check(results):
        reference.assert_close(results[0], reference.gemm(x, w), _bounds(block))

    return Job(function, (x, _stored(w, layout)), check)


def dense_gradient():
    """Both operands transposed, and a sum over a batch axis that cannot fold into K."""
    a, b = normal((3, 2, 333, 200)), normal((3, 2, 333, 328))

    def function(config, a, b):
        layouts = {"x_layout": "km", "w_layout": "kn", "summed_axes": (0,)}
        return _batched(a, b, **layouts, fusion=Fusion.identity(BF16), config=config)

    def check(results):
        reference.assert_close(results[0], (f64(a).swapaxes(2, 3) @ f64(b)).sum(0, keepdims=True))

    return Job(function, (a, b), check)


def grouped(*, layout="nk", block=None, gathered=False, n=2088, k=336, out=BF16):
    x, w = _operands((ROWS, k), (EXPERTS, n, k), block)
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32) if gathered else None

    def function(config, x, w, offsets, ids, rows):
        return _grouped(
            x,
            w,
            offsets,
            ids,
            **{"w_layout": layout, "x_rows": rows},
            **{"fusion": Fusion.identity(out), "config": config},
        )

    def check(results):
        picked = f64(x)[rows] if gathered else x
        reference.assert_grouped_gemm(results[0], picked, w, OFFSETS, IDS, _bounds(block))

    return Job(function, (x, _stored(w, layout), OFFSETS, IDS, rows), check)


def unsorted(*, block=None, k=1200, width=328):
    """Gated, with a bias for each expert. In FP8 the kernel quantises x."""
    ids = IDS[:12]
    x, w = normal((4, k)), _operands((1, k), (EXPERTS, 2 * width, k), block)[1]
    bias = normal((EXPERTS, 2 * width))
    program = trace_program(lambda gate, up, a, b: gate + a - 2 * (up + b), [F32, F32, BF16, BF16])
    fusion = Fusion((Result(BF16),), program, (Input(halves=True, per_group=True),), gated=True)

    def function(config, x, w, ids, bias):
        options = {"in_fp8": bool(block), "fusion": fusion, "inputs": [bias], "config": config}
        return cuda.unsorted_gemm(x, _operand(w), ids, **options)

    def check(results):
        rows = f64(jg.quantize(x, (1, block[1])) if block else x).repeat(3, 0)
        y = np.einsum("mk,mnk->mn", rows, f64(w)[ids % EXPERTS]) + f64(bias)[ids % EXPERTS]
        gate, up = np.split(y * (ids % EXPERTS == ids)[:, None], 2, 1)
        reference.assert_close(results[0], gate - 2 * up, _bounds(block))

    return Job(function, (x, w, ids, bias), check)


def planes(splits):
    x, w = _operands((len(splits) + 1, ROWS, 24), (EXPERTS, 520, 24), None)

    def function(config, x, w, offsets, ids):
        fusion = Fusion.identity(BF16)
        return _grouped(x, w, offsets, ids, plane_splits=splits, fusion=fusion, config=config)

    def check(results):
        pairs = zip(x, np.split(w, splits, 1), np.split(results[0], splits, 1), strict=True)
        for plane, columns, result in pairs:
            reference.assert_close(result, reference.grouped_gemm(plane, columns, OFFSETS, IDS))

    return Job(function, (x, w, OFFSETS, IDS), check)


def wgrad(*, gathered=None, ids=IDS, out=BF16):
    a, b = normal((ROWS, 712)), normal((ROWS, 840))
    experts = len(SIZES) if ids is None else EXPERTS
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32)
    if not gathered:
        a, b = (with_nan(with_nan(m, np.s_[:5]), np.s_[OFFSETS[-1] :]) for m in (a, b))

    def function(config, a, b, offsets, ids, rows):
        groups, index = Groups(offsets, ids), {f"{gathered}_rows": rows}
        return cuda.grouped_wgrad(
            Operand(a),
            Operand(b),
            groups,
            experts=experts,
            out_dtype=out,
            config=config,
            **((gathered and index) or {}),
        )

    def check(result):
        left, right = (f64(m[rows] if gathered == name else m) for name, m in (("a", a), ("b", b)))
        expected = np.zeros(result.shape)
        for group, expert in reference.groups(OFFSETS, ids, ROWS, experts):
            expected[expert] += left[group].T @ right[group]
        for actual, wanted in zip(result, expected, strict=True):
            reference.assert_close(actual, wanted)

    return Job(function, (a, b, OFFSETS, ids, rows), check)


def fp8_wgrad(*, ids=IDS):
    """With the pass that quantises: of 16-bit rows, and of gathered rows that are FP8 already."""
    a, b = normal((ROWS, 333), scale=1e-12), block_scaled((ROWS, 520), (1, 128))
    a = with_nan(with_nan(a, np.s_[:5]), np.s_[OFFSETS[-1] :])
    experts = len(SIZES) if ids is None else EXPERTS
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32)

    def function(config, a, b, offsets, ids, rows):
        blocks = RowBlocks.of(Groups(offsets, ids), ROWS)
        a = cuda.quantize_columns(Operand(a), blocks.rows, None)
        b = cuda.quantize_columns(_operand(b), blocks.rows, rows)
        options = {"experts": experts, "out_dtype": F32, "config": config}
        return cuda.grouped_wgrad(a, b, blocks.groups, **options)

    def through_fp8(block):
        scales = np.maximum(np.abs(block).max(0), 1e-30).astype(F32) / F32.type(448)
        return f64((block.astype(F32) / scales).astype(float8_e4m3fn)) * scales

    def check(result):
        left, right, expected = f64(a), f64(b)[rows], np.zeros(result.shape)
        for group, expert in reference.groups(OFFSETS, ids, ROWS, experts):
            for start in range(group.start, group.stop, 128):
                block = slice(start, min(start + 128, group.stop))
                expected[expert] += through_fp8(left[block]).T @ through_fp8(right[block])
        for actual, wanted in zip(result, expected, strict=True):
            reference.assert_close(actual, wanted, reference.FROM_FP8)

    return Job(function, (a, b, OFFSETS, ids, rows), check)


def gated(*, layout="nk", block=None, width=328, kept=BF16):
    """Every kind of operand, and a second result in halves."""
    x, w = _operands((ROWS, 208), (EXPERTS, 2 * width, 208), block)
    bias, scale = normal((len(IDS), 2 * width)), normal((ROWS, 1), F32)
    residual, shift = normal((ROWS, width)), normal((1, width), F32)

    def elementwise(gate, up, gate_bias, up_bias, scale, residual, shift):
        gate, up = gate + gate_bias, up + up_bias
        return gate * up * scale + residual + shift, gate, up

    fusion = Fusion(
        (Result(BF16), Result(kept, "halves")),
        trace_program(elementwise, [F32, F32, BF16, BF16, F32, BF16, F32]),
        (Input(halves=True, per_group=True), Input(), Input(), Input()),
        gated=True,
    )

    def function(config, x, w, offsets, ids, *operands):
        return _grouped(
            x,
            w,
            offsets,
            ids,
            **{"w_layout": layout, "fusion": fusion},
            **{"inputs": operands, "config": config},
        )

    def check(results):
        before = reference.grouped_gemm(x, w, OFFSETS, IDS)
        for group, expert in enumerate(IDS):
            before[OFFSETS[group] : OFFSETS[group + 1]] += f64(bias[group]) * (
                0 <= expert < EXPERTS
            )
        gate, up = np.split(before, 2, 1)
        reference.assert_close(results[0], gate * up * f64(scale) + f64(residual) + f64(shift))
        reference.assert_close(results[1], before)

    return Job(function, (x, _stored(w, layout), OFFSETS, IDS, bias, scale, residual, shift), check)


def pair_of_halves(*, layout="nk", block=None, gathered=False, width=328):
    """Gate and up in buffers of their own."""
    x, gate = _operands((ROWS, 208), (EXPERTS, width, 208), block)
    up = jax.tree.map(lambda a: np.roll(a, 1, 0), gate)
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32) if gathered else None
    program = trace_program(lambda gate, up: gate - 2 * up, [F32, F32])

    def function(config, x, gate, up, offsets, ids, rows):
        fusion = Fusion((Result(BF16),), program, gated=True)
        options = {"w_layout": layout, "x_rows": rows, "fusion": fusion, "config": config}
        return _grouped(x, gate, offsets, ids, w2=_operand(up), **options)

    def check(results):
        picked, w = f64(x)[rows] if gathered else x, f64(gate) - 2 * f64(up)
        reference.assert_grouped_gemm(results[0], picked, w, OFFSETS, IDS, _bounds(block))

    return Job(function, (x, _stored(gate, layout), _stored(up, layout), OFFSETS, IDS, rows), check)


def pair_of_terms(*, layout="nk", n=1112, k=170):
    """The sum of two GEMMs, as in the dgrad of a pair."""
    x, w = _operands((ROWS, 2 * k), (EXPERTS, n, 2 * k), None)

    def function(config, x, x2, w, w2, offsets, ids):
        options = {"w_layout": layout, "fusion": Fusion.identity(BF16), "config": config}
        return _grouped(x, w, offsets, ids, x2=Operand(x2), w2=Operand(w2), **options)

    def check(results):
        reference.assert_grouped_gemm(results[0], x, w, OFFSETS, IDS)

    weights = (_stored(half, layout) for half in np.split(w, 2, 2))
    return Job(function, (*np.split(x, 2, 1), *weights, OFFSETS, IDS), check)


def row_sums(*, gathered=False, block=None):
    x, w = _operands((ROWS, 208), (EXPERTS, 328, 208), block)
    other = normal((ROWS, 2 * 328))
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32) if gathered else None
    fusion = Fusion(
        (Result(BF16, "halves"), Result(BF16), Result(F32, "row_sum")),
        trace_program(lambda y, a, b: (y * a, y * b, y + a, y * y), [F32, BF16, BF16]),
        (Input(halves=True),),
    )

    def function(config, x, w, offsets, ids, other, rows):
        options = {"fusion": fusion, "config": config}
        return _grouped(x, w, offsets, ids, x_rows=rows, inputs=[other], **options)

    def check(results):
        y = reference.grouped_gemm(f64(x)[rows] if gathered else x, w, OFFSETS, IDS)
        expected = (
            np.tile(y, 2) * f64(other),
            y + f64(other[:, :328]),
            (y * y).sum(1, keepdims=True),
        )
        for actual, wanted in zip(results, expected, strict=True):
            reference.assert_close(actual, wanted, _bounds(block))

    return Job(function, (x, w, OFFSETS, IDS, other, rows), check)


def residual(m=1100, n=1112, k=208):
    """Two arrays as large as the result, in a batch that a sum over another axis feeds."""
    x, w = _operands((2, 3, m, k), (2, 3, n, k), None)
    first, second = normal((1, 3, m, n)), normal((1, 3, m, n), np.float16)
    fusion = Fusion(
        (Result(BF16),),
        trace_program(lambda y, a, b: (y + a) * b, [F32, BF16, np.dtype(np.float16)]),
        (Input(), Input()),
    )

    def function(config, x, w, *operands):
        options = {"summed_axes": (0,), "fusion": fusion, "config": config}
        return _batched(x, w, inputs=operands, **options)

    def check(results):
        y = reference.gemm(x, w).sum(0, keepdims=True)
        reference.assert_close(results[0], (y + f64(first)) * f64(second))

    return Job(function, (x, w, first, second), check)


def quantizing(block):
    x, w = _operands((ROWS, 208), (EXPERTS, 2 * 320, 208), (128, block))
    fusion = Fusion(
        (Result(np.dtype(float8_e4m3fn), "quantized", block),),
        trace_program(jnp.multiply, [F32, F32]),
        gated=True,
    )

    def function(config, x, w, offsets, ids):
        return _grouped(x, w, offsets, ids, fusion=fusion, config=config)

    def check(results):
        exact = np.multiply(*np.split(reference.grouped_gemm(x, w, OFFSETS, IDS), 2, 1))
        amax = np.maximum.reduceat(np.abs(exact), np.arange(0, 320, block), axis=1)
        reference.assert_close(results[1], np.maximum(amax, 1e-4) / 448, 1e-3)
        # Three bits of mantissa round by at most 2^-4 of a value, and by 0.027 on average.
        reference.assert_close(f64(jg.BlockScaled(*results, (1, block))), exact, 0.03)

    return Job(function, (x, w, OFFSETS, IDS), check)


def fp8_activation():
    """An FP8 layer's first GEMM in training: it gathers, quantises and keeps the pre-activation."""
    x, w = _operands((ROWS, 208), (EXPERTS, 2 * 320, 208), (128, 128))
    rows = np.random.default_rng(0).integers(ROWS, size=ROWS, dtype=np.int32)
    fusion = Fusion(
        (Result(np.dtype(float8_e4m3fn), "quantized", 128), Result(BF16, "halves")),
        trace_program(lambda gate, up: (jg.swiglu(gate, up), gate, up), [F32, F32]),
        gated=True,
    )

    def function(config, x, w, offsets, ids, rows):
        return _grouped(x, w, offsets, ids, x_rows=rows, fusion=fusion, config=config)

    def check(results):
        before = reference.grouped_gemm(f64(x)[rows], w, OFFSETS, IDS)
        gate, up = np.split(before, 2, 1)
        hidden = gate * (1 + np.tanh(gate / 2)) / 2 * up
        reference.assert_close(f64(jg.BlockScaled(*results[:2], (1, 128))), hidden, 0.03)
        reference.assert_close(results[2], before, reference.FROM_FP8)

    return Job(function, (x, w, OFFSETS, IDS, rows), check)
