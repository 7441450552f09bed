// The Python module: it hands the handlers to jax.ffi, and does nothing else.

#include <nanobind/nanobind.h>

#include "handlers.h"

namespace nb = nanobind;

namespace jax_gemm {
namespace {

ffi::Error initialize(cuda::Stream stream, ffi::Dictionary attributes, ffi::RemainingArgs,
                      ffi::RemainingRets) {
  const auto image = attributes.get<KernelImage>("kernel");
  JG_REQUIRE(image.has_value(), "the attribute `kernel` must hold a build, a name and a cubin");
  return Launcher(stream).open(image.value());
}

nb::dict stages(XLA_FFI_Handler* execute) {
  nb::dict handlers;
  handlers["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize_handler));
  handlers["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
  return handlers;
}

}  // namespace

JG_DEFINE_HANDLER(initialize_handler, initialize,
                  ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                      .Ctx<ffi::PlatformStream<cuda::Stream>>()
                      .Attrs()
                      .RemainingArgs()
                      .RemainingRets());

NB_MODULE(handlers, module) {
  nb::dict targets;
  targets["jax_gemm_batched"] = stages(batched_handler);
  targets["jax_gemm_fp8"] = stages(fp8_handler);
  targets["jax_gemm_grouped"] = stages(grouped_handler);
  targets["jax_gemm_grouped_fp8"] = stages(grouped_fp8_handler);
  targets["jax_gemm_grouped_wgrad"] = stages(grouped_wgrad_handler);
  targets["jax_gemm_grouped_fp8_wgrad"] = stages(grouped_fp8_wgrad_handler);
  targets["jax_gemm_unsorted"] = stages(unsorted_handler);
  targets["jax_gemm_quantize"] = stages(quantize_handler);
  targets["jax_gemm_quantize_columns"] = stages(quantize_columns_handler);
  targets["jax_gemm_route"] = stages(route_handler);
  targets["jax_gemm_combine"] = stages(combine_handler);
  module.attr("TARGETS") = targets;
  module.attr("BUILD") = JAX_GEMM_BUILD;
  module.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jax_gemm
