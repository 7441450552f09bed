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
                 ffi::Result<IndexVector> tokens_buffer, ffi::Result<IndexMatrix> rows_buffer) {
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
  JG_RETURN_IF_ERROR(check_apart({ids}, {offsets, pairs, tokens, rows}));

  RouteParams params = {ids.data<int>(),    offsets.data<int>(),       pairs.data<int>(),
                        tokens.data<int>(), rows.data<int>(),          int(pairs.columns()),
                        int(ids.columns()), int(offsets.columns() - 1)};
  // Every CTA reads all the ids, so more CTAs than this cost more than they save.
  constexpr int64_t kMaxCtas = 64;
  const int64_t ctas = ceil_div(params.pair_count, launcher.signature().threads);
  return launcher.launch(launcher.kernel().entry, &params, std::min(ctas, kMaxCtas),
                         ceil_div(offsets.columns(), kRouteExpertsPerCta));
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
                      .Ret<IndexMatrix>());
JG_DEFINE_HANDLER(combine_handler, combine,
                  bind_kernel()
                      .Arg<ffi::AnyBuffer>()
                      .Arg<IndexMatrix>()
                      .OptionalArg<ffi::BufferR2<ffi::F32>>()
                      .Ret<ffi::AnyBuffer>());

}  // namespace jax_gemm
