// The epilogue: applies the fused function to the accumulator and stores its values, one subtile at
// a time.
#pragma once

#include "epilogue/direct_store.cuh"
#include "epilogue/inputs.cuh"
#include "epilogue/tma_store.cuh"

namespace jax_gemm {

template <class Traits>
class Epilogue {
  using Fusion = typename Traits::Fusion;
  static_assert(Fusion::kReduceColumns == 0 || Traits::kSwapAB ||
                Traits::kPartFragmentsB % Subtile<Traits>::kMaxFragments == 0);

 public:
  // `tma_store` may be null if the kernel has no staging buffers. If it has tile inputs,
  // with_next_stage(read) must call read(smem address) on the pipeline's next stage.
  template <class WithNextStage = int>
  static JG_DEVICE void run(const Params& p, const Work work, WarpCoord<Traits> coord,
                            const typename Traits::Accumulators& acc, TmaStore<Traits>* tma_store,
                            WithNextStage with_next_stage = {}) {
    static_for<Subtile<Traits>::kCount>([&]<int kIndex>() {
      constexpr int kA = Subtile<Traits>::fragment_a(kIndex),
                    kFirstB = Subtile<Traits>::first_fragment_b(kIndex);
      constexpr int kFragments =
          min(Subtile<Traits>::kMaxFragments, Traits::kPartFragmentsB - kFirstB);
      const auto subtile = Subtile<Traits>::of(p, work, coord, kIndex);
      SubtileInputs<Traits> inputs(p, subtile, work.group);
      if constexpr (Traits::kTileInputs > 0) {
        inputs.template read_tiles<kFragments>(coord, with_next_stage);
      }
      if (subtile.empty() || (Traits::kStagingBuffers > 0 && tma_store->has_no_rows(subtile))) {
        return;
      }

      const float* gate = &acc[kA][kFirstB * 4];
      const float* up = &acc[kA + Traits::kFragmentsA - Traits::kPartFragmentsA]
                            [(kFirstB + Traits::kFragmentsB - Traits::kPartFragmentsB) * 4];
      float values[Fusion::kValues][kFragments * 4];
#pragma unroll
      for (int i = 0; i < kFragments * 4; ++i) Fusion::evaluate(inputs, gate[i], up[i], values, i);
      // A TMA store may wait for a staging buffer, so direct stores go first and free their
      // registers.
      for_each_value([&]<int kOutput, int kPart>() {
        if constexpr (!uses_tma(kOutput, kPart, kFragments)) {
          store_directly<kOutput, kFragments>(p, subtile, kPart, values);
        }
      });
      for_each_value([&]<int kOutput, int kPart>() {
        if constexpr (uses_tma(kOutput, kPart, kFragments)) {
          constexpr OutputPort kPort = Fusion::kPorts.outputs[kOutput];
          constexpr int kValue = kPort.value + kPart;
#pragma unroll
          for (int first = 0; first < kFragments; first += 8) {
            constexpr int kCount = min(kFragments, 8);
            if constexpr (kPort.type == Type::kF32) {
              tma_store->template store_float32<kCount>(kValue, subtile, first, values[kValue]);
            } else {
              tma_store->template store<kIndex, kValue, kPort.type, kCount>(subtile, first,
                                                                            values[kValue]);
            }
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
  static constexpr bool uses_tma(int output, int part, int fragments) {
    return Traits::kStagingBuffers > 0 && can_store_by_tma(Fusion::kPorts.outputs[output], part) &&
           fragments % (Traits::kSwapAB ? 2 : 8) == 0;
  }

  template <int kOutput, int kFragments>
  static JG_DEVICE void store_directly(const Params& p, const Subtile<Traits>& subtile, int part,
                                       const float (*values)[kFragments * 4]) {
    constexpr OutputPort kPort = Fusion::kPorts.outputs[kOutput];
    const Output& output = p.outputs[kOutput];
    const float* value = values[kPort.value + part];
    if constexpr (kPort.store == Store::kMatrix) {
      store_matrix<Traits, kPort.type, kFragments>(output, kPort.parts, part, subtile, value);
    } else if constexpr (kPort.store == Store::kRowSums && Traits::kSwapAB) {
      store_swapped_row_sums<Traits, kFragments>(output, subtile, value);
    } else if constexpr (kPort.store == Store::kRowSums) {
      store_row_sums<Traits, kFragments>(output, subtile, value);
    } else if constexpr (kPort.store == Store::kQuantized) {
      store_quantized<Traits, kFragments>(output, p.outputs[kOutput + 1], subtile, value);
    }
  }
};

}  // namespace jax_gemm
