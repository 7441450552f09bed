// Inputs with a 16-bit element for each of the result's, such as a residual. Read from global
// memory, each chunk of them would keep the tensor cores waiting. So they follow a tile's operands
// through the ring: a stage for each chunk, holding a square for each unit and input.
#pragma once

#include "epilogue/chunk.cuh"
#include "loader/tma.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

template <class C>
class TileInputs {
  static constexpr int kCount = C::kTileInputs;
  static_assert(kCount == 0 || (Chunk<C>::kMostBlocks * 8 == kStagingSide && C::kUnitsB == 1 &&
                                C::kUnitsA * kCount * kSquareBytes <= C::kStageBytes));

 public:
  // How many stages follow each tile.
  static constexpr int kStages = kCount > 0 ? Chunk<C>::kPerUnit : 0;

  // One thread calls this.
  static JG_DEVICE void load(const Params& p, const Work& work, int index, uint32_t stage,
                             uint32_t barrier) {
    int bytes = 0;
#pragma unroll
    for (int a = 0; a < C::kUnitsA; ++a) {
      const auto chunk = Chunk<C>::of(p, work, {a, 0}, index);
      if (chunk.empty()) continue;
      const Box box = {chunk.row, least(chunk.row_end - chunk.row, kStagingSide), chunk.column};
#pragma unroll
      for (int i = 0; i < kCount; ++i, bytes += kSquareBytes) {
        ptx::tma_stream(square(stage, a, i), p.input_maps[i], tma_coordinates(box), barrier);
      }
    }
    ptx::mbarrier_arrive_expecting(barrier, bytes);
  }

  template <int kBlocks>
  JG_DEVICE void read(uint32_t stage, Unit<C> unit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        pairs_[i][block / 2] =
            ptx::load_matrices<C::kSwap>(square(stage, unit.a, i) + Chunk<C>::in_square(block));
      }
    }
  }

  // The chunk's element i of an input, in the low bits.
  JG_DEVICE uint32_t bits(int input, int i) const {
    const uint4 pairs = pairs_[input][i / 8];
    const uint32_t words[4] = {pairs.x, pairs.y, pairs.z, pairs.w};
    return words[i % 8 / 2] >> i % 2 * 16;
  }

 private:
  static JG_DEVICE uint32_t square(uint32_t stage, int unit, int input) {
    return stage + (unit * kCount + input) * kSquareBytes;
  }

  uint4 pairs_[most(kCount, 1)][kStagingSide / 16];
};

}  // namespace jax_gemm
