// The handlers of the kernels around an MoE layer's GEMMs: route and combine.

#include <algorithm>

#include "buffer.h"
#include "handlers.h"

namespace jax_gemm {
namespace {

using IndexMatrix = ffi::BufferR2<ffi::S32>;
using IndexVector = ffi::BufferR1<ffi::S32>;

ffi::Error route(cuda::Stream stream, KernelImage image, IndexMatrix ids_buffer,
                 ffi::Result<IndexVector> offsets_buffer, ffi::Result<IndexVector> pairs_buffer,
                 ffi::Result<IndexVector> tokens_buffer, ffi::Result<IndexMatrix> rows_buffer,
                 std::optional<ffi::Result<IndexMatrix>> counts_buffer) {
  Launcher launcher(stream);
  JG_RETURN_IF_ERROR(launcher.open(image, KernelKind::kRoute));
  const Buffer ids("expert_ids", ids_buffer), offsets("offsets", *offsets_buffer),
      pairs("pairs", *pairs_buffer), tokens("tokens", *tokens_buffer), rows("rows", *rows_buffer);
  JG_RETURN_IF_ERROR(ids.check(Type::kS32, 2, 4));
  JG_RETURN_IF_ERROR(offsets.check_indices());
  JG_RETURN_IF_ERROR(pairs.check_indices());
  JG_RETURN_IF_ERROR(pairs.check_size(1, ids.rows() * ids.columns()));
  JG_RETURN_IF_ERROR(tokens.check_size(1, pairs.columns()));
  JG_RETURN_IF_ERROR(rows.check_size(ids.rows(), ids.columns()));

  const Signature& s = launcher.signature();
  const Kernel& kernel = launcher.kernel();
  // Where every CTA reads all the ids, more CTAs than this cost more than they save.
  constexpr int64_t kMaxCtas = 64;
  int64_t ctas = std::min(ceil_div(pairs.columns(), s.threads), kMaxCtas);
  Buffer counts;
  JG_REQUIRE(counts_buffer.has_value() == (kernel.finish != nullptr),
             "the call must have a result for counts if and only if its kernel counts first");
  if (counts_buffer) {
    counts = Buffer("the counts", **counts_buffer);
    JG_RETURN_IF_ERROR(counts.check(Type::kS32, 2, 4));
    JG_RETURN_IF_ERROR(counts.check_size(ctas = counts.rows(), s.workspace_bytes / sizeof(int)));
    JG_REQUIRE(offsets.columns() <= counts.columns(), offsets, " must fit in a row of ", counts);
  }
  JG_RETURN_IF_ERROR(check_apart({ids}, {offsets, pairs, tokens, rows, counts}));

  RouteParams params = {ids.data<int>(),      offsets.data<int>(), pairs.data<int>(),
                        tokens.data<int>(),   rows.data<int>(),    counts.data<int>(),
                        int(pairs.columns()), int(ids.columns()),  int(offsets.columns() - 1)};
  JG_RETURN_IF_ERROR(launcher.launch(kernel.entry, &params, ctas,
                                     ceil_div(offsets.columns(), kRouteExpertsPerCta)));
  return kernel.finish ? launcher.launch(kernel.finish, &params, ctas) : ffi::Error::Success();
}

ffi::Error combine(cuda::Stream stream, KernelImage image, ffi::AnyBuffer y_buffer,
                   IndexMatrix rows_buffer, std::optional<ffi::BufferR2<ffi::F32>> weights_buffer,
                   ffi::Result<ffi::AnyBuffer> out_buffer) {
  Launcher launcher(stream);
  JG_RETURN_IF_ERROR(launcher.open(image, KernelKind::kCombine));
  const Signature& s = launcher.signature();
  const Buffer y("y", y_buffer), rows("rows", rows_buffer), out("the result", *out_buffer);
  JG_RETURN_IF_ERROR(y.check(s.element, 2));
  JG_REQUIRE(y.columns() % 8 == 0, y, " must have a multiple of 8 columns");
  JG_RETURN_IF_ERROR(rows.check(Type::kS32, 2, 4));
  JG_RETURN_IF_ERROR(out.check(s.ports.outputs[0].type, 2));
  JG_RETURN_IF_ERROR(out.check_size(rows.rows(), y.columns()));
  Buffer weights;
  if (weights_buffer) {
    weights = Buffer("weights", *weights_buffer);
    JG_RETURN_IF_ERROR(weights.check_size(rows.rows(), rows.columns()));
  }
  JG_RETURN_IF_ERROR(check_apart({y, rows, weights}, {out}));

  CombineParams params = {
      y.data(),         rows.data<int>(), weights.data<float>(), out.data(),
      int(rows.rows()), int(y.rows()),    int(rows.columns()),   int(y.columns() / 8)};
  const int64_t warps = rows.rows() * ceil_div(y.columns(), s.ports.outputs[0].columns);
  return launcher.launch(launcher.kernel().entry, &params, ceil_div(warps * 32, s.threads));
}

}  // namespace

JG_DEFINE_HANDLER(route_handler, route,
                  bind_kernel()
                      .Arg<IndexMatrix>()
                      .Ret<IndexVector>()
                      .Ret<IndexVector>()
                      .Ret<IndexVector>()
                      .Ret<IndexMatrix>()
                      .OptionalRet<IndexMatrix>());
JG_DEFINE_HANDLER(combine_handler, combine,
                  bind_kernel()
                      .Arg<ffi::AnyBuffer>()
                      .Arg<IndexMatrix>()
                      .OptionalArg<ffi::BufferR2<ffi::F32>>()
                      .Ret<ffi::AnyBuffer>());

}  // namespace jax_gemm
