// The consumer's mainloop on Hopper: one warpgroup multiplies one work item's stages by wgmma.
#pragma once

#include "pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "scaling/blockwise.cuh"
#include "sm90/weight_only_mma.cuh"

namespace jax_gemm {

template <class Traits>
class WarpgroupMma {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Accumulators = typename Traits::Accumulators;
  // One wgmma takes 32 bytes of K.
  static constexpr int kMmaK = 32 / B::kElementBytes;
  static constexpr int kStageSteps = Traits::kTileK / kMmaK;

 public:
  JG_DEVICE WarpgroupMma(Pipeline<Traits::kStages>& pipeline, uint32_t tiles_smem,
                         const StageScales<Traits>* scales, WarpCoord<Traits> coord)
      : pipeline_(pipeline), tiles_smem_(tiles_smem), scales_(scales), coord_(coord) {}

  // Accumulates `k_size` values of K into `acc`, skipping what lies past `rows` of x. May call
  // `deferred_store` while a stage's wgmmas run. Calls `on_last_issue` after the last is issued.
  template <class Store, class Callback>
  JG_DEVICE void mainloop(Accumulators& acc, int rows, int k_size, Store deferred_store,
                          Callback on_last_issue) {
    const int shape =
        ceil_div(max(rows - (Traits::kSwapAB ? 0 : coord_.position_a(0)), 0),
                 Traits::kSwapAB ? Traits::kRowStep : Traits::kWarpLayoutA * Traits::kMmaRows);
    if (shape == 0 || k_size == 0) {
      release_unread(k_size);
      on_last_issue();
    } else if constexpr (Traits::kScaled) {
      mainloop_scaled(acc, shape, k_size);
      on_last_issue();
    } else if constexpr (Traits::kUsesMmaSync) {
      mainloop_mma_sync(acc, shape, k_size);
      on_last_issue();
    } else {
      mainloop_unscaled(acc, shape, k_size, deferred_store, on_last_issue);
    }
    scale_state_.advance(k_size);
  }

  // Calls read(smem address) on the next stage, which has epilogue inputs in place of operands.
  template <class Read>
  JG_DEVICE void with_next_stage(Read read) {
    pipeline_.consumer_wait(state_);
    read(tiles_smem_ + state_.stage * Traits::kStageBytes);
    // Those reads used the generic proxy, and TMA next writes the stage through the async proxy.
    ptx::fence_async_proxy();
    release(state_.stage);
    state_.advance();
  }

  // In ping-pong, steps over the stages of the other warpgroup's work item.
  JG_DEVICE void skip(int k_size) {
    state_.skip(ceil_div(k_size, Traits::kTileK));
    scale_state_.advance(k_size);
  }

 private:
  // A wgmma's shape is part of the instruction, so a tile with few rows branches to smaller ones.
  // Shape s covers s * kRowStep rows along B under kSwapAB, and otherwise s fragments along A.
  static constexpr int kShapes =
      Traits::kSwapAB ? Traits::kTileM / Traits::kRowStep : Traits::kFragmentsA;
  static constexpr int fragments_of(int shape) {
    return Traits::kSwapAB ? Traits::kFragmentsA : shape;
  }
  static constexpr int width_of(int shape) {
    return Traits::kSwapAB ? shape * Traits::kRowStep : B::kMN;
  }

  // Issues each stage's wgmmas before waiting for the previous stage's, to keep the tensor cores
  // busy.
  template <class Store, class Callback>
  JG_DEVICE void mainloop_unscaled(Accumulators& acc, int shape, int k_left, Store deferred_store,
                                   Callback on_last_issue) {
    // Deferred stores delay the loads less when they are spread out.
    const int stages_per_store =
        clamp(k_left / (Traits::kTileK * max(Traits::kDeferredStores, 1)), 1, 4);
    int previous = -1, until_store = stages_per_store;
#pragma unroll 1
    do {
      wait_for_stage();
      if constexpr (Traits::kWeightOnly) {
        issue_weight_only_stage(acc, shape, previous);
      } else {
        issue_stage(acc, shape, k_left);
        ptx::wgmma_wait<1>();
        if (previous >= 0) release(previous);
      }
      if (--until_store == 0) deferred_store(), until_store = stages_per_store;
      previous = state_.stage;
      state_.advance();
    } while ((k_left -= Traits::kTileK) > 0);
    on_last_issue();
    ptx::wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (int a = 0; a < Traits::kFragmentsA; ++a) ptx::pin_registers<B::kMN / 2>(acc[a]);
  }

