// Loads a stage's tiles by TMA, with multicast across the cluster.
#pragma once

#include "loader/operand.cuh"
#include "ptx/barrier.cuh"
#include "ptx/tma.cuh"

namespace jax_gemm {

// A box that starts near the end of the row axis is cut short by TMA's own bounds check: see
// ffi/tensor_map.cc.
JG_DEVICE int4 tma_coordinates(Box box) {
  return {box.column, kTmaRowSpan - box.rows, box.row + box.rows, kTmaRowSpan};
}

// The CTAs of a cluster that need the same tile. Each loads every kCount-th box for all of them.
template <int kCtas, bool kStreams = false>
struct MulticastGroup {
  static constexpr int kCount = kCtas;
  uint32_t index;  // of this CTA in the group
  int ranks;       // a mask of the CTAs in the cluster
  uint32_t mbarrier;

  JG_DEVICE void load(uint32_t smem, const TensorMap& map, Box box) const {
    if constexpr (kCount > 1) {
      ptx::tma_multicast(smem, map, tma_coordinates(box), mbarrier, ranks);
    } else if constexpr (kStreams) {
      ptx::tma_stream(smem, map, tma_coordinates(box), mbarrier);
    } else {
      ptx::tma_load(smem, map, tma_coordinates(box), mbarrier);
    }
  }
};

// Smem past a tile's last row or column affects only results that are dropped, so it may be stale
// or belong to the next tile. The loader relies on that, because TMA fills out-of-bounds rows with
// zeros far more slowly than it loads rows.
//
// With small stages, each branch in `load` slows the whole GEMM, so the constructor decides as much
// as it can.
template <class Traits>
class TmaLoader {
  using X = typename Traits::X;
  using W = typename Traits::W;

 public:
  JG_DEVICE TmaLoader(const Params& p, const Work& work)
      : x_(x_slice(p, work)), w_(w_slice(p, work)), is_second_term_(Traits::is_second_term(work)) {
    const int rows = work.m.size(), columns = work.n.size();
    if constexpr (X::kKMajor) {
      x_has_edge_ = rows % X::kBoxRows == p.m % X::kBoxRows;
      uint32_t span =
          round_up(rows, Traits::kX.has_short_box && !x_has_edge_ ? kShortBoxRows : X::kBoxRows);
      // A whole box costs less than many short ones.
      if (span % X::kBoxRows > X::kBoxRows / 2) span = round_up(span, X::kBoxRows);
      if (!x_has_edge_) x_.mn.end = min(work.m.begin + span, p.m);
      x_boxes_ = span / X::kBoxRows * X::kPanels;
      x_short_rows_ = Traits::kX.has_short_box ? span % X::kBoxRows : 0;
      x_bytes_ = (x_has_edge_ ? rows : span) * X::kPanels * kSwizzleBytes;
    } else {
      x_boxes_ = ceil_div(rows, X::kRowElements);
      x_bytes_ = x_boxes_ * X::kBoxBytes;
    }
    const int step = Traits::kW.has_edge ? 1 : W::kKMajor ? W::kBoxRows : W::kRowElements;
    w_bytes_ = round_up(columns, step) * (W::kBytes / Traits::kTileColumns);
  }

  static JG_DEVICE void prefetch_maps(const Params& p) {
    if constexpr (Traits::kWByTma) ptx::prefetch_tensor_map(p.w_maps.whole);
    if constexpr (Traits::kPairing != Pairing::kNone)
      ptx::prefetch_tensor_map(paired(p).w2_maps.whole);
    if constexpr (Traits::kXByTma) {
      ptx::prefetch_tensor_map(X::kKMajor && p.m < X::kBoxRows ? p.x_maps.edge : p.x_maps.whole);
    }
    if constexpr (Traits::kX.has_short_box) ptx::prefetch_tensor_map(p.x_maps.short_box);
  }

