// The custom calls' handlers.
#pragma once

#include "kernel.h"

namespace jax_gemm {

// The initialize stage of every call: loads its kernel, which must not happen during a capture.
XLA_FFI_DECLARE_HANDLER_SYMBOL(initialize_handler);

XLA_FFI_DECLARE_HANDLER_SYMBOL(batched_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(fp8_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(grouped_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(grouped_fp8_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(grouped_wgrad_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(unsorted_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(grouped_fp8_wgrad_handler);

XLA_FFI_DECLARE_HANDLER_SYMBOL(quantize_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(quantize_columns_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(route_handler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(combine_handler);

// Every handler's first parameters are the stream and the kernel.
inline auto bind_kernel() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>().Attr<KernelImage>("kernel");
}

#define JG_DEFINE_HANDLER(symbol, function, binding) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function, binding, {ffi::Traits::kCmdBufferCompatible})

}  // namespace jax_gemm

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_gemm::KernelImage,
                                      xla::ffi::StructMember<std::string_view>("build"),
                                      xla::ffi::StructMember<std::string_view>("name"),
                                      xla::ffi::StructMember<std::string_view>("cubin"));
