// Makes an operand of an FP8 wgrad, in one pass: gathers rows, quantises each column in blocks of
// 128 of them, and stores the transpose, since FP8 tensor cores read only K-major operands.
#pragma once

#include "element.cuh"
#include "scaling/quantizer.cuh"

namespace jax_gemm {

// A thread has 16 rows of a few columns, and eight lanes share those columns. So a scale block lies
// in one warp and a thread stores 16 bytes at a time, with no trip through smem.
//
// An FP8 input has a scale for each kInputBlock columns of a row.
template <Type kElement, int kInputBlock>
class QuantizeColumnsKernel {
  static constexpr int kThreads = 128, kBlockRows = 128, kRows = 16, kLanes = kBlockRows / kRows;
  static constexpr int kColumns = size_of(kElement) == 4 ? 4 : 8;
  static constexpr int kWords = kColumns * size_of(kElement) / 4;
  static constexpr int kCtaColumns = kThreads / kLanes * kColumns;
  static_assert((kElement == Type::kE4M3) == (kInputBlock > 0));

  struct alignas(4 * kWords) Loaded {
    uint32_t words[kWords];
  };

 public:
  static constexpr Signature kSignature = {
      .kind = KernelKind::kQuantizeColumns,
      .threads = kThreads,
      .cluster_size = 1,
      .element = kElement,
      .scale_block = kInputBlock,
      .scale_rows = kBlockRows,
      .ports = {.output_count = 1, .outputs = {{.type = Type::kE4M3, .columns = kCtaColumns}}}};

  static JG_DEVICE void run(const QuantizeColumnsParams& p) {
    const uint32_t column_tiles = ceil_div(p.columns, kCtaColumns);
    const int block = blockIdx.x / column_tiles;
    const int column = blockIdx.x % column_tiles * kCtaColumns + threadIdx.x / kLanes * kColumns;
    const int first = block * kBlockRows + threadIdx.x % kLanes * kRows;
    if (__ldg(p.row_index + block * kBlockRows) == kUnusedRow) return;

    Loaded loaded[kRows] = {};
    float input_scales[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const uint32_t row = __ldg(p.row_index + first + i);
      if (row >= p.input_rows || column >= p.columns) continue;
      const int64_t element = int64_t{row} * p.columns + column;
      loaded[i] = *reinterpret_cast<const Loaded*>(p.input + element * size_of(kElement));
      if constexpr (kInputBlock > 0) {
        const int64_t pitch = ceil_div(p.columns, kInputBlock);
        input_scales[i] = __ldg(p.input_scales + row * pitch + column / kInputBlock);
      }
    }

#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      float values[kRows], amax = 0.0f;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        values[i] = element(loaded[i], c) * (kInputBlock > 0 ? input_scales[i] : 1.0f);
        amax = ptx::max_or_nan(amax, fabsf(values[i]));
      }
      const auto larger = [](float a, float b) { return ptx::max_or_nan(a, b); };
      const Quantizer quantizer(reduce_lanes<kLanes>(amax, larger), kSmallestGradientAmax);
      if (column >= p.columns) continue;
      const int64_t index = int64_t{column + c} * p.blocks;
      *reinterpret_cast<uint4*>(p.values + index * kBlockRows + first) = quantizer.pack_16(values);
      if (threadIdx.x % kLanes == 0) p.scales[index + block] = quantizer.scale();
    }
  }

 private:
  static JG_DEVICE float element(const Loaded& loaded, int i) {
    if constexpr (kElement == Type::kE4M3) {
      return decode<Type::kF16>(ptx::widen_e4m3(loaded.words[i / 4] >> i % 4 / 2 * 16) >>
                                i % 2 * 16);
    } else {
      constexpr int kPerWord = 4 / size_of(kElement);
      return decode<kElement>(loaded.words[i / kPerWord] >> i % kPerWord * 16);
    }
  }
};

}  // namespace jax_gemm
