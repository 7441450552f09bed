// The typed handlers of the GEMMs. Arguments that depend on the kernel follow the fixed ones: row
// indices, a weight-only w's scales, second operands, a second w's scales, expert ids, then the
// epilogue's operands.
//
// Dgrad, and a dense wgrad, use the forward handlers with other operand layouts. Only the grouped
// wgrad needs its own, because its groups divide K.

#include "gemm_call.h"
#include "handlers.h"

namespace jax_gemm {
namespace {

using Fp8 = ffi::AnyBuffer;  // XLA has no typed buffer for it; GemmCall checks it
using Scales = ffi::Buffer<ffi::F32>;
using Bounds = ffi::BufferR1<ffi::S32>;
using Repeats = ffi::Span<const int32_t>;
using Constants = ffi::Span<const float>;

// Runs `describe` between the steps that all GEMMs share.
template <class Describe>
ffi::Error run(KernelKind kind, cuda::Stream stream, const KernelImage& image, int64_t workers,
               Repeats repeats, Constants constants, int32_t padding, const Buffer& x,
               const Buffer& w, ffi::RemainingArgs arguments, ffi::RemainingRets results,
               Describe describe) {
  Launcher launcher(stream);
  JG_RETURN_IF_ERROR(launcher.open(image, kind));
  GemmCall call(launcher, arguments, results);
  JG_RETURN_IF_ERROR(call.set_operands(x, w));
  JG_RETURN_IF_ERROR(describe(call));
  JG_RETURN_IF_ERROR(call.set_fusion(repeats, constants, padding));
  return call.launch(workers);
}

auto bind_gemm() {
  return bind_kernel()
      .Attr<int64_t>("workers")
      .Attr<Repeats>("repeats")
      .Attr<Constants>("constants")
      .Attr<int32_t>("padding");
}

ffi::Error batched(cuda::Stream stream, KernelImage image, int64_t workers, Repeats repeats,
                   Constants constants, int32_t padding, ffi::AnyBuffer x, ffi::AnyBuffer w,
                   uint32_t summed_axes, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return run(KernelKind::kBatched, stream, image, workers, repeats, constants, padding, {"x", x},
             {"w", w}, arguments, results,
             [&](GemmCall& call) { return call.set_batch(summed_axes); });
}

ffi::Error fp8(cuda::Stream stream, KernelImage image, int64_t workers, Repeats repeats,
               Constants constants, int32_t padding, Fp8 x, Fp8 w, Scales x_scales, Scales w_scales,
               int32_t block_n, uint32_t summed_axes, ffi::RemainingArgs arguments,
               ffi::RemainingRets results) {
  return run(KernelKind::kBatched, stream, image, workers, repeats, constants, padding, {"x", x},
             {"w", w}, arguments, results, [&](GemmCall& call) {
               JG_RETURN_IF_ERROR(
                   call.set_scales({"x_scales", x_scales}, {"w_scales", w_scales}, block_n));
               return call.set_batch(summed_axes);
             });
}

ffi::Error grouped(cuda::Stream stream, KernelImage image, int64_t workers, Repeats repeats,
                   Constants constants, int32_t padding, ffi::AnyBuffer x, ffi::AnyBuffer w,
                   Bounds bounds, bool are_sizes, bool has_ids, bool skips_unrouted,
                   ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return run(KernelKind::kGrouped, stream, image, workers, repeats, constants, padding, {"x", x},
             {"w", w}, arguments, results, [&](GemmCall& call) {
               return call.set_row_groups({"bounds", bounds}, are_sizes, has_ids, skips_unrouted);
             });
}

ffi::Error grouped_fp8(cuda::Stream stream, KernelImage image, int64_t workers, Repeats repeats,
                       Constants constants, int32_t padding, Fp8 x, Fp8 w, Scales x_scales,
                       Scales w_scales, int32_t block_n, Bounds bounds, bool are_sizes,
                       bool has_ids, bool skips_unrouted, ffi::RemainingArgs arguments,
                       ffi::RemainingRets results) {
  return run(KernelKind::kGrouped, stream, image, workers, repeats, constants, padding, {"x", x},
             {"w", w}, arguments, results, [&](GemmCall& call) {
               JG_RETURN_IF_ERROR(
                   call.set_scales({"x_scales", x_scales}, {"w_scales", w_scales}, block_n));
               return call.set_row_groups({"bounds", bounds}, are_sizes, has_ids, skips_unrouted);
             });
}

ffi::Error grouped_wgrad(cuda::Stream stream, KernelImage image, int64_t workers, Repeats repeats,
                         Constants constants, int32_t padding, ffi::AnyBuffer a, ffi::AnyBuffer b,
                         Bounds bounds, bool are_sizes, bool has_ids, int32_t experts,
                         ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return run(KernelKind::kGroupedWgrad, stream, image, workers, repeats, constants, padding,
             {"a", a}, {"b", b}, arguments, results, [&](GemmCall& call) {
               return call.set_contracted_groups({"bounds", bounds}, are_sizes, has_ids, experts);
             });
}

ffi::Error grouped_fp8_wgrad(cuda::Stream stream, KernelImage image, int64_t workers,
                             Repeats repeats, Constants constants, int32_t padding, Fp8 a, Fp8 b,
                             Scales a_scales, Scales b_scales, int32_t block_n, Bounds bounds,
                             bool are_sizes, bool has_ids, int32_t experts,
                             ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return run(KernelKind::kGroupedWgrad, stream, image, workers, repeats, constants, padding,
             {"a", a}, {"b", b}, arguments, results, [&](GemmCall& call) {
               JG_RETURN_IF_ERROR(
                   call.set_scales({"a_scales", a_scales}, {"b_scales", b_scales}, block_n));
               return call.set_contracted_groups({"bounds", bounds}, are_sizes, has_ids, experts);
             });
}

ffi::Error unsorted(cuda::Stream stream, KernelImage image, int64_t workers, Repeats repeats,
                    Constants constants, int32_t padding, ffi::AnyBuffer x, ffi::AnyBuffer w,
                    ffi::BufferR1<ffi::S32> expert_ids, int32_t block_n,
                    ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return run(KernelKind::kUnsorted, stream, image, workers, repeats, constants, padding, {"x", x},
             {"w", w}, arguments, results, [&](GemmCall& call) {
               JG_RETURN_IF_ERROR(call.take_scales(block_n));
               return call.set_unsorted_pairs({"expert_ids", expert_ids});
             });
}

auto bind_operands() { return bind_gemm().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>(); }

auto bind_scaled_operands() {
  return bind_gemm().Arg<Fp8>().Arg<Fp8>().Arg<Scales>().Arg<Scales>().Attr<int32_t>("block_n");
}

template <class Binding>
auto with_groups(Binding binding) {
  return std::move(binding)
      .template Arg<Bounds>()
      .template Attr<bool>("are_sizes")
      .template Attr<bool>("has_ids");
}

}  // namespace

JG_DEFINE_HANDLER(batched_handler, batched,
                  bind_operands().Attr<uint32_t>("summed_axes").RemainingArgs().RemainingRets());
JG_DEFINE_HANDLER(
    fp8_handler, fp8,
    bind_scaled_operands().Attr<uint32_t>("summed_axes").RemainingArgs().RemainingRets());
JG_DEFINE_HANDLER(
    grouped_handler, grouped,
    with_groups(bind_operands()).Attr<bool>("skips_unrouted").RemainingArgs().RemainingRets());
JG_DEFINE_HANDLER(grouped_fp8_handler, grouped_fp8,
                  with_groups(bind_scaled_operands())
                      .Attr<bool>("skips_unrouted")
                      .RemainingArgs()
                      .RemainingRets());
JG_DEFINE_HANDLER(
    grouped_wgrad_handler, grouped_wgrad,
    with_groups(bind_operands()).Attr<int32_t>("experts").RemainingArgs().RemainingRets());
JG_DEFINE_HANDLER(
    grouped_fp8_wgrad_handler, grouped_fp8_wgrad,
    with_groups(bind_scaled_operands()).Attr<int32_t>("experts").RemainingArgs().RemainingRets());
JG_DEFINE_HANDLER(unsorted_handler, unsorted,
                  bind_operands()
                      .Arg<ffi::BufferR1<ffi::S32>>()
                      .Attr<int32_t>("block_n")
                      .RemainingArgs()
                      .RemainingRets());

}  // namespace jax_gemm
