// The inner loops of the `sm90` mainloop: one warpgroup multiplies one work's stages by wgmma.
#pragma once

#include "pipeline.cuh"
#include "ptx/wgmma.cuh"
#include "scaling/blockwise.cuh"

namespace jax_gemm {

template <class C>
class WarpgroupMultiplier {
  using A = typename C::A;
  using B = typename C::B;
  using Accumulators = typename C::Accumulators;
  // One wgmma takes 32 bytes of K.
  static constexpr int kMmaK = 32 / A::kElementBytes;

 public:
  JG_DEVICE WarpgroupMultiplier(Ring<C::kStages>& ring, uint32_t stages,
                                const StageScales<C>* scales, Unit<C> unit)
      : ring_(ring), stages_(stages), scales_(scales), unit_(unit) {}

  // Adds the product over `depth` values of K to `acc`, leaving out what lies past `rows` of x.
  // May call `meanwhile` as a stage's wgmmas run. Calls `nearly_done` once it has all its stages.
  template <class Chore, class Callback>
  JG_DEVICE void multiply(Accumulators& acc, int rows, int depth, Chore meanwhile,
                          Callback nearly_done) {
    const int shape = ceil_div(most(rows - (C::kSwap ? 0 : unit_.position_a(0)), 0),
                               C::kSwap ? C::kRowStep : C::kUnitsA * C::kUnitRows);
    if (shape == 0 || depth == 0) {
      pass_stages(depth);
      nearly_done();
    } else if constexpr (C::kScaled) {
      multiply_scaled(acc, shape, depth);
      nearly_done();
    } else {
      multiply_plain(acc, shape, depth, meanwhile, nearly_done);
    }
    scale_cursor_.pass(depth);
  }

  // Calls read(address) on the next stage, which holds something other than operands.
  template <class Read>
  JG_DEVICE void with_next_stage(Read read) {
    ring_.wait_until_full(at_);
    read(stages_ + at_.slot * C::kStageBytes);
    // Those were ordinary reads, and TMA writes the stage next.
    ptx::fence_async_proxy();
    release(at_.slot);
    at_.advance();
  }

  // Steps over the stages of the other warpgroup's work.
  JG_DEVICE void skip(int depth) {
    at_.skip(ceil_div(depth, C::kTileK));
    scale_cursor_.pass(depth);
  }

 private:
  // A wgmma's shape is part of the instruction, so a tile with few rows branches to smaller ones.
  // Shape s has s steps of rows: along B if swapped, else blocks along A.
  static constexpr int kShapes = C::kSwap ? C::kTileM / C::kRowStep : C::kBlocksA;
  static constexpr int blocks_of(int shape) { return C::kSwap ? C::kBlocksA : shape; }
  static constexpr int width_of(int shape) { return C::kSwap ? shape * C::kRowStep : B::kExtent; }

  // Each stage's wgmmas are queued before the last stage's end, so the tensor cores never idle.
  template <class Chore, class Callback>
  JG_DEVICE void multiply_plain(Accumulators& acc, int shape, int depth, Chore meanwhile,
                                Callback nearly_done) {
    constexpr int kSteps = C::kTileK / kMmaK;
    // The chores are stores, which hold up the loads less when they are spread out.
    const int stages_per_chore = clamp(depth / (C::kTileK * most(C::kHeldSquares, 1)), 1, 4);
    int previous = -1, until_chore = stages_per_chore;
#pragma unroll 1
    do {
      wait_for_stage();
      if constexpr (C::kOperation == Operation::kGroupedWgrad) {
        // Here it is K that is ragged.
        static_switch<1, kSteps>(ceil_div(depth, kMmaK),
                                 [&]<int kLeft>() { issue_stage<kShapes, kLeft>(acc); });
      } else {
        static_switch<1, kShapes>(shape, [&]<int kShape>() { issue_stage<kShape, kSteps>(acc); });
      }
      ptx::wgmma_wait<1>();
      if (previous >= 0) release(previous);
      if (--until_chore == 0) meanwhile(), until_chore = stages_per_chore;
      previous = at_.slot;
      at_.advance();
    } while ((depth -= C::kTileK) > 0);
    nearly_done();
    ptx::wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (int a = 0; a < C::kBlocksA; ++a) ptx::pin_registers<B::kExtent / 2>(acc[a]);
  }

