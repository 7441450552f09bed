// Sorts (token, slot) pairs by expert, stably, with ids that name no expert last.
//
// A counting sort in which no CTA waits for another. Each places its own share of the pairs, once
// it knows how many of each expert's come before and after. It counts them all for itself, unless
// there are so many that a first kernel pays, in which each CTA counts only its share.
// blockIdx.y picks a range of experts whose counters fit in smem.
//
// The few pairs of a decoding step are instead compared with each other, which takes less time.
#pragma once

#include "schedule/work.cuh"

namespace jax_gemm {

template <bool kCountsFirst>
class RouteKernel {
  static constexpr int kThreads = 1024;
  static constexpr int kKeys = kRouteExpertsPerCta;
  static constexpr int kThreadKeys = kKeys / kThreads;

  static constexpr int kFewPairs = 128;

  struct SharedStorage {
    int next_row[kKeys];  // starts as the count of the key's pairs before this CTA's share
    int later[kKeys];     // the count of the rest
    int warp_totals[kThreads / kWarpSize];
    int below;  // the pairs of experts before this CTA's range
  };

 public:
  static constexpr int kCtasPerSm = 1;
  static constexpr Signature kSignature = {.kind = KernelKind::kRoute,
                                           .threads = kThreads,
                                           .smem_bytes = sizeof(SharedStorage),
                                           .cluster_size = 1,
                                           .workspace_bytes = kCountsFirst * kThreads * 4};

  static JG_DEVICE void run(const RouteParams& p) {
    SharedStorage& smem = dynamic_smem<SharedStorage>();
    if constexpr (kCountsFirst) {
      clear(smem);
      count(p, smem, share(p), 0);
      __syncthreads();
      p.counts[blockIdx.x * kThreads + threadIdx.x] = smem.later[threadIdx.x];
    } else if (p.pair_count <= kFewPairs && gridDim.y == 1) {
      sort_few(p, smem.later);
    } else {
      clear(smem);
      count(p, smem, {0, p.pair_count}, share(p).begin);
      place(p, smem);
    }
  }

  static JG_DEVICE void finish(const RouteParams& p) {
    SharedStorage& smem = dynamic_smem<SharedStorage>();
    clear(smem);
    add_counts(p, smem);
    place(p, smem);
  }

 private:
  static JG_DEVICE Span share(const RouteParams& p) {
    const int size = round_up(ceil_div(p.pair_count, gridDim.x), kWarpSize);
    const int begin = min(blockIdx.x * size, p.pair_count);
    return {begin, min(begin + size, p.pair_count)};
  }

  static JG_DEVICE void clear(SharedStorage& smem) {
    for (int key = threadIdx.x; key < kKeys; key += kThreads) {
      smem.next_row[key] = smem.later[key] = 0;
    }
    if (threadIdx.x == 0) smem.below = 0;
    __syncthreads();
  }

  // A pair's expert, counted from this CTA's first. Ids outside [0, E) share the key E.
  static JG_DEVICE int key_of(const RouteParams& p, int pair) {
    const uint32_t id = __ldg(p.expert_ids + pair);
    return (id < p.experts ? id : p.experts) - blockIdx.y * kKeys;
  }

  static JG_DEVICE void assign(const RouteParams& p, int pair, int expert, int row) {
    p.pairs[row] = pair;
    p.tokens[row] = pair / p.top_k;
    p.rows[pair] = expert < p.experts ? row : -1;
  }

  // A pair's row, like an expert's offset, is the number of pairs that sort before it.
  static JG_DEVICE void sort_few(const RouteParams& p, int* sort_keys) {
    const int pairs = p.pair_count;
    if (threadIdx.x < pairs)
      sort_keys[threadIdx.x] = key_of(p, threadIdx.x) * kFewPairs + threadIdx.x;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i <= pairs + p.experts; i += kThreads) {
      const int own = i < pairs ? sort_keys[i] : (i - pairs) * kFewPairs;
      int row = 0;
#pragma unroll 8
      for (int pair = 0; pair < pairs; ++pair) row += sort_keys[pair] < own;
      if (i < pairs) {
        assign(p, i, own / kFewPairs, row);
      } else {
        p.offsets[i - pairs] = row;
      }
    }
  }

