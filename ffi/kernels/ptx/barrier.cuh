// mbarriers, named barriers and cluster barriers.
#pragma once

#include "common.cuh"

namespace jax_gemm::ptx {

JG_DEVICE void mbarrier_init(uint32_t mbarrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(mbarrier), "r"(arrivals) : "memory");
}

JG_DEVICE void mbarrier_arrive(uint32_t mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

JG_DEVICE void mbarrier_arrive_in_cluster(uint32_t mbarrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

template <bool kInCluster>
JG_DEVICE void mbarrier_arrive_if(bool wanted, uint32_t mbarrier) {
  if constexpr (kInCluster) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1];}" ::
            "r"(int(wanted)),
        "r"(mbarrier)
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1];}" ::"r"(
            int(wanted)),
        "r"(mbarrier)
        : "memory");
  }
}

JG_DEVICE void mbarrier_arrive_expect_tx(uint32_t mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes)
               : "memory");
}

JG_DEVICE bool mbarrier_try_wait(uint32_t mbarrier, int parity) {
  uint32_t done;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
      : "=r"(done)
      : "r"(mbarrier), "r"(parity)
      : "memory");
  return done;
}

JG_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders generic-proxy accesses to smem before those of the async proxy (TMA and wgmma).
JG_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

JG_DEVICE void named_barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Like __syncthreads, but without .aligned: warps may reach it at different places in the code.
JG_DEVICE void cta_barrier_unaligned() { asm volatile("barrier.sync 0;" ::: "memory"); }

JG_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

JG_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

}  // namespace jax_gemm::ptx
