// Turns a pair of decoded codes into a pair of weights in x's type.
#pragma once

#include "decoding/codes.cuh"
#include "decoding/stage_scales.cuh"
#include "element.cuh"

namespace jax_gemm {

// A zero point and a scale for each half of a pair.
//
// A decoder's missing power of two takes a multiplication of its own, unless it is folded into the
// scale. E8M0 scales have room for it if they are at most 1, which `kFoldsPower` promises. E4M3
// scales have room for all but kPowerLeft, which joins the multiplier after the sum.
template <class Traits, bool kFoldsPower>
class PairScales {
  using Stage = WeightStageScales<Traits>;
  static constexpr Type kElement = Traits::kElement, kScale = Traits::kWFormat.scale;
  using Codes = Decoder<Traits::kWFormat.code, kElement>;

  // How to multiply, from the cheapest way. Rounding a scale to x's type would add an error that a
  // whole block shares, so a bfloat16 scale gets its remainder as a second term. Only a gradient,
  // whose bound is wider, has a multiplier here, and it leaves no time for that term.
  enum class Method { kOneTerm, kTwoTerms, kFloat32 };
  static constexpr bool kIsBf16 = kElement == Type::kBF16;
  static constexpr bool kScaleIsExact =
      kScale == kElement || kScale == Type::kE4M3 || (kScale == Type::kU8 && kIsBf16);
  static constexpr Method kMethod = Codes::kType != kElement ? Method::kFloat32
                                    : kScaleIsExact          ? Method::kOneTerm
                                    : kIsBf16                ? Method::kTwoTerms
                                                             : Method::kFloat32;

  static constexpr bool kCanFold = Codes::kMissingPower > 0 && kMethod == Method::kOneTerm;
  static constexpr bool kFoldsMost = kCanFold && kScale == Type::kE4M3 && !Stage::kHasMultiplier;

  static JG_DEVICE uint32_t times_power(uint32_t pair, int exponent) {
    return ptx::multiply_pairs<Type::kBF16>(pair, ptx::in_both_halves((127 + exponent) << 7));
  }

 public:
  static constexpr float kPowerLeft = kFoldsMost ? 256 : 1;

  // Checking a stage's scales pays only where decoding sets the pace, with few rows.
  static constexpr bool kMayFoldPower = kCanFold && kScale == Type::kU8 && Traits::kTileM <= 64;

  PairScales() = default;

  JG_DEVICE PairScales(const Stage& stage, ScaleIndex low, ScaleIndex high) {
    if constexpr (Codes::kTakesZeros)
      offset_ = Codes::offset(stage.zero(low) + (stage.zero(high) << 16));
    const uint32_t bits[2] = {stage.scale_bits(low), stage.scale_bits(high)};
    widen(bits);
    if constexpr (Stage::kHasMultiplier) {
      wide_[0] *= stage.multiplier(low), wide_[1] *= stage.multiplier(high);
    }
    if constexpr (kMethod == Method::kOneTerm && kScale == kElement) {
      rounded_ = bits[0] + (bits[1] << 16);
    } else if constexpr (kFoldsPower) {
      rounded_ = (bits[0] << 7) + (bits[1] << 23) + ptx::in_both_halves(Codes::kMissingPower << 7);
    } else if constexpr (kMethod == Method::kOneTerm && kScale == Type::kU8) {
      // As in `widen`, for both at once.
      rounded_ = ptx::max_bf16_pairs((bits[0] << 7) + (bits[1] << 23), ptx::in_both_halves(0x40));
      rounded_ = ptx::fma_pairs<kElement>(rounded_, 0, rounded_);
    } else {
      rounded_ = ptx::pack<kElement>(wide_[0], wide_[1]);
      remainder_ = ptx::pack<kElement>(wide_[0] - decode<kElement>(rounded_),
                                       wide_[1] - decode<kElement>(rounded_ >> 16));
    }
    if constexpr (kFoldsMost) rounded_ = times_power(rounded_, Codes::kMissingPower - 8);
  }

  // Those of one half, for both.
  JG_DEVICE PairScales broadcast(int half) const {
    PairScales both;
    both.offset_ = ptx::broadcast_half(offset_, half);
    both.rounded_ = ptx::broadcast_half(rounded_, half);
    both.remainder_ = ptx::broadcast_half(remainder_, half);
    both.wide_[0] = both.wide_[1] = wide_[half];
    return both;
  }

  JG_DEVICE uint32_t apply(uint32_t pair) const {
    if constexpr (Codes::kMissingPower > 0 && !kFoldsPower && !kFoldsMost) {
      pair = times_power(pair, Codes::kMissingPower);
    }
    if constexpr (Codes::kTakesZeros) pair = ptx::add_pairs<Codes::kType>(pair, offset_);
    if constexpr (kMethod == Method::kOneTerm) {
      return ptx::multiply_pairs<kElement>(pair, rounded_);
    } else if constexpr (kMethod == Method::kTwoTerms) {
      return ptx::fma_pairs<kElement>(pair, rounded_,
                                      ptx::multiply_pairs<kElement>(pair, remainder_));
    } else {
      return ptx::pack<kElement>(decode<Codes::kType>(pair) * wide_[0],
                                 decode<Codes::kType>(pair >> 16) * wide_[1]);
    }
  }

 private:
  JG_DEVICE void widen(const uint32_t (&bits)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kScale == Type::kU8) {
        // E8M0 is a float32's exponent, but 0 is a subnormal, and 255 is NaN rather than infinity.
        const float power = __uint_as_float(max(int(bits[i] << 23), 1 << 22));
        wide_[i] = fmaf(power, 0.0f, power);
      } else if constexpr (kScale == Type::kE4M3) {
        wide_[i] = decode<Type::kF16>(ptx::widen_e4m3(bits[0] + (bits[1] << 8)) >> 16 * i);
      } else {
        wide_[i] = decode<kScale>(bits[i]);
      }
    }
  }

  // The compiler drops those that kMethod does not read.
  uint32_t offset_ = 0, rounded_ = 0, remainder_ = 0;
  float wide_[2] = {};
};

}  // namespace jax_gemm
