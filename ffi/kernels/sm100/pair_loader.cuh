// Loads one CTA's share of a CTA pair's stage by TMA: its own A, and half of B.
#pragma once

#include "loader/tma.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma_pair.cuh"

namespace jax_gemm {

template <class Traits>
class PairLoader {
 public:
  JG_DEVICE PairLoader(const Params& p, const Work& work)
      : a_(Traits::kSwapAB ? w_slice(p, work) : x_slice(p, work)),
        b_(half_of(Traits::kSwapAB ? x_slice(p, work) : w_slice(p, work),
                   Traits::width(work.m.size()))),
        is_second_term_(Traits::is_second_term(work)) {}

  // One thread of each CTA calls this. The leader's mbarrier expects the bytes of both.
  JG_DEVICE void load(const Params& p, int k, uint32_t stage_smem, uint32_t mbarrier) const {
    if (Traits::rank() == Traits::leader()) {
      ptx::mbarrier_arrive_expect_tx(mbarrier, 2 * Traits::kStageBytes);
    }
    mbarrier = ptx::mapa(mbarrier, Traits::leader());
    const int rank_a = Traits::rank() % Traits::kClusterA,
              rank_b = Traits::rank() / Traits::kClusterA;
    load_boxes<typename Traits::A, Traits::kClusterB, Traits::kClusterA>(
        [&](int box) { return map_of<!Traits::kSwapAB>(p, Traits::A::is_up(box)); }, a_, k,
        stage_smem + Traits::kOffsetA, mbarrier, rank_b);
    load_boxes<typename Traits::LocalB, Traits::kClusterA / 2, 2>(
        [&](int) { return map_of<Traits::kSwapAB>(p, Traits::rank() % 2); }, b_, k,
        stage_smem + Traits::kOffsetB, mbarrier, rank_a / 2);
  }

 private:
  template <bool kIsX>
  JG_DEVICE const TensorMap* map_of(const Params& p, bool is_up) const {
    if constexpr (kIsX) return &(is_second_term_ ? paired(p).x2_maps : p.x_maps).whole;
    const bool is_second = Traits::kPairing == Pairing::kHalves ? is_up : is_second_term_;
    return &(is_second ? paired(p).w2_maps : p.w_maps).whole;
  }

  static JG_DEVICE OperandSlice half_of(OperandSlice whole, int width) {
    const int half = Traits::rank() % 2;
    if constexpr (Traits::B::kParts == 2) {
      const int shift = half * whole.part_stride;
      whole.mn = {whole.mn.begin + shift, whole.mn.end + shift};
    } else {
      whole.mn.begin += half * (width / 2);
      whole.mn.end = min(whole.mn.end, whole.mn.begin + width / 2);
    }
    return whole;
  }

  // kMulticast CTAs, kStride ranks apart, need the same tile. Each loads its share of the boxes for
  // all of them.
  template <class Tile, int kMulticast, int kStride, class MapOfBox>
  static JG_DEVICE void load_boxes(MapOfBox map_of_box, const OperandSlice& slice, int k,
                                   uint32_t tile_smem, uint32_t mbarrier, int index) {
    constexpr int kSpacedRanks = ((1 << kMulticast * kStride) - 1) / ((1 << kStride) - 1);
#pragma unroll
    for (int first = 0; first < Tile::kBoxes; first += kMulticast) {
      const int i = first + index;
      if (i >= Tile::kBoxes) break;
      const TensorMap& map = *map_of_box(i);
      const int4 at = tma_coordinates(Tile::box(i, slice, k));
      if constexpr (kMulticast == 1) {
        ptx::tma_pair_load(tile_smem + Tile::box_offset(i), map, at, mbarrier);
      } else {
        ptx::tma_pair_multicast(tile_smem + Tile::box_offset(i), map, at, mbarrier,
                                kSpacedRanks << (Traits::rank() - index * kStride));
      }
    }
  }

  OperandSlice a_, b_;
  bool is_second_term_;
};

}  // namespace jax_gemm
