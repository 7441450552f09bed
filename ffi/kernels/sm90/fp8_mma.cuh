// Multiplies one work item of an FP8 GEMM on Hopper, one partial accumulator at a time.
#pragma once

#include "loader/transposing_reader.cuh"
#include "ptx/wgmma.cuh"
#include "scaling/blockwise.cuh"
#include "sm90/descriptor.cuh"

namespace jax_gemm {

template <class Traits>
struct Fp8Stage {
  int index;
  const Fp8StageScales<Traits>* scales;
  int first_block;  // among those scales
};

// While this warpgroup promotes a partial accumulator, the other one uses the tensor cores. That
// time is short, so this one does everything else while its own wgmmas run. It takes kFragments
// fragments along A, and kWidth rows of B.
template <class Traits, int kFragments, int kWidth>
class Fp8Mma {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Stage = Fp8Stage<Traits>;
  using Reader = TransposingReader<Traits>;
  static constexpr int kBlocks = Traits::kTileK / Traits::kScaleBlock;
  static constexpr int kBlockSteps = Traits::kScaleBlock / 32;
  // The partial accumulator must fit in registers beside the total.
  static constexpr int kPieces = Traits::kFragmentsA * B::kMN + kWidth > 384 ? 2 : 1;
  static constexpr int kPiece = kWidth / kPieces;
  static constexpr int kBlockPartials = kPieces * kFragments, kPartials = kBlocks * kBlockPartials;
  // Whether a block's partials have the same scales of A, and so the same products with B's.
  static constexpr bool kSharesScale =
      kFragments == 1 || (Traits::kTransposesW && Traits::kParts == 1 &&
                          Traits::kScaleRun % (kFragments * Traits::kMmaRows) == 0);
  // These have the most to do between their wgmmas. The others gain nothing by it.
  static constexpr bool kPreparesDescriptors = Traits::kIsFp8Wgrad || Traits::kTransposesW;
  // ptxas would hold a lone partial's last wgmma back until its scales have arrived. Waiting for
  // the next stage first keeps them apart, but with several partials that costs more than it gains.
  static constexpr bool kReadsScalesLate = kBlockPartials == 1 && !kPreparesDescriptors;
  // A transposed w is permuted in two halves, the second while the first one's wgmmas run.
  static constexpr int kEarlySteps = 2;

 public:
  JG_DEVICE Fp8Mma(uint32_t tiles_smem, WarpCoord<Traits> coord)
      : tiles_smem_(tiles_smem), coord_(coord) {
    if constexpr (Traits::kTransposesW) {
#pragma unroll
      for (int a = 0; a < kFragments; ++a) {
        lane_offsets_[a] = Reader::lane_offset(coord_.origin_a(a) + coord_.warp_a(), 0);
      }
    }
  }

  // advance(stage) must move on to the next stage, and wait for it or else return false.
  // release(index) comes once a stage's wgmmas have completed.
  template <class Advance, class Release>
  JG_DEVICE void multiply(typename Traits::Accumulators& acc, Stage stage, Advance advance,
                          Release release) {
    prepare_descriptors(stage);
    read_a(stage, 0);
    bool has_next;
#pragma unroll 1
    do {
      start(stage, 0);
#pragma unroll
      for (int partial = 1; partial < kPartials; ++partial) {
        read_scales(stage, partial - 1);
        wait();
        read_a(stage, partial);
        promote(acc, partial - 1);
        start(stage, partial);
      }
      const Stage previous = stage;
      if constexpr (!kReadsScalesLate) read_scales(previous, kPartials - 1);
      has_next = advance(stage);
      prepare_descriptors(stage);
      if constexpr (kReadsScalesLate) read_scales(previous, kPartials - 1);
      wait();
      release(previous.index);
      read_a(stage, 0);
      promote(acc, kPartials - 1);
    } while (has_next);
  }

 private:
  static constexpr int block_of(int partial) { return partial / kBlockPartials; }
  static constexpr int fragment_of(int partial) { return partial % kFragments; }
  static constexpr int column_of(int partial) { return partial / kFragments % kPieces * kPiece; }

