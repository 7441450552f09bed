// In a gated tile of 128 swapped columns, one warpgroup multiplies the gate and the other the up
// half, since that keeps each wgmma wide. Then they trade, and each finishes half of the rows.
#pragma once

#include "config.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

template <class C, bool kTrades = C::kTrades>
struct Regrouped {
  using Type = C;
};

template <class C>
struct Regrouped<C, true> {
  struct Plan : C::Choices {
    static constexpr int kUnitsA = 1, kUnitsB = 2;
  };
  using Type = Config<Plan>;
};

// The configuration whose units hold what C's do once they have traded, if they do.
template <class C>
using AfterTrade = typename Regrouped<C>::Type;

// Both warpgroups call this, each with two staging buffers that nothing else is using.
template <class C>
JG_DEVICE void trade_halves(const typename C::Accumulators& acc,
                            typename AfterTrade<C>::Accumulators& out, int consumer,
                            uint32_t own_buffers, uint32_t other_buffers) {
  constexpr int kHalf = C::kBlocksB * 2, kThreads = C::kUnitWarps * kWarpSize;
  constexpr int kPerRound = 2 * kSquareBytes / 4 / kThreads, kBarrierName = 3;
  static_assert(kHalf % kPerRound == 0 && C::kStagingBuffers >= 2);
  const bool has_gate = consumer == 0;
  const auto place = [](int i) { return (i / 4 * kThreads + threadIdx.x % kThreads) * 16; };

#pragma unroll
  for (int first = 0; first < kHalf; first += kPerRound) {
#pragma unroll
    for (int i = 0; i < kPerRound; i += 4) {
      const auto given = [&](int e) {
        return has_gate ? acc[0][kHalf + first + i + e] : acc[0][first + i + e];
      };
      ptx::store_shared(own_buffers + place(i), {given(0), given(1), given(2), given(3)});
    }
    ptx::named_barrier_sync(kBarrierName, 2 * kThreads);
#pragma unroll
    for (int i = 0; i < kPerRound; i += 4) {
      const float4 got = ptx::load_shared(other_buffers + place(i));
      const float terms[4] = {got.x, got.y, got.z, got.w};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int at = first + i + e;
        out[0][at] = has_gate ? acc[0][at] : terms[e];
        out[1][at] = has_gate ? terms[e] : acc[0][kHalf + at];
      }
    }
    ptx::named_barrier_sync(kBarrierName, 2 * kThreads);
  }
}

}  // namespace jax_gemm
