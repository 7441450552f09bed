// Applies the fused function to a unit's accumulators and stores what it returns, chunk by chunk.
#pragma once

#include "epilogue/direct.cuh"
#include "epilogue/inputs.cuh"
#include "epilogue/staged.cuh"

namespace jax_gemm {

template <class C>
class Epilogue {
  using Fusion = typename C::Fusion;
  static_assert(Fusion::kRowBlock == 0 || C::kPartBlocksB % Chunk<C>::kMostBlocks == 0);

 public:
  // `staging` may be null where the kernel has no staging buffers. If it has tile inputs,
  // with_next_stage(read) must call read(address) on the ring's next stage.
  template <class StageSource = int>
  static JG_DEVICE void run(const Params& p, const Work work, Unit<C> unit,
                            const typename C::Accumulators& acc, Staging<C>* staging,
                            StageSource with_next_stage = {}) {
    static_for<Chunk<C>::kPerUnit>([&]<int kIndex>() {
      constexpr int kA = Chunk<C>::block_a(kIndex), kFirstB = Chunk<C>::first_block_b(kIndex);
      constexpr int kBlocks = least(Chunk<C>::kMostBlocks, C::kPartBlocksB - kFirstB);
      const auto chunk = Chunk<C>::of(p, work, unit, kIndex);
      ChunkInputs<C> inputs(p, chunk, work.group);
      if constexpr (C::kTileInputs > 0) inputs.template read_tiles<kBlocks>(unit, with_next_stage);
      if (chunk.empty() || (C::kStagingBuffers > 0 && staging->has_no_rows(chunk))) return;

      const float* gate = &acc[kA][kFirstB * 4];
      const float* up =
          &acc[kA + C::kBlocksA - C::kPartBlocksA][(kFirstB + C::kBlocksB - C::kPartBlocksB) * 4];
      float values[Fusion::kValues][kBlocks * 4];
#pragma unroll
      for (int i = 0; i < kBlocks * 4; ++i) Fusion::evaluate(inputs, gate[i], up[i], values, i);
      // Values wait in registers for their turn, so the stores that need not wait go first.
      for_each_value([&]<int kOutput, int kPart>() {
        if constexpr (!is_staged(kOutput, kPart, kBlocks)) {
          store_directly<kOutput, kBlocks>(p, chunk, kPart, values);
        }
      });
      for_each_value([&]<int kOutput, int kPart>() {
        if constexpr (is_staged(kOutput, kPart, kBlocks)) {
          constexpr OutputPort kPort = Fusion::kPorts.outputs[kOutput];
          constexpr int kValue = kPort.value + kPart;
#pragma unroll
          for (int first = 0; first < kBlocks; first += 8) {
            staging->template store<kIndex, kValue, kPort.type, least(kBlocks, 8)>(chunk, first,
                                                                                   values[kValue]);
          }
        }
      });
    });
  }

 private:
  // Calls visit.operator()<output, part>() for each part of each output.
  template <class Visit>
  static JG_DEVICE void for_each_value(Visit visit) {
    static_for<Fusion::kPorts.output_count>([&]<int kOutput>() {
      static_for<Fusion::kPorts.outputs[kOutput].parts>(
          [&]<int kPart>() { visit.template operator()<kOutput, kPart>(); });
    });
  }

  // TMA can cut a box short in rows, but in columns it would overwrite the next tile.
  static constexpr bool is_staged(int output, int part, int blocks) {
    return C::kStagingBuffers > 0 && can_stage(Fusion::kPorts.outputs[output], part) &&
           blocks % (C::kSwap ? 2 : 8) == 0;
  }

  template <int kOutput, int kBlocks>
  static JG_DEVICE void store_directly(const Params& p, const Chunk<C>& chunk, int part,
                                       const float (*values)[kBlocks * 4]) {
    constexpr OutputPort kPort = Fusion::kPorts.outputs[kOutput];
    const Output& output = p.outputs[kOutput];
    const float* value = values[kPort.value + part];
    if constexpr (kPort.store == Store::kMatrix) {
      store_matrix<C, kPort.type, kBlocks>(output, kPort.parts, part, chunk, value);
    } else if constexpr (kPort.store == Store::kRowSums) {
      store_row_sums<C, kBlocks>(output, chunk, value);
    } else if constexpr (kPort.store == Store::kQuantized) {
      store_quantized<C, kBlocks>(output, p.outputs[kOutput + 1], chunk, value);
    }
  }
};

}  // namespace jax_gemm
