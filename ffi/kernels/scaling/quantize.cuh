// `jg.quantize` in one pass: threads keep a scale block in registers while they find its scale.
#pragma once

#include "element.cuh"
#include "scaling/quantizer.cuh"

namespace jax_gemm {

template <Type kElement, int kBlockRows, int kBlockColumns, bool kIsGradient>
class QuantizeKernel {
  static constexpr int kElements = kQuantizeThreadElements;
  static constexpr int kRowThreads = kBlockColumns / kElements;
  static constexpr int kThreadsPerScale = kBlockRows * kRowThreads;
  static constexpr int kThreads = max(kThreadsPerScale, 256);
  static_assert(kThreadsPerScale <= kWarpSize || kThreadsPerScale == kThreads,
                "a scale block belongs to one warp, or to the whole CTA");

 public:
  static constexpr Signature kSignature = {.kind = KernelKind::kQuantize,
                                           .threads = kThreads,
                                           .smem_bytes = kWarpSize * sizeof(float),
                                           .cluster_size = 1,
                                           .element = kElement,
                                           .scale_block = kBlockColumns,
                                           .scale_rows = kBlockRows};

  static JG_DEVICE void run(const QuantizeParams& p) {
    const uint32_t block =
        blockIdx.x * (kThreads / kThreadsPerScale) + threadIdx.x / kThreadsPerScale;
    const uint32_t block_row = block / p.column_blocks;
    const uint32_t matrix = kBlockRows == 1 ? 0 : block_row / p.row_blocks;
    const int thread = threadIdx.x % kThreadsPerScale;
    const int row = (block_row - matrix * p.row_blocks) * kBlockRows + thread / kRowThreads;
    const int column = block % p.column_blocks * kBlockColumns + thread % kRowThreads * kElements;
    const bool inside = block < p.blocks && column < p.columns && (kBlockRows == 1 || row < p.rows);
    const int64_t first = (int64_t{matrix} * p.rows + row) * p.columns + column;

    float elements[kElements] = {};
    if (inside) load_elements<kElement, kElements>(elements, p.input + first * size_of(kElement));
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < kElements; ++i) amax = ptx::max_or_nan(amax, fabsf(elements[i]));
    const Quantizer quantizer(reduce_amax(amax),
                              kIsGradient ? kSmallestGradientAmax : kSmallestAmax);
    if (!inside) return;

    *reinterpret_cast<uint4*>(p.values + first) = quantizer.pack_16(elements);
    if (thread == 0) p.scales[block] = quantizer.scale();
  }

 private:
  static JG_DEVICE float reduce_amax(float value) {
    const auto larger = [](float a, float b) { return ptx::max_or_nan(a, b); };
    value = reduce_lanes<min(kThreadsPerScale, kWarpSize)>(value, larger);
    if constexpr (kThreadsPerScale > kWarpSize) {
      constexpr int kWarps = kThreadsPerScale / kWarpSize;
      auto& of_warp = dynamic_smem<float[kWarpSize]>();
      if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
      __syncthreads();
      value = reduce_lanes<kWarps>(of_warp[lane_index() % kWarps], larger);
    }
    return value;
  }
};

}  // namespace jax_gemm
