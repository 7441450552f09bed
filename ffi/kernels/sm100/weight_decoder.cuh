// A weight-only GEMM's A operand on Blackwell. The epilogue warps decode each stage of w in
// registers and store it to tensor memory (TMEM), where the MMAs read it.
#pragma once

#include "decoding/weight_reader.cuh"
#include "pipeline.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tcgen05_descriptors.cuh"
#include "scaling/blockwise.cuh"

namespace jax_gemm {

// The mbarriers of the decoded stages in TMEM. A stage is passed on in two parts, three quarters of
// its K and then the rest, so that its MMAs start while the last quarter is being decoded.
template <class Traits>
struct DecodedPipeline {
  static constexpr int kStages = Traits::kDecodedStages;
  static constexpr int kParts = 2, kQuarterK = Traits::kTileK / 4, kPartK = 3 * kQuarterK;
  using State = PipelineState<kStages>;

  Mbarrier full[kStages][kParts], empty[kStages];

  JG_DEVICE void init() {
    if (lane_index() != 0) return;
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      for (Mbarrier& part : full[stage]) part.init(Traits::kTileWarps);
      empty[stage].init(1);
    }
  }

  JG_DEVICE void producer_acquire(State state) const { empty[state.stage].wait(state.phase ^ 1); }
  JG_DEVICE void consumer_wait(State state, int part) const {
    full[state.stage][part].wait(state.phase);
  }

  static JG_DEVICE uint32_t offset(int stage, int slab, int lane, int k) {
    const int first = Traits::kAccumulatorColumns + stage * Traits::kDecodedColumns;
    return ptx::tmem_address(lane, first + (slab * Traits::kTileK + k) / 2);
  }
};

// Decodes one warp's 16 rows of each slab: the rows whose accumulators it will load.
template <class Traits>
class WeightDecoder {
  using Decoded = DecodedPipeline<Traits>;
  using Scales = StageScales<Traits>;
  using Readers = WeightReaderOf<Traits>[Traits::kSlabs];

 public:
  JG_DEVICE WeightDecoder(Decoded& decoded, WarpCoord<Traits> coord, uint32_t base)
      : decoded_(decoded), coord_(coord), base_(base) {}

  // Decodes a stage of smem, up to the quarter in which its `k_left` values of K end.
  JG_DEVICE void decode(uint32_t stage_smem, const Scales& scales, int k_left) {
    decoded_.producer_acquire(state_);
    __syncwarp();
    ptx::tcgen05_fence_after_sync();
    Readers readers;
    static_for<Decoded::kParts>([&]<int kPart>() {
      constexpr int kFirst = kPart * Decoded::kPartK;
#pragma unroll
      for (int k = kFirst; k < min(kFirst + Decoded::kPartK, Traits::kTileK); k += 16) {
        if (k % Decoded::kQuarterK == 0 && k >= k_left) break;
        decode_step(readers, stage_smem + Traits::kOffsetA, scales, k);
      }
      ptx::tcgen05_wait_for_stores();
      ptx::tcgen05_fence_before_sync();
      decoded_.full[state_.stage][kPart].arrive_as_warp();
    });
    state_.advance();
  }

 private:
  JG_DEVICE void decode_step(Readers& readers, uint32_t w_smem, const Scales& scales, int k) const {
#pragma unroll
    for (int slab = 0; slab < Traits::kSlabs; ++slab) {
      const uint4 fragment =
          readers[slab].read(w_smem, scales, coord_.origin_a(slab) + coord_.warp_a(), k / 16);
      ptx::tcgen05_store(base_ + Decoded::offset(state_.stage, slab, Traits::first_lane(), k),
                         fragment);
    }
  }

  Decoded& decoded_;
  WarpCoord<Traits> coord_;
  uint32_t base_;
  typename Decoded::State state_;
};

}  // namespace jax_gemm
