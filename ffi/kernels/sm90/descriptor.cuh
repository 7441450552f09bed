// The matrix descriptors by which wgmma finds its operands in smem.
#pragma once

#include "ptx/wgmma.cuh"

namespace jax_gemm {

// The stride from one 8 rows to the next, and the 128-byte swizzle.
constexpr uint64_t kDescriptorHighWord = uint64_t{8 * kSwizzleBytes / 16} << 32 | uint64_t{1} << 62;

// Of the rows from `origin` on, and 32 bytes of K. Addresses and strides are in multiples of 16
// bytes. Dividing each term by itself leaves the compiler one addition for each descriptor.
template <class Traits, class Operand>
JG_DEVICE uint64_t descriptor(uint32_t tiles_smem, int stage, int origin, int step) {
  constexpr uint32_t kPanelStride = Operand::kKMajor ? 1 : Operand::kPanelBytes / 16;
  const uint32_t start = (tiles_smem & 0x3ffff) / 16 + stage * (Traits::kStageBytes / 16) +
                         Operand::matrix_offset(origin, 0) / 16 +
                         (Operand::kStageOffset + Operand::matrix_offset(0, step * 2)) / 16;
  return (start + (kPanelStride << 16)) | kDescriptorHighWord;
}

// A stage's descriptors, computed where this is made rather than just before a wgmma needs them.
template <class Traits>
class PreparedDescriptors {
  using A = typename Traits::A;
  using B = typename Traits::B;

 public:
  PreparedDescriptors() = default;
  JG_DEVICE PreparedDescriptors(uint32_t tiles_smem, int stage, int origin_a)
      : a_(descriptor<Traits, A>(tiles_smem, stage, origin_a, 0)),
        b_(descriptor<Traits, B>(tiles_smem, stage, 0, 0)) {
    ptx::pin_registers(a_, b_);
  }

  // A's rows count from `origin_a`.
  JG_DEVICE uint64_t a(int row, int step) const { return advanced<A>(a_, row, step); }
  JG_DEVICE uint64_t b(int row, int step) const { return advanced<B>(b_, row, step); }

 private:
  template <class Operand>
  static JG_DEVICE uint64_t advanced(uint32_t low_word, int row, int step) {
    const uint32_t bytes = Operand::matrix_offset(row, 0) + Operand::matrix_offset(0, step * 2);
    return (low_word + bytes / 16) | kDescriptorHighWord;
  }

  uint32_t a_, b_;  // the low words
};

}  // namespace jax_gemm
