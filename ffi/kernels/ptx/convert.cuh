// Conversions between float and the narrow types, which travel as bits.
#pragma once

#include "ptx/pairs.cuh"

namespace jax_gemm::ptx {

// Rounds two floats to nearest even; `low` takes the low bits. FP8 saturates.
template <Type kType>
JG_DEVICE uint32_t pack(float low, float high) {
  if constexpr (kType == Type::kE4M3) {
    uint16_t bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
  } else if constexpr (kType == Type::kBF16) {
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  } else {
    static_assert(kType == Type::kF16);
    uint32_t bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
}

JG_DEVICE float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two FP8 values as two float16s, exactly.
JG_DEVICE uint32_t widen_e4m3(uint16_t bits) {
#if __CUDA_ARCH__ >= 890
  uint32_t wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(bits));
  return wide;
#else
  // In a float16's places, the bits are worth 2^8 times too little. NaN's magnitude is all ones, so
  // only it carries into the exponent's top bit.
  const uint32_t high_bytes = __byte_perm(bits, 0, 0x1404);
  const uint32_t magnitudes = high_bytes >> 1 & in_both_halves(0x3f80);
  const uint32_t nans = magnitudes + in_both_halves(0x80) & in_both_halves(0x4000);
  return multiply_pairs<Type::kF16>(high_bytes & in_both_halves(0x8000) | magnitudes | nans,
                                    in_both_halves((15 + 8) << 10));
#endif
}

// Unlike fmaxf, NaN wins.
JG_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

}  // namespace jax_gemm::ptx
