// Stores an epilogue subtile from registers straight to gmem.
#pragma once

#include "epilogue/subtile.cuh"
#include "ptx/memory.cuh"
#include "scaling/quantizer.cuh"

namespace jax_gemm {

// Four lanes each have a word of each of four fragments. Afterwards lane l has all of fragment l.
JG_DEVICE uint4 transpose_words(uint4 words) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool is_high = lane_index() & distance;
    const uint32_t got = __shfl_xor_sync(kAllLanes, is_high ? low : high, distance);
    low = is_high ? got : low, high = is_high ? high : got;
  };
  exchange(words.x, words.y, 1), exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2), exchange(words.y, words.w, 2);
  return words;
}

// Stores 16 bytes from each lane, and so whole sectors. The pitch is a multiple of 8 elements.
template <class Traits, Type kType, int kFragments>
JG_DEVICE void store_16_bit_rows(const Output& output, int parts, int part,
                                 const Subtile<Traits>& subtile, const float* values) {
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
    const int64_t index = (int64_t{subtile.row_of(first)} * parts + part) * output.pitch;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; fragment += 4) {
      const float* v = values + fragment * 4 + first;
      const auto pair = [&](int i) { return ptx::pack<kType>(v[i * 4], v[i * 4 + 1]); };
      const uint4 words = transpose_words({pair(0), pair(1), pair(2), pair(3)});
      const int column = subtile.column + (fragment + lane_index() % 4) * 8;
      if (subtile.has_row(first) && column < subtile.column_end) {
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(output.data) + index + column) = words;
      }
    }
  }
}

template <class Traits, Type kType, int kFragments>
JG_DEVICE void store_elements(const Output& output, int parts, int part,
                              const Subtile<Traits>& subtile, const float* values) {
  // The pitch is even, so a pair may extend past the last column, but not past the end of a plane.
  constexpr bool kPairs = !Traits::kSwapAB && Traits::Planes::kCount == 1;
#pragma unroll
  for (int i = 0; i < kFragments * 4; i += kPairs ? 2 : 1) {
    const int64_t index = (int64_t{subtile.row_of(i)} * parts + part) * output.pitch;
    char* gmem = static_cast<char*>(output.data) + (index + subtile.column_of(i)) * size_of(kType);
    if (!subtile.has_row(i) || !subtile.has_column(i)) continue;
    if constexpr (kType == Type::kF32 && kPairs) {
      *reinterpret_cast<float2*>(gmem) = {values[i], values[i + 1]};
    } else if constexpr (kType == Type::kF32) {
      *reinterpret_cast<float*>(gmem) = values[i];
    } else if constexpr (kPairs) {
      *reinterpret_cast<uint32_t*>(gmem) = ptx::pack<kType>(values[i], values[i + 1]);
    } else {
      *reinterpret_cast<uint16_t*>(gmem) = ptx::pack<kType>(values[i], 0.0f);
    }
  }
}

template <class Traits, Type kType, int kFragments>
JG_DEVICE void store_matrix(const Output& output, int parts, int part,
                            const Subtile<Traits>& subtile, const float* values) {
  constexpr bool kHasWholeRows = !Traits::kSwapAB && Traits::Planes::kCount == 1;
  if constexpr (kHasWholeRows && kType != Type::kF32 && kFragments % 4 == 0) {
    store_16_bit_rows<Traits, kType, kFragments>(output, parts, part, subtile, values);
  } else {
    store_elements<Traits, kType, kFragments>(output, parts, part, subtile, values);
  }
}

// Reduces the row that contains element `first`, 0 or 2. All four lanes of the row get the result.
template <class Traits, int kFragments, class Combine>
JG_DEVICE float reduce_row(const Subtile<Traits>& subtile, const float* values, int first,
                           Combine combine) {
  static_assert(!Traits::kSwapAB, "a row must lie within one warp");
  float total = 0.0f;
#pragma unroll
  for (int j = 0; j < kFragments * 2; ++j) {
    const int i = j / 2 * 4 + first + j % 2;
    if (subtile.reduces_column(i)) total = combine(total, values[i]);
  }
  return reduce_lanes<4>(total, combine);
}

// Stores one float for the subtile's share of the row that contains element `first`.
template <class Traits, int kFragments>
JG_DEVICE void store_for_row(const Output& output, const Subtile<Traits>& subtile, int first,
                             float value) {
  const int64_t index =
      int64_t{subtile.row_of(first)} * output.pitch + subtile.column / (kFragments * 8);
  ptx::store_if(subtile.has_row(first) && WarpCoord<Traits>::lane_b() == 0,
                static_cast<float*>(output.data) + index, value);
}

