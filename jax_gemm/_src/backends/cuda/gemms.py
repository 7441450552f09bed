"""The GEMMs' custom calls. `Backend` documents their arguments."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_gemm._src import epilogue
from jax_gemm._src.backends.cuda import batch as batching
from jax_gemm._src.backends.cuda import fused, launch, quantization, weights
from jax_gemm._src.backends.cuda.padding import pad_axis, pad_parts, round_up, trim_axis
from jax_gemm._src.core import target
from jax_gemm._src.core.config import Config, for_gradient
from jax_gemm._src.core.formats import BLOCK_ROWS, FP8, Format, Fp8Block
from jax_gemm._src.core.operands import Groups, Operand
from jax_gemm._src.epilogue.fusion import Fusion, Result
from jax_gemm._src.jit import source
from jax_gemm._src.tuning.plan import WARP_COLUMNS, cluster_count
from jax_gemm._src.tuning.problem import Problem
from jax_gemm._src.tuning.select import select_for_share

# The kernels count rows, and bytes within a row, in 32 bits.
MAX_ROWS = 2**30
MAX_COLUMNS = 2**28


def refusal(dtype: DTypeLike) -> str | None:
    """Why the target GPU has no kernel that multiplies in `dtype`; None if it has one."""
    gpu, name = target.current(), np.dtype(dtype).name
    if name not in ("bfloat16", "float16", "float8_e4m3fn"):
        return f"the kernels take bfloat16 and float16 operands, not {name}"
    if gpu.capability < 80:
        return f"the kernels need sm_80 or later, and this GPU is {gpu.arch}"
    if name == "float8_e4m3fn" and not gpu.has_fp8:
        return f"the FP8 kernels need sm_89 or later, and this GPU is {gpu.arch}"
    return None


def batched_gemm(
    x: Operand,
    w: Operand,
    *,
    x_layout: str = "mk",
    w_layout: str = "nk",
    summed_axes: tuple[int, ...] = (),
    fusion: Fusion,
    inputs: Sequence[Array] = (),
    config: Config,
) -> list[Array]:
    x_k_major = x_layout == "mk"
    (w, _), w_k_major = _as_read(x, (w, None), w_layout, fusion, config)
    axes = jnp.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    axes = tuple(1 if axis in summed_axes else size for axis, size in enumerate(axes))
    m, columns = _mn(x, x_k_major), _mn(w, w_k_major) // fusion.parts
    if 0 in (*axes, m, columns):
        return _zeros(fusion, (*axes, m), columns)
    for axis in summed_axes:
        x, w = (a.but(values=pad_axis(a.values, axis, max(a.shape[axis], 1))) for a in (x, w))

    x, w = _aligned_operands(x, w, x_k_major, w_k_major, fusion.parts)
    rows = (*axes, _mn(x, x_k_major))
    inputs = [a if a.shape[-2] == 1 else pad_axis(a, -2, rows[-1]) for a in inputs]
    batch = batching.simplify(
        x.shape[:-2], w.shape[:-2], summed_axes, x_k_major=x_k_major, w_k_major=w_k_major
    )
    x, w = _regrouped(x, batch.x_axes, batch.x_rows), _regrouped(w, batch.w_axes, batch.w_rows)
    results = _launch(
        "fp8" if x.format else "batched",
        _problem(
            x,
            w,
            x_k_major,
            w_k_major,
            kind="batched",
            batch=math.prod(batch.result_axes),
            terms=batch.terms,
        ),
        _arguments(x, w),
        {"summed_axes": np.uint32(sum(summed << i for i, summed in enumerate(batch.summed)))},
        _Epilogue(fusion, inputs, rows, columns),
        config,
    )
    return [trim_axis(result, len(axes), m) for result in results]


def grouped_gemm(
    x: Operand,
    w: Operand,
    groups: Groups,
    *,
    w_layout: str = "nk",
    plane_splits: tuple[int, ...] = (),
    x_rows: Array | None = None,
    x2: Operand | None = None,
    w2: Operand | None = None,
    skips_unrouted: bool = False,
    expert_shards: int = 1,
    fusion: Fusion,
    inputs: Sequence[Array] = (),
    config: Config,
) -> list[Array]:
    (w, w2), w_k_major = _as_read(x, (w, w2), w_layout, fusion, config)
    pairing = "terms" if x2 else "halves" if w2 else None
    parts_in_w = 1 if pairing == "halves" else fusion.parts
    m = x.shape[-2] if x_rows is None else len(x_rows)
    columns = _mn(w, w_k_major) // parts_in_w
    if 0 in (m, columns):
        return _zeros(fusion, (m,), columns)
    if 0 in (w.shape[0], groups.count):
        # No row has an expert, but the epilogue still runs on them all.
        groups = Groups(jnp.zeros(1, jnp.int32), jnp.full(1, -1, jnp.int32), are_sizes=True)
        w, w2 = jax.tree.map(lambda a: pad_axis(a[:0], 0, 1), (w, w2))
        inputs = [
            pad_axis(a[:0], 0, 1) if read.per_group else a
            for a, read in zip(inputs, fusion.inputs, strict=True)
        ]

    if w2:
        second_x, w2 = _aligned_operands(x2 or x, w2, True, w_k_major, parts_in_w)
        x2 = x2 and second_x
    x, w = _aligned_operands(x, w, True, w_k_major, parts_in_w)
    return _launch(
        "grouped_fp8" if x.format else "grouped",
        _problem(
            x,
            w,
            True,
            w_k_major,
            kind="grouped",
            m=m,
            n=_mn(w, w_k_major) // parts_in_w * fusion.parts,
            terms=2 if x2 else 1,
            groups=groups.count,
            gathered=None if x_rows is None else "x",
            pairing=pairing,
            plane_splits=plane_splits,
        ),
        [*_arguments(x, w, groups.bounds, x_rows), x2, w2, groups.expert_ids],
        {**_group_attributes(groups), "skips_unrouted": np.bool_(skips_unrouted)},
        _Epilogue(fusion, inputs, (m,), columns),
        config,
        expert_shards,
    )


def unsorted_gemm(
    x: Array,
    w: Operand,
    expert_ids: Array,
    *,
    in_fp8: bool = False,
    w_layout: str = "nk",
    w2: Operand | None = None,
    fusion: Fusion,
    inputs: Sequence[Array] = (),
    config: Config,
) -> list[Array]:
    rows = Operand(x[:, None])
    if in_fp8 and w.format:
        block = (1, w.format.block[w_layout.index("k")])
        quantizes_in_kernel = target.current().capability == 90 and config.backend in (None, "sm90")
        rows = rows.but(format=Format("fp8", block))
        rows = rows if quantizes_in_kernel else quantization.quantize(rows.values, block)
    (w, w2), w_k_major = _as_read(rows, (w, w2), w_layout, fusion, config)
    parts_in_w = 1 if w2 else fusion.parts
    columns = _mn(w, w_k_major) // parts_in_w
    w2 = w2 and _aligned_operands(rows, w2, True, w_k_major, parts_in_w)[1]
    rows, w = _aligned_operands(rows, w, True, w_k_major, parts_in_w)
    # An FP8 GEMM's scales follow all the values.
    others = [w2 and w2.values, rows.scales, w.scales, w2 and w2.scales]
    return _launch(
        "unsorted",
        _problem(
            rows,
            w,
            True,
            w_k_major,
            kind="unsorted",
            n=_mn(w, w_k_major) // parts_in_w * fusion.parts,
            batch=len(expert_ids),
            pairing="halves" if w2 else None,
        ),
        [rows.values, w.values, expert_ids, *(others if in_fp8 else [w.but(values=None), w2])],
        {"block_n": np.int32(0)},
        _Epilogue(fusion, inputs, (len(expert_ids),), columns),
        config,
    )


def grouped_wgrad(
    a: Operand,
    b: Operand,
    groups: Groups,
    *,
    experts: int,
    a_rows: Array | None = None,
    b_rows: Array | None = None,
    expert_shards: int = 1,
    out_dtype: np.dtype,
    config: Config,
) -> Array:
    assert a_rows is None or b_rows is None
    k_major = a.format is not None
    p, q = _mn(a, k_major), _mn(b, k_major)
    if 0 in (experts, groups.count, *a.shape, *b.shape):
        return jnp.zeros((experts, p, q), out_dtype)
    rows = len(a.values) * (BLOCK_ROWS if k_major else 1) if a_rows is None else len(a_rows)
    if not k_major:
        a, b = (Operand(pad_axis(c.values, 1, round_up(c.shape[1], 8))) for c in (a, b))
    [result] = _launch(
        "grouped_fp8_wgrad" if a.format else "grouped_wgrad",
        _problem(
            a,
            b,
            k_major,
            k_major,
            kind="grouped_wgrad",
            k=rows,
            batch=experts,
            groups=groups.count,
            gathered="x" if a_rows is not None else "w" if b_rows is not None else None,
        ),
        _arguments(a, b, groups.bounds, a_rows, b_rows, groups.expert_ids),
        {**_group_attributes(groups), "experts": np.int32(experts)},
        _Epilogue(Fusion.identity(out_dtype), (), (experts, _mn(a, k_major)), q),
        config,
        expert_shards,
    )
    return trim_axis(result, 1, p)


class _Epilogue(NamedTuple):
    fusion: Fusion
    inputs: Sequence[Array]
    rows: tuple[int, ...]  # the results' leading axes
    columns: int  # before any padding


def _mn(a: Operand, k_major: bool) -> int:
    """M for x, or N for w."""
    return a.shape[-2 if k_major else -1]


def _as_read(
    x: Operand, ws: tuple[Operand, Any], w_layout: str, fusion: Fusion, config: Config
) -> tuple[tuple[Operand, Any], bool]:
    """w and any second w as a kernel can read them, and whether they are then K-major."""
    if w_layout == "nk" or not x.format:
        return (ws[0].but(transposed=None), ws[1] and ws[1].but(transposed=None)), w_layout == "nk"
    # Padding would move an up half off its scale blocks, and swap_ab cannot quantise a result.
    is_aligned = ws[0].shape[-1] % (16 * fusion.parts) == 0
    quantizes = any(result.kind == "quantized" for result in fusion.results)
    is_allowed = config.backend != "sm100" and (config.swap_ab or config == for_gradient(config))
    in_kernel = bool(is_aligned and is_allowed and not quantizes and ws[0].transposed is None)
    w, w2 = (w and weights.fp8_from_kn(w, in_kernel=in_kernel) for w in ws)
    return (w, w2), not in_kernel


def _regrouped(a: Operand, batch: tuple[int, ...], stacked: int) -> Operand:
    """With other batch axes, and each `stacked` matrices as one. Scales are only read as rows."""
    *_, rows, columns = a.values.shape
    return a.but(values=a.values.reshape(*batch, stacked * rows, columns))


def _arguments(x: Operand, w: Operand, *indices: Array | None) -> list[Array | Operand | None]:
    """In the handlers' order, where an FP8 GEMM's scales are among the fixed arguments."""
    if x.format:
        return [x.values, w.values, x.scales, w.scales, *indices]
    return [x.values, w.values, *indices, w.but(values=None)]


def _group_attributes(groups: Groups) -> dict[str, Any]:
    has_ids = groups.expert_ids is not None
    return {"are_sizes": np.bool_(groups.are_sizes), "has_ids": np.bool_(has_ids)}


def _zeros(fusion: Fusion, rows: Sequence[int], columns: int) -> list[Array]:
    buffers = [jnp.zeros(b.shape, b.dtype) for b in fused.result_buffers(fusion, rows, columns)]
    return fused.from_buffers(fusion, buffers, columns)


def _aligned_operands(
    x: Operand, w: Operand, x_k_major: bool, w_k_major: bool, parts: int
) -> tuple[Operand, Operand]:
    """Padded so that K is not 0, and that every row is a multiple of 16 bytes."""
    k = max(_mn(x, not x_k_major), 1)
    k = round_up(k, 16 if x.format else 8) if x_k_major or w_k_major else k
    w = w if x.format else weights.unquantized_if_empty(w, x.dtype)
    if x.format or not w.format:
        return _aligned(x, k, x_k_major), _aligned(w, k, w_k_major, parts)
    w = weights.aligned(w, parts)
    return _aligned(x, w.shape[-1] if w_k_major else k, x_k_major), w


def _aligned(a: Operand, k: int, k_major: bool, parts: int = 1) -> Operand:
    """`a` padded to `k`, and so that each of the `parts` of a row is a multiple of 16 bytes."""
    scales = None if a.scales is None else pad_axis(a.scales, -1, max(a.scales.shape[-1], 1))
    if k_major:
        return a.but(values=pad_axis(a.values, -1, k), scales=scales)
    width = round_up(a.shape[-1] // parts, 16 // a.dtype.itemsize)
    return a.but(values=pad_parts(pad_axis(a.values, -2, k), parts, width), scales=scales)


def _problem(x: Operand, w: Operand, x_k_major: bool, w_k_major: bool, **fields: Any) -> Problem:
    return Problem(
        m=fields.pop("m", _mn(x, x_k_major)),
        n=fields.pop("n", _mn(w, w_k_major)),
        k=fields.pop("k", _mn(x, not x_k_major)),
        dtype=FP8 if x.format else x.dtype,
        unquantized_x=x.dtype if x.format and x.scales is None else None,
        scale_block=cast(Fp8Block, w.format.block) if x.format and w.format else None,
        w_format=None if x.format else w.format,
        x_k_major=x_k_major,
        w_k_major=w_k_major,
        **fields,
    )


def _launch(
    name: str,
    problem: Problem,
    arguments: Sequence[Array | Operand | None],
    attributes: dict[str, Any],
    tail: _Epilogue,
    config: Config,
    expert_shards: int = 1,
) -> list[Array]:
    """Plans and calls a GEMM's kernel. Arguments that are None are left out."""
    fusion = tail.fusion.summing_rows_in(WARP_COLUMNS) if problem.reads_w else tail.fusion
    columns = problem.n // fusion.parts
    inputs = [
        fused.input_buffer(a, read, tail.rows, columns)
        for a, read in zip(tail.inputs, fusion.inputs, strict=True)
    ]
    ports = [each.port for each in inputs]
    buffers = [*jax.tree.leaves(arguments), *(each.buffer for each in inputs)]
    results = fused.result_buffers(fusion, tail.rows, columns)
    _check_limits([*buffers, *results])

    gpu, problem = target.current(), _with_fusion(problem, fusion, ports)
    selection = select_for_share(problem, expert_shards, gpu, config)
    plan = selection.plan
    clusters = cluster_count(plan, problem, gpu)
    if plan.split_k_workspace:
        floats = plan.split_k * plan.tile[0] * plan.tile[1]
        results.append(jax.ShapeDtypeStruct((clusters, floats), jnp.float32))
    if plan.dynamic_scheduler:
        results.append(jax.ShapeDtypeStruct((4,), jnp.int32))  # The tile counter: see abi.h.
    if problem.scale_block:
        attributes = {**attributes, "block_n": np.int32(problem.scale_block[0])}

    written = launch.call(
        name,
        source.gemm(plan, problem, fusion, ports),
        results,
        buffers,
        selection,
        workers=np.int64(clusters),
        # XLA does not pass empty arrays.
        repeats=np.array([each.repeat for each in inputs] or [1], np.int32),
        constants=np.array((fusion.program and fusion.program.constants) or [0], np.float32),
        padding=np.int32(columns - tail.columns),
        **attributes,
    )
    return fused.from_buffers(fusion, written, tail.columns)


