// Stores a chunk's values from registers straight to global memory.
#pragma once

#include "epilogue/chunk.cuh"
#include "ptx/memory.cuh"
#include "scaling/quantize.cuh"

namespace jax_gemm {

template <class C, Type kType, int kBlocks>
JG_DEVICE void store_matrix(const Output& output, int parts, int part, const Chunk<C>& chunk,
                            const float* values) {
  // The pitch is even, so a pair may overhang the last column, though not a plane's.
  constexpr bool kPairs = !C::kSwap && C::Planes::kCount == 1;
#pragma unroll
  for (int i = 0; i < kBlocks * 4; i += kPairs ? 2 : 1) {
    const int64_t index = (int64_t{chunk.row_of(i)} * parts + part) * output.pitch;
    char* to = static_cast<char*>(output.data) + (index + chunk.column_of(i)) * size_of(kType);
    if (!chunk.has_row(i) || !chunk.has_column(i)) continue;
    if constexpr (kType == Type::kF32 && kPairs) {
      *reinterpret_cast<float2*>(to) = {values[i], values[i + 1]};
    } else if constexpr (kType == Type::kF32) {
      *reinterpret_cast<float*>(to) = values[i];
    } else if constexpr (kPairs) {
      *reinterpret_cast<uint32_t*>(to) = ptx::pack<kType>(values[i], values[i + 1]);
    } else {
      *reinterpret_cast<uint16_t*>(to) = ptx::pack<kType>(values[i], 0.0f);
    }
  }
}

// Folds the row that holds element `first`, 0 or 2. The four lanes that share the row all get it.
template <class C, int kBlocks, class Combine>
JG_DEVICE float reduce_row(const Chunk<C>& chunk, const float* values, int first, Combine combine) {
  static_assert(!C::kSwap, "a row must lie within one warp");
  float total = 0.0f;
#pragma unroll
  for (int j = 0; j < kBlocks * 2; ++j) {
    const int i = j / 2 * 4 + first + j % 2;
    if (chunk.has_column(i)) total = combine(total, values[i]);
  }
  return reduce_lanes<4>(total, combine);
}

// Stores one float for the chunk's share of the row that holds element `first`.
template <class C, int kBlocks>
JG_DEVICE void store_for_row(const Output& output, const Chunk<C>& chunk, int first, float value) {
  const int64_t index = int64_t{chunk.row_of(first)} * output.pitch + chunk.column / (kBlocks * 8);
  ptx::store_if(chunk.has_row(first) && Unit<C>::lane_b() == 0,
                static_cast<float*>(output.data) + index, value);
}

template <class C, int kBlocks>
JG_DEVICE void store_row_sums(const Output& output, const Chunk<C>& chunk, const float* values) {
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
    const auto add = [](float a, float b) { return a + b; };
    store_for_row<C, kBlocks>(output, chunk, first,
                              reduce_row<C, kBlocks>(chunk, values, first, add));
  }
}

// Four lanes each hold 2 bytes of each of four blocks. Afterwards lane l holds all of block l.
JG_DEVICE uint2 transpose_quad(uint32_t blocks_01, uint32_t blocks_23) {
  const bool upper = lane_index() & 2, odd = lane_index() & 1;
  const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? blocks_01 : blocks_23, 2);
  const uint32_t early = upper ? got : blocks_01, late = upper ? blocks_23 : got;
  const uint32_t first = __byte_perm(early, late, 0x5410),
                 second = __byte_perm(early, late, 0x7632);
  const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
  const uint32_t even_lanes = odd ? other : first, odd_lanes = odd ? second : other;
  return {__byte_perm(even_lanes, odd_lanes, 0x5410), __byte_perm(even_lanes, odd_lanes, 0x7632)};
}

template <class C, int kBlocks>
JG_DEVICE void store_quantized(const Output& output, const Output& scales, const Chunk<C>& chunk,
                               const float* values) {
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
    const auto larger = [](float a, float b) { return ptx::max_or_nan(a, fabsf(b)); };
    const Quantizer quantizer(reduce_row<C, kBlocks>(chunk, values, first, larger));
    store_for_row<C, kBlocks>(scales, chunk, first, quantizer.scale());
    const auto pack_two = [&](int block) {
      const float* v = values + block * 4 + first;
      return quantizer.pack(v[0], v[1]) | quantizer.pack(v[4], v[5]) << 16;
    };
    char* row = static_cast<char*>(output.data) + int64_t{chunk.row_of(first)} * output.pitch;
#pragma unroll
    for (int block = 0; block < kBlocks; block += 4) {
      const uint2 bytes = transpose_quad(pack_two(block), pack_two(block + 2));
      const int column = chunk.column + (block + lane_index() % 4) * 8;
      if (chunk.has_row(first) && column < chunk.column_end) {
        *reinterpret_cast<uint2*>(row + column) = bytes;
      }
    }
  }
}

}  // namespace jax_gemm
