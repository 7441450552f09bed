// The schedule of grouped GEMMs with a ragged M, forward and dgrad: each group's rows are tiled
// separately.
#pragma once

#include "schedule/groups.cuh"
#include "schedule/tiling.cuh"

namespace jax_gemm {

template <class Traits>
class RaggedMSchedule {
 public:
  JG_DEVICE explicit RaggedMSchedule(const Params& p) { GroupReader::prefetch(p.groups); }

  // Tiles must be asked for in increasing order, so that the routing is read once.
  JG_DEVICE bool start_tile(Work& work, const Params& p, int tile) {
    const auto tiles_in = [&](Span rows) {
      return Tiling<Traits>::row_tiles(rows.size()) * Tiling<Traits>::column_tiles(p);
    };
    uint32_t later;
    while (!(later = __ballot_sync(kAllLanes, tile < tiles_end_))) {
      if (!reader_.read(p.groups, p.m)) return false;
      const int own = p.groups.skips_unrouted && reader_.expert < 0 ? 0 : tiles_in(reader_.rows);
      tiles_end_ =
          from_lane(tiles_end_, kWarpSize - 1) + warp_scan(own, [](int a, int b) { return a + b; });
    }
    const int lane = __ffs(later) - 1;
    const Span rows = reader_.rows_of(lane);
    const int first_tile = from_lane(tiles_end_, lane) - tiles_in(rows);
    const int expert = from_lane(reader_.expert, lane);

    work.x_matrix = Tiling<Traits>::place(work, p, rows, tile - first_tile);
    work.w_matrix = max(expert, 0);
    work.out_matrix = 0;
    work.group = expert < 0 ? -1 : from_lane(reader_.group, lane);
    work.k = {0, expert < 0 ? 0 : p.k};
    work.ends_tile = Traits::kPairing != Pairing::kTerms || expert < 0;
    return true;
  }

  // The second term.
  JG_DEVICE void continue_tile(Work& work, const Params& p) {
    if constexpr (Traits::kPairing == Pairing::kTerms) work.k = {0, p.k}, work.ends_tile = true;
  }

 private:
  GroupReader reader_;
  int tiles_end_ = 0;  // the tiles of all groups up to and including this lane's
};

}  // namespace jax_gemm