  JG_DEVICE void issue_stage(Accumulators& acc, int shape, int k_left) const {
    if constexpr (Traits::kKind == KernelKind::kGroupedWgrad) {
      // In wgrad K is ragged, so the last stage may need fewer wgmmas.
      static_switch<1, kStageSteps>(ceil_div(k_left, kMmaK),
                                    [&]<int kLeft>() { issue_steps<kShapes, kLeft>(acc); });
    } else {
      static_switch<1, kShapes>(shape,
                                [&]<int kShape>() { issue_steps<kShape, kStageSteps>(acc); });
    }
  }

  template <int kShape, int kSteps>
  JG_DEVICE void issue_steps(Accumulators& acc) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int a = 0; a < fragments_of(kShape); ++a) {
        wgmma<width_of(kShape)>(acc[a], a, 0, step, true);
      }
    }
    ptx::wgmma_commit();
  }

  JG_DEVICE WeightOnlyStage<Traits> weight_only_stage() const {
    return {tiles_smem_ + state_.stage * Traits::kStageBytes, scales_[state_.stage], coord_};
  }

  JG_DEVICE void issue_weight_only_stage(Accumulators& acc, int shape, int previous) {
    // For the release of the previous stage. Next to that, it would hold up the decoding.
    __syncwarp();
    static_switch<1, kShapes>(shape, [&]<int kShape>() {
      weight_only_stage().template by_wgmma<width_of(kShape)>(
          acc, [&](int step) { return descriptor<B>(0, step); },
          [&] {
            pipeline_.empty[previous].template arrive_as_warp_if<Traits::kMulticastSize>(previous >=
                                                                                         0);
          });
    });
  }

  JG_DEVICE void mainloop_mma_sync(Accumulators& acc, int shape, int k_left) {
#pragma unroll 1
    for (; k_left > 0; k_left -= Traits::kTileK, state_.advance()) {
      pipeline_.consumer_wait(state_);
      static_switch<1, kShapes>(shape, [&]<int kShape>() {
        weight_only_stage().template by_mma_sync<width_of(kShape)>(acc);
      });
      // As in `with_next_stage`. A wgmma needs none: its completion shows that the reads are over.
      ptx::fence_async_proxy();
      release(state_.stage);
    }
  }

  JG_DEVICE void mainloop_scaled(Accumulators& acc, int shape, int k_left) {
    wait_for_stage();
    int k_step = 0;
#pragma unroll 1
    do {
      k_left -= Traits::kTileK;
      static_switch<1, kShapes>(
          shape, [&]<int kShape>() { mma_scaled_stage<kShape>(acc, k_step, k_left > 0); });
      ++k_step;
    } while (k_left > 0);
  }

  // While this warpgroup promotes a partial accumulator, the other one uses the tensor cores. That
  // time is short, so this one does everything else while its own wgmmas run.
  template <int kShape>
  JG_DEVICE void mma_scaled_stage(Accumulators& acc, int k_step, bool has_next) {
    constexpr int kSteps = Traits::kScaleBlock / kMmaK;
    // The partial accumulator must fit in registers beside the total.
    constexpr int kPieces = Traits::kFragmentsA * B::kMN + width_of(kShape) > 384 ? 2 : 1;
    constexpr int kPiece = width_of(kShape) / kPieces;
    constexpr int kPartialsPerBlock = fragments_of(kShape) * kPieces;
    constexpr int kPartials = Traits::kTileK / Traits::kScaleBlock * kPartialsPerBlock;
    const auto state = state_;
#pragma unroll
    for (int i = 0; i < kPartials; ++i) {
      const int block = i / kPartialsPerBlock, a = i % kPartialsPerBlock / kPieces;
      const int column = i % kPieces * kPiece;
      float partial[kPiece / 2];
      Promotion<Traits, kPiece / 8> promotion;
      const auto read_scales = [&] {
        promotion = {scales_[scale_state_.stage(k_step)], scale_state_.block(k_step) + block,
                     coord_, a, column / 8};
      };
      // A wgrad has a scale for each column, which are too many to read after the last wgmma.
      constexpr bool kReadsScalesFirst = Traits::kKind == KernelKind::kGroupedWgrad;
      if constexpr (kReadsScalesFirst) read_scales();
      ptx::pin_registers<kPiece / 2>(partial);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma<kPiece>(partial, a, column, block * kSteps + step, step > 0);
      }
      ptx::wgmma_commit();
      if (i == kPartials - 1) {
        state_.advance();
        if (has_next) wait_for_stage();
      } else {
        // This returns at once, but stops the compiler from reading scales between the wgmmas.
        pipeline_.consumer_wait(state);
      }
      if constexpr (!kReadsScalesFirst) read_scales();
      ptx::wgmma_wait<0>();
      ptx::pin_registers<kPiece / 2>(partial);
      if (i == kPartials - 1) release(state.stage);
      promotion.add(&acc[a][column / 2], partial);
    }
  }

  // A warpgroup with no rows must still release the stages.
  JG_DEVICE void release_unread(int k_left) {
#pragma unroll 1
    for (; k_left > 0; k_left -= Traits::kTileK) {
      pipeline_.consumer_wait(state_);
      release(state_.stage);
      state_.advance();
    }
  }

  JG_DEVICE void wait_for_stage() const {
    pipeline_.consumer_wait(state_);
    // cp.async writes through the generic proxy, and wgmma reads through the async proxy.
    if constexpr (Traits::kGathers) ptx::fence_async_proxy();
  }

  // Any CTA of the cluster may multicast into the stage next, so the release goes to all of them.
  JG_DEVICE void release(int stage) {
    pipeline_.empty[stage].template arrive_as_warp<Traits::kMulticastSize>();
  }

  template <int kWidth>
  JG_DEVICE void wgmma(float* d, int fragment_a, int origin_b, int step, bool accumulate) const {
    ptx::Wgmma<kWidth>::template issue<Traits::kElement, A::kKMajor, B::kKMajor>(
        d, descriptor<A>(coord_.origin_a(fragment_a), step), descriptor<B>(origin_b, step),
        accumulate);
  }

  // A wgmma matrix descriptor. Addresses and strides are in multiples of 16 bytes.
  template <class Operand>
  JG_DEVICE uint64_t descriptor(int origin, int step) const {
    constexpr uint32_t kPanelStride = Operand::kKMajor ? 1 : Operand::kPanelBytes / 16;
    constexpr uint64_t kEightRowStride = 8 * kSwizzleBytes / 16;
    constexpr uint64_t kSwizzle128 = 1;
    const uint32_t stage_start =
        (tiles_smem_ & 0x3ffff) / 16 + state_.stage * (Traits::kStageBytes / 16);
    const uint32_t start =
        stage_start + (Operand::kStageOffset + Operand::matrix_offset(origin, step * 2)) / 16;
    return (start + (kPanelStride << 16)) | kEightRowStride << 32 | kSwizzle128 << 62;
  }

  Pipeline<Traits::kStages>& pipeline_;
  uint32_t tiles_smem_;
  const StageScales<Traits>* scales_;
  WarpCoord<Traits> coord_;
  PipelineState<Traits::kStages> state_;
  ScalePipelineState<Traits> scale_state_;
};

}  // namespace jax_gemm
