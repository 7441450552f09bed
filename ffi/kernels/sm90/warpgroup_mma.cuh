// The consumer's mainloop on Hopper: one warpgroup multiplies one work item's stages by wgmma.
#pragma once

#include "pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/fp8_mma.cuh"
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
        ptx::Wgmma<width_of(kShape)>::template issue<Traits::kElement, A::kKMajor, B::kKMajor>(
            acc[a], descriptor_of<A>(coord_.origin_a(a), step), descriptor_of<B>(0, step), true);
      }
    }
    ptx::wgmma_commit();
  }

  // Calls multiply.operator()<rows>(stage) on the current stage. Scales too large to take the
  // decoder's power are rare, so they have code for whole tiles only.
  template <class Multiply>
  JG_DEVICE void with_weight_only_stage(int shape, Multiply multiply) const {
    constexpr bool kMayFold = PairScales<Traits, false>::kMayFoldPower;
    const uint32_t stage_smem = tiles_smem_ + state_.stage * Traits::kStageBytes;
    const auto& scales = scales_[state_.stage];
    if constexpr (kMayFold) {
      if (!scales.are_at_most_one()) {
        return multiply.template operator()<B::kMN>(
            WeightOnlyStage<Traits, false>(stage_smem, scales, coord_));
      }
    }
    static_switch<1, kShapes>(shape, [&]<int kShape>() {
      multiply.template operator()<width_of(kShape)>(
          WeightOnlyStage<Traits, kMayFold>(stage_smem, scales, coord_));
    });
  }

  JG_DEVICE void issue_weight_only_stage(Accumulators& acc, int shape, int previous) {
    // For the release of the previous stage. Next to that, it would hold up the decoding.
    __syncwarp();
    with_weight_only_stage(shape, [&]<int kRows>(auto stage) {
      stage.template by_wgmma<kRows>(
          acc, [&](int step) { return descriptor_of<B>(0, step); },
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
      with_weight_only_stage(
          shape, [&]<int kRows>(auto stage) { stage.template by_mma_sync<kRows>(acc); });
      // As in `with_next_stage`. A wgmma needs none: its completion shows that the reads are over.
      ptx::fence_async_proxy();
      release(state_.stage);
    }
  }

  JG_DEVICE void mainloop_scaled(Accumulators& acc, int shape, int k_left) {
    wait_for_stage();
    static_switch<1, kShapes>(shape, [&]<int kShape>() {
      int step = 0;
      const auto current = [&]() -> Fp8Stage<Traits> {
        const int scales = Traits::kScaleSteps > 1 ? scale_state_.stage(step) : state_.stage;
        return {state_.stage, scales_ + scales, scale_state_.block(step)};
      };
      const auto advance = [&](Fp8Stage<Traits>& stage) {
        state_.advance(), ++step;
        const bool has_next = (k_left -= Traits::kTileK) > 0;
        if (has_next) wait_for_stage();
        stage = current();
        return has_next;
      };
      Fp8Mma<Traits, fragments_of(kShape), width_of(kShape)> mma(tiles_smem_, coord_);
      mma.multiply(acc, current(), advance, [&](int stage) { release(stage); });
    });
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
    if constexpr (Traits::kGathers || Traits::kQuantizesX) ptx::fence_async_proxy();
  }

  // Any CTA of the cluster may multicast into the stage next, so the release goes to all of them.
  JG_DEVICE void release(int stage) {
    pipeline_.empty[stage].template arrive_as_warp<Traits::kMulticastSize>();
  }

  template <class Operand>
  JG_DEVICE uint64_t descriptor_of(int origin, int step) const {
    return descriptor<Traits, Operand>(tiles_smem_, state_.stage, origin, step);
  }

  Pipeline<Traits::kStages>& pipeline_;
  uint32_t tiles_smem_;
  const StageScales<Traits>* scales_;
  WarpCoord<Traits> coord_;
  PipelineState<Traits::kStages> state_;
  ScalePipelineState<Traits> scale_state_;
};

}  // namespace jax_gemm
