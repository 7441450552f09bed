// Stores epilogue subtiles through smem and TMA, which writes whole cache lines while the
// warpgroup returns to its mainloop.
#pragma once

#include "epilogue/subtile.cuh"
#include "loader/tma.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// One warpgroup's stores, which cycle through kStagingBuffers buffers in smem.
//
// Waiting for all of a tile's stores would leave the tensor cores idle. So the 16-bit stores of its
// last subtiles are deferred: they stay in registers, and are issued one by one in the next
// mainloop.
template <class Traits>
class TmaStore {
  // A warp that has whole rows of a subtile stores them itself, and never waits for the others.
  static constexpr bool kByWarp = Traits::kStoreBoxRows < kSubtileSize;
  static constexpr int kFloat32Rows = store_box_rows_for(Type::kF32, Traits::kStoreBoxRows);
  static constexpr int kValues = deferrable_values(Traits::Fusion::kPorts);
  static constexpr int kDeferredSubtiles =
      min(Traits::kDeferredStores / max(kValues, 1), Subtile<Traits>::kCount);
  static constexpr int kFirstDeferred = Subtile<Traits>::kCount - kDeferredSubtiles;
  static constexpr int kDeferred = kDeferredSubtiles * kValues;
  static_assert(kDeferred == 0 || Subtile<Traits>::kMaxFragments * 8 == kSubtileSize);

  struct PackedSubtile {
    Box box;
    uint32_t pairs[kSubtileSize / 4];
  };

 public:
  JG_DEVICE TmaStore(const Params& p, uint32_t buffers, int barrier_id)
      : p_(p), buffers_(buffers), barrier_id_(barrier_id) {}

  // Whether this warp stores its own rows and has none, so that it must skip the subtile.
  JG_DEVICE bool has_no_rows(const Subtile<Traits>& subtile) const {
    return kByWarp && subtile.row + first_row_ >= subtile.row_end;
  }

  // Stores or defers kFragments fragments of subtile kIndex, from `first_fragment` onward.
  template <int kIndex, int kValue, Type kType, int kFragments>
  JG_DEVICE void store(const Subtile<Traits>& subtile, int first_fragment, const float* values) {
    static_assert(kFragments % 2 == 0 && kFragments * 8 <= kSubtileSize);
    PackedSubtile packed = {{subtile.row + first_row_,
                             min(subtile.row_end - subtile.row - first_row_, Traits::kStoreBoxRows),
                             subtile.column + first_fragment * 8}};
#pragma unroll
    for (int i = 0; i < kFragments * 2; ++i) {
      const float* fragment = values + (first_fragment + i / 2) * 4;
      packed.pairs[i] = Traits::kStoresColumnPairs
                            ? ptx::pack<kType>(fragment[i % 2], fragment[i % 2 + 2])
                            : ptx::pack<kType>(fragment[i % 2 * 2], fragment[i % 2 * 2 + 1]);
    }
    if constexpr (kIndex >= kFirstDeferred) {
      constexpr int kEntry = (kIndex - kFirstDeferred) * kValues + kValue;
      deferred_[kEntry] = packed;
      pending_ |= 1 << kEntry;
    } else {
      issue<kFragments>(kValue, packed);
    }
  }

  // The same in float32, for which a subtile takes two staging buffers: one for each 4 fragments.
  template <int kFragments>
  JG_DEVICE void store_float32(int value, const Subtile<Traits>& subtile, int first_fragment,
                               const float* values) {
    static_for<ceil_div(kFragments, 4)>([&]<int kHalf>() {
      constexpr int kCount = min(kFragments - kHalf * 4, 4);
      const int first = first_fragment + kHalf * 4;
      if constexpr (Traits::kSwapAB) {
        store_float32_rows<kCount>(value, subtile, first * 8, values + first * 4);
      } else {
        store_float32_columns(value, subtile, first * 8, values + first * 4);
      }
    });
  }

  JG_DEVICE void issue_one_deferred() {
    if (kDeferred == 0 || pending_ == 0) return;
    static_switch<0, max(kDeferred - 1, 0)>(__ffs(pending_) - 1,
                                            [&]<int kEntry>() { issue_deferred(kEntry); });
    pending_ &= pending_ - 1;
  }

  // Must come before the next tile's first `store`.
  JG_DEVICE void issue_all_deferred() {
    static_for<kDeferred>([&]<int kEntry>() {
      if (pending_ >> kEntry & 1) issue_deferred(kEntry);
      // Otherwise the compiler keeps the old registers live, in case the next subtile is empty.
      deferred_[kEntry] = {};
    });
    pending_ = 0;
  }

