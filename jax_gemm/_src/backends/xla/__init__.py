"""The reference backend, in stock JAX: all that CPU and TPU run, and the fallback on a GPU."""

from jax_gemm._src.backends.xla.decoding import dequantize
from jax_gemm._src.backends.xla.gemms import (
    batched_gemm,
    grouped_gemm,
    grouped_wgrad,
    unsorted_gemm,
)
from jax_gemm._src.backends.xla.quantization import (
    can_quantize,
    quantize,
    quantize_both_ways,
    quantize_columns,
)
from jax_gemm._src.backends.xla.routing import combine, route

__all__ = [
    "batched_gemm",
    "can_quantize",
    "combine",
    "dequantize",
    "grouped_gemm",
    "grouped_wgrad",
    "quantize",
    "quantize_both_ways",
    "quantize_columns",
    "route",
    "unsorted_gemm",
]
