// Arithmetic on a pair: two 16-bit floats in one register.
#pragma once

#include "common.cuh"

namespace jax_gemm::ptx {

constexpr uint32_t in_both_halves(uint32_t bits) { return bits * 0x10001; }

template <Type kType>
JG_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  if constexpr (kType == Type::kBF16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    static_assert(kType == Type::kF16);
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// sm_80 has no other arithmetic on bfloat16 than fma.
template <Type kType>
JG_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<kType>(a, b, in_both_halves(0x8000));
}

template <Type kType>
JG_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<kType>(a, in_both_halves(kType == Type::kBF16 ? 0x3f80 : 0x3c00), b);
}

JG_DEVICE uint32_t max_bf16_pairs(uint32_t a, uint32_t b) {
  uint32_t larger;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// One half of a pair, twice. ptxas folds this into the instruction that reads it.
JG_DEVICE uint32_t broadcast_half(uint32_t pair, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// The bits of `a` where `mask` is set, and else those of `b`. From C++ this takes two instructions.
JG_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(d) : "r"(mask), "r"(a), "r"(b));
  return d;
}

}  // namespace jax_gemm::ptx
