"""Writes the few lines of CUDA that specialise the templates in ffi/kernels.

Only numbers, and words of this package, reach the text. Sizes stay out, so that one kernel serves
every shape.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jax_gemm._src import epilogue
from jax_gemm._src.core.formats import Format
from jax_gemm._src.epilogue.fusion import Fusion
from jax_gemm._src.tuning.plan import Plan, cp_async_warps, double_buffers, scale_run, scale_steps
from jax_gemm._src.tuning.problem import Problem

# Stands for the entry point's name until the text's digest is known.
ENTRY = "JAX_GEMM_ENTRY"

_TYPES = {
    "bool": "kBool",
    "int8": "kS8",
    "int16": "kS16",
    "int32": "kS32",
    "uint8": "kU8",
    "uint16": "kU16",
    "uint32": "kU32",
    "float16": "kF16",
    "float32": "kF32",
    "bfloat16": "kBF16",
    "float8_e4m3fn": "kE4M3",
}
_CODES = {"e4m3": "kE4M3", "e2m1": "kE2M1", "uint4": "kUint4"}
_KINDS = {
    "batched": ("kBatched", "DenseSchedule"),
    "grouped": ("kGrouped", "RaggedMSchedule"),
    "grouped_wgrad": ("kGroupedWgrad", "RaggedKSchedule"),
    "unsorted": ("kUnsorted", "UnsortedSchedule"),
}


class KernelSource(NamedTuple):
    label: str  # what profilers show
    text: str


@dataclasses.dataclass(frozen=True)
class InputPort:
    """How a kernel reads one of a fusion's inputs; see abi.h."""

    dtype: np.dtype
    rows: Literal["kOnly", "kSame", "kPeriodic", "kGroup"]
    by_column: bool
    parts: int

    @property
    def fills_tiles(self) -> bool:
        return self.rows == "kSame" and self.by_column and self.dtype.itemsize == 2


def gemm(plan: Plan, problem: Problem, fusion: Fusion, inputs: Sequence[InputPort]) -> KernelSource:
    kind, schedule = _KINDS[problem.kind]
    folder = "sm80" if plan.backend == "mma" else plan.backend
    params = "PairedParams" if problem.pairing else "Params"
    m, n, k = plan.tile
    constants = {
        "kTileM": m,
        "kTileN": n,
        "kTileK": k,
        "kRowStep": plan.row_step,
        "kStages": plan.stages,
        "kSwapAB": plan.swap_ab,
        "kWarpLayoutA": plan.warp_layout[0],
        "kWarpLayoutB": plan.warp_layout[1],
        "kMmaRows": plan.mma_rows,
        "kPingPong": plan.ping_pong,
        "kCtasPerSm": plan.ctas_per_sm,
        "kClusterM": plan.cluster[0],
        "kClusterN": plan.cluster[1],
        "kSplitK": plan.split_k,
        "kSplitKWorkspace": plan.split_k_workspace,
        "kDynamicScheduler": plan.dynamic_scheduler,
        "kCpAsyncWarps": cp_async_warps(plan, problem),
        "kStreamsW": plan.streams_w,
        "kTileInputs": plan.tile_inputs,
        "kStagingBuffers": plan.staging_buffers,
        "kDeferredStores": plan.deferred_stores,
        "kUsesTma": plan.backend != "mma",
        "kDoubleBuffers": double_buffers(plan, problem),
        "kUsesMmaSync": plan.register_mma == "mma.sync",
        "kPdl": plan.pdl,
        "kXKMajor": problem.x_k_major,
        "kWKMajor": problem.w_k_major,
        "kGatherX": problem.gathered == "x",
        "kGatherW": problem.gathered == "w",
        "kScaleBlock": problem.scale_block[1] if problem.scale_block else 0,
        "kScaleSteps": scale_steps(plan, problem),
        "kScaleRun": scale_run(plan, problem),
    }
    declarations = "\n".join(_declare(name, value) for name, value in constants.items())
    text = f"""\
#include "{folder}/gemm.cuh"
{'#include "epilogue/math.cuh"' if fusion.program else ""}

namespace jax_gemm {{
{_fusion(fusion, inputs, has_tile_inputs=plan.tile_inputs > 0)}
struct Plan {{
  using Fusion = FusedFunction;
  using Planes = jax_gemm::Planes<{", ".join(str(int(split)) for split in problem.plane_splits)}>;
  template <class Traits> using Schedule = {schedule}<Traits>;
  static constexpr KernelKind kKind = KernelKind::{kind};
  static constexpr Pairing kPairing = Pairing::k{str(problem.pairing).capitalize()};
  static constexpr Type kElement = {_type(problem.dtype)};
  static constexpr Type kStoredX = {_type(problem.stored_x)};
  static constexpr WeightFormat kWFormat = {{{_weight_format(problem.w_format)}}};
{declarations}
}};
using Kernel = {folder.capitalize()}Kernel<KernelTraits<Plan>>;
{_entry_points(params, plan.ctas_per_sm, finishes=plan.split_k_workspace)}
}}
"""
    types = problem.dtype.name + (f"_{problem.w_format.name}" if problem.w_format else "")
    return KernelSource(f"{plan.backend}_{problem.kind}_{types}_{m}x{n}x{k}", text)


