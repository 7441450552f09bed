// Stores 16-bit values through shared memory and TMA, which writes whole lines while the warpgroup
// goes back to multiplying.
#pragma once

#include "epilogue/chunk.cuh"
#include "loader/tma.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// One warpgroup's ring of kStagingBuffers buffers.
//
// A tile's results drain too slowly to wait for. So the squares of its last chunks are held in
// registers, and leave one by one while the next tile is multiplied.
template <class C>
class Staging {
  // A warp that holds whole lines stores them itself, and never waits for the others.
  static constexpr bool kByWarp = C::kStagedRows < kStagingSide;
  static constexpr int kValues = staged_values(C::Fusion::kPorts);
  static constexpr int kHeldChunks = least(C::kHeldSquares / most(kValues, 1), Chunk<C>::kPerUnit);
  static constexpr int kFirstHeldChunk = Chunk<C>::kPerUnit - kHeldChunks;
  static constexpr int kHeld = kHeldChunks * kValues;
  static_assert(kHeld == 0 || Chunk<C>::kMostBlocks * 8 == kStagingSide);

  struct Square {
    Box box;
    uint32_t pairs[kStagingSide / 4];
  };

 public:
  JG_DEVICE Staging(const Params& p, uint32_t buffers, int barrier_name)
      : p_(p), buffers_(buffers), barrier_name_(barrier_name) {}

  // Such a warp must leave the chunk out.
  JG_DEVICE bool has_no_rows(const Chunk<C>& chunk) const {
    return kByWarp && chunk.row + first_row_ >= chunk.row_end;
  }

  // Stores the kBlocks blocks of chunk kIndex from `first_block` on.
  template <int kIndex, int kValue, Type kType, int kBlocks>
  JG_DEVICE void store(const Chunk<C>& chunk, int first_block, const float* values) {
    static_assert(kBlocks % 2 == 0 && kBlocks * 8 <= kStagingSide);
    Square square = {{chunk.row + first_row_,
                      least(chunk.row_end - chunk.row - first_row_, C::kStagedRows),
                      chunk.column + first_block * 8}};
#pragma unroll
    for (int i = 0; i < kBlocks * 2; ++i) {
      square.pairs[i] =
          ptx::pack<kType>(values[first_block * 4 + 2 * i], values[first_block * 4 + 2 * i + 1]);
    }
    if constexpr (kIndex >= kFirstHeldChunk) {
      constexpr int kSlot = (kIndex - kFirstHeldChunk) * kValues + kValue;
      held_[kSlot] = square;
      holding_ |= 1 << kSlot;
    } else {
      send<kBlocks>(kValue, square);
    }
  }

  JG_DEVICE void send_one_held() {
    if (kHeld == 0 || holding_ == 0) return;
    static_switch<0, most(kHeld - 1, 0)>(__ffs(holding_) - 1,
                                         [&]<int kSlot>() { send_held(kSlot); });
    holding_ &= holding_ - 1;
  }

  // Must come before the next tile's first `store`.
  JG_DEVICE void send_all_held() {
    static_for<kHeld>([&]<int kSlot>() {
      if (holding_ >> kSlot & 1) send_held(kSlot);
      // Or the compiler would keep the old square for a chunk that turns out empty.
      held_[kSlot] = {};
    });
    holding_ = 0;
  }

  // Waits for the stores to read the buffers, which must outlive them.
  JG_DEVICE void drain() {
    send_all_held();
    if (C::kStagingBuffers > 0 && leads()) ptx::tma_store_wait<0>();
  }

 private:
  // A short chunk is sent as a whole one, and its box leaves out the rest.
  JG_DEVICE void send_held(int slot) {
    send<kStagingSide / 8>(slot % most(kValues, 1), held_[slot]);
  }

  template <int kBlocks>
  JG_DEVICE void send(int value, const Square& square) {
    const uint32_t buffer = buffers_ + next_ * kSquareBytes;
    next_ = next_ + 1 == C::kStagingBuffers ? 0 : next_ + 1;
    // Only the leader has stores to wait for, but a branch would make ptxas put off the packing.
    ptx::tma_store_wait<most(C::kStagingBuffers - 1, 0)>();
    meet();
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      const uint32_t* two = square.pairs + block * 2;
      ptx::store_matrices<C::kSwap>(buffer + Chunk<C>::in_square(block),
                                    {two[0], two[1], two[2], two[3]});
    }
    ptx::fence_async_proxy();
    meet();

    if (leads()) {
      ptx::tma_store(p_.staged_maps[value], tma_coordinates(square.box),
                     buffer + first_row_ * kSwizzleBytes);
      ptx::tma_store_commit();
    }
  }

  static JG_DEVICE bool leads() { return (kByWarp || C::warp_in_unit() == 0) && lane_index() == 0; }

  JG_DEVICE void meet() const {
    kByWarp ? __syncwarp() : ptx::named_barrier_sync(barrier_name_, C::kUnitWarps * kWarpSize);
  }

  const Params& p_;
  uint32_t buffers_;
  int barrier_name_;
  int first_row_ = kByWarp ? uniform(Unit<C>::warp_a()) : 0;
  int next_ = 0;
  uint32_t holding_ = 0;  // a bit for each of `held_`
  Square held_[most(kHeld, 1)] = {};
};

}  // namespace jax_gemm
