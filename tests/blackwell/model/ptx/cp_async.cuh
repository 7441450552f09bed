// The copies are real, but the model notes which barriers they arrive on. Whoever waits on one
// needs a proxy fence before an MMA. A writer's own fence would do too, but is not modelled.
#pragma once

#include "hardware/ptx/cp_async.cuh"
#include "model/state.cuh"

namespace jax_gemm::ptx {

JG_DEVICE void watched_cp_async_arrive(uint32_t mbarrier) {
  volatile bool& noted = model::flags().follows_cp_async[model::mbarrier_index(mbarrier)];
  if (!noted) noted = true, __threadfence();
  cp_async_arrive(mbarrier);
}

}  // namespace jax_gemm::ptx

#define cp_async_arrive watched_cp_async_arrive
