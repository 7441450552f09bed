// The tensor memory accelerator (TMA), on four-dimensional tensor maps.
#pragma once

#include "ptx/memory.cuh"

namespace jax_gemm::ptx {

JG_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

JG_DEVICE void tma_load(uint32_t smem, const TensorMap& map, int4 at, uint32_t mbarrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(smem),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(mbarrier)
      : "memory");
}

// A load with the evict-first L2 policy.
JG_DEVICE void tma_stream(uint32_t smem, const TensorMap& map, int4 at, uint32_t mbarrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(smem),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(mbarrier), "l"(evict_first())
      : "memory");
}

// Writes the box and signals the mbarrier, at the same offsets in every CTA of the mask `ranks`.
JG_DEVICE void tma_multicast(uint32_t smem, const TensorMap& map, int4 at, uint32_t mbarrier,
                             uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(smem),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(mbarrier), "h"(ranks)
      : "memory");
}

template <bool kEvictFirst>
JG_DEVICE void tma_store(const TensorMap& map, int4 at, uint32_t smem) {
  if constexpr (kEvictFirst) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(smem), "l"(evict_first())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
        " [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(smem)
        : "memory");
  }
}

JG_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last kPending stores have read their shared memory.
template <int kPending>
JG_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jax_gemm::ptx
