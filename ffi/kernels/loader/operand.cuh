// An operand's tile in shared memory (smem), and the boxes of global memory (gmem) that fill it.
//
// The tile is a sequence of panels, each of swizzled 128-byte rows. A K-major operand has a panel
// for each 128 bytes of K, with a row for each m or n. An MN-major operand has a panel for each 64
// values of m or n, with a row for each k. Either way, a panel's rows are rows of the array in
// gmem. A quantised weight's tile may be narrower than 128 bytes, and then so are its panels.
#pragma once

#include "schedule/work.cuh"

namespace jax_gemm {

// The part of an operand that a work item reads.
struct OperandSlice {
  int first_row;    // of its matrix, in the stack
  Span mn;          // along M for x, along N for w
  int part_stride;  // from gate to up
  int k_end;
  int matrix_rows;
};

JG_DEVICE OperandSlice x_slice(const Params& p, const Work& work) {
  return {work.x_matrix * p.x.rows, work.m, 0, work.k.end, p.x.rows};
}

JG_DEVICE OperandSlice w_slice(const Params& p, const Work& work) {
  return {work.w_matrix * p.w.rows, work.n, p.up_offset, work.k.end, p.w.rows};
}

// Only for a kernel that has a pairing.
JG_DEVICE const PairedParams& paired(const Params& p) {
  return static_cast<const PairedParams&>(p);
}

// A panel's width of some consecutive rows. Rows from `rows` onward read as zero, because the
// next group's may contain NaN.
struct Box {
  int row, rows, column;
};

// Each stored element holds kPacking values. A box's column counts elements, and all else values.
// With kStacksK, gmem has a K-major matrix for each kTileK values of K, so a tile is contiguous.
template <Type kStored, int kPacking, int kTileMN, int kTileK, int kPartCount, bool kIsKMajor,
          int kKMajorBoxRows, bool kStacksK>
struct OperandTile {
  static constexpr int kMN = kTileMN;
  static constexpr int kParts = kPartCount;
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kElementBytes = size_of(kStored);
  static constexpr int kPartMN = kMN / kParts;
  static constexpr int kRowBytes =
      gcd((kKMajor ? kTileK : kPartMN) / kPacking * kElementBytes, kSwizzleBytes);
  static constexpr int kRowChunks = kRowBytes / 16;
  static constexpr int kRowElements = kRowBytes / kElementBytes * kPacking;
  static constexpr int kPanels = (kKMajor ? kTileK : kMN) / kRowElements;
  static constexpr int kPanelBytes = (kKMajor ? kMN : kTileK) * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static constexpr int kBoxRows = kKMajor ? kKMajorBoxRows : kTileK;
  static constexpr int kBoxBytes = kBoxRows * kRowBytes;
  static constexpr int kBoxes = kBytes / kBoxBytes;

  static_assert(kRowBytes >= 32, "no swizzle mode has shorter rows");
  static_assert(kBoxRows % 8 == 0, "a box starts where the swizzle's pattern does");

  // Consecutive boxes go to consecutive panels, because those are adjacent in gmem.
  static constexpr int box_offset(int i) {
    return i % kPanels * kPanelBytes + i / kPanels * kBoxBytes;
  }

  // Where a box starts along m or n.
  static constexpr int origin(int i) { return kKMajor ? i / kPanels * kBoxRows : i * kRowElements; }

  static constexpr bool is_up(int i) { return kParts == 2 && origin(i) >= kPartMN; }

  static JG_DEVICE Box box(int i, const OperandSlice& slice, int k) {
    const int position = slice.mn.begin + origin(i) % kPartMN;
    const int part_start = origin(i) / kPartMN * slice.part_stride;
    if constexpr (kKMajor) {
      return box_at(slice, slice.first_row + part_start + position,
                    clamp(slice.mn.end - position, 0, kBoxRows), k + i % kPanels * kRowElements);
    } else {
      return {slice.first_row + k, min(slice.k_end - k, kBoxRows),
              stored_column(part_start + position)};
    }
  }

  // A K-major box of `rows` rows from `row` of the stack, as if K lay along the rows.
  static JG_DEVICE Box box_at(const OperandSlice& slice, int row, int rows, uint32_t k) {
    if constexpr (kStacksK) return {int(k / kTileK) * slice.matrix_rows + row, rows, 0};
    return {row, rows, stored_column(k)};
  }

  // The smem offset of a 16-byte chunk in row `first_row + row`. The first is a multiple of 8.
  static JG_DEVICE uint32_t chunk_offset(int first_row, int row, uint32_t chunk) {
    return chunk / kRowChunks * kPanelBytes + first_row * kRowBytes +
           swizzled<kRowBytes>(row, chunk % kRowChunks);
  }

  // The smem offset of row `row` of the 8 x 16-byte core matrix at `origin` along M or N and
  // `chunk` along K.
  static JG_DEVICE uint32_t matrix_offset(int origin, int chunk, int row = 0) {
    if constexpr (kKMajor) {
      return chunk / 8 * kPanelBytes + origin * kSwizzleBytes + swizzled(row, chunk % 8);
    } else {
      return origin / 64 * kPanelBytes + chunk * 8 * kSwizzleBytes + swizzled(row, origin % 64 / 8);
    }
  }

  static constexpr OperandSignature signature(Type stored, bool gathered, bool by_tma,
                                              bool has_short_box, bool has_edge) {
    return {stored,        kPacking,           kKMajor, gathered, by_tma ? kBoxRows : 0, kRowBytes,
            has_short_box, kKMajor && has_edge};
  }

 private:
  static JG_DEVICE int stored_column(uint32_t value) { return value / kPacking; }
};

}  // namespace jax_gemm
