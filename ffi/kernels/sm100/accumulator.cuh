// The Blackwell kernel's accumulators: a pipeline of stages in tensor memory (TMEM). The MMA warp
// is its producer, and the eight epilogue warps are its consumers.
#pragma once

#include "pipeline.cuh"
#include "ptx/barrier.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tcgen05_descriptors.cuh"
#include "ptx/wgmma.cuh"
#include "scaling/blockwise.cuh"

namespace jax_gemm {

// The pipeline's mbarriers and TMEM address, in smem. A CTA pair uses only the leader's `empty`
// mbarriers.
template <class Traits>
struct AccumulatorPipeline : Pipeline<Traits::kAccumulatorStages> {
  uint32_t base;

  JG_DEVICE void init() {
    Pipeline<Traits::kAccumulatorStages>::init(1, Traits::kTileWarps * Traits::kCtaGroup);
  }

  JG_DEVICE void allocate() {
    __syncwarp();
    ptx::tcgen05_allocate<Traits::kCtaGroup>(smem_address(&base), Traits::kAllocatedColumns);
    ptx::tcgen05_stop_allocating<Traits::kCtaGroup>();
  }
  JG_DEVICE void free() const {
    __syncwarp();
    ptx::tcgen05_free<Traits::kCtaGroup>(base, Traits::kAllocatedColumns);
  }

  static JG_DEVICE uint32_t offset(int stage, int slab, int lane, int column) {
    return ptx::tmem_address(lane,
                             stage * Traits::kStageColumns + slab * Traits::kSlabColumns + column);
  }
};

// Loads one warp's 16 rows of each slab from TMEM, into the register layout of the epilogue.
template <class Traits>
class AccumulatorReader {
  using Accumulators = typename Traits::Accumulators;
  // A slab is loaded in pieces of 8 fragments, and the remainder in pieces of 2.
  static constexpr int kWidePieces = Traits::kFragmentsB / 8;
  static constexpr int kPieces = kWidePieces + Traits::kFragmentsB % 8 / 2;

 public:
  JG_DEVICE AccumulatorReader(AccumulatorPipeline<Traits>& accumulators, WarpCoord<Traits> coord)
      : accumulators_(accumulators), coord_(coord), base_(accumulators.base) {}

  // Loads the next accumulator stage, and releases it before the epilogue starts.
  JG_DEVICE void load(Accumulators& acc) {
    wait_for_accumulator();
    for_each_piece([&]<int kFragments>(int slab, int first, bool) {
      ptx::tcgen05_load<kFragments>(&acc[slab][first * 4], address(slab, first));
    });
    ptx::tcgen05_wait_for_loads();
#pragma unroll
    for (int slab = 0; slab < Traits::kSlabs; ++slab) {
      ptx::pin_registers<Traits::kFragmentsB * 4>(acc[slab]);
    }
    release();
  }

  // Scales the next accumulator stage and adds it to `acc`. tcgen05's own block scaling cannot do
  // this, because its scales are powers of two.
  JG_DEVICE void promote(Accumulators& acc, const StageScales<Traits>& scales, int k_block) {
    wait_for_accumulator();
    for_each_piece([&]<int kFragments>(int slab, int first, bool is_last) {
      float partial[kFragments * 4];
      ptx::tcgen05_load<kFragments>(partial, address(slab, first));
      const Promotion<Traits, kFragments> promotion(scales, k_block, coord_, slab, first);
      ptx::tcgen05_wait_for_loads();
      ptx::pin_registers<kFragments * 4>(partial);
      if (is_last) release();
      promotion.add(&acc[slab][first * 4], partial);
    });
  }

 private:
  template <class Visit>
  static JG_DEVICE void for_each_piece(Visit visit) {
    static_for<Traits::kSlabs * kPieces>([&]<int kIndex>() {
      constexpr int kPiece = kIndex % kPieces;
      constexpr int kFirst = min(kPiece, kWidePieces) * 8 + max(kPiece - kWidePieces, 0) * 2;
      visit.template operator()<(kPiece < kWidePieces ? 8 : 2)>(
          kIndex / kPieces, kFirst, kIndex == Traits::kSlabs * kPieces - 1);
    });
  }

  JG_DEVICE uint32_t address(int slab, int fragment) const {
    return base_ + accumulators_.offset(state_.stage, slab, Traits::first_lane(), fragment * 8);
  }

  JG_DEVICE void wait_for_accumulator() const {
    accumulators_.consumer_wait(state_);
    __syncwarp();
    ptx::tcgen05_fence_after_sync();
  }

  JG_DEVICE void release() {
    ptx::tcgen05_fence_before_sync();
    Mbarrier& empty = accumulators_.empty[state_.stage];
    if constexpr (Traits::kPaired) {
      __syncwarp();
      const uint32_t in_leader = ptx::mapa(empty.address(), Traits::leader());
      if (lane_index() == 0) ptx::mbarrier_arrive_in_cluster(in_leader);
    } else {
      empty.arrive_as_warp();
    }
    state_.advance();
  }

  AccumulatorPipeline<Traits>& accumulators_;
  WarpCoord<Traits> coord_;
  uint32_t base_;
  PipelineState<Traits::kAccumulatorStages> state_;
};

}  // namespace jax_gemm
