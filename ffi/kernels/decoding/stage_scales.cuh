// The scales that go with a weight-only GEMM's tile of w, and their way from gmem to a stage.
//
// Here n and k are the weight's stored axes. A dgrad contracts n, and its result's columns are k.
#pragma once

#include "kernel_traits.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// Where a scale lies in a stage: its run along k, and along n.
struct ScaleIndex {
  uint32_t k, n;
};

// The planner ensures that each run of kRunN x kRunK elements of the tile has one scale.
template <class Traits>
class WeightStageScales {
  static constexpr WeightFormat kFormat = Traits::kWFormat;
  static constexpr int kSizeN = Traits::kWKMajor ? Traits::kTileN : Traits::kTileK;
  static constexpr int kSizeK = Traits::kWKMajor ? Traits::kTileK : Traits::kTileN;
  static constexpr int kPartN = kSizeN / Traits::kParts;
  static constexpr int kRunN = Traits::kScaleRun;
  static constexpr int kRunK =
      kFormat.block_k == kWholeAxis ? kSizeK : gcd(kFormat.block_k, kSizeK);
  static constexpr int kRunsN = kSizeN / kRunN, kRunsK = kSizeK / kRunK;
  static_assert(Traits::kWKMajor || Traits::kParts == 1, "a dgrad is not gated");

 public:
  static constexpr int kRunSteps = kRunK / 16;
  // A multiplier that is the same all along the sum waits until that is complete.
  static constexpr bool kHasMultiplier = kFormat.has_multiplier && !Traits::kWKMajor;

  // The scale of an element. Origins are multiples of 16, and offsets are below 16. Leaving an
  // offset out shows the compiler which scales are the same.
  static JG_DEVICE ScaleIndex index(uint32_t origin_n, uint32_t offset_n, uint32_t origin_k,
                                    uint32_t offset_k) {
    return {(kRunK % 16 ? origin_k + offset_k : origin_k) / kRunK,
            (kRunN % 16 ? origin_n + offset_n : origin_n) / kRunN};
  }

  JG_DEVICE uint32_t scale_bits(ScaleIndex i) const {
    return scales_[kFormat.is_packed() ? i.k * kRunsN + i.n : i.n * kRunsK + i.k];
  }
  JG_DEVICE uint32_t zero(ScaleIndex i) const {
    return kFormat.has_zeros ? zeros_[i.k * kRunsN + i.n] : kSymmetricZero;
  }
  JG_DEVICE float multiplier(ScaleIndex i) const { return multiplier_[i.n]; }

  // For E8M0. A whole warp calls this, and every warp gets the same answer.
  JG_DEVICE bool are_at_most_one() const {
    constexpr int kChunks = sizeof scales_ / 16;
    uint32_t bits = 0;
#pragma unroll
    for (int first = 0; first < kChunks; first += kWarpSize) {
      const uint4 chunk =
          reinterpret_cast<const uint4*>(scales_)[min(first + lane_index(), kChunks - 1)];
      bits |= chunk.x | chunk.y | chunk.z | chunk.w;
    }
    return __all_sync(kAllLanes, (bits & 0x80808080) == 0);
  }

  // Scales outside the weight become zero, so that the codes there add nothing.
  template <int kThreads>
  JG_DEVICE void copy(const Params& p, const Work& work, int k) {
    const Span contracted = {k, work.k.end};
    const Source source = {p, work, Traits::kWKMajor ? work.n : contracted,
                           Traits::kWKMajor ? contracted : work.n};
    if constexpr (!kFormat.is_packed()) {
      copy_blocks<kThreads>(source);
    } else {
      copy_rows<kThreads, kRunsK>(scales_, source, &WeightScales::values, p.scales.k_blocks);
      if constexpr (kFormat.has_zeros) {
        copy_rows<kThreads, kRunsK>(zeros_, source, &WeightScales::zeros, p.scales.k_blocks);
      }
      if constexpr (kHasMultiplier) {
        copy_rows<kThreads, 0>(multiplier_, source, &WeightScales::multiplier, 1);
      }
    }
  }

