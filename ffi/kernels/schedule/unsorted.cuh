// The schedule of a layer's GEMMs at a few tokens, which needs no routing: each (token, slot) pair
// is a GEMM of one row, by the expert that its id names.
#pragma once

#include "schedule/tiling.cuh"

namespace jax_gemm {

template <class Traits>
class UnsortedSchedule {
 public:
  JG_DEVICE explicit UnsortedSchedule(const Params&) {}

  JG_DEVICE bool start_tile(Work& work, const Params& p, uint32_t tile) {
    const uint32_t pair_tiles = Tiling<Traits>::column_tiles(p), pair = tile / pair_tiles;
    if (pair >= p.groups.count) return false;
    const uint32_t expert = __ldg(p.groups.expert_ids + pair);
    const bool has_expert = expert < p.groups.experts;
    Tiling<Traits>::place(work, p, {0, 1}, tile - pair * pair_tiles);
    work.x_matrix = pair / p.pairs_per_x_row;
    work.w_matrix = has_expert ? expert : 0;
    work.out_matrix = pair;
    work.group = has_expert ? int(expert) : -1;
    work.k = {0, has_expert ? p.k : 0};
    work.ends_tile = true;
    return true;
  }

  JG_DEVICE void continue_tile(Work&, const Params&) {}
};

}  // namespace jax_gemm
