// Makes an operand of an FP8 wgrad, in one pass: gathers rows, quantises each column in blocks of
// 128 of them, and stores each block's transpose, since FP8 tensor cores read only K-major
// operands.
#pragma once

#include "element.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/memory.cuh"
#include "scaling/quantizer.cuh"

namespace jax_gemm {

// A CTA takes a tile of 128 x 128 through smem. Eight lanes share a scale block, 16 elements each.
//
// An FP8 input has a scale for each kInputBlock columns of a row. With kAlsoRows, the rows are
// quantised too, which gives a cotangent's dgrad an operand that it need not gather.
template <Type kElement, int kInputBlock, bool kAlsoRows>
class QuantizeColumnsKernel {
  static constexpr int kSize = kQuantizeTileSize, kThreads = kSize;
  static constexpr int kElements = kQuantizeThreadElements, kLanes = kSize / kElements;
  static constexpr int kBytes = size_of(kElement), kRowChunks = kSize * kBytes / 16;
  static constexpr int kThreadColumns = 2, kColumnStep = kThreads / kLanes * kThreadColumns;
  static_assert((kElement == Type::kE4M3) == (kInputBlock > 0) && !(kAlsoRows && kInputBlock));

  struct SharedStorage {
    uint4 chunks[kSize][kRowChunks];
    uint32_t rows[kSize], destinations[kSize];
    alignas(16) float input_scales[2][kLanes][kElements + 4];

    // The swizzle puts the same column of a scale block's eight lanes in different banks.
    template <class T>
    JG_DEVICE T& at(uint32_t row, uint32_t byte) {
      return reinterpret_cast<T*>(&chunks[row][byte / 16 ^ row / kElements])[byte % 16 / sizeof(T)];
    }
  };

 public:
  static constexpr int kCtasPerSm = 6;
  static constexpr Signature kSignature = {.kind = KernelKind::kQuantizeColumns,
                                           .threads = kThreads,
                                           .smem_bytes = sizeof(SharedStorage),
                                           .cluster_size = 1,
                                           .element = kElement,
                                           .scale_block = kInputBlock,
                                           .scale_rows = kSize,
                                           .ports = {.output_count = kAlsoRows ? 4 : 2}};

  static JG_DEVICE void run(const QuantizeColumnsParams& p) {
    SharedStorage& smem = dynamic_smem<SharedStorage>();
    // Tiles run along the rows, which suits DRAM.
    const uint32_t across = ceil_div(p.columns, kSize), turn = blockIdx.x / across;
    const uint32_t block = p.order ? __ldg(p.order + turn) : turn;
    if (block >= p.blocks) return;
    const int column = blockIdx.x % across * kSize;
    const uint32_t row = __ldg(p.row_index + block * kSize + threadIdx.x);
    if constexpr (kAlsoRows) {
      smem.destinations[threadIdx.x] = __ldg(p.destinations + block * kSize + threadIdx.x);
    }
    smem.rows[threadIdx.x] = row;
    if (__syncthreads_or(int(row) == kUnusedRow)) return;
    load_tile(p, smem, row, column);
    __syncthreads();
    store_columns(p, smem, block, column);
    if constexpr (kAlsoRows) store_rows(p, smem, column);
  }

