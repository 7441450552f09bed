// In a gated tile of 128 swapped columns, one warpgroup multiplies the gate and the other the up
// half, since that keeps each wgmma wide. Then they trade, and each finishes half of the rows.
#pragma once

#include "config.cuh"
#include "pipeline.cuh"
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

template <class C, bool kTrades = C::kTrades>
class HalfTrade {
  static constexpr int kHalf = C::kBlocksB * 2, kThreads = C::kUnitWarps * kWarpSize;
  // A round fills two staging buffers.
  static constexpr int kPerRound = 2 * kSquareBytes / sizeof(float) / kThreads;
  static constexpr int kMeetings = 2 * kHalf / kPerRound + 1;
  static_assert(kHalf % kPerRound == 0 && C::kStagingBuffers >= 2);

 public:
  JG_DEVICE void init() { meeting_.init(2 * kThreads); }

  // Both warpgroups call this for each of the block's tiles, once their own stores have drained.
  JG_DEVICE void run(const typename C::Accumulators& acc, typename AfterTrade<C>::Accumulators& out,
                     int tile, bool has_gate, uint32_t own_buffers, uint32_t other_buffers) {
    int meetings = tile % 2 * kMeetings;
    const auto meet = [&] {
      ptx::mbarrier_arrive(meeting_.address());
      meeting_.wait(meetings++ % 2);
    };
    const float *early = acc[0], *late = acc[0] + kHalf;

    meet();
#pragma unroll
    for (int first = 0; first < kHalf; first += kPerRound) {
#pragma unroll
      for (int i = first; i < first + kPerRound; i += 4) {
        const auto given = [&](int e) { return has_gate ? late[i + e] : early[i + e]; };
        ptx::store_shared(own_buffers + place(i), {given(0), given(1), given(2), given(3)});
      }
      meet();
#pragma unroll
      for (int i = first; i < first + kPerRound; i += 4) {
        const float4 four = ptx::load_shared(other_buffers + place(i));
        const float got[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          out[0][i + e] = has_gate ? early[i + e] : got[e];
          out[1][i + e] = has_gate ? got[e] : late[i + e];
        }
      }
      meet();
    }
  }

 private:
  static JG_DEVICE uint32_t place(int i) {
    return (i % kPerRound / 4 * kThreads + threadIdx.x % kThreads) * sizeof(float4);
  }

  // Not a named barrier, across which compute-sanitizer reports races.
  Barrier meeting_;
};

template <class C>
struct HalfTrade<C, false> {
  JG_DEVICE void init() {}
};

}  // namespace jax_gemm
