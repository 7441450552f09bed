// Blockwise FP8 scaling. The tensor cores multiply one scale block of K into a partial accumulator.
// Promotion then scales that and adds it to the total, in float32.
#pragma once

#include "decoding/stage_scales.cuh"
#include "scaling/fp8_scales.cuh"

namespace jax_gemm {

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
    read_a(scales, k_block, coord, a);
    read_b(scales, k_block, coord, first_b);
  }

  JG_DEVICE void read_a(const StageScales<Traits>& scales, int k_block, WarpCoord<Traits> coord,
                        int a) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      a_[i] = scales.a.of_row(k_block, coord.origin_a(a) + coord.warp_a() + i * 8, coord.lane_a());
    }
  }

  JG_DEVICE void read_b(const StageScales<Traits>& scales, int k_block, WarpCoord<Traits> coord,
                        int first_b) {
#pragma unroll
    for (int b = 0; b < kFragmentsB; ++b) {
      b_[b] = scales.b.of_columns(k_block, coord.origin_b(first_b + b), coord.lane_b());
    }
  }

  JG_DEVICE void add(float* total, const float* partial) const {
#pragma unroll
    for (int i = 0; i < kFragmentsB * 4; ++i) {
      const float b = i % 2 ? b_[i / 4].y : b_[i / 4].x;
      total[i] = fmaf(a_[i % 4 / 2] * b, partial[i], total[i]);
    }
  }

 private:
  float a_[2];
  float2 b_[kFragmentsB];
};

}  // namespace jax_gemm
