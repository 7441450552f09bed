// The scales that go with an FP8 GEMM's tiles, and their way from gmem to smem.
#pragma once

#include "kernel_traits.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// One operand's scales for kBlocks blocks of K. Each run of kRun rows of its tile shares one.
template <int kRows, int kRun, int kBlocks, bool kIsB>
class ScaleTable {
  static constexpr int kRuns = kRows / kRun;
  // Where each column of the accumulator has its own scale, a thread reads four at once: its two
  // in each of two fragments. Otherwise a run's blocks are adjacent, as they are in gmem.
  static constexpr bool kByColumn = kIsB && kRun == 1;
  // The padding spreads a row's blocks over the banks.
  static constexpr int kPitch = round_up(kRuns, 16) + 8;

 public:
  static constexpr bool kHasAdjacentBlocks = !kByColumn;

  JG_DEVICE float& at(int block, uint32_t run) {
    const uint32_t permuted = run / 16 * 16 + run % 8 / 2 * 4 + run / 8 % 2 * 2 + run % 2;
    return values_[kByColumn ? block * kPitch + permuted : run * kBlocks + block];
  }

  // Of row origin + offset, where origin is a multiple of 8 and offset below 8. Leaving the offset
  // out shows the compiler which multiplications of scales are the same.
  JG_DEVICE float of_row(int block, uint32_t origin, uint32_t offset) const {
    return values_[(kRun >= 8 ? origin : origin + offset) / kRun * kBlocks + block];
  }

  // Of that row and the next, where the offset is even.
  JG_DEVICE float2 of_columns(int block, uint32_t origin, uint32_t offset) const {
    if constexpr (!kByColumn) {
      return {of_row(block, origin, offset), of_row(block, origin, offset + 1)};
    } else {
      const float* sixteen = values_ + block * kPitch + origin / 16 * 16;
      const float4 four = reinterpret_cast<const float4*>(sixteen)[offset / 2];
      return origin % 16 ? float2{four.z, four.w} : float2{four.x, four.y};
    }
  }

 private:
  alignas(16) float values_[kBlocks * (kByColumn ? kPitch : kRuns)];
};

// The scales of kScaleSteps stages. A row's scales are contiguous in gmem, so fetching them for one
// stage at a time would cost a cache line for each scale.
template <class Traits>
class Fp8StageScales {
  static constexpr int kBlocks = Traits::kScaleSteps * Traits::kTileK / Traits::kScaleBlock;
  using X = ScaleTable<Traits::kTileM, 1, kBlocks, Traits::kSwapAB>;
  // The planner ensures that each run of kScaleRun rows of w's tile lies in one scale block.
  using W = ScaleTable<Traits::kTileN, Traits::kScaleRun, kBlocks, !Traits::kSwapAB>;

 public:
  Conditional<Traits::kSwapAB, W, X> a;
  Conditional<Traits::kSwapAB, X, W> b;

  JG_DEVICE X& x() {
    if constexpr (Traits::kSwapAB) return b;
    if constexpr (!Traits::kSwapAB) return a;
  }
  JG_DEVICE W& w() {
    if constexpr (Traits::kSwapAB) return a;
    if constexpr (!Traits::kSwapAB) return b;
  }

  template <int kThreads>
  JG_DEVICE void copy(const Params& p, const Work& work, int k) {
    const uint32_t block = uint32_t(k) / Traits::kScaleBlock;
    if constexpr (Traits::kIsFp8Wgrad) {
      copy_by_block<kThreads, Traits::kTileM>(x(), p.scales.x, block, p.m, work.m);
      copy_by_block<kThreads, Traits::kTileN>(w(), p.scales.w.values, block, p.n, work.n);
    } else {
      // Four bytes at a time, the scales need neither a transpose nor any alignment.
      constexpr bool kMayCopyFour =
          X::kHasAdjacentBlocks && kBlocks % 4 == 0 && !Traits::kQuantizesX;
      const uint32_t starts = block | p.scales.k_blocks | uint64_t(p.scales.x) / sizeof(float);
      if (kMayCopyFour && starts % 4 == 0) {
        copy_x<kThreads, kMayCopyFour ? 4 : 1>(p, work, block);
      } else if (!Traits::kQuantizesX) {
        copy_x<kThreads, 1>(p, work, block);
      }
      copy_w<kThreads>(p, work, block);
    }
  }

