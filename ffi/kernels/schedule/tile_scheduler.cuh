// The persistent tile scheduler: yields one CTA's work items in order. A whole warp calls it.
//
// By default it is static: each wave of the grid takes the next tiles.
#pragma once

#include "schedule/dense.cuh"
#include "schedule/ragged_k.cuh"
#include "schedule/ragged_m.cuh"
#include "schedule/unsorted.cuh"

namespace jax_gemm {

template <class Traits>
class TileScheduler {
 public:
  JG_DEVICE explicit TileScheduler(const Params& p,
                                   int first_tile = blockIdx.x / Traits::kCtasPerTile)
      : schedule_(p), tile_(first_tile) {
    work_.ends_tile = true;
  }

  JG_DEVICE const Work& work() const { return work_; }

  // Overrides the static order, for the dynamic tile scheduler.
  JG_DEVICE void set_next_tile(int tile) { tile_ = tile; }

  // Moves to the next work item. Returns false if there is none.
  JG_DEVICE bool advance(const Params& p) {
    if (work_.ends_tile) {
      if (tile_ < 0 || !schedule_.start_tile(work_, p, tile_)) return false;
      // CTAs that split K take only one tile, so the buffers of partial sums are never reused.
      tile_ = Traits::kSplitK > 1 ? -1 : tile_ + int(gridDim.x / Traits::kCtasPerTile);
    } else {
      schedule_.continue_tile(work_, p);
    }
    if constexpr (Traits::kSplitK > 1) work_.k = share_of(work_.k);
    return true;
  }

 private:
  static JG_DEVICE Span share_of(Span k) {
    const uint32_t steps = ceil_div(k.size(), Traits::kTileK);
    const uint32_t rank = blockIdx.x % Traits::kSplitK;
    const int begin = k.begin + steps * rank / Traits::kSplitK * Traits::kTileK;
    const int end = k.begin + steps * (rank + 1) / Traits::kSplitK * Traits::kTileK;
    return {begin, min(end, k.end)};
  }

  typename Traits::template Schedule<Traits> schedule_;
  Work work_;
  int tile_;
};

}  // namespace jax_gemm
