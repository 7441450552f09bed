// The traits that the Blackwell kernel adds to KernelTraits.
//
// One MMA takes a slab of 128 rows of A, one for each lane of tensor memory (TMEM), and all of B,
// one row for each column. Two CTAs that are adjacent along A form a CTA pair: each loads half of
// their B, and the even one, the leader, issues the MMAs for both.
//
// A narrow tile, with 32 or 64 rows of A, takes the weight-stationary MMA (.ws). That cuts B into
// four or two blocks, and gives each block the next 32 or 64 lanes. So the tile's warp layout runs
// along B, where that of any other runs along A.
#pragma once

#include "kernel_traits.cuh"
#include "ptx/tcgen05_descriptors.cuh"

namespace jax_gemm {

template <class Base>
struct Sm100Traits : Base {
  using A = typename Base::A;
  using B = typename Base::B;
  // What that hint does here has not been measured.
  static constexpr bool kStreamsResult = false;

  static constexpr bool kWs = A::kMN < ptx::kTmemLanes;
  static constexpr int kSlabRows = Base::kWarpLayoutA * Base::kMmaRows;
  static constexpr int kSlabs = A::kMN / kSlabRows;
  // One .ws over gate and up would give them different lanes, so each has an MMA of its own.
  static constexpr int kMmasAlongB = kWs ? B::kParts : 1;
  static constexpr int kMmaN = B::kMN / kMmasAlongB;

  // .ws has no form for pairs. Nor could the peer's warps decode a w whose loads signal the leader.
  static constexpr bool kMayPair = !kWs && !Base::kWeightOnly;
  // A pair's ranks differ in their last bit, and ranks count along M first.
  static constexpr int kClusterA = Base::kSwapAB ? Base::kClusterN : Base::kClusterM;
  static constexpr int kClusterB = Base::kClusterSize / kClusterA;
  static constexpr bool kPaired =
      kMayPair && kClusterA % 2 == 0 && (!Base::kSwapAB || kClusterB == 1);
  static constexpr int kCtaGroup = kPaired ? 2 : 1;

  // One CTA's part of B. If B is gated, a pair's halves are gate and up.
  using LocalB = OperandTile<
      Base::kElement, 1, B::kMN / kCtaGroup, Base::kTileK, kPaired ? 1 : B::kParts, B::kKMajor,
      kPaired ? Base::box_rows(B::kMN / 2, kClusterA / 2, false) : B::kBoxRows, Base::kIsFp8Wgrad>;
  static constexpr int kOffsetA = Base::kSwapAB ? LocalB::kBytes : 0;
  static constexpr int kOffsetB = Base::kSwapAB ? 0 : A::kBytes;
  static constexpr int kStageBytes = A::kBytes + LocalB::kBytes;

  // An accumulator stage in TMEM has a tile's whole sum, or with FP8 that of one scale block.
  // Warps that decode w start no tile before they have loaded the last, so they need only one.
  static constexpr int kSlabColumns = round_up(B::kMN / Base::kWarpLayoutB, 32);
  static constexpr int kStageColumns = kSlabs * kSlabColumns;
  static constexpr int kAccumulatorStages =
      Base::kWeightOnly                                         ? 1
      : Base::kScaled && 4 * kStageColumns <= ptx::kTmemColumns ? 4
                                                                : 2;
  static constexpr int kAccumulatorColumns = kAccumulatorStages * kStageColumns;

  // A weight-only GEMM's decoded stages of A follow the accumulators.
  static constexpr int kDecodedColumns = Base::kWeightOnly ? kSlabs * Base::kTileK / 2 : 0;
  static constexpr int kDecodedStages =
      Base::kWeightOnly ? clamp((ptx::kTmemColumns - kAccumulatorColumns) / kDecodedColumns, 2, 4)
                        : 1;

  static constexpr int kAllocatedColumns = [] {
    int power = 32;
    while (power < kAccumulatorColumns + kDecodedStages * kDecodedColumns) power *= 2;
    return power;
  }();

  static_assert(kSlabRows * Base::kWarpLayoutB == ptx::kTmemLanes && Base::kTileWarps == 8);
  static_assert(kWs ? kMmaN == 64 || kMmaN == 128 || kMmaN == 256 : kMmaN % 16 == 0 && kMmaN <= 256,
                "no instruction has this shape");
  static_assert(kAllocatedColumns <= ptx::kTmemColumns, "the stages must fit TMEM");
  static_assert(Base::kSplitK == 1 && !Base::kDynamicScheduler && !Base::kGateUpExchange);
  static_assert(!(kWs && Base::kWeightOnly), ".ws would need a copy of A for each block of lanes");
  static_assert(!kWs || Base::kStagingBuffers == 0 ||
                    (Base::kMmaRows == kSubtileSize &&
                     Base::kPartFragmentsB * 8 % kSubtileSize == 0),
                "a TMA store of part of a subtile would overwrite another block's results");
  static_assert(!(kPaired && Base::kGathers), "cp.async cannot arrive on the leader's mbarrier");

  static JG_DEVICE int rank() { return blockIdx.x % Base::kClusterSize; }
  static JG_DEVICE int leader() { return rank() / kCtaGroup * kCtaGroup; }

  // The MMA's N. It is a run-time field of the instruction descriptor, so few rows of x cost
  // little. With .ws it also sets the accumulator's layout, so there it is fixed.
  static JG_DEVICE int width(int rows) {
    return Base::kSwapAB && B::kKMajor && !kWs ? round_up(max(rows, 1), 16) : kMmaN;
  }

  // A warp can access only its quarter of TMEM's lanes. Each position of the warp layout is a block
  // of kMmaRows lanes, so half of its warps come from each of the two epilogue warpgroups.
  static constexpr int kBlockQuarters = Base::kMmaRows / 32;
  static constexpr int kLaneBlocks = 4 / kBlockQuarters;
  static JG_DEVICE int lane_block() { return threadIdx.x / kWarpSize % 4 / kBlockQuarters; }
  static JG_DEVICE int warp_in_mma() {
    const int warp = threadIdx.x / kWarpSize;
    return warp % kBlockQuarters * 2 + warp / 4 % 2;
  }
  // The first of an epilogue warp's 16 lanes.
  static JG_DEVICE int first_lane() { return lane_block() * Base::kMmaRows + warp_in_mma() * 16; }

  static constexpr Signature signature(int threads, int smem_bytes) {
    Signature signature = Base::signature(threads, smem_bytes);
    (Base::kSwapAB ? signature.x : signature.w).box_rows = LocalB::kBoxRows;
    return signature;
  }
};

}  // namespace jax_gemm
