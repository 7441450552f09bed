// An operand's tile in shared memory, and the boxes of global memory that fill it.
//
// The tile is a run of panels, each of swizzled 128-byte rows. A K-major operand has a panel for
// each 128 bytes of K, with a row for each m or n. Otherwise it has a panel for each 64 values of m
// or n, with a row for each k. Either way a panel's rows are rows of the array in global memory.
#pragma once

#include "schedule/work.cuh"

namespace jax_gemm {

// Which part of an operand a work reads.
struct Source {
  int first_row;    // of its matrix, in the stack
  Span extent;      // along m or n
  int part_stride;  // from gate to up
  int k_end;
};

JG_DEVICE Source x_source(const Params& p, const Work& work) {
  return {work.x_matrix * p.x.rows, work.m, 0, work.k.end};
}

JG_DEVICE Source w_source(const Params& p, const Work& work) {
  return {work.w_matrix * p.w.rows, work.n, p.n, work.k.end};
}

// 128 bytes of each of some consecutive rows. Past `rows` of them it reads as zero, not as the
// next group, where a NaN may lie.
struct Box {
  int row, rows, column;
};

template <Type kElement, int kExtentValue, int kTileK, int kPartCount, bool kIsKMajor,
          int kKMajorBoxRows>
struct OperandTile {
  static constexpr int kExtent = kExtentValue;
  static constexpr int kParts = kPartCount;
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kElementBytes = size_of(kElement);
  static constexpr int kPartExtent = kExtent / kParts;
  static constexpr int kRowElements = kSwizzleBytes / kElementBytes;
  static constexpr int kPanels = (kKMajor ? kTileK : kExtent) / kRowElements;
  static constexpr int kPanelBytes = (kKMajor ? kExtent : kTileK) * kSwizzleBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static constexpr int kBoxRows = kKMajor ? kKMajorBoxRows : kTileK;
  static constexpr int kBoxBytes = kBoxRows * kSwizzleBytes;
  static constexpr int kBoxes = kBytes / kBoxBytes;

  static_assert(kTileK % kRowElements == 0 && (kKMajor || kPartExtent % kRowElements == 0),
                "a tile is made of whole panels");
  static_assert(kBoxRows % 8 == 0, "a box starts where the swizzle's pattern does");

  // Boxes go panel by panel first: those are neighbours in global memory.
  static constexpr int box_offset(int i) {
    return i % kPanels * kPanelBytes + i / kPanels * kBoxBytes;
  }

  // Where a box starts along m or n.
  static constexpr int origin(int i) { return kKMajor ? i / kPanels * kBoxRows : i * kRowElements; }

  static JG_DEVICE Box box(int i, const Source& source, int k) {
    const int position = source.extent.begin + origin(i) % kPartExtent;
    const int part_start = origin(i) / kPartExtent * source.part_stride;
    if constexpr (kKMajor) {
      return {source.first_row + part_start + position,
              clamp(source.extent.end - position, 0, kBoxRows), k + i % kPanels * kRowElements};
    } else {
      return {source.first_row + k, least(source.k_end - k, kBoxRows), part_start + position};
    }
  }

  // Where row `row` lies, of the 8 x 16-byte matrix at `origin` along m or n and `chunk` along K.
  static JG_DEVICE uint32_t matrix_offset(int origin, int chunk, int row = 0) {
    if constexpr (kKMajor) {
      return chunk / 8 * kPanelBytes + origin * kSwizzleBytes + swizzled(row, chunk % 8);
    } else {
      return origin / 64 * kPanelBytes + chunk * 8 * kSwizzleBytes + swizzled(row, origin % 64 / 8);
    }
  }
};

}  // namespace jax_gemm
