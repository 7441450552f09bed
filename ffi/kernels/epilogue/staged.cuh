// Stores 16-bit values through shared memory and TMA, which writes whole lines while the warpgroup
// goes back to multiplying.
#pragma once

#include "epilogue/chunk.cuh"
#include "loader/tma.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// One warpgroup's ring of kStagingBuffers buffers.
template <class C>
class Staging {
  // A warp that holds whole lines stores them itself, and never waits for the others.
  static constexpr bool kByWarp = C::kStagedRows < kStagingSide;

 public:
  JG_DEVICE Staging(uint32_t buffers, int barrier_name)
      : buffers_(buffers), barrier_name_(barrier_name) {}

  // Stores the kBlocks blocks of the chunk from `first_block` on.
  template <Type kType, int kBlocks>
  JG_DEVICE void store(const TensorMap& map, const Chunk<C>& chunk, int first_block,
                       const float* values) {
    static_assert(kBlocks % 2 == 0 && kBlocks * 8 <= kStagingSide);
    const Box box = {chunk.row + first_row_,
                     least(chunk.row_end - chunk.row - first_row_, C::kStagedRows),
                     chunk.column + first_block * 8};

    uint32_t packed[kBlocks * 2];
#pragma unroll
    for (int i = 0; i < kBlocks * 2; ++i) {
      packed[i] =
          ptx::pack<kType>(values[first_block * 4 + 2 * i], values[first_block * 4 + 2 * i + 1]);
    }

    const uint32_t buffer = buffers_ + next_ * kSquareBytes;
    next_ = next_ + 1 == C::kStagingBuffers ? 0 : next_ + 1;
    ptx::tma_store_wait<C::kStagingBuffers - 1>();
    meet();

#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      const uint32_t* two = packed + block * 2;
      ptx::store_matrices<C::kSwap>(buffer + Chunk<C>::in_square(block),
                                    {two[0], two[1], two[2], two[3]});
    }
    ptx::fence_async_proxy();
    meet();

    if (leads()) {
      ptx::tma_store(map, tma_coordinates(box), buffer + first_row_ * kSwizzleBytes);
      ptx::tma_store_commit();
    }
  }

  // Waits until no store reads the buffers, and returns them.
  JG_DEVICE uint32_t vacate() const {
    drain();
    meet();
    return buffers_;
  }

  // Shared memory must outlive the stores that read it.
  JG_DEVICE void drain() const {
    if (C::kStagingBuffers > 0 && leads()) ptx::tma_store_wait<0>();
  }

 private:
  static JG_DEVICE bool leads() { return (kByWarp || C::warp_in_unit() == 0) && lane_index() == 0; }

  JG_DEVICE void meet() const {
    kByWarp ? __syncwarp() : ptx::named_barrier_sync(barrier_name_, C::kUnitWarps * kWarpSize);
  }

  uint32_t buffers_;
  int barrier_name_;
  int first_row_ = kByWarp ? uniform(Unit<C>::warp_a()) : 0;
  int next_ = 0;
};

}  // namespace jax_gemm
