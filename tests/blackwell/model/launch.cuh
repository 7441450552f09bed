// Runs a kernel between the model's set-up and its last checks.
#pragma once

#include "hardware/ptx/barrier.cuh"
#include "loader/operand.cuh"
#include "model/state.cuh"
#include "ptx/control.cuh"

namespace model {

template <class Kernel>
struct Modelled {
  static constexpr Signature kSignature = [] {
    Signature signature = Kernel::kSignature;
    signature.smem_bytes = round_up(signature.smem_bytes, 16) + kOwnSmemBytes;
    return signature;
  }();

  static JG_DEVICE void run(const Params& p) {
    // An earlier launch of this kernel may still be using the same state.
    ptx::wait_for_previous_kernel();
    MODEL_REQUIRE(gridDim.x <= MODEL_MULTIPROCESSORS, "there are more CTAs than multiprocessors");
    fill(&cta().flags, sizeof(Flags), 0);
    fill(cta().cells, sizeof(Cta::cells), kNan);
    fill(&dynamic_smem<char>(), dynamic_smem_size() - kOwnSmemBytes, kNan);
    if (threadIdx.x == 0) {
      cta().x_map = &p.x_maps.whole;
      cta().x2_map = &paired(p).x2_maps.whole;
      cta().x_box_bytes = kSignature.x.box_rows * kSwizzleBytes;
      cta().w_box_bytes = kSignature.w.box_rows * kSwizzleBytes;
      ptx::mbarrier_init(landing_mbarrier(), 1);
      ptx::fence_mbarrier_init();
    }
    ptx::fence_async_proxy();
    __threadfence();
    __syncthreads();
    if constexpr (kSignature.cluster_size > 1) ptx::cluster_arrive(), ptx::cluster_wait();

    Kernel::run(p);

    __syncthreads();
    if (threadIdx.x != 0) return;
    MODEL_REQUIRE(flags().queue_head == flags().queue_tail, "the CTA ends under an MMA");
    MODEL_REQUIRE(flags().allocated == 0, "the CTA leaks tensor memory");
  }

  static JG_DEVICE void fill(void* words, int bytes, uint32_t value) {
    for (int i = threadIdx.x; i < bytes / 4; i += blockDim.x)
      static_cast<uint32_t*>(words)[i] = value;
  }
};

}  // namespace model
