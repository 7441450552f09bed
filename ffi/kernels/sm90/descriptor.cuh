// The matrix descriptors by which wgmma finds its operands in smem.
#pragma once

#include "common.cuh"

namespace jax_gemm {

// Of the rows from `origin` on, and 32 bytes of K. Addresses and strides are in multiples of 16
// bytes. Dividing each term by itself leaves the compiler one addition for each descriptor.
template <class Traits, class Operand>
JG_DEVICE uint64_t descriptor(uint32_t tiles_smem, int stage, int origin, int step) {
  constexpr uint32_t kPanelStride = Operand::kKMajor ? 1 : Operand::kPanelBytes / 16;
  constexpr uint64_t kEightRowStride = 8 * kSwizzleBytes / 16;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t start = (tiles_smem & 0x3ffff) / 16 + stage * (Traits::kStageBytes / 16) +
                         Operand::matrix_offset(origin, 0) / 16 +
                         (Operand::kStageOffset + Operand::matrix_offset(0, step * 2)) / 16;
  return (start + (kPanelStride << 16)) | kEightRowStride << 32 | kSwizzle128 << 62;
}

}  // namespace jax_gemm
