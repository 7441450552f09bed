#include "tensor_map.h"

namespace jax_gemm {

// TMA checks a box against the ends of the tensor alone, but a box must stop at the end of its
// group. So a row is found by two coordinates: element (column, i, end) is in row end - S + i,
// where S = kTmaRowSpan is the size of axis i. The box at (column, S - n, row + n) then covers n
// rows from `row` and falls off axis i, where loads read zeros and stores write nothing.
//
// A fourth axis, always at S, subtracts the S rows: its stride wraps the address around 2^64.
// Moving the base instead would fault, since loads that fall off an axis still touch the base.
ffi::Error encode_tensor_map(TensorMap& map, const MatrixView& matrix, int box_rows,
                             int box_bytes) {
  constexpr int kNotInterleaved = 0, kPromote256 = 3, kFillZero = 0;
  const int swizzle = box_bytes / 64 + 1;              // 1, 2 and 3 span 32, 64 and 128 bytes
  const int unsigned_type = size_of(matrix.type) / 2;  // 0, 1 and 2 are uint8, uint16 and uint32
  const uint64_t row_bytes = matrix.row_bytes;
  constexpr uint64_t kWrap = (uint64_t{1} << 63) / kTmaRowSpan * 2;
  const uint64_t sizes[] = {uint64_t(matrix.columns), kTmaRowSpan, uint64_t(matrix.rows) + 1,
                            kTmaRowSpan + 1};
  const uint64_t strides[] = {row_bytes, row_bytes, kWrap - row_bytes};
  const uint32_t box[] = {uint32_t(box_bytes / size_of(matrix.type)), uint32_t(box_rows), 1, 1};
  const uint32_t steps[] = {1, 1, 1, 1};
  ffi::Error error =
      cuda::check(cuda::driver().encode_tensor_map(
                      &map, unsigned_type, 4, const_cast<void*>(matrix.data), sizes, strides, box,
                      steps, kNotInterleaved, swizzle, kPromote256, kFillZero),
                  "encode a tensor map");
  // The driver judges the buffer's size by the map's extents, which here far exceed it. If it takes
  // a small buffer for a large one, Blackwell's TMA may read outside it. Hopper ignores the bit.
  constexpr uint64_t kLargeBufferBytes = 128 << 10, kLargeBufferBit = 1 << 21;
  if (matrix.rows * row_bytes < kLargeBufferBytes) map.opaque[1] &= ~kLargeBufferBit;
  return error;
}

}  // namespace jax_gemm
