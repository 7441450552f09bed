// Issues the Blackwell kernel's MMAs.
#pragma once

#include "ptx/control.cuh"
#include "sm100/accumulator.cuh"
#include "sm100/weight_decoder.cuh"

namespace jax_gemm {

// The leader's MMA warp. It never waits for an MMA: tcgen05.commit releases the smem stages and
// signals the accumulators.
template <class Traits>
class MmaIssuer {
  using A = typename Traits::A;
  using B = typename Traits::LocalB;
  using Decoded = DecodedPipeline<Traits>;
  // One MMA takes 32 bytes of K.
  static constexpr int kMmaK = 32 / B::kElementBytes;
  // A stage's MMAs are issued in runs: one for each FP8 scale block, or each part of a decoded A.
  static constexpr int kRunK = Traits::kScaled       ? Traits::kScaleBlock
                               : Traits::kWeightOnly ? Decoded::kPartK
                                                     : Traits::kTileK;

 public:
  JG_DEVICE MmaIssuer(AccumulatorPipeline<Traits>& accumulators, Decoded& decoded,
                      Pipeline<Traits::kStages>& pipeline, uint32_t tiles_smem)
      : accumulators_(accumulators),
        decoded_(decoded),
        pipeline_(pipeline),
        tiles_smem_(tiles_smem),
        base_(uniform(accumulators.base)) {}

  // Accumulates `k_left` values of K, for a tile with `rows` of x.
  JG_DEVICE void mainloop(int rows, int k_left) {
    // A decoded A is K-major, however w is stored.
    const uint32_t instruction =
        ptx::instruction_descriptor(Traits::kElement, A::kKMajor || Traits::kWeightOnly, B::kKMajor,
                                    Traits::kSlabRows * Traits::kCtaGroup, Traits::width(rows));
#pragma unroll 1
    for (; k_left > 0; k_left -= Traits::kTileK, state_.advance()) {
      pipeline_.consumer_wait(state_);
      // cp.async writes through the generic proxy, and the MMA reads through the async proxy.
      if constexpr (Traits::kGathers) ptx::fence_async_proxy();
#pragma unroll
      for (int k = 0; k < Traits::kTileK; k += kRunK) {
        // Even past the end of K, so that no warp is still decoding when the stage is released.
        if constexpr (Traits::kWeightOnly) decoded_.consumer_wait(decoded_state_, k / kRunK);
        if (k >= k_left) break;
        if (!filling_) accumulators_.producer_acquire(accumulator_state_);
        ptx::tcgen05_fence_after_sync();
        if (ptx::elect_one()) issue_run(instruction, k, k_left);
        filling_ = true;
        if constexpr (Traits::kScaled) commit_accumulator();
      }
      if constexpr (Traits::kWeightOnly) {
        commit<1>(decoded_.empty[decoded_state_.stage], 0);
        decoded_state_.advance();
      }
      // Any CTA of the cluster may multicast into the stage next, so the release goes to all.
      commit<Traits::kClusterSize>(pipeline_.empty[state_.stage], 0);
    }
  }

  // Passes the accumulator stage to the epilogue warps. A tile with an empty K has none.
  JG_DEVICE void commit_accumulator() {
    if (!filling_) return;
    commit<Traits::kCtaGroup>(accumulators_.full[accumulator_state_.stage], Traits::leader());
    accumulator_state_.advance();
    filling_ = false;
  }

  // The peer CTA's epilogue warps arrive on this CTA's mbarriers, so it must not exit before them.
  JG_DEVICE void drain() {
    for (int i = 0; i < Traits::kAccumulatorStages; ++i, accumulator_state_.advance()) {
      accumulators_.producer_acquire(accumulator_state_);
    }
  }

 private:
  JG_DEVICE void issue_run(uint32_t instruction, int first_k, int k_left) const {
#pragma unroll
    for (int k = first_k; k < min(first_k + kRunK, Traits::kTileK); k += kMmaK) {
      // The loads have filled the rest of the last MMA's K with zeros.
      if (k >= k_left) break;
#pragma unroll
      for (int i = 0; i < Traits::kSlabs * Traits::kMmasAlongB; ++i) {
        issue(instruction, i % Traits::kSlabs, i / Traits::kSlabs * Traits::kMmaN, k,
              filling_ || k > first_k);
      }
    }
  }

  JG_DEVICE void issue(uint32_t instruction, int slab, int origin_b, int k, bool accumulate) const {
    const uint32_t stage_smem = tiles_smem_ + state_.stage * Traits::kStageBytes;
    const int chunk = k * B::kElementBytes / 16;
    const uint32_t d = base_ + accumulators_.offset(accumulator_state_.stage, slab, 0,
                                                    origin_b / Traits::kWarpLayoutB);
    const uint64_t b =
        ptx::matrix_descriptor<B>(stage_smem, Traits::kOffsetB + B::matrix_offset(origin_b, chunk));
    if constexpr (Traits::kWeightOnly) {
      const uint32_t a = base_ + Decoded::offset(decoded_state_.stage, slab, 0, k);
      ptx::tcgen05_mma_from_tmem<Traits::kCtaGroup>(d, a, b, instruction, accumulate);
    } else {
      const uint64_t a = ptx::matrix_descriptor<A>(
          stage_smem, Traits::kOffsetA + A::matrix_offset(slab * Traits::kSlabRows, chunk));
      ptx::tcgen05_mma<Traits::kCtaGroup, A::kElementBytes, Traits::kWs>(d, a, b, instruction,
                                                                         accumulate);
    }
  }

  // Once the MMAs issued so far are complete, arrives in kCtas CTAs from `first_rank` onward.
  template <int kCtas>
  static JG_DEVICE void commit(const Mbarrier& mbarrier, int first_rank) {
    if (!ptx::elect_one()) return;
    if constexpr (kCtas == 1) {
      ptx::tcgen05_commit<Traits::kCtaGroup>(mbarrier.address());
    } else {
      ptx::tcgen05_commit<Traits::kCtaGroup>(mbarrier.address(), ((1 << kCtas) - 1) << first_rank);
    }
  }

  AccumulatorPipeline<Traits>& accumulators_;
  Decoded& decoded_;
  Pipeline<Traits::kStages>& pipeline_;
  uint32_t tiles_smem_, base_;
  PipelineState<Traits::kStages> state_;
  PipelineState<Traits::kAccumulatorStages> accumulator_state_;
  typename Decoded::State decoded_state_;
  bool filling_ = false;
};

}  // namespace jax_gemm
