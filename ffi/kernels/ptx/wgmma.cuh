// wgmma, a warpgroup's asynchronous MMA on b in smem, and a in smem or in registers:
//
// d[64, kWidth] = a[64, 32 bytes] * b[kWidth, 32 bytes] (+ d, if `accumulate`).
#pragma once

#include "common.cuh"

namespace jax_gemm::ptx {

// Orders earlier register accesses before the wgmmas that follow.
JG_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JG_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
JG_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma writes its registers asynchronously. This stops it from
// moving accesses to them across a wait.
template <int kCount>
JG_DEVICE void pin_registers(float* registers) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

JG_DEVICE void pin_registers(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
}

JG_DEVICE void pin_registers(uint32_t& a, uint32_t& b) { asm volatile("" : "+r"(a), "+r"(b)); }

template <int kWidth>
struct Wgmma;

// Inline assembly must spell out every register, so each width is a statement of its own.
// clang-format off
#define JG_FIRST_NAME(i) "%" #i
#define JG_NEXT_NAME(i) ", %" #i
#define JG_FIRST_REGISTER(i) "+f"(d[i])
#define JG_NEXT_REGISTER(i) , "+f"(d[i])

#define JG_UP_TO_8(F, G) F(0) G(1) G(2) G(3)
#define JG_UP_TO_16(F, G) JG_UP_TO_8(F, G) G(4) G(5) G(6) G(7)
#define JG_UP_TO_24(F, G) JG_UP_TO_16(F, G) G(8) G(9) G(10) G(11)
#define JG_UP_TO_32(F, G) JG_UP_TO_24(F, G) G(12) G(13) G(14) G(15)
#define JG_UP_TO_40(F, G) JG_UP_TO_32(F, G) G(16) G(17) G(18) G(19)
#define JG_UP_TO_48(F, G) JG_UP_TO_40(F, G) G(20) G(21) G(22) G(23)
#define JG_UP_TO_56(F, G) JG_UP_TO_48(F, G) G(24) G(25) G(26) G(27)
#define JG_UP_TO_64(F, G) JG_UP_TO_56(F, G) G(28) G(29) G(30) G(31)
#define JG_UP_TO_72(F, G) JG_UP_TO_64(F, G) G(32) G(33) G(34) G(35)
#define JG_UP_TO_80(F, G) JG_UP_TO_72(F, G) G(36) G(37) G(38) G(39)
#define JG_UP_TO_88(F, G) JG_UP_TO_80(F, G) G(40) G(41) G(42) G(43)
#define JG_UP_TO_96(F, G) JG_UP_TO_88(F, G) G(44) G(45) G(46) G(47)
#define JG_UP_TO_104(F, G) JG_UP_TO_96(F, G) G(48) G(49) G(50) G(51)
#define JG_UP_TO_112(F, G) JG_UP_TO_104(F, G) G(52) G(53) G(54) G(55)
#define JG_UP_TO_120(F, G) JG_UP_TO_112(F, G) G(56) G(57) G(58) G(59)
#define JG_UP_TO_128(F, G) JG_UP_TO_120(F, G) G(60) G(61) G(62) G(63)
#define JG_UP_TO_136(F, G) JG_UP_TO_128(F, G) G(64) G(65) G(66) G(67)
#define JG_UP_TO_144(F, G) JG_UP_TO_136(F, G) G(68) G(69) G(70) G(71)
#define JG_UP_TO_152(F, G) JG_UP_TO_144(F, G) G(72) G(73) G(74) G(75)
#define JG_UP_TO_160(F, G) JG_UP_TO_152(F, G) G(76) G(77) G(78) G(79)
#define JG_UP_TO_168(F, G) JG_UP_TO_160(F, G) G(80) G(81) G(82) G(83)
#define JG_UP_TO_176(F, G) JG_UP_TO_168(F, G) G(84) G(85) G(86) G(87)
#define JG_UP_TO_184(F, G) JG_UP_TO_176(F, G) G(88) G(89) G(90) G(91)
#define JG_UP_TO_192(F, G) JG_UP_TO_184(F, G) G(92) G(93) G(94) G(95)
#define JG_UP_TO_200(F, G) JG_UP_TO_192(F, G) G(96) G(97) G(98) G(99)
#define JG_UP_TO_208(F, G) JG_UP_TO_200(F, G) G(100) G(101) G(102) G(103)
#define JG_UP_TO_216(F, G) JG_UP_TO_208(F, G) G(104) G(105) G(106) G(107)
#define JG_UP_TO_224(F, G) JG_UP_TO_216(F, G) G(108) G(109) G(110) G(111)
#define JG_UP_TO_232(F, G) JG_UP_TO_224(F, G) G(112) G(113) G(114) G(115)
#define JG_UP_TO_240(F, G) JG_UP_TO_232(F, G) G(116) G(117) G(118) G(119)
#define JG_UP_TO_248(F, G) JG_UP_TO_240(F, G) G(120) G(121) G(122) G(123)
#define JG_UP_TO_256(F, G) JG_UP_TO_248(F, G) G(124) G(125) G(126) G(127)

#define JG_STATEMENT(width, k_and_types, a_at, b_at, accumulate_at, transposes)                  \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #accumulate_at ", 0;"                           \
               "wgmma.mma_async.sync.aligned.m64n" #width k_and_types                            \
               " {" JG_UP_TO_##width(JG_FIRST_NAME, JG_NEXT_NAME) "},"                           \
               " %" #a_at ", %" #b_at ", p, 1, 1" transposes ";}"                                \
               : JG_UP_TO_##width(JG_FIRST_REGISTER, JG_NEXT_REGISTER)                           \
               : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(!kAKMajor)), "n"(int(!kBKMajor)))

