"""The kernels' backend: each function pads its arrays and makes one typed custom call."""

from jax_gemm._src.backends.cuda import extension
from jax_gemm._src.backends.cuda.gemms import (
    batched_gemm,
    grouped_gemm,
    grouped_wgrad,
    refusal,
    unsorted_gemm,
)
from jax_gemm._src.backends.cuda.quantization import (
    can_quantize,
    quantize,
    quantize_both_ways,
    quantize_columns,
)
from jax_gemm._src.backends.cuda.routing import combine, route

__all__ = [
    "batched_gemm",
    "can_quantize",
    "combine",
    "grouped_gemm",
    "grouped_wgrad",
    "quantize",
    "quantize_both_ways",
    "quantize_columns",
    "refusal",
    "route",
    "unsorted_gemm",
]

extension.register_if_usable()
