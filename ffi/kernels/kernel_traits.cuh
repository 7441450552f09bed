// A GEMM kernel's traits: the planner's choices, the constants derived from them, and the checks
// that they are legal.
//
// The tensor cores multiply operand A by operand B. x is A and w is B, or the reverse under
// kSwapAB. The warp layout, kWarpLayoutA x kWarpLayoutB, divides a CTA's tile. It counts warps on
// sm80, and warpgroups on sm90 and sm100.
#pragma once

#include "loader/operand.cuh"

namespace jax_gemm {

template <class Plan>
struct KernelTraits : Plan {
  using Choices = Plan;
  using Fusion = typename Plan::Fusion;
  static constexpr int kParts = Fusion::kParts;
  // kTileN counts rows of w. If gated, they are half gate and half up.
  static constexpr int kTileColumns = Plan::kTileN / kParts;
  static constexpr bool kScaled = Plan::kScaleBlock > 0;
  static constexpr bool kWeightOnly = Plan::kWFormat.code != Code::kNone;
  static constexpr bool kTransposesW = kScaled && !Plan::kWKMajor;
  static constexpr bool kIsFp8Wgrad = kScaled && Plan::kKind == KernelKind::kGroupedWgrad;

  // The CTAs that work on one cluster tile either multicast their loads or split K.
  static constexpr int kMulticastSize = Plan::kClusterM * Plan::kClusterN;
  static constexpr int kCtasPerTile = kMulticastSize * Plan::kSplitK;
  static constexpr bool kSplitKInCluster = Plan::kSplitK > 1 && !Plan::kSplitKWorkspace;
  static constexpr int kClusterSize = Plan::kSplitKWorkspace ? 1 : kCtasPerTile;

  // The height of a TMA box. Boxes of 64 rows let a tile with few rows skip the rest. Otherwise
  // each CTA of a multicast group loads one box.
  static constexpr int box_rows(int mn, int multicast_size, bool may_skip) {
    if (may_skip && mn % 64 == 0 && mn >= 64 * multicast_size) return 64;
    return mn % (8 * multicast_size) == 0 ? mn / multicast_size : mn;
  }
  static constexpr bool kGathers = Plan::kGatherX || Plan::kGatherW;
  static constexpr bool kQuantizesX = Plan::kStoredX != Plan::kElement;
  static constexpr bool kXByTma = Plan::kUsesTma && !Plan::kGatherX && !kQuantizesX;
  static constexpr bool kWByTma = Plan::kUsesTma && !Plan::kGatherW;
  static constexpr bool kPacked = Plan::kWFormat.is_packed();
  static constexpr Type kStoredW = kPacked       ? Type::kU16
                                   : kWeightOnly ? Type::kE4M3
                                                 : Plan::kElement;
  using X = OperandTile<Plan::kElement, 1, Plan::kTileM, Plan::kTileK, 1, Plan::kXKMajor,
                        box_rows(Plan::kTileM, Plan::kClusterN, kXByTma), kIsFp8Wgrad>;
  using W =
      OperandTile<kStoredW, kPacked ? 4 : 1, Plan::kTileN, Plan::kTileK, kParts, Plan::kWKMajor,
                  box_rows(kTileColumns, kParts > 1 ? 1 : Plan::kClusterM, false), kIsFp8Wgrad>;
  static constexpr bool kXHasShortBox = Plan::kKind != KernelKind::kUnsorted && kXByTma &&
                                        X::kKMajor && (X::kBoxRows > kShortBoxRows) &&
                                        X::kBoxRows % kShortBoxRows == 0;
  static constexpr OperandSignature kX =
      X::signature(Plan::kStoredX, Plan::kGatherX, kXByTma, kXHasShortBox, true);
  static constexpr OperandSignature kW =
      W::signature(kStoredW, Plan::kGatherW, kWByTma, false, Plan::Planes::kCount == 1);
  // The rows of the result in one TMA store: a warp's own 16, or under kSwapAB a whole subtile's.
  static constexpr int kStoreBoxRows = Plan::kSwapAB ? kSubtileSize : 16;
  // Transposing w leaves each thread adjacent columns of the result. If the epilogue reads no
  // inputs and only stores 16 bits by TMA, it takes them as they are.
  static constexpr bool kStoresColumnPairs = kTransposesW && Plan::kStagingBuffers > 0 &&
                                             Plan::kTileM % 16 == 0 && kParts == 1 &&
                                             Fusion::kPorts.input_count == 0 &&
                                             Fusion::kPorts.output_count == 1 &&
                                             deferrable_values(Fusion::kPorts) == Fusion::kValues;
  // The result is marked to be evicted from L2 first, since it would push out the operands.
  static constexpr bool kStreamsResult = kIsFp8Wgrad;
  static constexpr int kStageBytes = X::kBytes + W::kBytes;

  // Whether a work item reads the second x and w, which it does after the first.
  static JG_DEVICE bool is_second_term(const Work& work) {
    return Plan::kPairing == Pairing::kTerms && work.ends_tile;
  }

  template <bool kIsX, class Unused = void>
  struct Operand : X {
    static constexpr int kStageOffset = 0;
  };
  template <class Unused>
  struct Operand<false, Unused> : W {
    static constexpr int kStageOffset = X::kBytes;
  };
  using A = Operand<!Plan::kSwapAB>;
  using B = Operand<Plan::kSwapAB>;
  using Gathered = Operand<Plan::kGatherX>;

