// Loads one block's share of a pair's stage by TMA: its own A side, and half of the B side.
#pragma once

#include "loader/tma.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma_pair.cuh"

namespace jax_gemm {

template <class C>
class PairLoader {
 public:
  JG_DEVICE PairLoader(const Params& p, const Work& work)
      : a_(C::kSwap ? w_source(p, work) : x_source(p, work)),
        b_(half_of(C::kSwap ? x_source(p, work) : w_source(p, work), C::width(work.m.size()))) {}

  // One thread of each block calls this. The leader's barrier counts the bytes of both.
  JG_DEVICE void load(const Params& p, int k, uint32_t stage, uint32_t barrier) const {
    if (C::rank() == C::leader()) ptx::mbarrier_arrive_expecting(barrier, 2 * C::kStageBytes);
    barrier = ptx::in_block(barrier, C::leader());
    const int rank_a = C::rank() % C::kClusterA, rank_b = C::rank() / C::kClusterA;
    load_boxes<typename C::A, C::kClusterB, C::kClusterA>(
        C::kSwap ? p.w_maps.whole : p.x_maps.whole, a_, k, stage + C::kOffsetA, barrier, rank_b);
    load_boxes<typename C::HeldB, C::kClusterA / 2, 2>(C::kSwap ? p.x_maps.whole : p.w_maps.whole,
                                                       b_, k, stage + C::kOffsetB, barrier,
                                                       rank_a / 2);
  }

 private:
  static JG_DEVICE Source half_of(Source whole, int width) {
    const int half = C::rank() % 2;
    if constexpr (C::B::kParts == 2) {
      const int shift = half * whole.part_stride;
      whole.extent = {whole.extent.begin + shift, whole.extent.end + shift};
    } else {
      whole.extent.begin += half * (width / 2);
      whole.extent.end = least(whole.extent.end, whole.extent.begin + width / 2);
    }
    return whole;
  }

  // The kSharers blocks that need the same tile, kStride ranks apart, take its boxes in turn.
  template <class Tile, int kSharers, int kStride>
  static JG_DEVICE void load_boxes(const TensorMap& map, const Source& source, int k, uint32_t tile,
                                   uint32_t barrier, int sharer) {
    constexpr int kSpacedRanks = ((1 << kSharers * kStride) - 1) / ((1 << kStride) - 1);
#pragma unroll
    for (int first = 0; first < Tile::kBoxes; first += kSharers) {
      const int i = first + sharer;
      if (i >= Tile::kBoxes) break;
      const int4 at = tma_coordinates(Tile::box(i, source, k));
      if constexpr (kSharers == 1) {
        ptx::tma_pair_load(tile + Tile::box_offset(i), map, at, barrier);
      } else {
        ptx::tma_pair_multicast(tile + Tile::box_offset(i), map, at, barrier,
                                kSpacedRanks << (C::rank() - sharer * kStride));
      }
    }
  }

  Source a_, b_;
};

}  // namespace jax_gemm
