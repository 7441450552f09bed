// The barriers are real, but the model watches every wait: to learn what a warp knows to be
// complete, to complete MMAs, and to end a deadlock. It also watches arrivals and proxy fences.
#pragma once

#include "hardware/ptx/barrier.cuh"
#include "model/tensor_cores.cuh"

namespace jax_gemm::ptx {

JG_DEVICE bool watched_try_wait(uint32_t mbarrier, int parity) {
  return model::poll(mbarrier, parity);
}

// An arrival tells of the warp's stores up to its last fence.
JG_DEVICE void watched_arrive(uint32_t mbarrier) {
  using namespace model;
  if (const int stores = this_warp().fenced_stores) {
    flags().announced_stores[mbarrier_index(mbarrier)][warp_number()] = stores;
    __threadfence();
  }
  mbarrier_arrive(mbarrier);
}

JG_DEVICE void watched_proxy_fence() {
  model::this_warp().lacks_proxy_fence = false;
  fence_async_proxy();
}

}  // namespace jax_gemm::ptx

#define mbarrier_try_wait watched_try_wait
#define mbarrier_arrive watched_arrive
#define fence_async_proxy watched_proxy_fence
