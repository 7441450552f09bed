// The handlers of the kernels that quantise an array to FP8.

#include "buffer.h"
#include "handlers.h"

namespace jax_gemm {
namespace {

ffi::Error take_values(BufferList<ffi::RemainingRets>& results, const char* name, int64_t rows,
                       int64_t columns, Buffer& values) {
  JG_RETURN_IF_ERROR(results.take(name, values));
  JG_RETURN_IF_ERROR(values.check(Type::kE4M3, 2));
  JG_REQUIRE(columns % kQuantizeThreadElements == 0, values, " must have a multiple of ",
             kQuantizeThreadElements, " columns");
  return values.check_size(rows, columns);
}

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
    JG_RETURN_IF_ERROR(take_values(results, "the transposed values", input.rows() / rows * columns,
                                   rows, transposed));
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
                            ffi::BufferR1<ffi::S32> index_buffer,
                            std::optional<ffi::BufferR2<ffi::F32>> input_scales_buffer,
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
  JG_RETURN_IF_ERROR(values.check_size(input.columns(), index.columns()));
  JG_RETURN_IF_ERROR(scales.check_size(blocks, input.columns()));
  JG_REQUIRE(input_scales_buffer.has_value() == (s.scale_block > 0), input,
             " must come with scales if and only if it is FP8");
  Buffer input_scales;
  if (input_scales_buffer) {
    input_scales = Buffer("a's scales", *input_scales_buffer);
    JG_RETURN_IF_ERROR(
        input_scales.check_size(input.rows(), ceil_div(input.columns(), s.scale_block)));
  }

  const int64_t column_tiles = ceil_div(input.columns(), kQuantizeTileSize);
  BufferList results(others);
  Buffer row_values, row_scales;
  if (s.ports.output_count > 2) {
    JG_RETURN_IF_ERROR(
        take_values(results, "the rows' values", input.rows(), input.columns(), row_values));
    JG_RETURN_IF_ERROR(results.take("the rows' scales", row_scales));
    JG_RETURN_IF_ERROR(row_scales.check(Type::kF32, 2, 4));
    JG_RETURN_IF_ERROR(row_scales.check_size(input.rows(), column_tiles));
  }
  JG_RETURN_IF_ERROR(results.check_finished("results"));
  JG_RETURN_IF_ERROR(
      check_apart({input, index, input_scales}, {values, scales, row_values, row_scales}));

  QuantizeColumnsParams params = {input.data(),
                                  input_scales.data<float>(),
                                  index.data<int>(),
                                  values.data(),
                                  scales.data<float>(),
                                  row_values.data(),
                                  row_scales.data<float>(),
                                  int(input.rows()),
                                  int(input.columns()),
                                  blocks};
  return launcher.launch(launcher.kernel().entry, &params, blocks * column_tiles);
}

}  // namespace

JG_DEFINE_HANDLER(quantize_columns_handler, quantize_columns,
                  bind_kernel()
                      .Arg<ffi::AnyBuffer>()
                      .Arg<ffi::BufferR1<ffi::S32>>()
                      .OptionalArg<ffi::BufferR2<ffi::F32>>()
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
