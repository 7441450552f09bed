// Reads an FP8 w that is stored [K, N], as the A operand of FP8 MMAs. The tensor cores read only
// K-major FP8 from smem, so this transposes it on its way to the registers.
#pragma once

#include "kernel_traits.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// ldmatrix.trans moves two bytes at a time, so a thread gets rows 2 lane_a and 2 lane_a + 1 of A,
// and they stand in for its own two. This puts the accumulators' rows back in order.
template <class Traits>
JG_DEVICE void restore_row_order(typename Traits::Accumulators& acc) {
  const int lane_a = WarpCoord<Traits>::lane_a();
  const bool is_odd = lane_a % 2, has_late_rows = lane_a >= 4;
  const int first_source = (lane_a / 2 + is_odd * 4) * 4 + lane_index() % 4;
#pragma unroll
  for (int i = 0; i < Traits::kFragmentsA * Traits::kFragmentsB * 2; ++i) {
    float* rows = &acc[i / 2 / Traits::kFragmentsB][i / 2 % Traits::kFragmentsB * 4 + i % 2];
    const float first = __shfl_sync(kAllLanes, has_late_rows ? rows[2] : rows[0], first_source);
    const float second =
        __shfl_sync(kAllLanes, has_late_rows ? rows[0] : rows[2], first_source ^ 16);
    rows[0] = is_odd ? second : first, rows[2] = is_odd ? first : second;
  }
}

// Like decoding/weight_reader.cuh, but a step is 32 values of K.
template <class Traits>
struct TransposingReader {
  static_assert(Traits::kSwapAB, "only A can come from registers");
  static constexpr int kStepBytes = 32 * Traits::W::kRowBytes;

  static JG_DEVICE uint4 read(uint32_t tile_smem, int origin, int step) {
    return permute(ptx::ldmatrix<true>(tile_smem + lane_offset(origin, step)));
  }

  // A thread needs four neighbours along K, and each 8 x 8 matrix gives it two. Half of the threads
  // take theirs from the two matrices in reverse, so that a matrix's rows lie in different banks.
  static JG_DEVICE uint32_t lane_offset(int origin, int step) {
    const int matrix = lane_index() / 8, row = lane_index() % 8;
    const int k = matrix / 2 * 16 + row / 2 * 4 + (matrix % 2 ^ row / 4) * 2 + row % 2;
    return Traits::W::chunk_offset(step * 32, k, origin / 16);
  }

  static JG_DEVICE uint4 permute(uint4 loaded) {
    const uint32_t even_row = lane_index() % 4 < 2 ? 0x6420 : 0x2064, odd_row = even_row + 0x1111;
    return {__byte_perm(loaded.x, loaded.y, even_row), __byte_perm(loaded.x, loaded.y, odd_row),
            __byte_perm(loaded.z, loaded.w, even_row), __byte_perm(loaded.z, loaded.w, odd_row)};
  }

  static JG_DEVICE void prefetch(const Params&, const Work&, WarpCoord<Traits>) {}

  static JG_DEVICE void finish(const Params&, const Work&, WarpCoord<Traits>,
                               typename Traits::Accumulators& acc) {
    if constexpr (!Traits::kStoresColumnPairs) restore_row_order<Traits>(acc);
  }
};

}  // namespace jax_gemm
