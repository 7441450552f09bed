// The bit fields that tell tcgen05.mma what to multiply. ptxas checks none of them.
#pragma once

#include "abi.h"

namespace jax_gemm::ptx {

// d[m, n] in float32, from a[m, 32 bytes] and b[n, 32 bytes]. A pair's m and n count both CTAs.
constexpr unsigned instruction_descriptor(Type element, bool a_k_major, bool b_k_major, int m,
                                          int n) {
  constexpr unsigned kFloat32 = 1;
  // F16 and E4M3 are each format 0 of their kind.
  const unsigned format = element == Type::kBF16;
  return kFloat32 << 4 | format << 7 | format << 10 | !a_k_major << 15 | !b_k_major << 16 |
         n / 8 << 17 | m / 16 << 24;
}

// A matrix under the 128-byte swizzle, at `offset` in a Tile that starts at `address`. A pair reads
// the same address in both CTAs.
template <class Tile>
constexpr unsigned long long matrix_descriptor(unsigned address, unsigned offset) {
  // Addresses and strides are in multiples of 16 bytes.
  constexpr unsigned kPanelStride = Tile::kKMajor ? 1 : Tile::kPanelBytes / 16;
  constexpr unsigned long long kEightRowStride = 8 * kSwizzleBytes / 16;
  constexpr unsigned long long kVersion = 1, kSwizzle128 = 2;
  const unsigned start = (address & 0x3ffff) / 16 + offset / 16;
  return (start + (kPanelStride << 16)) | kEightRowStride << 32 | kVersion << 46 |
         kSwizzle128 << 61;
}

// Tensor memory has 128 lanes of 512 columns, each cell 32 bits.
constexpr int kTmemLanes = 128, kTmemColumns = 512;

constexpr unsigned tmem_address(int lane, int column) { return lane << 16 | column; }

}  // namespace jax_gemm::ptx
