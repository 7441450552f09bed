// Loads one operand's tile by cp.async, which can gather its rows by index.
#pragma once

#include "loader/operand.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// Neighbouring threads copy a row, 16 bytes each.
template <class Tile, bool kGathered, int kThreads>
class CpAsyncLoader {
  static constexpr int kPassRows = kThreads / Tile::kRowChunks;
  static constexpr int kPasses = ceil_div(Tile::kBoxRows, kPassRows);
  static_assert(!kGathered || Tile::kBoxes == Tile::kPanels, "all boxes take the same rows");

 public:
  // The gmem rows that this thread copies, if gathered. An index out of range gives zeros.
  struct Rows {
    uint32_t of_pass[kPasses];
  };

  JG_DEVICE CpAsyncLoader(const Matrices& matrices, const OperandSlice& slice)
      : CpAsyncLoader(matrices, slice, matrices.data, matrices.data) {}

  // Reads from `data` in place of the matrices' own, and an up half from `up_data`.
  JG_DEVICE CpAsyncLoader(const Matrices& matrices, const OperandSlice& slice, const char* data,
                          const char* up_data)
      : matrices_(matrices), slice_(slice), data_(data), up_data_(up_data) {}

  JG_DEVICE Rows rows_at(int k) const {
    Rows rows = {};
    if constexpr (kGathered) {
      const Box box = Tile::box(0, slice_, k);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kPassRows + thread() / Tile::kRowChunks;
        rows.of_pass[pass] = row < box.rows ? __ldg(matrices_.row_index + box.row + row) : -1;
      }
    }
    return rows;
  }

  JG_DEVICE void load(uint32_t tile_smem, int k, const Rows& rows) const {
    const int chunk = thread() % Tile::kRowChunks;
    // Unrolling is limited, because each unrolled pass keeps its addresses in registers.
    constexpr int kPassesAtOnce = kGathered ? kPasses : clamp(8 / Tile::kBoxes, 1, kPasses);
#pragma unroll kPassesAtOnce
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + thread() / Tile::kRowChunks;
      if (Tile::kBoxRows % kPassRows != 0 && row >= Tile::kBoxRows) break;
#pragma unroll
      for (int i = 0; i < Tile::kBoxes; ++i) {
        const Box box = Tile::box(i, slice_, k);
        const uint32_t byte = box.column * Tile::kElementBytes + chunk * 16;
        const uint32_t from_row = kGathered ? rows.of_pass[pass] : box.row + row;
        const bool exists = kGathered ? from_row < matrices_.rows : row < box.rows;
        const char* data = Tile::is_up(i) ? up_data_ : data_;
        ptx::cp_async<16>(tile_smem + Tile::box_offset(i) + swizzled<Tile::kRowBytes>(row, chunk),
                          ptx::row_address(data + byte, from_row, matrices_.row_bytes),
                          exists && byte < matrices_.row_bytes);
      }
    }
  }

 private:
  static JG_DEVICE int thread() { return threadIdx.x % kThreads; }

  const Matrices& matrices_;
  OperandSlice slice_;
  const char *data_, *up_data_;
};

// Loads the operand that a TMA kernel gathers, if any, for a work item's stages in turn.
template <class Traits, int kThreads>
class GatherLoader {
  using Tile = typename Traits::Gathered;
  using Loader = CpAsyncLoader<Tile, Traits::kGathers, kThreads>;

 public:
  JG_DEVICE GatherLoader(const Params& p, const Work& work)
      : loader_(Traits::kGatherX ? p.x : p.w,
                Traits::kGatherX ? x_slice(p, work) : w_slice(p, work)),
        rows_(loader_.rows_at(work.k.begin)) {}

  // `acquire` waits for the stage to be free.
  template <class Acquire>
  JG_DEVICE void load(uint32_t stage_smem, int k, Acquire acquire) {
    // In wgrad the gathered rows lie along K, so their indices are loaded a stage ahead.
    const auto next_rows = Tile::kKMajor ? rows_ : loader_.rows_at(k + Traits::kTileK);
    acquire();
    if constexpr (Traits::kGathers) loader_.load(stage_smem + Tile::kStageOffset, k, rows_);
    rows_ = next_rows;
  }

 private:
  Loader loader_;
  typename Loader::Rows rows_;
};

// Copies that arrive on the CTA's mbarriers must complete before their threads exit.
JG_DEVICE void finish_cp_async() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

}  // namespace jax_gemm
