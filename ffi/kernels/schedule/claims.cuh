// Hands a cluster its tiles one at a time, from a counter that the whole grid shares. Ragged tiles
// differ in cost, and dealt out in turn they would leave some clusters idle at the end.
#pragma once

#include "pipeline.cuh"
#include "schedule/counter.cuh"

namespace jax_gemm {

template <class C>
class TileClaims {
 public:
  JG_DEVICE void init() {
    wanted_.init(C::kClusterSize);
    granted_.init(1);
  }

  // The warp that calls `next` calls these before its first call and after its last.
  static JG_DEVICE void open(const Params& p) {
    if (leads()) TileCounter::open(p);
  }
  static JG_DEVICE void close(const Params& p) {
    if (leads()) TileCounter::close(p, clusters());
  }

  // Each block calls this once for each tile, from one thread, when it has nearly loaded it. The
  // later the next claim, the better it knows which cluster is free.
  JG_DEVICE void ask_for_next() {
    if constexpr (C::kClusterSize == 1) {
      ptx::mbarrier_arrive(wanted_.address());
    } else {
      ptx::mbarrier_arrive_in_cluster(ptx::in_block(wanted_.address(), 0));
    }
  }

  // The cluster's next tile, after `claimed` earlier calls. A whole warp of each block calls this.
  JG_DEVICE int next(const Params& p, int claimed) {
    if (blockIdx.x % C::kClusterSize == 0) {
      wanted_.wait(claimed % 2);
      // The first round needed no claims.
      const int tile = uniform(leads() ? TileCounter::count(p) : 0) + clusters();
      if (lane_index() > 0 && lane_index() < C::kClusterSize) {
        ptx::store_async(ptx::in_block(shared_address(&tile_), lane_index()), tile,
                         ptx::in_block(granted_.address(), lane_index()));
      }
      return tile;
    }
    if (lane_index() == 0) ptx::mbarrier_arrive_expecting(granted_.address(), sizeof(tile_));
    granted_.wait(claimed % 2);
    return tile_;
  }

 private:
  static JG_DEVICE bool leads() { return blockIdx.x % C::kClusterSize == 0 && lane_index() == 0; }
  static JG_DEVICE int clusters() { return gridDim.x / C::kClusterSize; }

  Barrier wanted_, granted_;
  int tile_;
};

}  // namespace jax_gemm