 private:
  static constexpr uint32_t kSymmetricZero = 8;
  using Array = const char* WeightScales::*;

  struct Source {
    const Params& p;
    const Work& work;
    Span n, k;

    JG_DEVICE const char* data(Array array, bool is_up) const {
      const bool is_second =
          Traits::kPairing == Pairing::kHalves ? is_up : Traits::is_second_term(work);
      return is_second ? paired(p).w2_scales.*array : p.scales.w.*array;
    }
  };

  // A packed weight's arrays are [matrices, rows, n_blocks], and are copied 16 bytes at a time.
  // With kRows of 0, one row serves every k.
  template <int kThreads, int kRows, class Element>
  static JG_DEVICE void copy_rows(Element* to, const Source& from, Array array, int matrix_rows) {
    constexpr int kPerChunk = 16 / sizeof(Element), kRowChunks = kSizeN / kPerChunk;
    const uint32_t pitch = from.p.scales.n_blocks;
    for_each_copy<kThreads, max(kRows, 1) * kRowChunks>([&](uint32_t i) {
      const uint32_t origin = i % kRowChunks * kPerChunk;
      const bool is_up = Traits::kParts == 2 && origin >= kPartN;
      const uint32_t n = from.n.begin + origin % kPartN, k = from.k.begin + i / kRowChunks * kRunK;
      const uint32_t column = n + (is_up && Traits::kPairing != Pairing::kHalves ? pitch / 2 : 0);
      const uint32_t row = from.work.w_matrix * matrix_rows + (kRows ? k / kFormat.block_k : 0);
      ptx::cp_async<16>(smem_address(to) + i * 16,
                        ptx::row_address(from.data(array, is_up) + column * sizeof(Element), row,
                                         pitch * sizeof(Element)),
                        n < from.n.end && k < from.k.end);
    });
  }

  // FP8's scales are [matrices, n_blocks, k_blocks], and are copied four bytes at a time.
  template <int kThreads>
  JG_DEVICE void copy_blocks(const Source& from) {
    constexpr int kPerWord = 4 / sizeof(Scale), kRowWords = kRunsK / kPerWord;
    static_assert(kPerWord == 1 || kSizeK % (kPerWord * kFormat.block_k) == 0);
    const BlockScales& blocks = from.p.scales;
    for_each_copy<kThreads, kRunsN * kRowWords>([&](uint32_t i) {
      const uint32_t origin = i / kRowWords * kRunN;
      const bool is_up = Traits::kParts == 2 && origin >= kPartN;
      const uint32_t n = from.n.begin + origin % kPartN;
      const uint32_t k = from.k.begin + i % kRowWords * kPerWord * kRunK;
      const uint32_t row =
          from.work.w_matrix * blocks.n_blocks + (n + is_up * from.p.up_offset) / kFormat.block_n;
      const char* first =
          from.data(&WeightScales::values, is_up) + k / kFormat.block_k * sizeof(Scale);
      ptx::cp_async<4>(smem_address(scales_) + i * 4,
                       ptx::row_address(first, row, blocks.k_blocks * sizeof(Scale)),
                       n < from.n.end && k < from.k.end);
    });
  }

  template <int kThreads, int kCount, class Copy>
  static JG_DEVICE void for_each_copy(Copy copy) {
    // Unrolling is limited, because each unrolled pass keeps its addresses in registers.
#pragma unroll 2
    for (int pass = 0; pass < ceil_div(kCount, kThreads); ++pass) {
      const uint32_t i = pass * kThreads + threadIdx.x % kThreads;
      if (kCount % kThreads == 0 || i < kCount) copy(i);
    }
  }

  using Scale = Conditional<size_of(kFormat.scale) == 1, uint8_t,
                            Conditional<size_of(kFormat.scale) == 2, uint16_t, uint32_t>>;
  alignas(16) Scale scales_[kRunsK * kRunsN];
  alignas(16) uint8_t zeros_[kFormat.has_zeros ? kRunsK * kRunsN : 1];
  alignas(16) float multiplier_[kHasMultiplier ? kRunsN : 1];
};

}  // namespace jax_gemm
