// Checks a GEMM's buffers against what its kernel was compiled for, and launches it.
#pragma once

#include "buffer.h"
#include "kernel.h"

namespace jax_gemm {

// Call the methods in the order declared here. They take the call's remaining arguments in that
// order.
class GemmCall {
 public:
  GemmCall(const Launcher& launcher, ffi::RemainingArgs arguments, ffi::RemainingRets results)
      : launcher_(launcher), s_(launcher.signature()), arguments_(arguments), results_(results) {}

  // Takes the row indices of an operand that is gathered, a weight-only w's scales, and then any
  // second operands with theirs.
  ffi::Error set_operands(const Buffer& x, const Buffer& w);
  // For FP8 kernels, and for them alone. Takes a second w's scales.
  ffi::Error set_scales(const Buffer& x_scales, const Buffer& w_scales, int block_n);
  // The same, from the remaining arguments: x's unless the kernel quantises x, then w's.
  ffi::Error take_scales(int block_n);

  // One of these four. Those with groups take the expert ids, if there are any.
  ffi::Error set_batch(uint32_t summed_axes);
  ffi::Error set_row_groups(const Buffer& bounds, bool are_sizes, bool has_ids,
                            bool skips_unrouted);
  ffi::Error set_contracted_groups(const Buffer& bounds, bool are_sizes, bool has_ids, int experts);
  ffi::Error set_unsorted_pairs(const Buffer& expert_ids);

  // Takes the epilogue's inputs and the results, whose last `padding` columns are padding.
  ffi::Error set_fusion(ffi::Span<const int32_t> repeats, ffi::Span<const float> constants,
                        int padding);

  // `workers` is how many tiles to work on at once. If K is split, that must be all of them.
  ffi::Error launch(int64_t workers);

 private:
  ffi::Error set_operand(const Buffer& buffer, const OperandSignature& operand, Matrices& matrices,
                         int& mn, int& k);
  bool quantizes_x() const { return s_.x.stored != s_.element; }
  ffi::Error take_weight_scales(WeightScales& scales);
  ffi::Error take_second(const char* name, const Buffer& first, Type type, Buffer& second);
  ffi::Error set_maps(const Buffer& buffer, const OperandSignature& operand, int mn,
                      OperandMaps& maps);
  ffi::Error set_groups(const Buffer& bounds, bool are_sizes, bool has_ids, int64_t experts);
  ffi::Error set_input(const InputPort& port, int repeat, Input& input);
  ffi::Error set_output(const OutputPort& port, Output& output);
  ffi::Error set_workspace(int64_t tiles);
  ffi::Error set_tile_counter();

  const Launcher& launcher_;
  const Signature& s_;
  BufferList<ffi::RemainingArgs> arguments_;
  BufferList<ffi::RemainingRets> results_;
  Buffer x_, w_;
  int64_t result_rows_ = 0, group_rows_ = 0;
  PairedParams p_ = {};
};

}  // namespace jax_gemm