 private:
  static JG_DEVICE void load_tile(const QuantizeColumnsParams& p, SharedStorage& smem,
                                  uint32_t own_row, int column) {
    const uint32_t chunk = threadIdx.x % kRowChunks, byte = column * kBytes + chunk * 16;
#pragma unroll 8
    for (int first = 0; first < kSize; first += kThreads / kRowChunks) {
      const uint32_t i = first + threadIdx.x / kRowChunks, row = smem.rows[i];
      ptx::cp_async<16>(smem_address(&smem.template at<uint4>(i, chunk * 16)),
                        ptx::row_address(p.input + byte, row, p.columns * kBytes),
                        row < p.input_rows && byte < p.columns * kBytes);
    }
    if constexpr (kInputBlock > 0) {
      const uint32_t i = threadIdx.x, pitch = ceil_div(p.columns, kInputBlock);
#pragma unroll
      for (int own = 0; own < kSize / kInputBlock; ++own) {
        const uint32_t index = column / kInputBlock + own;
        ptx::cp_async<4>(smem_address(&smem.input_scales[own][i / kElements][i % kElements]),
                         ptx::row_address(p.input_scales + index, own_row, pitch * 4),
                         own_row < p.input_rows && index < pitch);
      }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  static JG_DEVICE void store_columns(const QuantizeColumnsParams& p, SharedStorage& smem,
                                      int block, int first_column) {
    const uint32_t lane = threadIdx.x % kLanes;
#pragma unroll 1
    for (uint32_t own = threadIdx.x / kLanes * kThreadColumns; own < kSize; own += kColumnStep) {
      // A lane's rows have the same swizzle, so they lie at a constant stride.
      const Adjacent* first = &smem.template at<Adjacent>(lane * kElements, own * kBytes);
      Adjacent rows[kElements];
#pragma unroll
      for (int i = 0; i < kElements; ++i) rows[i] = first[i * kSize / kThreadColumns];
#pragma unroll
      for (int c = 0; c < kThreadColumns; ++c) {
        float values[kElements];
#pragma unroll
        for (int i = 0; i < kElements; ++i) {
          values[i] = rows[i][c];
          if constexpr (kInputBlock > 0) values[i] *= smem.input_scales[own / kInputBlock][lane][i];
        }
        const Quantizer quantizer = quantizer_for(values);
        const int64_t column = first_column + own + c;
        if (column >= p.columns) continue;
        const int64_t index = int64_t{block} * p.columns + column;
        reinterpret_cast<uint4*>(p.values)[index * kLanes + lane] = quantizer.pack_16(values);
        if (lane == 0) p.scales[index] = quantizer.scale();
      }
    }
  }

  static JG_DEVICE void store_rows(const QuantizeColumnsParams& p, SharedStorage& smem,
                                   int first_column) {
    const uint32_t own = threadIdx.x % kLanes * kElements;
#pragma unroll 2
    for (uint32_t i = threadIdx.x / kLanes; i < kSize; i += kThreads / kLanes) {
      float values[kElements];
#pragma unroll
      for (int e = 0; e < kElements; e += 16 / kBytes) {
        decode_chunk<kElement>(values + e, smem.template at<uint4>(i, (own + e) * kBytes));
      }
      const Quantizer quantizer = quantizer_for(values);
      const int64_t row = smem.destinations[i], column = first_column + own;
      if (row >= p.output_rows || column >= p.columns) continue;
      *reinterpret_cast<uint4*>(p.row_values + row * p.columns + column) =
          quantizer.pack_16(values);
      if (own == 0)
        p.row_scales[row * ceil_div(p.columns, kSize) + column / kSize] = quantizer.scale();
    }
  }

  static JG_DEVICE Quantizer quantizer_for(const float (&values)[kElements]) {
    return Quantizer(amax_of<kLanes>(values), kSmallestGradientAmax);
  }

  // Adjacent elements of a row.
  struct alignas(kThreadColumns* kBytes) Adjacent {
    using Word = Conditional < kThreadColumns* kBytes<4, uint16_t, uint32_t>;
    Word words[kThreadColumns * kBytes / sizeof(Word)];

    JG_DEVICE float operator[](int i) const {
      if constexpr (kElement == Type::kE4M3) {
        return decode<Type::kF16>(ptx::widen_e4m3(words[0] >> i / 2 * 16) >> i % 2 * 16);
      } else {
        return decode<kElement>(words[i * kBytes / 4] >> i * kBytes % 4 * 8);
      }
    }
  };
};

}  // namespace jax_gemm