def _with_fusion(problem: Problem, fusion: Fusion, ports: Sequence[source.InputPort]) -> Problem:
    matrices = [result for result in fusion.results if result.kind != "row_sum"]
    by_column = [port for port in ports if port.by_column]
    moved: list[Result | source.InputPort] = [*matrices]
    moved += [port for port in by_column if port.rows in ("kSame", "kPeriodic")]
    return dataclasses.replace(
        problem,
        gated=fusion.gated,
        row_block=fusion.row_block,
        epilogue_cost=epilogue.cost(fusion.program) if fusion.program else 0,
        epilogue_arrays=sum(r.parts for r in matrices) + sum(port.parts for port in by_column),
        tile_arrays=sum(port.parts for port in ports if port.fills_tiles),
        result_bytes=sum(a.parts * a.dtype.itemsize for a in moved),
        has_tma_result=any(result.kind != "quantized" for result in matrices),
    )


def _check_limits(buffers: Sequence[Array | jax.ShapeDtypeStruct]) -> None:
    for shape in (buffer.shape for buffer in buffers):
        rows, columns = (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (shape[0], 1)
        if rows > MAX_ROWS or columns > MAX_COLUMNS:
            raise ValueError(
                f"an operand or result of shape {shape} is too large: the kernels take at most "
                f"{MAX_ROWS} rows, batch included, of {MAX_COLUMNS} elements"
            )
