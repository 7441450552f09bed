// An epilogue subtile is the part of a warp's or warpgroup's accumulator that the epilogue handles
// at once: one fragment along A by several along B. A thread's elements are numbered i, 4 for each
// fragment.
#pragma once

#include "kernel_traits.cuh"

namespace jax_gemm {

template <class Traits>
struct Subtile {
  // A row sum or an output scale covers exactly one subtile.
  static constexpr int kMaxFragments = max(Traits::Fusion::kReduceColumns, kSubtileSize) / 8;
  static constexpr int kAlongB = ceil_div(Traits::kPartFragmentsB, kMaxFragments);
  static constexpr int kCount = Traits::kPartFragmentsA * kAlongB;
  static constexpr int fragment_a(int index) { return index / kAlongB; }
  static constexpr int first_fragment_b(int index) { return index % kAlongB * kMaxFragments; }

  int row, column;  // of its first element; rows count through all the result's matrices
  int row_end, column_begin, column_end;

  static JG_DEVICE Subtile of(const Params& p, const Work& work, WarpCoord<Traits> coord,
                              int index) {
    const int a = coord.position_a(fragment_a(index)),
              b = coord.position_b(first_fragment_b(index));
    const int first_row = work.out_matrix * p.m;
    // The fused function may turn the zeros that pad w into NaN, which a reduction would spread.
    const int column_end =
        Traits::Fusion::kReduceColumns > 0 ? min(work.n.end, p.unpadded_n) : work.n.end;
    return {.row = first_row + work.m.begin + (Traits::kSwapAB ? b : a),
            .column = work.n.begin + (Traits::kSwapAB ? a : b),
            .row_end = first_row + work.m.end,
            .column_begin = work.first_column,
            .column_end = column_end};
  }

  // The smem offset that this lane gives to ldmatrix or stmatrix, to move `fragment` and the next
  // as 16-bit elements. The four 8 x 8 matrices are the upper and lower halves of the two
  // fragments.
  static JG_DEVICE uint32_t smem_offset(int fragment) {
    const int a = WarpCoord<Traits>::warp_a() + lane_index() / 8 % 2 * 8,
              b = (fragment + lane_index() / 16) * 8;
    const int row = lane_index() % 8;
    return Traits::kSwapAB ? swizzled(b + row, a / 8) : swizzled(a + row, b / 8);
  }

  // Under kStoresColumnPairs, the smem offset of this lane's pair i, of which a fragment has two.
  static JG_DEVICE uint32_t column_pair_offset(int i) {
    const uint32_t column = WarpCoord<Traits>::warp_a() + 2 * WarpCoord<Traits>::lane_a();
    return i / 2 * 8 * kSwizzleBytes + swizzled(along_b(i % 2), column / 8) + column % 8 * 2;
  }

  static JG_DEVICE int along_a(int i) {
    return WarpCoord<Traits>::warp_a() + WarpCoord<Traits>::lane_a() + i % 4 / 2 * 8;
  }
  static JG_DEVICE int along_b(int i) { return i / 4 * 8 + WarpCoord<Traits>::lane_b() + i % 2; }

  JG_DEVICE int row_of(int i) const { return row + (Traits::kSwapAB ? along_b(i) : along_a(i)); }
  JG_DEVICE int column_of(int i) const {
    return column + (Traits::kSwapAB ? along_a(i) : along_b(i));
  }

  JG_DEVICE bool empty() const { return row >= row_end || column >= column_end; }
  JG_DEVICE bool has_row(int i) const { return row_of(i) < row_end; }
  JG_DEVICE bool has_column(int i) const {
    return column_of(i) < column_end &&
           (Traits::Planes::kCount == 1 || column_of(i) >= column_begin);
  }
  // The same for a reduction, which asks of every column at once. This takes no register for each.
  JG_DEVICE bool reduces_column(int i) const {
    static_assert(Traits::Planes::kCount == 1);
    return (Traits::kSwapAB ? i % 4 / 2 * 8 : i / 4 * 8 + i % 2) < column_end - column_of(0);
  }
};

}  // namespace jax_gemm
