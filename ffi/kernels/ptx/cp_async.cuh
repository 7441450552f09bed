// Asynchronous copies from global to shared memory. One that is not `valid` reads nothing and
// writes zeros.
#pragma once

#include "common.cuh"

namespace jax_gemm::ptx {

// It takes no cache policy: with one, ptxas 13.0 sometimes emits an illegal instruction. Only a
// copy of 16 bytes can bypass L1.
template <int kBytes, bool kBypassesL1 = kBytes == 16>
JG_DEVICE void cp_async(uint32_t smem, const void* gmem, bool valid) {
  if constexpr (kBypassesL1) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(smem), "l"(gmem),
                 "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(smem), "l"(gmem),
                 "r"(valid ? kBytes : 0), "n"(kBytes)
                 : "memory");
  }
}

JG_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
JG_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Arrives on the mbarrier once this thread's earlier copies are complete.
JG_DEVICE void cp_async_arrive(uint32_t mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(mbarrier) : "memory");
}

// Keeps the mbarrier's phase open until they are complete, and is not one of its arrivals.
JG_DEVICE void cp_async_hold(uint32_t mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(mbarrier) : "memory");
}

}  // namespace jax_gemm::ptx
