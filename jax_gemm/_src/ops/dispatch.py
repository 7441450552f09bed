"""Which backend runs one device's share of an operation, on a GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_gemm._src.backends import cuda, xla
from jax_gemm._src.backends.protocol import Backend
from jax_gemm._src.core import symbolic
from jax_gemm._src.core.config import forced_choices
from jax_gemm._src.ops import blackwell
from jax_gemm._src.ops.operation import Operation, named_leaves

_UNSPLIT = (
    "because XLA cannot split a kernel over Auto mesh axes, and their shardings cannot be inferred "
    "here. Call it under jax.shard_map, or give the mesh explicit axes (AxisType.Explicit)"
)


class Choice(NamedTuple):
    """Kernels or XLA. Unless it is simply the kernels, `remark` ends a sentence that says why."""

    uses_kernels: bool
    remark: str | None = None
    warns: bool = False

    @property
    def backend(self) -> Backend:
        if self.uses_kernels:
            return cuda
        return xla


def choose_backend(operation: Operation[Any], operands: Any, *, is_unsplit: bool = False) -> Choice:
    """`is_unsplit` says that the operation has Auto axes that it could not be split over."""
    config, dtypes = operation.config, operation.kernel_dtypes(operands)
    forced = forced_choices(config)
    if config.backend == "xla":
        if forced:
            raise ValueError(f'Config(backend="xla") is stock JAX, which cannot honour {forced}')
        return Choice(False, 'runs in XLA, as Config(backend="xla") asks')
    if not dtypes:
        return Choice(False, "runs in XLA, since it has no kernel for these operands")

    may_leave = config.backend is None and not forced
    if len(set(dtypes)) > 1:
        refusal = f"the kernels take operands of one dtype, got {' and '.join(map(str, dtypes))}"
    else:
        refusal = cuda.refusal(dtypes[0]) or ""
    if refusal and not may_leave:
        raise ValueError(f"{config} cannot serve this {operation.name}: {refusal}")
    if refusal:
        advice = 'ask for XLA with config=Config(backend="xla")'
        if not cuda.refusal(jnp.bfloat16):
            advice = f"pass operands that are both bfloat16 or both float16, or {advice}"
        remark = f"runs in XLA: {refusal}. {advice[0].upper()}{advice[1:]}"
        return Choice(False, remark, warns=True)
    if config.backend is None:
        blackwell.mention_sm100()
    if is_unsplit and may_leave and operation.xla_can_partition():
        return Choice(False, f"runs in XLA, {_UNSPLIT}", warns=True)

    symbolic.require_static_for_kernels(operation.name, named_leaves(operands))
    if may_leave and blackwell.prefers_xla(operation, operands):
        return Choice(False, "runs in XLA, which large dense 16-bit GEMMs go to on Blackwell")
    if is_unsplit:
        return Choice(True, f"gathers its operands onto every device, {_UNSPLIT}", warns=True)
    return Choice(True)
