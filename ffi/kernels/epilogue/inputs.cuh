// The arrays that a fused function reads beside the product.
#pragma once

#include "element.cuh"
#include "epilogue/tile_inputs.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

// The first byte of the part of input kIndex that goes with a row of the result.
template <class C, int kIndex>
JG_DEVICE const char* input_row(const Params& p, uint32_t row, int group, int part) {
  constexpr InputPort kPort = C::Fusion::kPorts.inputs[kIndex];
  const Input& input = p.inputs[kIndex];
  if constexpr (kPort.rows == RowMap::kOnly) row = 0;
  if constexpr (kPort.rows == RowMap::kPeriodic) row = row / input.repeat % input.rows;
  if constexpr (kPort.rows == RowMap::kGroup) row = most(group, 0);
  const int64_t pitch = kPort.by_column ? input.pitch : 1;
  return static_cast<const char*>(input.data) +
         (int64_t{row} * kPort.parts + part) * pitch * size_of(kPort.type);
}

// What the fused function sees of a chunk. An element outside the result reads the nearest inside
// it, so no load needs a mask, and the compiler merges the loads that elements have in common.
template <class C>
class ChunkInputs {
  using Fusion = typename C::Fusion;
  // A thread's neighbouring elements are neighbouring columns, unless swapped.
  static constexpr int kVector = C::kSwap ? 1 : 2;

 public:
  JG_DEVICE ChunkInputs(const Params& p, const Chunk<C>& chunk, int group)
      : p_(p), chunk_(chunk), group_(group) {}

  // with_next_stage(read) calls read(address) on the ring's next stage.
  template <int kBlocks, class StageSource>
  JG_DEVICE void read_tiles(Unit<C> unit, StageSource with_next_stage) {
    with_next_stage([&](uint32_t stage) { tiles_.template read<kBlocks>(stage, unit); });
  }

  JG_DEVICE const float* constants() const { return p_.constants; }

  template <int kIndex, int kPart>
  JG_DEVICE auto get(int i) const {
    constexpr InputPort kPort = Fusion::kPorts.inputs[kIndex];
    if constexpr (kPort.tile_input >= 0) {
      return decode<kPort.type>(tiles_.bits(kPort.tile_input + kPart, i));
    } else {
      const uint32_t bits = load<kIndex>(kPart, i);
      return decode<kPort.type>(kPort.rows == RowMap::kGroup && group_ < 0 ? 0 : bits);
    }
  }

 private:
  template <int kIndex>
  JG_DEVICE uint32_t load(int part, int i) const {
    constexpr InputPort kPort = Fusion::kPorts.inputs[kIndex];
    constexpr int kBytes = size_of(kPort.type);
    const char* row =
        input_row<C, kIndex>(p_, least(chunk_.row_of(i), chunk_.row_end - 1), group_, part);
    if constexpr (kPort.by_column) {
      const int in_vector = i % kVector;
      const uint32_t column = least(chunk_.column_of(i - in_vector), (p_.n - 1) & -kVector);
      return load_bits<kVector * kBytes>(row + uint64_t{column} * kBytes) >> in_vector * 8 * kBytes;
    } else {
      return load_bits<kBytes>(row);
    }
  }

  const Params& p_;
  const Chunk<C>& chunk_;
  int group_;
  TileInputs<C> tiles_;
};

// Asks for a tile's inputs while it is multiplied. All the tile's threads call this.
template <class C>
JG_DEVICE void prefetch_inputs(const Params& p, const Work& work) {
  static_for<C::Fusion::kPorts.input_count>([&]<int kIndex>() {
    constexpr InputPort kPort = C::Fusion::kPorts.inputs[kIndex];
    if (kPort.tile_input >= 0) return;
    constexpr bool kByRow = kPort.rows == RowMap::kSame || kPort.rows == RowMap::kPeriodic;
    constexpr int kLineColumns = 128 / size_of(kPort.type);
    constexpr int kLines = kPort.by_column ? ceil_div(C::kTileColumns, kLineColumns) : 1;
    constexpr int kThreads = C::kTileWarps * kWarpSize;
    const int rows = least(work.m.size(), kByRow ? C::kTileM : 1);
#pragma unroll 1
    for (uint32_t i = threadIdx.x % kThreads; i < rows * kPort.parts * kLines; i += kThreads) {
      const int row = work.out_matrix * p.m + work.m.begin + i / (kPort.parts * kLines);
      const int column = least(work.n.begin + i % kLines * kLineColumns, p.n - 1);
      const char* line = input_row<C, kIndex>(p, row, work.group, i / kLines % kPort.parts) +
                         (kPort.by_column ? column * size_of(kPort.type) : 0);
      // Shared memory leaves L1 too little room for a whole tile.
      constexpr bool kIsTile = kByRow && kPort.by_column;
      kIsTile ? ptx::prefetch_to_l2(line) : ptx::prefetch_to_l1(line);
    }
  });
}

}  // namespace jax_gemm