// Eight lanes, four apart, each have a term of eight sums. Lane 4 l gets the whole of sum l.
JG_DEVICE float reduce_scatter(float (&sums)[8]) {
  static_for<3>([&]<int kRound>() {
    const bool keeps_odd = lane_index() & 4 << kRound;
#pragma unroll
    for (int i = 0; i < 4 >> kRound; ++i) {
      const float even = sums[2 * i], odd = sums[2 * i + 1];
      sums[i] = (keeps_odd ? odd : even) +
                __shfl_xor_sync(kAllLanes, keeps_odd ? even : odd, 4 << kRound);
    }
  });
  return sums[0];
}

// Under kSwapAB a row is spread over warps, so each stores the sums of its own 16 columns.
template <class Traits, int kFragments>
JG_DEVICE void store_swapped_row_sums(const Output& output, const Subtile<Traits>& subtile,
                                      const float* values) {
  static_assert(Traits::Fusion::kReduceColumns == 16);
  const int own = WarpCoord<Traits>::lane_a(), block = subtile.column_of(0) / 16;
#pragma unroll
  for (int first = 0; first < kFragments * 2; first += 8) {
    float sums[8] = {};
#pragma unroll
    for (int j = 0; j < min(8, kFragments * 2 - first); ++j) {
      const int i = (first + j) / 2 * 4 + j % 2;
      sums[j] = (subtile.reduces_column(i) ? values[i] : 0.0f) +
                (subtile.reduces_column(i + 2) ? values[i + 2] : 0.0f);
    }
    const int row = subtile.row_of(0) + (first + own) / 2 * 8 + own % 2;
    ptx::store_if(first + own < kFragments * 2 && row < subtile.row_end && block < output.pitch,
                  static_cast<float*>(output.data) + int64_t{row} * output.pitch + block,
                  reduce_scatter(sums));
  }
}

template <class Traits, int kFragments>
JG_DEVICE void store_row_sums(const Output& output, const Subtile<Traits>& subtile,
                              const float* values) {
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
    const auto add = [](float a, float b) { return a + b; };
    store_for_row<Traits, kFragments>(output, subtile, first,
                                      reduce_row<Traits, kFragments>(subtile, values, first, add));
  }
}

// Four lanes each have 2 bytes of each of four fragments. Afterwards lane l has all of fragment l.
JG_DEVICE uint2 transpose_quad(uint32_t fragments_01, uint32_t fragments_23) {
  const bool upper = lane_index() & 2, odd = lane_index() & 1;
  const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? fragments_01 : fragments_23, 2);
  const uint32_t early = upper ? got : fragments_01, late = upper ? fragments_23 : got;
  const uint32_t first = __byte_perm(early, late, 0x5410),
                 second = __byte_perm(early, late, 0x7632);
  const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
  const uint32_t even_lanes = odd ? other : first, odd_lanes = odd ? second : other;
  return {__byte_perm(even_lanes, odd_lanes, 0x5410), __byte_perm(even_lanes, odd_lanes, 0x7632)};
}

template <class Traits, int kFragments>
JG_DEVICE void store_quantized(const Output& output, const Output& scales,
                               const Subtile<Traits>& subtile, const float* values) {
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
    const auto larger = [](float a, float b) { return ptx::max_or_nan(a, fabsf(b)); };
    const Quantizer quantizer(reduce_row<Traits, kFragments>(subtile, values, first, larger));
    store_for_row<Traits, kFragments>(scales, subtile, first, quantizer.scale());
    const auto pack_two = [&](int fragment) {
      const float* v = values + fragment * 4 + first;
      return quantizer.pack(v[0], v[1]) | quantizer.pack(v[4], v[5]) << 16;
    };
    char* row = static_cast<char*>(output.data) + int64_t{subtile.row_of(first)} * output.pitch;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; fragment += 4) {
      const uint2 bytes = transpose_quad(pack_two(fragment), pack_two(fragment + 2));
      const int column = subtile.column + (fragment + lane_index() % 4) * 8;
      if (subtile.has_row(first) && column < subtile.column_end) {
        *reinterpret_cast<uint2*>(row + column) = bytes;
      }
    }
  }
}

}  // namespace jax_gemm
