// Blackwell's tensor cores, and the tensor memory (TMEM) that they accumulate in.
//
// kCtaGroup is 1 for a single CTA and 2 for a CTA pair. A kernel must use one value throughout.
#pragma once

#include "common.cuh"

namespace jax_gemm::ptx {

// One whole warp of each CTA calls these three. The columns' TMEM address is stored at `to`.
template <int kCtaGroup>
JG_DEVICE void tcgen05_allocate(uint32_t to, int columns) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(to),
               "r"(columns), "n"(kCtaGroup)
               : "memory");
}

template <int kCtaGroup>
JG_DEVICE void tcgen05_stop_allocating() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kCtaGroup));
}

template <int kCtaGroup>
JG_DEVICE void tcgen05_free(uint32_t address, int columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address),
               "r"(columns), "n"(kCtaGroup)
               : "memory");
}

#define JG_MMA(form, a_text, a_operand)                                                  \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma" form " [%0], " a_text  \
               ", %2, %3, p;}" ::"r"(d),                                                 \
               a_operand, "l"(b), "r"(instruction), "r"(int(accumulate)), "n"(kCtaGroup) \
               : "memory")

// Starts d = a * b (+ d, if `accumulate`). One thread issues it for the CTA, or for the pair.
// kWs picks the weight-stationary form, which spreads an M of 32 or 64 over all of TMEM's lanes.
template <int kCtaGroup, int kElementBytes, bool kWs>
JG_DEVICE void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction,
                           bool accumulate) {
  if constexpr (kElementBytes == 2 && kWs) {
    JG_MMA(".ws.cta_group::%5.kind::f16", "%1", "l"(a));
  } else if constexpr (kElementBytes == 2) {
    JG_MMA(".cta_group::%5.kind::f16", "%1", "l"(a));
  } else if constexpr (kWs) {
    JG_MMA(".ws.cta_group::%5.kind::f8f6f4", "%1", "l"(a));
  } else {
    JG_MMA(".cta_group::%5.kind::f8f6f4", "%1", "l"(a));
  }
}

// The same with a 16-bit A in TMEM: a row in each lane, and two values of K in each column.
template <int kCtaGroup>
JG_DEVICE void tcgen05_mma_from_tmem(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction,
                                     bool accumulate) {
  JG_MMA(".cta_group::%5.kind::f16", "[%1]", "r"(a));
}

#undef JG_MMA

// Arrives on the mbarrier once all the MMAs that this thread has issued are complete.
template <int kCtaGroup>
JG_DEVICE void tcgen05_commit(uint32_t mbarrier) {
  asm volatile("tcgen05.commit.cta_group::%1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                   mbarrier),
               "n"(kCtaGroup)
               : "memory");
}

// The same, on that mbarrier in every CTA of the mask `ranks`.
template <int kCtaGroup>
JG_DEVICE void tcgen05_commit(uint32_t mbarrier, uint16_t ranks) {
  asm volatile(
      "tcgen05.commit.cta_group::%2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
      " [%0], %1;" ::"r"(mbarrier),
      "h"(ranks), "n"(kCtaGroup)
      : "memory");
}

// A warp starts to load kFragments fragments of 16 lanes by 8 columns, in the register layout of an
// mma.sync accumulator. Warp w can access only the 32 lanes from w % 4 * 32.
template <int kFragments>
JG_DEVICE void tcgen05_load(float* d, uint32_t address) {
#define JG_FRAGMENT(i) "=f"(d[4 * i]), "=f"(d[4 * i + 1]), "=f"(d[4 * i + 2]), "=f"(d[4 * i + 3])
  if constexpr (kFragments == 2) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : JG_FRAGMENT(0), JG_FRAGMENT(1)
                 : "r"(address)
                 : "memory");
  } else {
    static_assert(kFragments == 8);
    asm volatile(
        "tcgen05.ld.sync.aligned.16x256b.x8.b32"
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18,"
        " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
        : JG_FRAGMENT(0), JG_FRAGMENT(1), JG_FRAGMENT(2), JG_FRAGMENT(3), JG_FRAGMENT(4),
          JG_FRAGMENT(5), JG_FRAGMENT(6), JG_FRAGMENT(7)
        : "r"(address)
        : "memory");
  }
#undef JG_FRAGMENT
}

JG_DEVICE void tcgen05_wait_for_loads() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

// A warp starts to store 16 lanes by 8 columns, from the register layout of mma.sync's A operand.
JG_DEVICE void tcgen05_store(uint32_t address, uint4 a) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x2.b32 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)
               : "memory");
}

JG_DEVICE void tcgen05_wait_for_stores() {
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

// A barrier orders the instructions above only if these fences come before and after it.
JG_DEVICE void tcgen05_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

JG_DEVICE void tcgen05_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

}  // namespace jax_gemm::ptx
