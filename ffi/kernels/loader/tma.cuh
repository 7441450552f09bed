// Loads a stage's tiles by TMA, sharing them across the cluster.
#pragma once

#include "loader/operand.cuh"
#include "ptx/barrier.cuh"
#include "ptx/tma.cuh"

namespace jax_gemm {

// Starting late on the row axis makes TMA's own bounds check cut the box: see ffi/tensor_map.cc.
JG_DEVICE int4 tma_coordinates(Box box) {
  return {box.column, kTmaRowSpan - box.rows, box.row + box.rows, kTmaRowSpan};
}

// The blocks of a cluster that need the same tile. They take its boxes in turn.
template <int kBlocks, bool kStreams = false>
struct Sharers {
  static constexpr int kCount = kBlocks;
  uint32_t place;  // of this block among them
  int ranks;
  uint32_t barrier;

  JG_DEVICE void load(uint32_t to, const TensorMap& map, Box box) const {
    if constexpr (kCount > 1) {
      ptx::tma_multicast(to, map, tma_coordinates(box), barrier, ranks);
    } else if constexpr (kStreams) {
      ptx::tma_stream(to, map, tma_coordinates(box), barrier);
    } else {
      ptx::tma_load(to, map, tma_coordinates(box), barrier);
    }
  }
};

// What lies past a tile's end feeds only results that are dropped, so it may be stale, or the next
// tile's. That matters, because TMA makes rows of zeros far more slowly than it loads rows.
//
// With small stages, each branch in `load` slows the whole product. So the choices are made ahead.
template <class C>
class TmaLoader {
  using X = typename C::X;
  using W = typename C::W;

 public:
  JG_DEVICE TmaLoader(const Params& p, const Work& work)
      : x_(x_source(p, work)), w_(w_source(p, work)) {
    const int rows = work.m.size(), columns = work.n.size();
    if constexpr (X::kKMajor) {
      x_has_edge_ = rows % X::kBoxRows == p.m % X::kBoxRows;
      uint32_t span =
          round_up(rows, C::kX.has_short_box && !x_has_edge_ ? kShortBoxRows : X::kBoxRows);
      // A whole box costs less than many short ones.
      if (span % X::kBoxRows > X::kBoxRows / 2) span = round_up(span, X::kBoxRows);
      if (!x_has_edge_) x_.extent.end = least(work.m.begin + span, p.m);
      x_boxes_ = span / X::kBoxRows * X::kPanels;
      x_short_rows_ = C::kX.has_short_box ? span % X::kBoxRows : 0;
      x_bytes_ = (x_has_edge_ ? rows : span) * X::kPanels * kSwizzleBytes;
    } else {
      x_boxes_ = ceil_div(rows, X::kRowElements);
      x_bytes_ = x_boxes_ * X::kBoxBytes;
    }
    const int step = C::kW.has_edge ? 1 : W::kKMajor ? W::kBoxRows : W::kRowElements;
    w_bytes_ = round_up(columns, step) * (W::kBytes / C::kTileColumns);
  }

  static JG_DEVICE void prefetch_maps(const Params& p) {
    if constexpr (C::kWByTma) ptx::prefetch_tensor_map(p.w_maps.whole);
    if constexpr (C::kXByTma) {
      ptx::prefetch_tensor_map(X::kKMajor && p.m < X::kBoxRows ? p.x_maps.edge : p.x_maps.whole);
    }
    if constexpr (C::kX.has_short_box) ptx::prefetch_tensor_map(p.x_maps.short_box);
  }

  // One thread calls this. The barrier counts all the stage's bytes, whichever block asks for them.
  JG_DEVICE void load(const Params& p, int k, uint32_t stage, uint32_t barrier) const {
    ptx::mbarrier_arrive_expecting(barrier, C::kXByTma * x_bytes_ + C::kWByTma * w_bytes_);
    const int rank = blockIdx.x % C::kMulticastSize;
    const uint32_t rank_m = rank % C::kClusterM, rank_n = rank / C::kClusterM;
    if constexpr (C::kWByTma) {
      const Sharers<C::kClusterM, C::kStreamsW> sharers = {
          rank_m, ranks(C::kClusterM, 1) << rank_n * C::kClusterM, barrier};
      load_w(p.w_maps, k, stage + X::kBytes, sharers);
    }
    if constexpr (C::kXByTma) {
      const Sharers<C::kClusterN> sharers = {rank_n, ranks(C::kClusterN, C::kClusterM) << rank_m,
                                             barrier};
      load_x(p.x_maps, k, stage, sharers);
      if constexpr (C::kX.has_short_box) load_short_boxes(p.x_maps.short_box, k, stage, sharers);
    }
  }

 private:
  static constexpr int ranks(int count, int stride) {
    return count == 0 ? 0 : 1 | ranks(count - 1, stride) << stride;
  }

  template <class Team>
  JG_DEVICE void load_w(const OperandMaps& maps, int k, uint32_t tile, const Team& sharers) const {
#pragma unroll
    for (int first = 0; first < W::kBoxes; first += Team::kCount) {
      const int i = first + sharers.place % Team::kCount;
      if (i >= W::kBoxes) break;
      // Only a cluster's later blocks can have no columns at all.
      const int origin = W::origin(i) % W::kPartExtent;
      if ((C::kClusterN > 1 || origin > 0) && origin >= w_.extent.size()) continue;
      const Box box = W::box(i, w_, k);
      sharers.load(tile + W::box_offset(i),
                   C::kW.has_edge && box.rows < W::kBoxRows ? maps.edge : maps.whole, box);
    }
  }

  template <class Team>
  JG_DEVICE void load_x(const OperandMaps& maps, int k, uint32_t tile, const Team& sharers) const {
#pragma unroll
    for (int first = 0; first < X::kBoxes; first += Team::kCount) {
      const int i = first + sharers.place % Team::kCount;
      if (i >= x_boxes_) break;
      const Box box = X::box(i, x_, k);
      sharers.load(tile + X::box_offset(i),
                   x_has_edge_ && box.rows < X::kBoxRows ? maps.edge : maps.whole, box);
    }
  }

  template <class Team>
  JG_DEVICE void load_short_boxes(const TensorMap& map, int k, uint32_t tile,
                                  const Team& sharers) const {
    constexpr int kRows = kShortBoxRows;
#pragma unroll 1
    for (int i = sharers.place * kRows; i < x_short_rows_; i += Team::kCount * kRows) {
      const int origin = x_boxes_ / X::kPanels * X::kBoxRows + i;
#pragma unroll
      for (int panel = 0; panel < X::kPanels; ++panel) {
        sharers.load(tile + panel * X::kPanelBytes + origin * kSwizzleBytes, map,
                     {x_.first_row + x_.extent.begin + origin,
                      least(x_.extent.size() - origin, kRows), k + panel * X::kRowElements});
      }
    }
  }

  Source x_, w_;
  bool x_has_edge_ = false;
  int x_boxes_, x_short_rows_ = 0, x_bytes_, w_bytes_;
};

}  // namespace jax_gemm
