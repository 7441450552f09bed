// The traits that the Blackwell kernel adds to KernelTraits.
//
// One MMA takes a slab of 128 rows of A, one for each lane of tensor memory (TMEM), and all of B,
// one row for each column. Two CTAs that are adjacent along A form a CTA pair: each loads half of
// their B, and the even one, the leader, issues the MMAs for both.
#pragma once

#include "kernel_traits.cuh"
#include "ptx/tcgen05_descriptors.cuh"

namespace jax_gemm {

template <class Base>
struct Sm100Traits : Base {
  using A = typename Base::A;
  using B = typename Base::B;

  // A pair's ranks differ in their last bit, and ranks count along M first.
  static constexpr int kClusterA = Base::kSwapAB ? Base::kClusterN : Base::kClusterM;
  static constexpr int kClusterB = Base::kClusterSize / kClusterA;
  static constexpr bool kPaired = kClusterA % 2 == 0 && (!Base::kSwapAB || kClusterB == 1);
  static constexpr int kCtaGroup = kPaired ? 2 : 1;

  // One CTA's part of B. If B is gated, a pair's halves are gate and up.
  using LocalB =
      OperandTile<Base::kElement, 1, B::kMN / kCtaGroup, Base::kTileK, kPaired ? 1 : B::kParts,
                  B::kKMajor,
                  kPaired ? Base::box_rows(B::kMN / 2, kClusterA / 2, false) : B::kBoxRows>;
  static constexpr int kOffsetA = Base::kSwapAB ? LocalB::kBytes : 0;
  static constexpr int kOffsetB = Base::kSwapAB ? 0 : A::kBytes;
  static constexpr int kStageBytes = A::kBytes + LocalB::kBytes;

  // An accumulator stage in TMEM has a tile's whole sum, or with FP8 that of one scale block.
  static constexpr int kSlabs = A::kMN / ptx::kTmemLanes;
  static constexpr int kSlabColumns = round_up(B::kMN, 32);
  static constexpr int kStageColumns = kSlabs * kSlabColumns;
  static constexpr int kAccumulatorStages =
      Base::kScaled && 4 * kStageColumns <= ptx::kTmemColumns ? 4 : 2;
  static constexpr int kAllocatedColumns = [] {
    int power = 32;
    while (power < kAccumulatorStages * kStageColumns) power *= 2;
    return power;
  }();

  static_assert(Base::kMmaRows == 64 && Base::kWarpLayoutA == 2 && Base::kWarpLayoutB == 1);
  static_assert(B::kMN % 16 == 0 && B::kMN <= 256, "no instruction has this shape");
  static_assert(kAllocatedColumns <= ptx::kTmemColumns, "two accumulators must fit TMEM");
  static_assert(Base::kSplitK == 1 && !Base::kDynamicScheduler && !Base::kWeightOnly);
  static_assert(!(kPaired && Base::kGathers), "cp.async cannot arrive on the leader's mbarrier");

  static JG_DEVICE int rank() { return blockIdx.x % Base::kClusterSize; }
  static JG_DEVICE int leader() { return rank() / kCtaGroup * kCtaGroup; }

  // The MMA's N. It is a run-time field of the instruction descriptor, so few rows of x cost
  // little.
  static JG_DEVICE int width(int rows) {
    return Base::kSwapAB && B::kKMajor ? round_up(max(rows, 1), 16) : B::kMN;
  }

  // A warp can access only its quarter of TMEM's lanes. So each 64 rows of the warp layout are read
  // by two warps from each of the two epilogue warpgroups.
  static JG_DEVICE int coord_a() { return threadIdx.x / kWarpSize % 4 / 2; }
  static JG_DEVICE int warp_in_mma() {
    const int warp = threadIdx.x / kWarpSize;
    return warp % 2 * 2 + warp / 4 % 2;
  }

  static constexpr Signature signature(int threads, int smem_bytes) {
    Signature signature = Base::signature(threads, smem_bytes);
    (Base::kSwapAB ? signature.x : signature.w).box_rows = LocalB::kBoxRows;
    return signature;
  }
};

}  // namespace jax_gemm
