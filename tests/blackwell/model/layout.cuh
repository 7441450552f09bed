// What the descriptors' bits mean, and where elements lie, as the PTX manual describes them.
#pragma once

namespace model {

constexpr unsigned field(unsigned long long bits, int first, int count) {
  return bits >> first & ((1ull << count) - 1);
}

struct Instruction {
  unsigned bits;

  constexpr int d_format() const { return field(bits, 4, 2); }
  constexpr int format(bool of_b) const { return field(bits, of_b ? 10 : 7, 3); }
  constexpr bool k_major(bool of_b) const { return !field(bits, of_b ? 16 : 15, 1); }
  constexpr int n() const { return field(bits, 17, 6) << 3; }
  constexpr int m() const { return field(bits, 24, 5) << 4; }
  // Sparsity, saturation, negation, shifts, and the reserved bits.
  constexpr bool has_extras() const {
    return field(bits, 0, 4) || field(bits, 6, 1) || field(bits, 13, 2) || field(bits, 23, 1) ||
           field(bits, 29, 3);
  }
};

// An operand in shared memory: any number of rows along M or N, by 32 bytes of K.
struct Matrix {
  unsigned long long bits;
  bool k_major;
  int element_bytes;

  constexpr unsigned start() const { return field(bits, 0, 14) << 4; }
  constexpr unsigned leading_offset() const { return field(bits, 16, 14) << 4; }
  constexpr unsigned stride_offset() const { return field(bits, 32, 14) << 4; }
  constexpr int swizzle_mode() const { return field(bits, 61, 3); }
  // The bytes that a swizzle permutes: modes 2, 4 and 6 are 128, 64 and 32.
  constexpr unsigned span() const { return swizzle_mode() ? 256 >> swizzle_mode() / 2 : 16; }
  // The version must be 1. Base offsets, absolute strides and 32-byte atoms are not modelled.
  constexpr bool is_valid() const {
    return field(bits, 46, 3) == 1 && !field(bits, 49, 12) && swizzle_mode() % 2 == 0 &&
           !field(bits, 14, 2) && !field(bits, 30, 2);
  }

  // With no base offset, the matrix must start in the first 128 bytes of the swizzle's pattern.
  constexpr bool is_aligned() const { return (start() >> 7 & (span() / 16 - 1)) == 0; }

  // An atom is 8 rows of span() bytes. Its rows run along the contiguous axis.
  constexpr unsigned address(unsigned mn, unsigned k) const {
    const unsigned byte = (k_major ? k : mn) * element_bytes, row = k_major ? mn : k;
    const bool swaps_offsets = !k_major && span() == 16;
    const unsigned along = swaps_offsets ? stride_offset() : leading_offset();
    const unsigned across = swaps_offsets ? leading_offset() : stride_offset();
    const unsigned in_span = byte & (span() - 1);
    const unsigned atoms = (byte - in_span) / 16 >> (span() == 128 ? 3 : span() / 32);
    const unsigned unswizzled =
        start() + atoms * along + in_span + row / 8 * across + row % 8 * span();
    // The swizzle acts on the address, not on the position in the matrix.
    return unswizzled ^ (unswizzled >> 7 & (span() / 16 - 1)) << 4;
  }
};

// A cell of tensor memory, or its distance from another.
struct Cell {
  int lane, column;
};

constexpr Cell cell_at(unsigned address) { return {int(address >> 16), int(address & 0xffff)}; }

// Where a thread's register comes from, in a load of shape 16x256b.
constexpr Cell loaded_cell(int thread, int index) {
  return {thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
}

// Where a thread's register goes, in a store of shape 16x128b.
constexpr Cell stored_cell(int thread, int index) {
  return {thread / 4 + index % 2 * 8, index / 2 * 4 + thread % 4};
}

// Where an MMA with m rows in this CTA puts an element of D. With 128 that is data-path layout A or
// D. With fewer it is .ws's E or G, which fold the n columns so as to fill the lanes.
constexpr Cell accumulator_cell(int m, int n, int row, int column) {
  const int folded_n = n * m / 128;
  return {column / folded_n * m + row, column % folded_n};
}

// Where a 16-bit element of A lies in tensor memory. An even k is in the cell's low half.
constexpr Cell operand_cell(int row, int k) { return {row, k / 2}; }

}  // namespace model