 private:
  // Calls copy(row, block) for every kWidth-th block of kRows rows. Neighbours share a row.
  template <int kThreads, int kRows, int kWidth, class Copy>
  static JG_DEVICE void for_each_copy(Copy copy) {
    constexpr int kRowThreads = kBlocks / kWidth, kPassRows = kThreads / kRowThreads;
    const uint32_t thread = threadIdx.x % kThreads, first = thread / kRowThreads;
    if (first >= kPassRows) return;
    // Unrolling is limited, because each unrolled pass keeps its addresses in registers.
    constexpr int kAtOnce = Traits::kGathers && kThreads > 64 ? 2 : 4;
#pragma unroll kAtOnce
    for (int pass = 0; pass < ceil_div(kRows, kPassRows); ++pass) {
      const uint32_t row = pass * kPassRows + first;
      if (kRows % kPassRows == 0 || row < kRows) copy(row, thread % kRowThreads * kWidth);
    }
  }

  template <int kThreads, int kWidth>
  JG_DEVICE void copy_x(const Params& p, const Work& work, uint32_t first_block) {
    const uint32_t pitch = p.scales.k_blocks;
    for_each_copy<kThreads, Traits::kTileM, kWidth>([&](uint32_t i, uint32_t block) {
      uint32_t row = work.x_matrix * p.x.rows + work.m.begin + i;
      bool exists = i < work.m.size();
      if constexpr (Traits::kGatherX) {
        row = exists ? __ldg(p.x.row_index + row) : -1;
        exists = row < p.x.rows;
      }
      // Through L1, since the CTAs of a row of tiles all ask L2 for the same few lines.
      ptx::cp_async<kWidth * 4, false>(
          smem_address(&x().at(block, i)),
          ptx::row_address(p.scales.x + first_block + block, row, pitch * 4),
          exists && first_block + block < pitch);
    });
  }

  template <int kThreads>
  JG_DEVICE void copy_w(const Params& p, const Work& work, uint32_t first_block) {
    const uint32_t pitch = p.scales.k_blocks;
    constexpr int kRuns = Traits::kTileN / Traits::kScaleRun;
    for_each_copy<kThreads, kRuns, 1>([&](uint32_t run, uint32_t block) {
      const uint32_t origin = run * Traits::kScaleRun;
      const int in_part = work.n.begin + origin % Traits::kTileColumns;
      const bool is_up = Traits::kParts == 2 && origin >= Traits::kTileColumns;
      const bool is_second = Traits::kPairing == Pairing::kHalves && is_up;
      const uint32_t n = is_up * p.up_offset + in_part;
      const uint32_t row = work.w_matrix * p.scales.n_blocks + (n >> p.scales.block_n_log2);
      const char* scales = is_second ? paired(p).w2_scales.values : p.scales.w.values;
      ptx::cp_async<4>(smem_address(&w().at(block, run)),
                       ptx::row_address(scales + (first_block + block) * 4, row, pitch * 4),
                       in_part < work.n.end && first_block + block < pitch);
    });
  }

  // A wgrad's scales are [blocks, columns], and are copied in pairs.
  template <int kThreads, int kCount, class Table>
  static JG_DEVICE void copy_by_block(Table& table, const void* scales, uint32_t block, int columns,
                                      Span own) {
    static_assert(kBlocks == 1);
    const float* from = static_cast<const float*>(
        ptx::row_address(scales, block, round_up(columns, kWgradScaleColumns) * 4));
    for_each_copy<kThreads, kCount / 2, 1>([&](uint32_t pair, uint32_t) {
      const int column = own.begin + 2 * pair;
      ptx::cp_async<8>(smem_address(&table.at(0, 2 * pair)), from + column, column < own.end);
    });
  }
};

}  // namespace jax_gemm
