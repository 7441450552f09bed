// Multiplies one stage of a weight-only GEMM on Hopper. A is decoded into registers.
#pragma once

#include "decoding/weight_reader.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace jax_gemm {

// Each stage is one run of code with no branch. A warp stalls on a wgmma until that has read its
// registers, so ptxas must be free to place the next step's decoding between two wgmmas.
template <class Traits, bool kFoldsPower>
class WeightOnlyStage {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Accumulators = typename Traits::Accumulators;
  static constexpr int kSteps = Traits::kTileK / 16;

 public:
  JG_DEVICE WeightOnlyStage(uint32_t stage_smem, const WeightStageScales<Traits>& scales,
                            WarpCoord<Traits> coord)
      : stage_smem_(stage_smem), scales_(scales), coord_(coord) {}

  // Takes kRows rows of x, whose matrix descriptors are descriptor(step). Leaves its last wgmmas
  // running, and calls `on_previous_done` once the previous stage's are complete. That must not
  // branch, or ptxas makes each wgmma wait for the last.
  template <int kRows, class Descriptor, class Callback>
  JG_DEVICE void by_wgmma(Accumulators& acc, Descriptor descriptor, Callback on_previous_done) {
    // A step's registers are in use until it completes, so a large tile has room for fewer.
    constexpr int kPendingSteps = Traits::kFragmentsA * B::kMN <= 128 ? 2 : 1;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 fragments[Traits::kFragmentsA];
      decode(fragments, step);
#pragma unroll
      for (uint4& fragment : fragments) ptx::pin_registers(fragment);
      ptx::wgmma_fence();
#pragma unroll
      for (int a = 0; a < Traits::kFragmentsA; ++a) {
        ptx::Wgmma<kRows>::template issue<Traits::kElement>(acc[a], fragments[a], descriptor(step));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<kPendingSteps>();
      if (step == kPendingSteps - 1) on_previous_done();
    }
  }

  // However narrow a wgmma is, it holds up its scheduler for about as long as decoding its A does.
  // With few rows, mma.sync leaves that time to the decoding. Its accumulators lie the same way.
  template <int kRows>
  JG_DEVICE void by_mma_sync(Accumulators& acc) {
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint4 early[Traits::kFragmentsA], late[Traits::kFragmentsA];
      decode(early, step), decode(late, step + 1);
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
        const uint4 b = ptx::ldmatrix<false>(
            stage_smem_ + B::chunk_offset(j * 8, lane_index() % 8, step * 2 + lane_index() / 8));
#pragma unroll
        for (int a = 0; a < Traits::kFragmentsA; ++a) {
          ptx::mma<Traits::kElement>(&acc[a][j * 4], early[a], b.x, b.y);
          ptx::mma<Traits::kElement>(&acc[a][j * 4], late[a], b.z, b.w);
        }
      }
    }
  }

 private:
  JG_DEVICE void decode(uint4 (&fragments)[Traits::kFragmentsA], int step) {
#pragma unroll
    for (int a = 0; a < Traits::kFragmentsA; ++a) {
      fragments[a] = readers_[a].read(stage_smem_ + A::kStageOffset, scales_,
                                      coord_.origin_a(a) + coord_.warp_a(), step);
    }
  }

  uint32_t stage_smem_;
  const WeightStageScales<Traits>& scales_;
  WarpCoord<Traits> coord_;
  WeightReader<Traits, kFoldsPower> readers_[Traits::kFragmentsA];
};

}  // namespace jax_gemm
