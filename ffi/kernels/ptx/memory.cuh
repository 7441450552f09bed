// ldmatrix and stmatrix, distributed shared memory, 128-bit atomics and prefetches.
#pragma once

#include "common.cuh"

namespace jax_gemm::ptx {

// Loads four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l /
// 8.
template <bool kTransposed>
JG_DEVICE uint4 ldmatrix(uint32_t row) {
  uint4 r;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(row));
  }
  return r;
}

template <bool kTransposed>
JG_DEVICE void stmatrix(uint32_t row, uint4 r) {
  if constexpr (kTransposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w));
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w));
  }
}

JG_DEVICE float4 load_smem(uint32_t from) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(from));
  return v;
}

JG_DEVICE uint16_t load_smem_16_bits(uint32_t from) {
  uint16_t bits;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(bits) : "r"(from));
  return bits;
}

JG_DEVICE void store_smem(uint32_t to, uint32_t v) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(v));
}

JG_DEVICE void store_smem(uint32_t to, float v) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(v));
}

JG_DEVICE void store_smem(uint32_t to, float2 v) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(v.x), "f"(v.y));
}

JG_DEVICE void store_smem(uint32_t to, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(v.x), "f"(v.y), "f"(v.z),
               "f"(v.w));
}

JG_DEVICE void store_smem(uint32_t to, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w));
}

// A predicated store to gmem. A branch would make the compiler delay the work around it.
JG_DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int(wanted)),
      "l"(to), "f"(value));
}

// Maps an smem address to the same location in CTA `rank` of the cluster.
JG_DEVICE uint32_t mapa(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Stores to the smem of a CTA in the cluster, and completes that many bytes on its mbarrier.
JG_DEVICE void store_async(uint32_t to, uint32_t value, uint32_t mbarrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
      "r"(value), "r"(mbarrier)
      : "memory");
}

JG_DEVICE void store_async(uint32_t to, float4 v, uint32_t mbarrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(mbarrier)
      : "memory");
}

// Acts on 16 aligned bytes of gmem, with acquire ordering. Returns the old value.
JG_DEVICE ulonglong2 compare_and_swap(void* address, ulonglong2 expected, ulonglong2 wanted) {
  ulonglong2 found;
  asm volatile(
      "{.reg .b128 expected, wanted, found;"
      "mov.b128 expected, {%3, %4}; mov.b128 wanted, {%5, %6};"
      "atom.acquire.gpu.global.cas.b128 found, [%2], expected, wanted;"
      "mov.b128 {%0, %1}, found;}"
      : "=l"(found.x), "=l"(found.y)
      : "l"(address), "l"(expected.x), "l"(expected.y), "l"(wanted.x), "l"(wanted.y)
      : "memory");
  return found;
}

// Computes first + row * row_bytes in one instruction. From C++, the compiler makes three.
JG_DEVICE const void* row_address(const void* first, uint32_t row, uint32_t row_bytes) {
  const void* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(first));
  return address;
}

// The cache policy for data that is read only once: L2 evicts it first.
JG_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Loads 16 bytes of gmem that nothing will read again.
JG_DEVICE uint4 load_once(const uint4* from) {
  uint4 v;
  asm("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "l"(from), "l"(evict_first()));
  return v;
}

JG_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

JG_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace jax_gemm::ptx
