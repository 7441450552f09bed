// Sums each token's rows of the experts' output. It gathers them in top-k order, so it needs no
// atomics and is deterministic.
#pragma once

#include "element.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// A warp sums part of one token, of which each thread has kChunks chunks of 8 elements. With one
// chunk, all the token's rows load at once. With more, a token with few rows still keeps the memory
// busy.
template <Type kElement, Type kResult, int kChunks>
class CombineKernel {
  static constexpr int kWarps = 4, kWarpChunks = kChunks * kWarpSize;
  // The 128-bit loads that a chunk takes.
  static constexpr int kLoads = size_of(kElement) / 2;
  static constexpr int kRowsInFlight = 8 / kLoads / kChunks;

 public:
  static constexpr int kCtasPerSm = 1;
  static constexpr Signature kSignature = {
      .kind = KernelKind::kCombine,
      .threads = kWarps * kWarpSize,
      .cluster_size = 1,
      .element = kElement,
      .ports = {.output_count = 1, .outputs = {{.type = kResult, .columns = kWarpChunks * 8}}}};

  static JG_DEVICE void run(const CombineParams& p) {
    const uint32_t warps_per_token = ceil_div(p.row_chunks, kWarpChunks);
    const uint32_t warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
    const int64_t token = warp / warps_per_token;
    if (token >= p.tokens) return;
    const int first_chunk = warp % warps_per_token * kWarpChunks + lane_index();

    float sums[kChunks][8] = {};
    for (int first = 0; first < p.top_k; first += kWarpSize) {
      // Each lane has a slot. One with no row adds nothing, even if its weight is NaN.
      const int64_t pair = token * p.top_k + first + lane_index();
      const bool exists = first + lane_index() < p.top_k;
      const uint32_t row = exists ? __ldg(p.rows + pair) : -1;
      const float weight = exists && p.weights ? __ldg(p.weights + pair) : 1.0f;
      for (uint32_t slots = __ballot_sync(kAllLanes, row < p.y_rows); slots;) {
        add_rows(p, slots, row, weight, first_chunk, sums);
      }
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const int chunk = first_chunk + c * kWarpSize;
      if (chunk < p.row_chunks) store(p.out, token * p.row_chunks + chunk, sums[c]);
    }
  }

 private:
  // Adds the rows of the first few lanes in `slots`, and removes those from it. They pass through
  // L2 without evicting the rows that the GEMM has left there.
  static JG_DEVICE void add_rows(const CombineParams& p, uint32_t& slots, uint32_t lane_row,
                                 float lane_weight, int first_chunk, float (&sums)[kChunks][8]) {
    uint4 loaded[kRowsInFlight][kChunks][kLoads] = {};
    float weights[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i, slots &= slots - 1) {
      const int lane = __ffs(slots) - 1;
      const int64_t row = from_lane(lane_row, lane);
      const float weight = __shfl_sync(kAllLanes, lane_weight, lane);
      weights[i] = slots ? weight : 0.0f;
      const uint4* from =
          reinterpret_cast<const uint4*>(p.y) + (row * p.row_chunks + first_chunk) * kLoads;
#pragma unroll
      for (int j = 0; j < kChunks * kLoads; ++j) {
        const int c = j / kLoads;
        if (slots && first_chunk + c * kWarpSize < p.row_chunks) {
          loaded[i][c][j % kLoads] = ptx::load_once(from + c * kWarpSize * kLoads + j % kLoads);
        }
      }
    }
#pragma unroll
    for (int j = 0; j < kRowsInFlight * kChunks; ++j) {
      const int i = j / kChunks, c = j % kChunks;
      float values[8];
#pragma unroll
      for (int l = 0; l < kLoads; ++l) decode_chunk<kElement>(values + l * 4, loaded[i][c][l]);
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[c][e] = fmaf(weights[i], values[e], sums[c][e]);
    }
  }

  static JG_DEVICE void store(char* out, int64_t chunk, const float (&sum)[8]) {
    if constexpr (kResult == Type::kF32) {
      float4* to = reinterpret_cast<float4*>(out) + chunk * 2;
      to[0] = {sum[0], sum[1], sum[2], sum[3]}, to[1] = {sum[4], sum[5], sum[6], sum[7]};
    } else {
      const auto pack = [&](int e) { return ptx::pack<kResult>(sum[e], sum[e + 1]); };
      reinterpret_cast<uint4*>(out)[chunk] = {pack(0), pack(2), pack(4), pack(6)};
    }
  }
};

}  // namespace jax_gemm
