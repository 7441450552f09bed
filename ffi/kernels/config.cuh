// A kernel's configuration: the planner's choices, what follows from them, and what is legal.
//
// The tensor cores multiply an A side by a B side. x is A and w is B, or the reverse if swapped. A
// tile is shared by kUnitsA x kUnitsB units, which are warps for `mma` and warpgroups for `sm90`.
#pragma once

#include "loader/operand.cuh"

namespace jax_gemm {

template <class Plan>
struct Config : Plan {
  using Choices = Plan;
  using Fusion = typename Plan::Fusion;
  static constexpr int kParts = Fusion::kParts;
  // kTileN counts rows of w. If gated, they are half gate and half up.
  static constexpr int kTileColumns = Plan::kTileN / kParts;
  static constexpr bool kScaled = Plan::kScaleBlock > 0;

  // The blocks that work on one tile together either share loads or split K.
  static constexpr int kMulticastSize = Plan::kClusterM * Plan::kClusterN;
  static constexpr int kTeamSize = kMulticastSize * Plan::kSplitK;
  static constexpr bool kSumsInCluster = Plan::kSplitK > 1 && !Plan::kSumsInScratch;
  static constexpr int kClusterSize = Plan::kSumsInScratch ? 1 : kTeamSize;

  // Short boxes let a tile with few rows skip the rest; otherwise each sharer loads one.
  static constexpr int box_rows(int extent, int sharers, bool may_skip) {
    if (may_skip && extent % 64 == 0 && extent >= 64 * sharers) return 64;
    return extent % (8 * sharers) == 0 ? extent / sharers : extent;
  }
  static constexpr bool kXByTma = Plan::kUsesTma && !Plan::kGatherX;
  static constexpr bool kWByTma = Plan::kUsesTma && !Plan::kGatherW;
  using X = OperandTile<Plan::kElement, Plan::kTileM, Plan::kTileK, 1, Plan::kXKMajor,
                        box_rows(Plan::kTileM, Plan::kClusterN, kXByTma)>;
  using W = OperandTile<Plan::kElement, Plan::kTileN, Plan::kTileK, kParts, Plan::kWKMajor,
                        box_rows(kTileColumns, kParts > 1 ? 1 : Plan::kClusterM, false)>;
  static constexpr OperandSignature kX = {
      .k_major = X::kKMajor,
      .gathered = Plan::kGatherX,
      .box_rows = kXByTma ? X::kBoxRows : 0,
      .has_short_box =
          kXByTma && X::kKMajor && X::kBoxRows > kShortBoxRows&& X::kBoxRows % kShortBoxRows == 0,
      .has_edge = X::kKMajor};
  static constexpr OperandSignature kW = {.k_major = W::kKMajor,
                                          .gathered = Plan::kGatherW,
                                          .box_rows = kWByTma ? W::kBoxRows : 0,
                                          .has_short_box = false,
                                          .has_edge = W::kKMajor && Plan::Planes::kCount == 1};
  // The rows of the result in one TMA store: a warp's own, or a whole chunk's if swapped.
  static constexpr int kStagedRows = Plan::kSwap ? kStagingSide : 16;
  static constexpr int kStageBytes = X::kBytes + W::kBytes;

  template <bool kIsX, class Unused = void>
  struct Side : X {
    static constexpr int kStageOffset = 0;
  };
  template <class Unused>
  struct Side<false, Unused> : W {
    static constexpr int kStageOffset = X::kBytes;
  };
  using A = Side<!Plan::kSwap>;
  using B = Side<Plan::kSwap>;

  // A unit holds kBlocksA x kBlocksB accumulator blocks of kUnitRows x 8; a thread, 4 of each.
  static constexpr int kBlocksA = A::kExtent / (Plan::kUnitsA * Plan::kUnitRows);
  static constexpr int kBlocksB = B::kExtent / (Plan::kUnitsB * 8);
  // A unit holds gate and up of the same columns, or else gets them by a trade: epilogue/trade.cuh.
  static constexpr bool kTrades = kBlocksA < A::kParts;
  static constexpr int kPartBlocksA = kTrades ? 1 : kBlocksA / A::kParts;
  static constexpr int kPartBlocksB = kBlocksB / B::kParts;
  static constexpr int kUnitWarps = Plan::kUnitRows / 16;
  static constexpr int kTileWarps = Plan::kUnitsA * Plan::kUnitsB * kUnitWarps;
  static JG_DEVICE int warp_in_unit() { return threadIdx.x / kWarpSize % kUnitWarps; }
  using Accumulators = float[kBlocksA][kBlocksB * 4];

  static_assert(kBlocksA * Plan::kUnitsA * Plan::kUnitRows == A::kExtent &&
                    (kTrades || kBlocksA % A::kParts == 0) &&
                    kPartBlocksB * B::kParts * Plan::kUnitsB * 8 == B::kExtent,
                "the units must cover the tile, and share each part equally");
  static_assert(kMulticastSize == 1 || Plan::kSplitK == 1, "a cluster has one job");
  static_assert(kClusterSize <= 8, "larger clusters are not portable");
  static_assert(!kScaled || (Plan::kXKMajor && Plan::kWKMajor), "FP8 cannot be transposed");
  static_assert(Plan::kStages >= 2, "one stage loads while another multiplies");

  static constexpr Signature signature(int threads, int shared_bytes) {
    return {
        .operation = Plan::kOperation,
        .threads = threads,
        .shared_bytes = shared_bytes,
        .cluster_size = kClusterSize,
        .pdl = Plan::kPdl,
        .element = Plan::kElement,
        .scale_block = Plan::kScaleBlock,
        .split_k = Plan::kSplitK,
        .scratch_bytes = Plan::kSumsInScratch ? Plan::kSplitK * Plan::kTileM * Plan::kTileN * 4 : 0,
        .parts = kParts,
        .planes = Plan::Planes::kCount,
        .last_plane_start = Plan::Planes::kLastStart,
        .staged_rows = Plan::kStagingBuffers > 0 ? kStagedRows : 0,
        .claims_tiles = Plan::kClaimsTiles,
        .x = kX,
        .w = kW,
        .ports = Fusion::kPorts,
    };
  }
};

// Where a unit's accumulator blocks lie in the tile.
template <class C>
struct Unit {
  int a, b;

  // Units take turns along A, so that a tile with few rows still occupies them all.
  JG_DEVICE int position_a(int block) const { return (block * C::kUnitsA + a) * C::kUnitRows; }
  JG_DEVICE int position_b(int block) const { return (b * C::kPartBlocksB + block) * 8; }

  // The same in shared memory, where the parts follow one another.
  JG_DEVICE int origin_a(int block) const {
    return block / C::kPartBlocksA * C::A::kPartExtent + position_a(block % C::kPartBlocksA);
  }
  JG_DEVICE int origin_b(int block) const {
    return block / C::kPartBlocksB * C::B::kPartExtent + position_b(block % C::kPartBlocksB);
  }

  // Element e of a thread's four in a block is at (warp_a + lane_a + e / 2 * 8, lane_b + e % 2).
  static JG_DEVICE int warp_a() { return C::warp_in_unit() * 16; }
  static JG_DEVICE int lane_a() { return lane_index() / 4; }
  static JG_DEVICE int lane_b() { return lane_index() % 4 * 2; }
};

}  // namespace jax_gemm
