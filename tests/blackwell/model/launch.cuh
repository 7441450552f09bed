// Runs a kernel between the model's set-up and its last checks.
#pragma once

#include "hardware/ptx/barrier.cuh"
#include "model/state.cuh"
#include "ptx/control.cuh"

namespace model {

template <class Kernel>
struct Modelled {
  static constexpr Signature kSignature = [] {
    Signature signature = Kernel::kSignature;
    signature.shared_bytes = round_up(signature.shared_bytes, 16) + kOwnSharedBytes;
    return signature;
  }();

  static JG_DEVICE void run(const Params& p) {
    // An earlier launch of this kernel may still be using the same state.
    ptx::wait_for_previous_kernel();
    MODEL_REQUIRE(gridDim.x <= MODEL_MULTIPROCESSORS, "there are more blocks than multiprocessors");
    fill(&block().flags, sizeof(Flags), 0);
    fill(block().cells, sizeof(Block::cells), kNan);
    fill(&shared_memory<char>(), dynamic_smem_size() - kOwnSharedBytes, kNan);
    if (threadIdx.x == 0) {
      block().x_map = &p.x_maps.whole;
      block().x_box_bytes = kSignature.x.box_rows * kSwizzleBytes;
      block().w_box_bytes = kSignature.w.box_rows * kSwizzleBytes;
      ptx::mbarrier_init(landing_barrier(), 1);
      ptx::fence_mbarrier_init();
    }
    ptx::fence_async_proxy();
    __threadfence();
    __syncthreads();
    if constexpr (kSignature.cluster_size > 1) ptx::cluster_arrive(), ptx::cluster_wait();

    Kernel::run(p);

    __syncthreads();
    if (threadIdx.x != 0) return;
    MODEL_REQUIRE(flags().queue_head == flags().queue_tail, "the block ends under a product");
    MODEL_REQUIRE(flags().allocated == 0, "the block leaks tensor memory");
  }

  static JG_DEVICE void fill(void* words, int bytes, uint32_t value) {
    for (int i = threadIdx.x; i < bytes / 4; i += blockDim.x)
      static_cast<uint32_t*>(words)[i] = value;
  }
};

}  // namespace model