  // One thread calls this. The mbarrier expects all the stage's bytes, whichever CTA loads them.
  JG_DEVICE void load(const Params& p, int k, uint32_t stage_smem, uint32_t mbarrier) const {
    ptx::mbarrier_arrive_expect_tx(mbarrier,
                                   Traits::kXByTma * x_bytes_ + Traits::kWByTma * w_bytes_);
    const int rank = blockIdx.x % Traits::kMulticastSize;
    const uint32_t rank_m = rank % Traits::kClusterM, rank_n = rank / Traits::kClusterM;
    if constexpr (Traits::kWByTma) {
      const MulticastGroup<Traits::kClusterM, Traits::kStreamsW> multicast = {
          rank_m, ranks(Traits::kClusterM, 1) << rank_n * Traits::kClusterM, mbarrier};
      load_w(p, k, stage_smem + X::kBytes, multicast);
    }
    if constexpr (Traits::kXByTma) {
      const MulticastGroup<Traits::kClusterN> multicast = {
          rank_n, ranks(Traits::kClusterN, Traits::kClusterM) << rank_m, mbarrier};
      const OperandMaps& maps = is_second_term_ ? paired(p).x2_maps : p.x_maps;
      load_x(maps, k, stage_smem, multicast);
      if constexpr (Traits::kX.has_short_box) {
        load_short_boxes(maps.short_box, k, stage_smem, multicast);
      }
    }
  }

 private:
  static constexpr int ranks(int count, int stride) {
    return count == 0 ? 0 : 1 | ranks(count - 1, stride) << stride;
  }

  template <class Multicast>
  JG_DEVICE void load_w(const Params& p, int k, uint32_t tile_smem,
                        const Multicast& multicast) const {
#pragma unroll
    for (int first = 0; first < W::kBoxes; first += Multicast::kCount) {
      const int i = first + multicast.index % Multicast::kCount;
      if (i >= W::kBoxes) break;
      // Only a cluster's later CTAs can have no columns at all.
      const int origin = W::origin(i) % W::kPartMN;
      if ((Traits::kClusterN > 1 || origin > 0) && origin >= w_.mn.size()) continue;
      const bool is_second = Traits::kPairing == Pairing::kHalves ? W::is_up(i) : is_second_term_;
      const OperandMaps& maps = is_second ? paired(p).w2_maps : p.w_maps;
      const Box box = W::box(i, w_, k);
      multicast.load(tile_smem + W::box_offset(i),
                     Traits::kW.has_edge && box.rows < W::kBoxRows ? maps.edge : maps.whole, box);
    }
  }

  template <class Multicast>
  JG_DEVICE void load_x(const OperandMaps& maps, int k, uint32_t tile_smem,
                        const Multicast& multicast) const {
#pragma unroll
    for (int first = 0; first < X::kBoxes; first += Multicast::kCount) {
      const int i = first + multicast.index % Multicast::kCount;
      if (i >= x_boxes_) break;
      const Box box = X::box(i, x_, k);
      multicast.load(tile_smem + X::box_offset(i),
                     x_has_edge_ && box.rows < X::kBoxRows ? maps.edge : maps.whole, box);
    }
  }

  template <class Multicast>
  JG_DEVICE void load_short_boxes(const TensorMap& map, int k, uint32_t tile_smem,
                                  const Multicast& multicast) const {
    constexpr int kRows = kShortBoxRows;
#pragma unroll 1
    for (int i = multicast.index * kRows; i < x_short_rows_; i += Multicast::kCount * kRows) {
      const int origin = x_boxes_ / X::kPanels * X::kBoxRows + i;
#pragma unroll
      for (int panel = 0; panel < X::kPanels; ++panel) {
        multicast.load(tile_smem + panel * X::kPanelBytes + origin * kSwizzleBytes, map,
                       X::box_at(x_, x_.first_row + x_.mn.begin + origin,
                                 min(x_.mn.size() - origin, kRows), k + panel * X::kRowElements));
      }
    }
  }

  OperandSlice x_, w_;
  bool is_second_term_;
  bool x_has_edge_ = false;
  int x_boxes_, x_short_rows_ = 0, x_bytes_, w_bytes_;
};

}  // namespace jax_gemm
