// Counts the tiles that a grid has claimed, in scratch that arrives uninitialised. Clearing that
// beforehand would take a launch of its own, and keep the kernel from starting early.
//
// Whichever cluster first finds no seal there sets it and zeroes the counts, in one atomic step.
// The last to leave breaks the seal. Nobody waits, and no launch needs what another left.
#pragma once

#include "ptx/memory.cuh"

namespace jax_gemm {

// One thread of each cluster opens the counter, counts any number of times, and closes it. The
// accesses differ in size, so all must be atomic: PTX orders no others among such accesses.
struct TileCounter {
  static JG_DEVICE void open(const Params& p) {
    const ulonglong2 fresh = {p.seal, 0};
    // Swapping a value for itself is an atomic read.
    const ulonglong2 found = ptx::compare_and_swap(p.counts, fresh, fresh);
    if (found.x != p.seal) ptx::compare_and_swap(p.counts, found, fresh);
  }

  static JG_DEVICE int count(const Params& p) { return atomicAdd(&p.counts->claims, 1); }

  static JG_DEVICE void close(const Params& p, int clusters) {
    if (atomicAdd(&p.counts->leavers, 1) == clusters - 1) atomicExch(&p.counts->seal, 0);
  }
};

}  // namespace jax_gemm
