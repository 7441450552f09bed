// A decoder for each kind of code. Each gives a pair of 16-bit floats of type kType, which are
// exactly 2^-kMissingPower times the codes' values.
//
// A 4-bit decoder takes two words of a packed weight, and decodes nibble `nibble` of both. At the
// memory's full rate an SM has under five instructions for each such code, so these only move bits
// and multiply.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/pairs.cuh"

namespace jax_gemm {

// kElement is x's type.
template <Code kCode, Type kElement>
struct Decoder;

// The code becomes the low mantissa bits of the power of two whose last place is 1. Subtracting the
// zero point in the same form removes that power.
template <Type kElement>
struct Decoder<Code::kUint4, kElement> {
  static constexpr Type kType = kElement;
  static constexpr bool kTakesZeros = true;
  static constexpr int kMissingPower = 0;
  static constexpr uint32_t kPower = ptx::in_both_halves(kType == Type::kBF16 ? 0x4300 : 0x6400);

  static JG_DEVICE uint32_t pair(uint32_t words, int nibble) {
    return ptx::select_bits(ptx::in_both_halves(0xf), words >> 4 * nibble, kPower);
  }

  // What to add to a pair, given an integer zero point in each half.
  static JG_DEVICE uint32_t offset(uint32_t zeros) {
    return zeros + (kPower | ptx::in_both_halves(0x8000));
  }
};

// The code's bits become a bfloat16's sign, two lowest exponent bits and highest mantissa bit. That
// number is 2^126 times too small, also where it is subnormal.
template <Type kElement>
struct Decoder<Code::kE2M1, kElement> {
  static constexpr Type kType = Type::kBF16;
  static constexpr bool kTakesZeros = false;
  static constexpr int kMissingPower = 126;

  static JG_DEVICE uint32_t pair(uint32_t words, int nibble) {
    // One selection parts the signs of a byte's two codes from their magnitudes.
    const uint32_t signs = nibble < 2 ? words << 8 : words;
    const uint32_t magnitudes = nibble < 2 ? words << 2 : words >> 6;
    const uint32_t both = ptx::select_bits(ptx::in_both_halves(0x8800), signs, magnitudes);
    return (nibble % 2 ? both : both << 4) & ptx::in_both_halves(0x81c0);
  }
};

template <Type kElement>
struct Decoder<Code::kE4M3, kElement> {
  static constexpr Type kType = Type::kF16;
  static constexpr bool kTakesZeros = false;
  static constexpr int kMissingPower = 0;

  static JG_DEVICE uint32_t pair(uint16_t bytes) { return ptx::widen_e4m3(bytes); }
};

}  // namespace jax_gemm
