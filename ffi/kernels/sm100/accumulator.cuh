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

// The leader's MMA warp. It never waits for an MMA: tcgen05.commit releases the smem stages and
// signals the accumulators.
template <class Traits>
class MmaIssuer {
  using A = typename Traits::A;
  using B = typename Traits::LocalB;
  // One MMA takes 32 bytes of K. A run of them goes into the same accumulator stage.
  static constexpr int kMmaK = 32 / A::kElementBytes;
  static constexpr int kRunK = Traits::kScaled ? Traits::kScaleBlock : Traits::kTileK;

 public:
  JG_DEVICE MmaIssuer(AccumulatorPipeline<Traits>& accumulators,
                      Pipeline<Traits::kStages>& pipeline, uint32_t tiles_smem)
      : accumulators_(accumulators),
        pipeline_(pipeline),
        tiles_smem_(tiles_smem),
        base_(uniform(accumulators.base)) {}

  // Accumulates `k_left` values of K, for a tile with `rows` of x.
  JG_DEVICE void mainloop(int rows, int k_left) {
    const uint32_t instruction =
        ptx::instruction_descriptor(Traits::kElement, A::kKMajor, B::kKMajor,
                                    ptx::kTmemLanes * Traits::kCtaGroup, Traits::width(rows));
#pragma unroll 1
    for (; k_left > 0; k_left -= Traits::kTileK, state_.advance()) {
      pipeline_.consumer_wait(state_);
      // cp.async writes through the generic proxy, and the MMA reads through the async proxy.
      if constexpr (Traits::kGathers) ptx::fence_async_proxy();
#pragma unroll
      for (int k = 0; k < Traits::kTileK; k += kRunK) {
        if (k >= k_left) break;
        if (!filling_) accumulators_.producer_acquire(accumulator_state_);
        ptx::tcgen05_fence_after_sync();
        if (ptx::elect_one()) issue_run(instruction, k, k_left);
        filling_ = true;
        if constexpr (Traits::kScaled) commit_accumulator();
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
    const uint32_t stage_smem = tiles_smem_ + state_.stage * Traits::kStageBytes;
#pragma unroll
    for (int k = first_k; k < first_k + kRunK; k += kMmaK) {
      // TMA has filled the rest of the last MMA's K with zeros.
      if (k >= k_left) break;
      const int chunk = k * A::kElementBytes / 16;
#pragma unroll
      for (int slab = 0; slab < Traits::kSlabs; ++slab) {
        const uint32_t a = Traits::kOffsetA + A::matrix_offset(slab * ptx::kTmemLanes, chunk);
        const uint32_t b = Traits::kOffsetB + B::matrix_offset(0, chunk);
        ptx::tcgen05_mma<Traits::kCtaGroup, A::kElementBytes>(
            base_ + accumulators_.offset(accumulator_state_.stage, slab, 0, 0),
            ptx::matrix_descriptor<A>(stage_smem, a), ptx::matrix_descriptor<B>(stage_smem, b),
            instruction, filling_ || k > first_k);
      }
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
  Pipeline<Traits::kStages>& pipeline_;
  uint32_t tiles_smem_, base_;
  PipelineState<Traits::kStages> state_;
  PipelineState<Traits::kAccumulatorStages> accumulator_state_;
  bool filling_ = false;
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
    return base_ + accumulators_.offset(state_.stage, slab, coord_.position_a(0) + coord_.warp_a(),
                                        fragment * 8);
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
