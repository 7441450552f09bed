// Loads an unquantised x of one row into an FP8 GEMM's stages, and quantises it on the way. Every
// CTA repeats that work, which for one row takes less time than a kernel of its own.
#pragma once

#include "element.cuh"
#include "scaling/fp8_scales.cuh"
#include "scaling/quantizer.cuh"

namespace jax_gemm {

// Each thread makes one 16-byte chunk. Together they cover several stages, which thus share the
// latency of one load and one reduction.
template <class Traits, int kThreads>
class QuantizingLoader {
  static constexpr int kElements = 16, kElementBytes = size_of(Traits::kStoredX);
  static constexpr int kBlockChunks = Traits::kScaleBlock / kElements;
  static constexpr int kStageChunks = Traits::kTileK / kElements;
  static constexpr int kPassSteps = kThreads / kStageChunks, kPassK = kPassSteps * Traits::kTileK;
  static_assert(Traits::kKind == KernelKind::kUnsorted && kPassSteps > 0);

 public:
  JG_DEVICE QuantizingLoader(const Params& p, const Work& work)
      : row_(p.x.data + int64_t{work.x_matrix} * p.x.row_bytes), k_(work.k) {}

  // For each step in turn. `acquire` waits for the stage to be free, and the step's scales go to
  // `scales` from `first_block` on.
  template <class Acquire>
  JG_DEVICE void load(uint32_t stage_smem, Fp8StageScales<Traits>& scales, int first_block,
                      uint32_t step, Acquire acquire) {
    if (step % kPassSteps == 0) quantize(k_.begin + step * Traits::kTileK + thread() * kElements);
    acquire();
    if (thread() / kStageChunks != step % kPassSteps) return;
    const uint32_t chunk = thread() % kStageChunks;
    ptx::store_smem(stage_smem + Traits::X::chunk_offset(0, 0, chunk), bytes_);
    if (chunk % kBlockChunks == 0) scales.x().at(first_block + chunk / kBlockChunks, 0) = scale_;
  }

 private:
  static JG_DEVICE uint32_t thread() { return threadIdx.x % kThreads; }

  JG_DEVICE void quantize(int column) {
    const char* from = row_ + column * kElementBytes;
    float values[kElements] = {};
    if (column < k_.end) load_elements<Traits::kStoredX, kElements>(values, from);
    if (column + kPassK < k_.end) ptx::prefetch_to_l1(from + kPassK * kElementBytes);
    const Quantizer quantizer(amax_of<kBlockChunks>(values));
    bytes_ = quantizer.pack_16(values), scale_ = quantizer.scale();
  }

  const char* row_;
  Span k_;
  uint4 bytes_;
  float scale_;
};

}  // namespace jax_gemm
