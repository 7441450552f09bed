// `jg.quantize` in one pass: threads keep a scale block in registers while they find its scale.
#pragma once

#include "element.cuh"
#include "scaling/quantizer.cuh"

namespace jax_gemm {

constexpr int kThreadsPerSm = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100 ? 2048 : 1536;

// With kTransposes it also stores the transposed values, which a GEMM along the rows needs.
template <Type kElement, int kBlockRows, int kBlockColumns, bool kIsGradient, bool kTransposes>
class QuantizeKernel {
  static constexpr int kElements = kQuantizeThreadElements;
  static constexpr int kRowThreads = kBlockColumns / kElements;
  static constexpr int kThreadsPerScale = kBlockRows * kRowThreads;
  static constexpr int kThreads = max(kThreadsPerScale, 256);
  static_assert(kThreadsPerScale <= kWarpSize || kThreadsPerScale == kThreads,
                "a scale block belongs to one warp, or to the whole CTA");

  static_assert(!kTransposes || (kBlockRows == kQuantizeTileSize && kBlockColumns == kBlockRows));

  struct SharedStorage {
    float warp_amax[kWarpSize];
    uint4 values[kTransposes ? kBlockRows : 1][kRowThreads];
  };

 public:
  static constexpr int kCtasPerSm = kThreadsPerSm / kThreads;
  static constexpr Signature kSignature = {.kind = KernelKind::kQuantize,
                                           .threads = kThreads,
                                           .smem_bytes = sizeof(SharedStorage),
                                           .cluster_size = 1,
                                           .element = kElement,
                                           .scale_block = kBlockColumns,
                                           .scale_rows = kBlockRows,
                                           .ports = {.output_count = 2 + kTransposes}};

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
    const Quantizer quantizer(block_amax(elements),
                              kIsGradient ? kSmallestGradientAmax : kSmallestAmax);
    const uint4 bytes = quantizer.pack_16(elements);
    if (inside) *reinterpret_cast<uint4*>(p.values + first) = bytes;
    if (inside && thread == 0) p.scales[block] = quantizer.scale();
    if constexpr (kTransposes) {
      store_transposed(p, matrix, row / kBlockRows * kBlockRows,
                       column / kBlockColumns * kBlockColumns, bytes);
    }
  }

 private:
  // A thread gives 16 bytes of a row, and stores 16 of a column. The swizzle avoids bank conflicts.
  static JG_DEVICE void store_transposed(const QuantizeParams& p, int64_t matrix, int first_row,
                                         int first_column, uint4 bytes) {
    auto& tile = dynamic_smem<SharedStorage>().values;
    const uint32_t line = threadIdx.x / kRowThreads, chunk = threadIdx.x % kRowThreads;
    tile[line][chunk ^ line / kElements] = bytes;
    __syncthreads();
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const uint4& from = tile[chunk * kElements + i][line / kElements ^ chunk];
      words[i / 4] |= uint32_t{reinterpret_cast<const uint8_t*>(&from)[line % kElements]}
                      << i % 4 * 8;
    }
    const int row = first_row + chunk * kElements, column = first_column + line;
    if (row >= p.rows || column >= p.columns) return;
    *reinterpret_cast<uint4*>(p.transposed + (matrix * p.columns + column) * p.rows + row) = {
        words[0], words[1], words[2], words[3]};
  }

  static JG_DEVICE float block_amax(const float (&elements)[kElements]) {
    float value = amax_of<min(kThreadsPerScale, kWarpSize)>(elements);
    if constexpr (kThreadsPerScale > kWarpSize) {
      constexpr int kWarps = kThreadsPerScale / kWarpSize;
      auto& of_warp = dynamic_smem<SharedStorage>().warp_amax;
      if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
      __syncthreads();
      value = reduce_lanes<kWarps>(of_warp[lane_index() % kWarps], ptx::max_or_nan);
    }
    return value;
  }
};

}  // namespace jax_gemm
