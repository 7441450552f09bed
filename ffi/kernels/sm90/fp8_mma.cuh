// Multiplies one work item of an FP8 GEMM on Hopper, one partial accumulator at a time.
#pragma once

#include "loader/transposing_reader.cuh"
#include "ptx/wgmma.cuh"
#include "scaling/blockwise.cuh"
#include "sm90/descriptor.cuh"

namespace jax_gemm {

// While this warpgroup promotes a partial accumulator, the other one uses the tensor cores. That
// time is short, so this one does everything else while its own wgmmas run. It takes kFragments
// fragments along A, and kWidth rows of B.
template <class Traits, int kFragments, int kWidth>
class Fp8Mma {
  using A = typename Traits::A;
  using B = typename Traits::B;
  static constexpr int kBlocks = Traits::kTileK / Traits::kScaleBlock;
  static constexpr int kBlockSteps = Traits::kScaleBlock / 32;
  // The partial accumulator must fit in registers beside the total.
  static constexpr int kPieces = Traits::kFragmentsA * B::kMN + kWidth > 384 ? 2 : 1;
  static constexpr int kPiece = kWidth / kPieces;
  // Whether a block's partials have the same scales of A, and so the same products with B's.
  static constexpr bool kSharesScale =
      kFragments == 1 || (Traits::kTransposesW && Traits::kParts == 1 &&
                          Traits::kScaleRun % (kFragments * Traits::kMmaRows) == 0);

 public:
  JG_DEVICE Fp8Mma(uint32_t tiles_smem, int first_stage, WarpCoord<Traits> coord)
      : tiles_smem_(tiles_smem), coord_(coord) {
    read_a(first_stage, 0, 0);
  }

  // The stage's scales start at `first_block`. After the last wgmma is issued, next_stage() must
  // wait for the following stage, if any, and return its number. `release` comes once it completes.
  template <class NextStage, class Release>
  JG_DEVICE void multiply(typename Traits::Accumulators& acc, int stage,
                          const Fp8StageScales<Traits>& scales, int first_block,
                          NextStage next_stage, Release release) {
    constexpr int kBlockPartials = kPieces * kFragments, kPartials = kBlocks * kBlockPartials;
    Promotion<Traits, kPiece / 8> promotion;
#pragma unroll
    for (int i = 0; i < kPartials; ++i) {
      const int block = i / kBlockPartials, a = i % kFragments;
      const int column = i / kFragments % kPieces * kPiece;
      float partial[kPiece / 2];
      issue(partial, stage, block, a, column);
      if (i % kBlockPartials == 0 || !kSharesScale)
        promotion.read_a(scales, first_block + block, coord_, a);
      if (a == 0) promotion.read_b(scales, first_block + block, coord_, column / 8);
      if (i == kPartials - 1) stage = next_stage();
      ptx::wgmma_wait<0>();
      ptx::pin_registers<kPiece / 2>(partial);
      if (i == kPartials - 1) release();
      read_a(stage, (i + 1) / kBlockPartials % kBlocks, (i + 1) % kFragments);
      promotion.add(&acc[a][column / 2], partial);
    }
  }

 private:
  JG_DEVICE void read_a(int stage, int block, int a) {
    if constexpr (Traits::kTransposesW) {
#pragma unroll
      for (int i = 0; i < kBlockSteps; ++i) {
        registers_a_[i] = TransposingReader<Traits>::read(
            tiles_smem_ + stage * Traits::kStageBytes + A::kStageOffset,
            coord_.origin_a(a) + coord_.warp_a(), block * kBlockSteps + i);
      }
    }
  }

  JG_DEVICE void issue(float* partial, int stage, int block, int a, int column) {
    using Wgmma = ptx::Wgmma<kPiece>;
    ptx::pin_registers<kPiece / 2>(partial);
    if constexpr (Traits::kTransposesW) {
#pragma unroll
      for (uint4& fragment : registers_a_) ptx::pin_registers(fragment);
    }
    ptx::wgmma_fence();
    static_for<kBlockSteps>([&]<int kStep>() {
      const int step = block * kBlockSteps + kStep;
      const uint64_t b = descriptor<Traits, B>(tiles_smem_, stage, column, step);
      if constexpr (Traits::kTransposesW) {
        Wgmma::template issue<Type::kE4M3, (kStep > 0)>(partial, registers_a_[kStep], b);
      } else {
        Wgmma::template issue<Type::kE4M3, true, true>(
            partial, descriptor<Traits, A>(tiles_smem_, stage, coord_.origin_a(a), step), b,
            kStep > 0);
      }
    });
    ptx::wgmma_commit();
  }

  uint32_t tiles_smem_;
  WarpCoord<Traits> coord_;
  uint4 registers_a_[kBlockSteps];  // a transposed w, for the next partial accumulator
};

}  // namespace jax_gemm
