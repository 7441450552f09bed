// The arithmetic of `jg.quantize`, for its kernel and for the epilogues that quantise.
#pragma once

#include "ptx/convert.cuh"

namespace jax_gemm {

// A loss that is a mean over millions of tokens has cotangents far below the usual floor.
constexpr float kSmallestAmax = 1e-4f, kSmallestGradientAmax = 1e-30f;

// The largest magnitude in each run of kLanes lanes.
template <int kLanes, int kCount>
JG_DEVICE float amax_of(const float (&values)[kCount]) {
  float amax = 0.0f;
#pragma unroll
  for (float value : values) amax = ptx::max_or_nan(amax, fabsf(value));
  return reduce_lanes<kLanes>(amax, ptx::max_or_nan);
}

class Quantizer {
 public:
  // `amax` is the scale block's largest magnitude. NaN or infinity makes the whole block NaN.
  JG_DEVICE explicit Quantizer(float amax, float smallest_amax = kSmallestAmax) {
    const float nan_unless_finite = amax * 0.0f;
    scale_ = divide(fmaxf(amax, smallest_amax), 448.0f, 1.0f / 448.0f) + nan_unless_finite;
    inverse_ = __fdividef(1.0f, scale_);
    inverse_ = fmaf(fmaf(-scale_, inverse_, 1.0f), inverse_, inverse_);
  }

  JG_DEVICE float scale() const { return scale_; }

  JG_DEVICE uint32_t pack(float low, float high) const {
    return ptx::pack<Type::kE4M3>(divide(low, scale_, inverse_), divide(high, scale_, inverse_));
  }

  JG_DEVICE uint4 pack_16(const float (&v)[16]) const {
    const auto four = [&](int i) { return pack(v[i], v[i + 1]) | pack(v[i + 2], v[i + 3]) << 16; };
    return {four(0), four(4), four(8), four(12)};
  }

 private:
  // One correction gives the rounded quotient, at a third of the cost of `/` and with no branch.
  static JG_DEVICE float divide(float a, float b, float inverse) {
    const float estimate = a * inverse;
    return fmaf(-fmaf(estimate, b, -a), inverse, estimate);
  }

  float scale_, inverse_;
};

}  // namespace jax_gemm