  // The accumulator of each warp or warpgroup is kFragmentsA x kFragmentsB fragments. A fragment is
  // kMmaRows x 8 elements, of which each thread has 4.
  static constexpr int kFragmentsA = A::kMN / (Plan::kWarpLayoutA * Plan::kMmaRows);
  static constexpr int kFragmentsB = B::kMN / (Plan::kWarpLayoutB * 8);
  // A warpgroup needs gate and up of the same columns. If it computes only one of them, it gets the
  // other from epilogue/gate_up_exchange.cuh.
  static constexpr bool kGateUpExchange = kFragmentsA < A::kParts;
  static constexpr int kPartFragmentsA = kGateUpExchange ? 1 : kFragmentsA / A::kParts;
  static constexpr int kPartFragmentsB = kFragmentsB / B::kParts;
  // The warps that execute one MMA instruction together: 1 for mma.sync, 4 for wgmma.
  static constexpr int kMmaWarps = Plan::kMmaRows / 16;
  static constexpr int kTileWarps = Plan::kWarpLayoutA * Plan::kWarpLayoutB * kMmaWarps;
  static JG_DEVICE int warp_in_mma() { return threadIdx.x / kWarpSize % kMmaWarps; }
  using Accumulators = float[kFragmentsA][kFragmentsB * 4];

  static_assert(kFragmentsA * Plan::kWarpLayoutA * Plan::kMmaRows == A::kMN &&
                    (kGateUpExchange || kFragmentsA % A::kParts == 0) &&
                    kPartFragmentsB * B::kParts * Plan::kWarpLayoutB * 8 == B::kMN,
                "the warp layout must cover the tile, and share each part equally");
  static_assert(X::kRowBytes == kSwizzleBytes &&
                    (kWeightOnly || kTransposesW || W::kRowBytes == kSwizzleBytes),
                "the tensor cores read whole panels");
  static_assert(kMulticastSize == 1 || Plan::kSplitK == 1,
                "a cluster either multicasts or splits K");
  static_assert(kClusterSize <= 8, "larger clusters are not portable");
  static_assert(!kScaled || Plan::kXKMajor, "the tensor cores cannot transpose FP8");
  static_assert(!kIsFp8Wgrad || Plan::kTileK == Plan::kScaleBlock,
                "a K-major stage cannot stop at the end of a group, which is whole scale blocks");
  static_assert(Plan::kPairing == Pairing::kNone || Plan::kKind == KernelKind::kGrouped ||
                Plan::kKind == KernelKind::kUnsorted);
  static_assert(Plan::kPairing != Pairing::kHalves || kParts == 2);
  static_assert(Plan::kPairing != Pairing::kTerms || !(kScaled || Plan::kGatherX));
  static_assert(Plan::kStages >= 2, "one stage loads while another multiplies");

  static constexpr Signature signature(int threads, int smem_bytes) {
    return {
        .kind = Plan::kKind,
        .threads = threads,
        .smem_bytes = smem_bytes,
        .cluster_size = kClusterSize,
        .pdl = Plan::kPdl,
        .element = Plan::kElement,
        .scale_block = Plan::kScaleBlock,
        .workspace_bytes =
            Plan::kSplitKWorkspace ? Plan::kSplitK * Plan::kTileM * Plan::kTileN * 4 : 0,
        .split_k = Plan::kSplitK,
        .parts = kParts,
        .pairing = Plan::kPairing,
        .planes = Plan::Planes::kCount,
        .last_plane_start = Plan::Planes::kLastStart,
        .store_box_rows = Plan::kStagingBuffers > 0 ? kStoreBoxRows : 0,
        .dynamic_scheduler = Plan::kDynamicScheduler,
        .x = kX,
        .w = kW,
        .w_format = Plan::kWFormat,
        .ports = Fusion::kPorts,
    };
  }
};

// A position in the warp layout, and where its accumulator fragments lie in the tile.
template <class Traits>
struct WarpCoord {
  int a, b;

  // Fragments are interleaved along A, so that a tile with few rows still occupies every warp.
  // Those of a transposed w are adjacent, so that they share a scale.
  JG_DEVICE int position_a(int fragment) const {
    if constexpr (Traits::kTransposesW)
      return (a * Traits::kPartFragmentsA + fragment) * Traits::kMmaRows;
    return (fragment * Traits::kWarpLayoutA + a) * Traits::kMmaRows;
  }
  JG_DEVICE int position_b(int fragment) const {
    return (b * Traits::kPartFragmentsB + fragment) * 8;
  }

  // The same positions in smem, where up follows gate.
  JG_DEVICE int origin_a(int fragment) const {
    return fragment / Traits::kPartFragmentsA * Traits::A::kPartMN +
           position_a(fragment % Traits::kPartFragmentsA);
  }
  JG_DEVICE int origin_b(int fragment) const {
    return fragment / Traits::kPartFragmentsB * Traits::B::kPartMN +
           position_b(fragment % Traits::kPartFragmentsB);
  }

  // A thread's element e of a fragment is at (warp_a + lane_a + e / 2 * 8, lane_b + e % 2).
  static JG_DEVICE int warp_a() { return Traits::warp_in_mma() * 16; }
  static JG_DEVICE int lane_a() { return lane_index() / 4; }
  static JG_DEVICE int lane_b() { return lane_index() % 4 * 2; }
};

}  // namespace jax_gemm
