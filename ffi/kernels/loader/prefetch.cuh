// Prefetches the start of a CTA's first tile of w into L2. TMA can start only much later, once it
// has the mbarriers, the work item and its tensor map. A prefetch is safe even while the previous
// kernel writes w.
#pragma once

#include "loader/operand.cuh"
#include "ptx/memory.cuh"
#include "schedule/tile_scheduler.cuh"

namespace jax_gemm {

// kThreads threads call this. It is not for a ragged GEMM, which finds its first tile too late.
template <class Traits, int kThreads>
JG_DEVICE void prefetch_first_stages(const Params& p) {
  using W = typename Traits::W;
  // Prefetching more would delay the loads themselves.
  constexpr int kLines = 256 / Traits::kCtasPerSm, kStageLines = W::kBytes / W::kRowBytes;

  TileScheduler<Traits> scheduler(p);
  if (!scheduler.advance(p)) return;
  const Work& work = scheduler.work();
#pragma unroll
  for (int pass = 0; pass < ceil_div(kLines, kThreads); ++pass) {
    const uint32_t line = pass * kThreads + threadIdx.x % kThreads;
    const int k = work.k.begin + line / kStageLines * Traits::kTileK;
    const int row = line % kStageLines / W::kBoxes;
    const Box box = W::box(line % W::kBoxes, w_slice(p, work), k);
    const uint32_t byte = box.column * W::kElementBytes;
    if (k < work.k.end && row < box.rows && byte < p.w.row_bytes) {
      ptx::prefetch_to_l2(ptx::row_address(p.w.data + byte, box.row + row, p.w.row_bytes));
    }
  }
}

}  // namespace jax_gemm
