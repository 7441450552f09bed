// Reads an operand of an MMA out of a CTA's shared memory or tensor memory.
#pragma once

#include "model/state.cuh"
#include "ptx/convert.cuh"

namespace model {

JG_DEVICE float widen(uint16_t bits, int format) {
  return format == 1 ? __uint_as_float(uint32_t{bits} << 16) : ptx::widen_f16(bits);
}

// A whole warp calls this.
MODEL_FUNCTION void decode_from_tmem(float (*to)[32], int column, int format) {
  for (int row = lane_index(); row < kLanes; row += kWarpSize) {
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      const Cell cell = operand_cell(row, k);
      const float pair = __ldcg(&cta().cells[column + cell.column][cell.lane]);
      to[row][k] = widen(__float_as_uint(pair) >> k % 2 * 16, format);
    }
  }
}

struct Operand {
  Matrix matrix;
  int format, rows, rank;

  JG_DEVICE int mma_k() const { return matrix.element_bytes == 2 ? 16 : 32; }

  JG_DEVICE float at(int row, int k) const {
    const char* place = smem_at(rank, matrix.address(row, k));
    if (matrix.element_bytes == 1) {
      return ptx::widen_f16(ptx::widen_e4m3(*reinterpret_cast<const volatile uint8_t*>(place)));
    }
    return widen(*reinterpret_cast<const volatile uint16_t*>(place), format);
  }

  // A whole warp calls this.
  MODEL_FUNCTION void decode(float (*to)[32]) const {
    for (int row = lane_index(); row < rows; row += kWarpSize) {
#pragma unroll 4
      for (int k = 0; k < mma_k(); ++k) to[row][k] = at(row, k);
    }
  }

  // Of every `step`-th piece of 16 bytes. The sums of several threads add up to the whole's.
  MODEL_FUNCTION uint32_t checksum(int first, int step) const {
    const Operand self = *this;
    const int piece = mma_k() / 2, shift = matrix.k_major ? 1 : __ffs(mma_k()) - 1;
    uint32_t sum = 0;
#pragma unroll 4
    for (int i = first; i < 2 * self.rows; i += step) {
      const int outer = i >> shift, inner = i - (outer << shift);
      const uint32_t address = self.matrix.k_major ? self.matrix.address(outer, inner * piece)
                                                   : self.matrix.address(outer * piece, inner);
      const uint4 v = *reinterpret_cast<const uint4*>(smem_at(self.rank, address));
      sum += (v.x + 3 * v.y + 5 * v.z + 7 * v.w) * (2 * i + 1);
    }
    return sum;
  }
};

}  // namespace model