  // Waits until TMA has read the staging buffers, so that they can be reused or the CTA can exit.
  JG_DEVICE void drain() {
    issue_all_deferred();
    if (Traits::kStagingBuffers > 0 && is_leader()) ptx::tma_store_wait<0>();
  }

 private:
  // A narrow subtile is issued as a whole one, and its box leaves out the rest.
  JG_DEVICE void issue_deferred(int entry) {
    issue<kSubtileSize / 8>(entry % max(kValues, 1), deferred_[entry]);
  }

  template <int kFragments>
  JG_DEVICE void issue(int value, const PackedSubtile& packed) {
    const uint32_t buffer = acquire_buffer();
    if constexpr (Traits::kStoresColumnPairs) {
#pragma unroll
      for (int i = 0; i < kFragments * 2; ++i) {
        ptx::store_smem(buffer + Subtile<Traits>::column_pair_offset(i), packed.pairs[i]);
      }
    } else {
#pragma unroll
      for (int fragment = 0; fragment < kFragments; fragment += 2) {
        const uint32_t* two = packed.pairs + fragment * 2;
        ptx::stmatrix<Traits::kSwapAB>(buffer + Subtile<Traits>::smem_offset(fragment),
                                       {two[0], two[1], two[2], two[3]});
      }
    }
    commit_buffer<1>(value, packed.box, buffer + first_row_ * kSwizzleBytes);
  }

  // 32 columns of this warp's rows.
  JG_DEVICE void store_float32_columns(int value, const Subtile<Traits>& subtile, int first_column,
                                       const float* values) {
    const uint32_t buffer = acquire_buffer();
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      ptx::store_smem(buffer + float32_offset(subtile.along_a(i), subtile.along_b(i)),
                      float2{values[i], values[i + 1]});
    }
    const int row = subtile.row + first_row_;
    commit_buffer<1>(value,
                     {row, min(subtile.row_end - row, kFloat32Rows), subtile.column + first_column},
                     buffer + first_row_ * kSwizzleBytes);
  }

  // Under kSwapAB, up to 32 rows of the subtile's 64 columns, as two boxes of 32 columns.
  template <int kFragments>
  JG_DEVICE void store_float32_rows(int value, const Subtile<Traits>& subtile, int first_row,
                                    const float* values) {
    const int row = subtile.row + first_row;
    if (row >= subtile.row_end) return;
    const uint32_t buffer = acquire_buffer();
#pragma unroll
    for (int i = 0; i < kFragments * 4; ++i) {
      const int column = subtile.along_a(i);
      ptx::store_smem(
          buffer + float32_offset(column / 32 * kFloat32Rows + subtile.along_b(i), column % 32),
          values[i]);
    }
    commit_buffer<2>(value, {row, min(subtile.row_end - row, kFloat32Rows), subtile.column},
                     buffer);
  }

  static JG_DEVICE uint32_t float32_offset(int row, int column) {
    return swizzled(row, column / 4) + column % 4 * 4;
  }

  // The next staging buffer, once TMA has read what it held.
  JG_DEVICE uint32_t acquire_buffer() {
    const uint32_t buffer = buffers_ + next_ * kSubtileBytes;
    next_ = next_ + 1 == Traits::kStagingBuffers ? 0 : next_ + 1;
    // Only the leader has stores to wait for, but a branch would make ptxas delay the packing.
    ptx::tma_store_wait<max(Traits::kStagingBuffers - 1, 0)>();
    sync();
    return buffer;
  }

  // Stores what the threads have written to `smem`. Further boxes are the next 32 float32 columns.
  template <int kBoxes>
  JG_DEVICE void commit_buffer(int value, Box box, uint32_t smem) {
    ptx::fence_async_proxy();
    sync();
    if (!is_leader()) return;
#pragma unroll
    for (int i = 0; i < kBoxes; ++i, box.column += 32) {
      ptx::tma_store<Traits::kStreamsResult>(p_.store_maps[value], tma_coordinates(box),
                                             smem + i * kFloat32Rows * kSwizzleBytes);
    }
    ptx::tma_store_commit();
  }

  static JG_DEVICE bool is_leader() {
    return (kByWarp || Traits::warp_in_mma() == 0) && lane_index() == 0;
  }

  JG_DEVICE void sync() const {
    kByWarp ? __syncwarp() : ptx::named_barrier_sync(barrier_id_, Traits::kMmaWarps * kWarpSize);
  }

  const Params& p_;
  uint32_t buffers_;
  int barrier_id_;
  int first_row_ = kByWarp ? uniform(WarpCoord<Traits>::warp_a()) : 0;
  int next_ = 0;
  uint32_t pending_ = 0;  // a bit for each entry of `deferred_`
  PackedSubtile deferred_[max(kDeferred, 1)] = {};
};

}  // namespace jax_gemm
