// Small helpers. NVRTC compiles these kernels without a standard library.
#pragma once

#include "abi.h"

#define JG_DEVICE __device__ __forceinline__

namespace jax_gemm {

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xffffffff;

constexpr int ceil_div(int a, int b) { return (uint32_t(a) + b - 1) / uint32_t(b); }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
// These hide CUDA's min and max, which are not constexpr. For floats, use fminf and fmaxf.
float min(float, float) = delete;
float max(float, float) = delete;
constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a > b ? a : b; }
constexpr int clamp(int a, int low, int high) { return min(max(a, low), high); }
constexpr int gcd(int a, int b) { return b == 0 ? a : gcd(b, a % b); }

template <bool kCondition, class IfTrue, class IfFalse>
struct Choice {
  using Chosen = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Chosen = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Conditional = typename Choice<kCondition, IfTrue, IfFalse>::Chosen;

// Calls body.operator()<i>() for each i below kCount.
template <int kCount, class Body>
JG_DEVICE void static_for(Body&& body) {
  if constexpr (kCount > 0) {
    static_for<kCount - 1>(body);
    body.template operator()<kCount - 1>();
  }
}

// Calls body.operator()<value>(), with value clamped to [kLow, kHigh].
template <int kLow, int kHigh, class Body>
JG_DEVICE void static_switch(int value, Body&& body) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh) {
    body.template operator()<kLow>();
  } else if (value <= kMiddle) {
    static_switch<kLow, kMiddle>(value, body);
  } else {
    static_switch<kMiddle + 1, kHigh>(value, body);
  }
}

JG_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
JG_DEVICE int from_lane(int value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
JG_DEVICE int uniform(int value) { return from_lane(value, 0); }
JG_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Each lane gets combine() of the values up to and including its own.
template <class Combine>
JG_DEVICE int warp_scan(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = combine(earlier, value);
  }
  return value;
}

// Each run of kLanes lanes gets combine() of its values.
template <int kLanes, class Combine>
JG_DEVICE float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

JG_DEVICE uint32_t smem_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The CTA's dynamic shared memory (smem), aligned to the swizzle's 8-row pattern.
template <class SharedStorage>
JG_DEVICE SharedStorage& dynamic_smem() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<SharedStorage*>(bytes);
}

// The offset of a row's 16-byte chunk under the swizzle mode for rows of 32, 64 or 128 bytes, which
// avoids bank conflicts.
template <int kRowBytes = kSwizzleBytes>
JG_DEVICE uint32_t swizzled(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (row & 7) / (kSwizzleBytes / kRowBytes)) * 16;
}

}  // namespace jax_gemm
