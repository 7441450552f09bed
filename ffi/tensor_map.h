#pragma once

#include "driver.h"
#include "kernels/abi.h"

namespace jax_gemm {

struct MatrixView {
  const void* data;
  Type type;
  int64_t rows, columns, row_bytes;
};

// Encodes a TMA tensor map for swizzled boxes of `box_rows` rows of 32, 64 or 128 bytes. A kernel
// can cut such a box short at any row.
ffi::Error encode_tensor_map(TensorMap& map, const MatrixView& matrix, int box_rows,
                             int box_bytes = kSwizzleBytes);

}  // namespace jax_gemm
