"""What runs by default on Blackwell, while `sm100` has not run on one and so is opt-in."""

from __future__ import annotations

import functools
import logging
from typing import Any

from jax_gemm._src.core import target
from jax_gemm._src.ops.operation import Operation

# Up to about this M, N or K a GEMM waits for memory, and `mma` can keep up with tcgen05.
MEMORY_BOUND_SIZE = 128

_logger = logging.getLogger("jax_gemm")


def prefers_xla(operation: Operation[Any], operands: Any) -> bool:
    """Whether one device's GEMM is large, dense and 16-bit, on a GPU with tcgen05."""
    sizes = operation.dot_sizes(operands)
    return target.current().has_tcgen05 and sizes is not None and min(sizes) > MEMORY_BOUND_SIZE


def mention_sm100() -> None:
    if target.current().has_tcgen05:
        _log_once()


@functools.cache
def _log_once() -> None:
    _logger.warning(
        "jax_gemm on this GPU leaves large dense 16-bit GEMMs to XLA and runs the rest on its mma "
        'kernels. Config(backend="sm100") has tcgen05 kernels, which have not run on Blackwell '
        "hardware: try them with `jax-gemm check --backend sm100` and jax_gemm.tune."
    )
