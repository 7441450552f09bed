// The handlers of the kernels that quantise an array to FP8.

#include "buffer.h"
#include "handlers.h"

namespace jax_gemm {
namespace {

ffi::Error quantize(cuda::Stream stream, KernelImage image, ffi::AnyBuffer input_buffer,
                    ffi::Result<ffi::AnyBuffer> values_buffer,
                    ffi::ResultBuffer<ffi::F32> scales_buffer, ffi::RemainingRets others) {
  Launcher launcher(stream);
  JG_RETURN_IF_ERROR(launcher.open(image, KernelKind::kQuantize));
  const Signature& s = launcher.signature();
  const Buffer input("a", input_buffer), values("values", *values_buffer),
      scales("scales", *scales_buffer);
  JG_RETURN_IF_ERROR(input.check(s.element, 2));
  JG_REQUIRE(input.columns() % kQuantizeThreadElements == 0, input, " must have a multiple of ",
             kQuantizeThreadElements, " columns");
  JG_RETURN_IF_ERROR(values.check(Type::kE4M3, 2));
  JG_RETURN_IF_ERROR(values.check_size(input.rows(), input.columns()));

  const int rows = input.axis(-2), columns = input.columns();
  const int row_blocks = ceil_div(rows, s.scale_rows);
  const int column_blocks = ceil_div(columns, s.scale_block);
  JG_RETURN_IF_ERROR(scales.check_size(input.rows() / rows * row_blocks, column_blocks));
  const int64_t blocks = scales.rows() * column_blocks;
  JG_REQUIRE(blocks <= kMaxRows, input, " has too many blocks");

  BufferList results(others);
  Buffer transposed;
  if (s.ports.output_count > 2) {
    JG_RETURN_IF_ERROR(results.take("the transposed values", transposed));
    JG_RETURN_IF_ERROR(transposed.check(Type::kE4M3, 2));
    JG_REQUIRE(rows % kQuantizeThreadElements == 0, transposed, " must have a multiple of ",
               kQuantizeThreadElements, " columns");
    JG_RETURN_IF_ERROR(transposed.check_size(input.rows() / rows * columns, rows));
  }
  JG_RETURN_IF_ERROR(results.check_finished("results"));
  JG_RETURN_IF_ERROR(check_apart({input}, {values, scales, transposed}));

  QuantizeParams params = {input.data(),      values.data(), scales.data<float>(),
                           transposed.data(), rows,          columns,
                           row_blocks,        column_blocks, int(blocks)};
  const int threads_per_scale = s.scale_rows * s.scale_block / kQuantizeThreadElements;
  return launcher.launch(launcher.kernel().entry, &params,
                         ceil_div(blocks, s.threads / threads_per_scale));
}

ffi::Error quantize_columns(cuda::Stream stream, KernelImage image, ffi::AnyBuffer input_buffer,
                            ffi::BufferR1<ffi::S32> index_buffer, bool is_ordered,
                            ffi::RemainingArgs other_arguments,
                            ffi::Result<ffi::AnyBuffer> values_buffer,
                            ffi::ResultBuffer<ffi::F32> scales_buffer, ffi::RemainingRets others) {
  Launcher launcher(stream);
  JG_RETURN_IF_ERROR(launcher.open(image, KernelKind::kQuantizeColumns));
  const Signature& s = launcher.signature();
  const Buffer input("a", input_buffer), index("the row index", index_buffer),
      values("values", *values_buffer), scales("scales", *scales_buffer);
  JG_RETURN_IF_ERROR(input.check(s.element, 2));
  JG_REQUIRE(input.columns() % 16 == 0, input, " must have a multiple of 16 columns");
  JG_RETURN_IF_ERROR(index.check_indices());
  JG_REQUIRE(index.columns() % s.scale_rows == 0, index, " must be whole blocks of ", s.scale_rows);
  const int blocks = index.columns() / s.scale_rows;
  JG_RETURN_IF_ERROR(values.check(Type::kE4M3, 2));
  JG_RETURN_IF_ERROR(values.check_size(blocks * input.columns(), s.scale_rows));
  JG_RETURN_IF_ERROR(scales.check_size(blocks, input.columns()));

  BufferList arguments(other_arguments);
  Buffer input_scales;
  if (s.scale_block > 0) {
    JG_RETURN_IF_ERROR(arguments.take("a's scales", input_scales));
    JG_RETURN_IF_ERROR(input_scales.check(Type::kF32, 2, 4));
    JG_RETURN_IF_ERROR(
        input_scales.check_size(input.rows(), ceil_div(input.columns(), s.scale_block)));
  }

  const int64_t column_tiles = ceil_div(input.columns(), kQuantizeTileSize);
  BufferList results(others);
  Buffer destinations, row_values, row_scales;
  int64_t output_rows = 0;
  if (s.ports.output_count > 2) {
    JG_RETURN_IF_ERROR(arguments.take("the rows' destinations", destinations));
    JG_RETURN_IF_ERROR(destinations.check_indices());
    JG_RETURN_IF_ERROR(destinations.check_size(1, index.columns()));
    JG_RETURN_IF_ERROR(results.take("the rows' values", row_values));
    JG_RETURN_IF_ERROR(row_values.check(Type::kE4M3, 2));
    JG_RETURN_IF_ERROR(row_values.check_size(output_rows = row_values.rows(), input.columns()));
    JG_RETURN_IF_ERROR(results.take("the rows' scales", row_scales));
    JG_RETURN_IF_ERROR(row_scales.check(Type::kF32, 2, 4));
    JG_RETURN_IF_ERROR(row_scales.check_size(output_rows, column_tiles));
  }
  Buffer order;
  if (is_ordered) {
    JG_RETURN_IF_ERROR(arguments.take("the blocks' order", order));
    JG_RETURN_IF_ERROR(order.check_indices());
    JG_RETURN_IF_ERROR(order.check_size(1, blocks));
  }
  JG_RETURN_IF_ERROR(arguments.check_finished("arguments"));
  JG_RETURN_IF_ERROR(results.check_finished("results"));
  JG_RETURN_IF_ERROR(check_apart({input, index, input_scales, destinations, order},
                                 {values, scales, row_values, row_scales}));

  QuantizeColumnsParams params = {input.data(),
                                  input_scales.data<float>(),
                                  index.data<int>(),
                                  order.data<int>(),
                                  destinations.data<int>(),
                                  values.data(),
                                  scales.data<float>(),
                                  row_values.data(),
                                  row_scales.data<float>(),
                                  int(input.rows()),
                                  int(output_rows),
                                  int(input.columns()),
                                  blocks};
  return launcher.launch(launcher.kernel().entry, &params, blocks * column_tiles);
}

}  // namespace

JG_DEFINE_HANDLER(quantize_columns_handler, quantize_columns,
                  bind_kernel()
                      .Arg<ffi::AnyBuffer>()
                      .Arg<ffi::BufferR1<ffi::S32>>()
                      .Attr<bool>("is_ordered")
                      .RemainingArgs()
                      .Ret<ffi::AnyBuffer>()
                      .Ret<ffi::Buffer<ffi::F32>>()
                      .RemainingRets());
JG_DEFINE_HANDLER(quantize_handler, quantize,
                  bind_kernel()
                      .Arg<ffi::AnyBuffer>()
                      .Ret<ffi::AnyBuffer>()
                      .Ret<ffi::Buffer<ffi::F32>>()
                      .RemainingRets());

}  // namespace jax_gemm
