// The barriers are real, but the model watches every wait: to learn what a warp knows to be
// complete, to complete MMAs, and to end a deadlock. It also watches arrivals and proxy fences.
#pragma once

#include "hardware/ptx/barrier.cuh"
#include "model/tensor_cores.cuh"

namespace jax_gemm::ptx {

JG_DEVICE bool watched_try_wait(uint32_t mbarrier, int parity) {
  return model::poll(mbarrier, parity);
}

JG_DEVICE void watched_arrive(uint32_t mbarrier) {
  model::announce_accesses(model::cluster_ctarank(), mbarrier);
  mbarrier_arrive(mbarrier);
}

JG_DEVICE void watched_arrive_in_cluster(uint32_t mbarrier) {
  model::announce_accesses(model::rank_of(mbarrier), mbarrier);
  mbarrier_arrive_in_cluster(mbarrier);
}

JG_DEVICE void watched_proxy_fence() {
  model::this_warp().lacks_proxy_fence = false;
  fence_async_proxy();
}

}  // namespace jax_gemm::ptx

#define mbarrier_try_wait watched_try_wait
#define mbarrier_arrive watched_arrive
#define mbarrier_arrive_in_cluster watched_arrive_in_cluster
#define fence_async_proxy watched_proxy_fence