  static JG_DEVICE void count(const RouteParams& p, SharedStorage& smem, Span pairs, int begin) {
    constexpr int kInFlight = 8;
    int below = 0;
    for (int first = pairs.begin + threadIdx.x; first < pairs.end; first += kInFlight * kThreads) {
      int keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pair = first + i * kThreads;
        keys[i] = pair < pairs.end ? key_of(p, pair) : kKeys;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        int* counts = first + i * kThreads < begin ? smem.next_row : smem.later;
        below += keys[i] < 0;
        if (uint32_t(keys[i]) < kKeys) atomicAdd(counts + keys[i], 1);
      }
    }
    if (below) atomicAdd(&smem.below, below);
  }

  // The first kernel's. Several threads share a key, and each takes some of the CTAs.
  static JG_DEVICE void add_counts(const RouteParams& p, SharedStorage& smem) {
    const uint32_t keys = p.experts + 1, key = threadIdx.x % keys, threads = kThreads / keys;
    if (threadIdx.x >= threads * keys) return;
    int earlier = 0, later = 0;
#pragma unroll 16
    for (uint32_t cta = threadIdx.x / keys; cta < gridDim.x; cta += threads) {
      const int pairs = __ldg(p.counts + cta * kThreads + key);
      earlier += cta < blockIdx.x ? pairs : 0, later += cta < blockIdx.x ? 0 : pairs;
    }
    atomicAdd(smem.next_row + key, earlier), atomicAdd(smem.later + key, later);
  }

  static JG_DEVICE void find_first_rows(const RouteParams& p, SharedStorage& smem) {
    const auto add = [](int a, int b) { return a + b; };
    const int first_key = threadIdx.x * kThreadKeys, warp = threadIdx.x / kWarpSize;
    int own = 0;
    for (int key = first_key; key < first_key + kThreadKeys; ++key) {
      own += smem.next_row[key] + smem.later[key];
    }
    const int in_warp = warp_scan(own, add);
    if (lane_index() == kWarpSize - 1) smem.warp_totals[warp] = in_warp;
    __syncthreads();

    const int earlier_warps = lane_index() < warp ? smem.warp_totals[lane_index()] : 0;
    int row = smem.below + __reduce_add_sync(kAllLanes, earlier_warps) + in_warp - own;
    for (int key = first_key; key < first_key + kThreadKeys; ++key) {
      const int expert = blockIdx.y * kKeys + key;
      if (blockIdx.x == 0 && expert <= p.experts) p.offsets[expert] = row;
      smem.next_row[key] += row;
      row = smem.next_row[key] + smem.later[key];
    }
  }

  // The warps update the counters one after another, which keeps equal keys in order.
  static JG_DEVICE void place(const RouteParams& p, SharedStorage& smem) {
    __syncthreads();
    find_first_rows(p, smem);
    __syncthreads();
    const auto [begin, end] = share(p);
    for (int first = begin; first < end; first += kThreads) {
      const int pair = first + threadIdx.x;
      const int key = pair < end ? key_of(p, pair) : kKeys;
      const bool ours = uint32_t(key) < kKeys;
      const uint32_t same = __match_any_sync(kAllLanes, key);
      const int place_in_warp = __popc(same & ((1u << lane_index()) - 1));
      int row = 0;
      for (int warp = 0; warp * kWarpSize < min(end - first, kThreads); ++warp) {
        if (warp == threadIdx.x / kWarpSize) {
          if (ours) row = smem.next_row[key] + place_in_warp;
          __syncwarp();
          if (ours && place_in_warp == 0) smem.next_row[key] = row + __popc(same);
        }
        __syncthreads();
      }
      if (ours) assign(p, pair, blockIdx.y * kKeys + key, row);
    }
  }
};

}  // namespace jax_gemm