// With a in registers, b is K-major.
#define JG_FROM_REGISTERS(width, k_and_types, a0_at, a1_at, a2_at, a3_at, b_at, options)         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width k_and_types                            \
               " {" JG_UP_TO_##width(JG_FIRST_NAME, JG_NEXT_NAME) "},"                           \
               " {%" #a0_at ", %" #a1_at ", %" #a2_at ", %" #a3_at "}, %" #b_at options ";"      \
               : JG_UP_TO_##width(JG_FIRST_REGISTER, JG_NEXT_REGISTER)                           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

#define JG_WGMMA(width, a_at, b_at, c_at, ta_at, tb_at)                                          \
  template <>                                                                                    \
  struct Wgmma<width> {                                                                          \
    template <Type kElement, bool kAKMajor, bool kBKMajor>                                       \
    static JG_DEVICE void issue(float* d, uint64_t a, uint64_t b, bool accumulate) {             \
      if constexpr (kElement == Type::kBF16)                                                     \
        JG_STATEMENT(width, "k16.f32.bf16.bf16", a_at, b_at, c_at, ", %" #ta_at ", %" #tb_at);   \
      if constexpr (kElement == Type::kF16)                                                      \
        JG_STATEMENT(width, "k16.f32.f16.f16", a_at, b_at, c_at, ", %" #ta_at ", %" #tb_at);     \
      if constexpr (kElement == Type::kE4M3)                                                     \
        JG_STATEMENT(width, "k32.f32.e4m3.e4m3", a_at, b_at, c_at, "");                          \
    }                                                                                            \
    template <Type kElement, bool kAccumulates = true>                                           \
    static JG_DEVICE void issue(float* d, uint4 a, uint64_t b) {                                 \
      static_assert(kAccumulates || kElement == Type::kE4M3);                                    \
      if constexpr (kElement == Type::kBF16)                                                     \
        JG_FROM_REGISTERS(width, "k16.f32.bf16.bf16", a_at, b_at, c_at, ta_at, tb_at,            \
                          ", 1, 1, 1, 0");                                                       \
      if constexpr (kElement == Type::kF16)                                                      \
        JG_FROM_REGISTERS(width, "k16.f32.f16.f16", a_at, b_at, c_at, ta_at, tb_at,              \
                          ", 1, 1, 1, 0");                                                       \
      if constexpr (kElement == Type::kE4M3 && kAccumulates)                                     \
        JG_FROM_REGISTERS(width, "k32.f32.e4m3.e4m3", a_at, b_at, c_at, ta_at, tb_at,            \
                          ", 1, 1, 1");                                                          \
      if constexpr (kElement == Type::kE4M3 && !kAccumulates)                                    \
        JG_FROM_REGISTERS(width, "k32.f32.e4m3.e4m3", a_at, b_at, c_at, ta_at, tb_at,            \
                          ", 0, 1, 1");                                                          \
    }                                                                                            \
  };

// The width, then the numbers of the five operands that follow its width / 2 registers.
JG_WGMMA(8, 4, 5, 6, 7, 8)
JG_WGMMA(16, 8, 9, 10, 11, 12)
JG_WGMMA(24, 12, 13, 14, 15, 16)
JG_WGMMA(32, 16, 17, 18, 19, 20)
JG_WGMMA(40, 20, 21, 22, 23, 24)
JG_WGMMA(48, 24, 25, 26, 27, 28)
JG_WGMMA(56, 28, 29, 30, 31, 32)
JG_WGMMA(64, 32, 33, 34, 35, 36)
JG_WGMMA(72, 36, 37, 38, 39, 40)
JG_WGMMA(80, 40, 41, 42, 43, 44)
JG_WGMMA(88, 44, 45, 46, 47, 48)
JG_WGMMA(96, 48, 49, 50, 51, 52)
JG_WGMMA(104, 52, 53, 54, 55, 56)
JG_WGMMA(112, 56, 57, 58, 59, 60)
JG_WGMMA(120, 60, 61, 62, 63, 64)
JG_WGMMA(128, 64, 65, 66, 67, 68)
JG_WGMMA(136, 68, 69, 70, 71, 72)
JG_WGMMA(144, 72, 73, 74, 75, 76)
JG_WGMMA(152, 76, 77, 78, 79, 80)
JG_WGMMA(160, 80, 81, 82, 83, 84)
JG_WGMMA(168, 84, 85, 86, 87, 88)
JG_WGMMA(176, 88, 89, 90, 91, 92)
JG_WGMMA(184, 92, 93, 94, 95, 96)
JG_WGMMA(192, 96, 97, 98, 99, 100)
JG_WGMMA(200, 100, 101, 102, 103, 104)
JG_WGMMA(208, 104, 105, 106, 107, 108)
JG_WGMMA(216, 108, 109, 110, 111, 112)
JG_WGMMA(224, 112, 113, 114, 115, 116)
JG_WGMMA(232, 116, 117, 118, 119, 120)
JG_WGMMA(240, 120, 121, 122, 123, 124)
JG_WGMMA(248, 124, 125, 126, 127, 128)
JG_WGMMA(256, 128, 129, 130, 131, 132)
// clang-format on

}  // namespace jax_gemm::ptx