def quantize(
    dtype: np.dtype, block: tuple[int, int], *, is_gradient: bool, transposes: bool
) -> KernelSource:
    numbers = map(_literal, (*block, is_gradient, transposes))
    return _small_kernel("scaling", "quantize", _type(dtype), *numbers)


def quantize_columns(dtype: np.dtype, input_block: int, *, also_rows: bool) -> KernelSource:
    numbers = map(_literal, (input_block, also_rows))
    return _small_kernel("scaling", "quantize_columns", _type(dtype), *numbers)


def route(*, counts_first: bool) -> KernelSource:
    return _small_kernel("moe", "route", _literal(counts_first), finishes=counts_first)


def combine(dtype: np.dtype, out_dtype: np.dtype, chunks: int) -> KernelSource:
    return _small_kernel("moe", "combine", _type(dtype), _type(out_dtype), _literal(chunks))


def _small_kernel(folder: str, name: str, *arguments: str, finishes: bool = False) -> KernelSource:
    title = name.title().replace("_", "")
    text = f"""\
#include "{folder}/{name}.cuh"

namespace jax_gemm {{
using Kernel = {title}Kernel<{", ".join(arguments)}>;
{_entry_points(f"{title}Params", "Kernel::kCtasPerSm", finishes=finishes)}
}}
"""
    return KernelSource(name, text)


def _entry_points(params: str, ctas_per_sm: int | str, *, finishes: bool) -> str:
    lines = ['extern "C" { __device__ Signature jax_gemm_signature = Kernel::kSignature; }']
    for suffix, method in [("", "run"), ("_finish", "finish")][: 1 + finishes]:
        lines += [
            'extern "C" __global__ void',
            f"__launch_bounds__(Kernel::kSignature.threads, {ctas_per_sm})",
            f"{ENTRY}{suffix}(const __grid_constant__ {params} p) {{ Kernel::{method}(p); }}",
        ]
    return "\n".join(lines)


def _weight_format(format: Format | None) -> str:
    if format is None:
        return "Code::kNone"
    sides = (_literal(side) if side else "kWholeAxis" for side in format.block)
    flags = map(_literal, (format.has_zeros, format.family.has_multiplier))
    code = f"Code::{_CODES[format.family.element]}"
    return ", ".join([code, _type(format.scale_dtype), *sides, *flags])


def _fusion(fusion: Fusion, inputs: Sequence[InputPort], *, has_tile_inputs: bool) -> str:
    values = sum(result.parts for result in fusion.results)
    apply, call = "", "values[0][i] = gate;"
    if fusion.program:
        approximate = fusion.results[0].dtype.name in ("bfloat16", "float8_e4m3fn")
        apply = epilogue.to_cuda(fusion.program, approximate=approximate)
        arguments = [
            "inputs.constants()",
            *("gate", "up")[: fusion.parts],
            *(
                f"inputs.template get<{index}, {part}>(i)"
                for index, port in enumerate(inputs)
                for part in range(port.parts)
            ),
            *(f"values[{value}][i]" for value in range(values)),
        ]
        call = f"apply({', '.join(arguments)});"
    input_ports = list(_input_ports(inputs, has_tile_inputs))
    output_ports = list(_output_ports(fusion))
    return f"""\
struct FusedFunction {{
{_declare("kParts", fusion.parts)}
{_declare("kValues", values)}
{_declare("kReduceColumns", fusion.row_block)}
  static constexpr Ports kPorts = {{
      {len(input_ports)}, {{{", ".join(input_ports)}}},
      {len(output_ports)}, {{{", ".join(output_ports)}}}}};
{apply}
  template <class Inputs, class Values>
  static JG_DEVICE void evaluate(const Inputs& inputs, float gate, float up, Values& values,
                                 int i) {{
    {call}
  }}
}};"""


def _input_ports(inputs: Sequence[InputPort], has_tile_inputs: bool) -> Iterator[str]:
    taken = 0
    for port in inputs:
        is_tile = has_tile_inputs and port.fills_tiles
        fields = map(_literal, (port.by_column, port.parts, taken if is_tile else -1))
        yield f"{{{_type(port.dtype)}, RowMap::{port.rows}, {', '.join(fields)}}}"
        taken += is_tile * port.parts


def _output_ports(fusion: Fusion) -> Iterator[str]:
    value = 0
    for result in fusion.results:
        if result.kind == "row_sum":
            yield f"{{Type::kF32, Store::kRowSums, {value}, 1, {int(result.row_block)}}}"
        elif result.kind == "quantized":
            yield f"{{Type::kE4M3, Store::kQuantized, {value}, 1, {int(result.block)}}}"
            yield f"{{Type::kF32, Store::kScales, {value}, 1, {int(result.block)}}}"
        else:
            yield f"{{{_type(result.dtype)}, Store::kMatrix, {value}, {result.parts}, 0}}"
        value += result.parts


def _type(dtype: np.dtype) -> str:
    return f"Type::{_TYPES[np.dtype(dtype).name]}"


def _literal(value: int) -> str:
    return str(value).lower() if isinstance(value, bool) else str(int(value))


def _declare(name: str, value: int) -> str:
    kind = "bool" if isinstance(value, bool) else "int"
    return f"  static constexpr {kind} {name} = {_literal(value)};"
