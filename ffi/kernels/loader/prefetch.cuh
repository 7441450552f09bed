// Asks L2 for the start of a block's first tile of w, long before TMA can: that first needs the
// barriers, the work and its tensor map. This is safe even while the previous kernel writes w.
#pragma once

#include "loader/operand.cuh"
#include "ptx/memory.cuh"
#include "schedule/worklist.cuh"

namespace jax_gemm {

// kThreads threads call this. A ragged product's first tile cannot be known so soon.
template <class C, int kThreads>
JG_DEVICE void prefetch_first_stages(const Params& p) {
  using W = typename C::W;
  // More would hold up the loads themselves.
  constexpr int kLines = 256 / C::kBlocksPerSm, kStageLines = W::kBytes / kSwizzleBytes;
  static_assert(C::kOperation == Operation::kBatched);

  Worklist<C> list(p);
  if (!list.advance(p)) return;
  const Work& work = list.work();
#pragma unroll
  for (int pass = 0; pass < ceil_div(kLines, kThreads); ++pass) {
    const uint32_t line = pass * kThreads + threadIdx.x % kThreads;
    const int k = work.k.begin + line / kStageLines * C::kTileK;
    const int row = line % kStageLines / W::kBoxes;
    const Box box = W::box(line % W::kBoxes, w_source(p, work), k);
    const uint32_t byte = box.column * W::kElementBytes;
    if (k < work.k.end && row < box.rows && byte < p.w.row_bytes) {
      ptx::prefetch_to_l2(ptx::row_address(p.w.data + byte, box.row + row, p.w.row_bytes));
    }
  }
}

}  // namespace jax_gemm