  template <int kShape, int kSteps>
  JG_DEVICE void issue_stage(Accumulators& acc) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int a = 0; a < blocks_of(kShape); ++a) wgmma<width_of(kShape)>(acc[a], a, 0, step, true);
    }
    ptx::wgmma_commit();
  }

  JG_DEVICE void multiply_scaled(Accumulators& acc, int shape, int depth) {
    wait_for_stage();
    int step = 0;
#pragma unroll 1
    do {
      depth -= C::kTileK;
      static_switch<1, kShapes>(
          shape, [&]<int kShape>() { multiply_scaled_stage<kShape>(acc, step, depth > 0); });
      ++step;
    } while (depth > 0);
  }

  // While this warpgroup scales a K block's product, the other one has the tensor cores. That time
  // is short, so all other work is done while its own product runs.
  template <int kShape>
  JG_DEVICE void multiply_scaled_stage(Accumulators& acc, int stage, bool has_next) {
    constexpr int kSteps = C::kScaleBlock / kMmaK;
    // The scratch accumulator must fit beside the total.
    constexpr int kPieces = C::kBlocksA * B::kExtent + width_of(kShape) > 384 ? 2 : 1;
    constexpr int kPiece = width_of(kShape) / kPieces;
    constexpr int kBlockProducts = blocks_of(kShape) * kPieces;
    constexpr int kProducts = C::kTileK / C::kScaleBlock * kBlockProducts;
    const auto at = at_;
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int block = i / kBlockProducts, a = i % kBlockProducts / kPieces;
      const int column = i % kPieces * kPiece;
      float product[kPiece / 2];
      ptx::pin_registers<kPiece / 2>(product);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma<kPiece>(product, a, column, block * kSteps + step, step > 0);
      }
      ptx::wgmma_commit();
      if (i == kProducts - 1) {
        at_.advance();
        if (has_next) wait_for_stage();
      } else {
        // This returns at once, but stops the compiler from reading scales between the wgmmas.
        ring_.wait_until_full(at);
      }
      const Promotion<C, kPiece / 8> promotion(scales_[scale_cursor_.slot(stage)],
                                               scale_cursor_.block(stage) + block, unit_, a,
                                               column / 8);
      ptx::wgmma_wait<0>();
      ptx::pin_registers<kPiece / 2>(product);
      if (i == kProducts - 1) release(at.slot);
      promotion.add(&acc[a][column / 2], product);
    }
  }

  // A warpgroup with no rows still has to hand the stages back.
  JG_DEVICE void pass_stages(int depth) {
#pragma unroll 1
    for (; depth > 0; depth -= C::kTileK) {
      ring_.wait_until_full(at_);
      release(at_.slot);
      at_.advance();
    }
  }

  JG_DEVICE void wait_for_stage() const {
    ring_.wait_until_full(at_);
    // cp.async writes as ordinary stores do, and wgmma reads as TMA does.
    if constexpr (C::kGatherX || C::kGatherW) ptx::fence_async_proxy();
  }

  // Any block of the cluster may multicast into the stage next, so all must hear that it is free.
  JG_DEVICE void release(int slot) {
    ring_.empty[slot].template arrive_as_warp<C::kMulticastSize>();
  }

  template <int kWidth>
  JG_DEVICE void wgmma(float* d, int block_a, int origin_b, int step, bool accumulate) const {
    ptx::Wgmma<kWidth>::template issue<C::kElement, A::kKMajor, B::kKMajor>(
        d, descriptor<A>(unit_.origin_a(block_a), step), descriptor<B>(origin_b, step), accumulate);
  }

  // Addresses and strides are in units of 16 bytes.
  template <class Side>
  JG_DEVICE uint64_t descriptor(int origin, int step) const {
    constexpr uint32_t kPanelStride = Side::kKMajor ? 1 : Side::kPanelBytes / 16;
    constexpr uint64_t kEightRowStride = 8 * kSwizzleBytes / 16;
    constexpr uint64_t kSwizzle128 = 1;
    const uint32_t stage = (stages_ & 0x3ffff) / 16 + at_.slot * (C::kStageBytes / 16);
    const uint32_t start =
        stage + (Side::kStageOffset + Side::matrix_offset(origin, step * 2)) / 16;
    return (start + (kPanelStride << 16)) | kEightRowStride << 32 | kSwizzle128 << 62;
  }

  Ring<C::kStages>& ring_;
  uint32_t stages_;
  const StageScales<C>* scales_;
  Unit<C> unit_;
  typename Ring<C::kStages>::Cursor at_;
  ScaleCursor<C> scale_cursor_;
};

}  // namespace jax_gemm
