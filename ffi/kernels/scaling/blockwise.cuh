// Blockwise FP8 scaling. The tensor cores multiply one scale block of K into a partial accumulator.
// Promotion then scales that and adds it to the total, in float32.
#pragma once

#include "decoding/stage_scales.cuh"
#include "kernel_traits.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// The scales of kScaleSteps stages, in smem. A row's scales are contiguous in gmem, so fetching
// them for one stage at a time would cost a cache line for each scale.
template <class Traits>
struct Fp8StageScales {
  static constexpr int kBlocks = Traits::kScaleSteps * Traits::kTileK / Traits::kScaleBlock;
  // The planner ensures that each run of kScaleRun rows of w's tile lies in one scale block.
  static constexpr int kRuns = Traits::kTileN / Traits::kScaleRun;

  float x[Traits::kTileM][kBlocks];
  // If each row has its own, a thread reads two at once.
  alignas(Traits::kScaleRun == 1 ? 8 : 4) float w[kBlocks][kRuns];

  // Copies four bytes at a time, so the scales need neither a transpose nor any alignment.
  template <int kThreads>
  JG_DEVICE void copy(const Params& p, const Work& work, int k) {
    constexpr int kPassRows = kThreads / kBlocks;
    const int first = threadIdx.x % kThreads / kBlocks, column = threadIdx.x % kThreads % kBlocks;
    if (first >= kPassRows) return;
    const uint32_t block = uint32_t(k) / Traits::kScaleBlock + column, pitch = p.scales.k_blocks;
    const auto copy_from = [&](float& to, const float* scales, uint32_t row, bool valid) {
      ptx::cp_async_4(smem_address(&to), ptx::row_address(scales + block, row, pitch * 4),
                      valid && block < pitch);
    };
    const uint32_t first_row = work.x_matrix * p.x.rows + work.m.begin + first;
#pragma unroll 8
    for (int pass = 0; pass < ceil_div(Traits::kTileM, kPassRows); ++pass) {
      const int i = pass * kPassRows + first;
      if (Traits::kTileM % kPassRows != 0 && i >= Traits::kTileM) break;
      uint32_t row = first_row + pass * kPassRows;
      const bool exists = i < work.m.size();
      if constexpr (Traits::kGatherX) row = exists ? __ldg(p.x.row_index + row) : -1;
      copy_from(x[i][column], p.scales.x, row, Traits::kGatherX ? row < p.x.rows : exists);
    }
#pragma unroll 1
    for (uint32_t run = first; run < kRuns; run += kPassRows) {
      const uint32_t origin = run * Traits::kScaleRun;
      const int in_part = work.n.begin + origin % Traits::kTileColumns;
      const bool is_up = Traits::kParts == 2 && origin >= Traits::kTileColumns;
      const bool is_second = Traits::kPairing == Pairing::kHalves && is_up;
      const uint32_t n = is_up * p.up_offset + in_part;
      const char* scales = is_second ? paired(p).w2_scales.values : p.scales.w.values;
      copy_from(w[column][run], reinterpret_cast<const float*>(scales),
                work.w_matrix * p.scales.n_blocks + (n >> p.scales.block_n_log2),
                in_part < work.n.end);
    }
  }

  // The scale of row origin + offset of a tile, where origin is a multiple of 8 and offset below 8.
  template <bool kOfW>
  JG_DEVICE float of(int block, uint32_t origin, uint32_t offset) const {
    if constexpr (!kOfW) return x[origin + offset][block];
    // Leaving the offset out shows the compiler which multiplications of scales are the same.
    return w[block][(Traits::kScaleRun >= 8 ? origin : origin + offset) / Traits::kScaleRun];
  }
};

struct NoStageScales {
  template <int kThreads>
  JG_DEVICE void copy(const Params&, const Work&, int) {}
};

template <class Traits>
using StageScales =
    Conditional<Traits::kScaled, Fp8StageScales<Traits>,
                Conditional<Traits::kWeightOnly, WeightStageScales<Traits>, NoStageScales>>;

// Finds a K step's scales in a circular buffer of kStages StageScales. Each work item starts at a
// new one.
template <class Traits>
class ScalePipelineState {
 public:
  JG_DEVICE int stage(uint32_t step) const {
    return (first_ + step / Traits::kScaleSteps) % Traits::kStages;
  }
  JG_DEVICE int block(uint32_t step) const {
    return step % Traits::kScaleSteps * (Traits::kTileK / max(Traits::kScaleBlock, 1));
  }
  JG_DEVICE void advance(int k_size) {
    first_ = (first_ + ceil_div(k_size, Traits::kScaleSteps * Traits::kTileK)) % Traits::kStages;
  }

 private:
  uint32_t first_ = 0;
};

// A thread's scales for one scale block of K, and kFragmentsB adjacent accumulator fragments. They
// are read before waiting for the MMA, so that the stage can be released as soon as it completes.
template <class Traits, int kFragmentsB>
class Promotion {
 public:
  Promotion() = default;

  JG_DEVICE Promotion(const StageScales<Traits>& scales, int k_block, WarpCoord<Traits> coord,
                      int a, int first_b) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      a_[i] = scales.template of<Traits::kSwapAB>(
          k_block, coord.origin_a(a) + coord.warp_a() + i * 8, coord.lane_a());
#pragma unroll
      for (int b = 0; b < kFragmentsB; ++b) {
        b_[b][i] = scales.template of<!Traits::kSwapAB>(k_block, coord.origin_b(first_b + b),
                                                        coord.lane_b() + i);
      }
    }
  }

  JG_DEVICE void add(float* total, const float* partial) const {
#pragma unroll
    for (int i = 0; i < kFragmentsB * 4; ++i) {
      total[i] = fmaf(a_[i % 4 / 2] * b_[i / 4][i % 2], partial[i], total[i]);
    }
  }

 private:
  float a_[2], b_[kFragmentsB][2];
};

}  // namespace jax_gemm