  JG_DEVICE void prepare_descriptors(Stage stage) {
    if constexpr (kPreparesDescriptors) prepared_ = {tiles_smem_, stage.index, coord_.origin_a(0)};
  }

  JG_DEVICE uint64_t descriptor_a(Stage stage, int a, int step) const {
    return kPreparesDescriptors
               ? prepared_.a(WarpCoord<Traits>{}.origin_a(a), step)
               : descriptor<Traits, A>(tiles_smem_, stage.index, coord_.origin_a(a), step);
  }

  JG_DEVICE uint64_t descriptor_b(Stage stage, int column, int step) const {
    return kPreparesDescriptors ? prepared_.b(column, step)
                                : descriptor<Traits, B>(tiles_smem_, stage.index, column, step);
  }

  JG_DEVICE void read_a(Stage stage, int partial) {
    if constexpr (Traits::kTransposesW) {
      const uint32_t tile_smem = tiles_smem_ + stage.index * Traits::kStageBytes + A::kStageOffset;
#pragma unroll
      for (int i = 0; i < kBlockSteps; ++i) {
        const int step = block_of(partial) * kBlockSteps + i;
        const uint4 loaded = ptx::ldmatrix<true>(tile_smem + lane_offsets_[fragment_of(partial)] +
                                                 step * Reader::kStepBytes);
        registers_a_[i] = i < kEarlySteps ? Reader::permute(loaded) : loaded;
      }
    }
  }

  // Issues a partial accumulator's wgmmas.
  JG_DEVICE void start(Stage stage, int partial) {
    const int a = fragment_of(partial), column = column_of(partial);
    ptx::pin_registers<kPiece / 2>(partial_);
    if constexpr (Traits::kTransposesW) {
#pragma unroll
      for (int i = 0; i < kEarlySteps; ++i) ptx::pin_registers(registers_a_[i]);
    }
    ptx::wgmma_fence();
    static_for<kBlockSteps>([&]<int kStep>() {
      using Wgmma = ptx::Wgmma<kPiece>;
      const int step = block_of(partial) * kBlockSteps + kStep;
      const uint64_t b = descriptor_b(stage, column, step);
      if constexpr (Traits::kTransposesW) {
        if constexpr (kStep == kEarlySteps) permute_late_steps();
        Wgmma::template issue<Type::kE4M3, (kStep > 0)>(partial_, registers_a_[kStep], b);
      } else {
        Wgmma::template issue<Type::kE4M3, true, true>(partial_, descriptor_a(stage, a, step), b,
                                                       kStep > 0);
      }
    });
    ptx::wgmma_commit();
  }

  JG_DEVICE void read_scales(Stage stage, int partial) {
    const int a = fragment_of(partial), column = column_of(partial);
    const int block = stage.first_block + block_of(partial);
    if (partial % kBlockPartials == 0 || !kSharesScale) {
      promotion_.read_a(*stage.scales, block, coord_, a);
    }
    if (a == 0) promotion_.read_b(*stage.scales, block, coord_, column / 8);
  }

  JG_DEVICE void permute_late_steps() {
#pragma unroll
    for (int i = kEarlySteps; i < kBlockSteps; ++i) {
      registers_a_[i] = Reader::permute(registers_a_[i]);
      ptx::pin_registers(registers_a_[i]);
    }
    ptx::wgmma_fence();
  }

  JG_DEVICE void wait() {
    ptx::wgmma_wait<0>();
    ptx::pin_registers<kPiece / 2>(partial_);
  }

  JG_DEVICE void promote(typename Traits::Accumulators& acc, int partial) const {
    promotion_.add(&acc[fragment_of(partial)][column_of(partial) / 2], partial_);
  }

  uint32_t tiles_smem_;
  WarpCoord<Traits> coord_;
  PreparedDescriptors<Traits> prepared_;
  float partial_[kPiece / 2];
  Promotion<Traits, kPiece / 8> promotion_;
  // For a transposed w: where this lane reads each fragment, and the next partial's operand.
  uint32_t lane_offsets_[kFragments];
  uint4 registers_a_[kBlockSteps];
};

}  // namespace jax_gemm
