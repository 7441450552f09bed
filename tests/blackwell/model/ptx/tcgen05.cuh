// Stands in for ptx/tcgen05.cuh.
#pragma once

#include "model/tensor_memory.cuh"

namespace jax_gemm::ptx {

template <int kCtaGroup>
JG_DEVICE void tcgen05_allocate(uint32_t to, int columns) {
  model::allocate(kCtaGroup, to, columns);
}

template <int kCtaGroup>
JG_DEVICE void tcgen05_stop_allocating() {
  model::stop_allocating(kCtaGroup);
}

template <int kCtaGroup>
JG_DEVICE void tcgen05_free(uint32_t address, int columns) {
  model::deallocate(kCtaGroup, address, columns);
}

template <int kCtaGroup, int kElementBytes, bool kWs>
JG_DEVICE void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction,
                           bool accumulate) {
  model::issue_mma(kCtaGroup, {.accumulates = accumulate,
                               .is_ws = kWs,
                               .element_bytes = kElementBytes,
                               .d = d,
                               .instruction = instruction,
                               .a = a,
                               .b = b});
}

template <int kCtaGroup>
JG_DEVICE void tcgen05_mma_from_tmem(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction,
                                     bool accumulate) {
  model::issue_mma(kCtaGroup, {.accumulates = accumulate,
                               .a_in_tmem = true,
                               .element_bytes = 2,
                               .d = d,
                               .instruction = instruction,
                               .a = a,
                               .b = b});
}

template <int kCtaGroup>
JG_DEVICE void tcgen05_commit(uint32_t mbarrier, uint16_t ranks = 1 << model::cluster_ctarank()) {
  model::issue_commit(kCtaGroup, mbarrier, ranks);
}

template <int kFragments>
JG_DEVICE void tcgen05_load(float* d, uint32_t address) {
  model::start_load(d, address, kFragments * 4);
}

JG_DEVICE void tcgen05_wait_for_loads() { model::finish_loads(); }
JG_DEVICE void tcgen05_store(uint32_t address, uint4 a) { model::start_store(address, a); }
JG_DEVICE void tcgen05_wait_for_stores() { model::finish_stores(); }
JG_DEVICE void tcgen05_fence_before_sync() { model::fence_before_sync(); }
JG_DEVICE void tcgen05_fence_after_sync() { model::fence_after_sync(); }

}  // namespace jax_gemm::ptx
