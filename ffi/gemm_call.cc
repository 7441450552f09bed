#include "gemm_call.h"

#include <algorithm>
#include <random>

#include "tensor_map.h"

namespace jax_gemm {
namespace {

// One of `parts` equal runs of the buffer's columns.
MatrixView view_of(const Buffer& buffer, Type type, int part = 0, int parts = 1) {
  const int64_t columns = buffer.columns() / parts;
  return {buffer.data() + part * columns * size_of(type), type, buffer.rows(), columns,
          buffer.columns() * size_of(type)};
}

// The tile counter's init tag. It is random, so that stale data in the counter's buffer cannot be
// mistaken for it, and never zero.
uint64_t counter_init_tag() {
  static const uint64_t init_tag = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>(1, UINT64_MAX)(entropy);
  }();
  return init_tag;
}

}  // namespace

ffi::Error GemmCall::set_operand(const Buffer& buffer, const OperandSignature& operand,
                                 Matrices& matrices, int& mn, int& k) {
  JG_RETURN_IF_ERROR(buffer.check(operand.stored, 2));
  arguments_.note(buffer);
  const int row_bytes = buffer.columns() * size_of(operand.stored);
  JG_REQUIRE(row_bytes % 16 == 0, buffer, " must have rows of a multiple of 16 bytes");
  matrices = {buffer.data(), nullptr, int(buffer.axis(-2)), row_bytes};

  int rows = matrices.rows;
  if (operand.gathered) {
    JG_REQUIRE(buffer.rank() == 2, buffer, " must be a matrix, since its rows are gathered");
    Buffer index;
    JG_RETURN_IF_ERROR(arguments_.take("the row index", index));
    JG_RETURN_IF_ERROR(index.check_indices());
    matrices.row_index = index.data<int>();
    rows = index.columns();
  }
  const int columns = buffer.columns() * operand.packing;
  mn = operand.k_major ? rows : columns;
  k = operand.k_major ? columns : rows;
  return ffi::Error::Success();
}

ffi::Error GemmCall::set_maps(const Buffer& buffer, const OperandSignature& operand, int mn,
                              OperandMaps& maps) {
  if (operand.box_rows == 0) return ffi::Error::Success();
  const auto encode = [&](TensorMap& map, int rows) {
    return rows ? encode_tensor_map(map, view_of(buffer, operand.stored), rows, operand.box_bytes)
                : ffi::Error::Success();
  };
  JG_RETURN_IF_ERROR(encode(maps.whole, operand.box_rows));
  JG_RETURN_IF_ERROR(encode(maps.short_box, operand.has_short_box ? kShortBoxRows : 0));
  return encode(maps.edge, operand.has_edge ? mn % operand.box_rows : 0);
}

ffi::Error GemmCall::set_operands(const Buffer& x, const Buffer& w) {
  x_ = x, w_ = w;
  int x_k, w_n;
  JG_RETURN_IF_ERROR(set_operand(x, s_.x, p_.x, p_.m, x_k));
  JG_RETURN_IF_ERROR(set_operand(w, s_.w, p_.w, w_n, p_.k));
  // x's rows may be padded with zeros where w's need not be, which spares a copy of the weight.
  const bool is_padded = s_.x.k_major && !s_.w.k_major && x_k == ceil_div(p_.k, 8) * 8;
  JG_REQUIRE(x_k == p_.k || is_padded, x, " and ", w, " must have the same K");
  if (s_.kind == KernelKind::kGroupedWgrad && s_.scale_block > 0) {
    JG_REQUIRE(x.rank() == 3 && w.rank() == 3 && x.axis(0) == w.axis(0) && p_.k == s_.scale_block &&
                   x.axis(0) <= kMaxRows / p_.k,
               x, " and ", w, " must have a matrix for each scale block of K");
    p_.k *= x.axis(0);
  }
  const int parts_in_w = s_.pairing == Pairing::kHalves ? 1 : s_.parts;
  JG_REQUIRE(parts_in_w == 1 || w_n % (s_.w.k_major ? 2 : 16) == 0, w,
             " must have two aligned halves");
  p_.n = w_n / parts_in_w;
  p_.up_offset = w_n - p_.n;
  JG_REQUIRE(s_.last_plane_start < p_.n, w, " must have a column in every plane");
  JG_RETURN_IF_ERROR(set_maps(x, s_.x, p_.m, p_.x_maps));
  JG_RETURN_IF_ERROR(set_maps(w, s_.w, p_.n, p_.w_maps));
  JG_RETURN_IF_ERROR(take_weight_scales(p_.scales.w));

  Buffer second;
  if (s_.pairing == Pairing::kTerms) {
    JG_RETURN_IF_ERROR(take_second("the second x", x, s_.element, second));
    p_.x2 = second.data();
    JG_RETURN_IF_ERROR(set_maps(second, s_.x, p_.m, p_.x2_maps));
  }
  if (s_.pairing == Pairing::kNone) return ffi::Error::Success();
  JG_RETURN_IF_ERROR(take_second("the second w", w, s_.w.stored, second));
  p_.w2 = second.data();
  JG_RETURN_IF_ERROR(set_maps(second, s_.w, p_.n, p_.w2_maps));
  return take_weight_scales(p_.w2_scales);
}

ffi::Error GemmCall::take_weight_scales(WeightScales& scales) {
  const WeightFormat& format = s_.w_format;
  if (format.code == Code::kNone) return ffi::Error::Success();
  const int64_t matrices = w_.rows() / p_.w.rows, parts = p_.up_offset ? 2 : 1;
  const int k_step = format.is_packed() ? 1 : 4 / size_of(format.scale);
  const int k_blocks = p_.scales.k_blocks =
      ceil_div(ceil_div(w_.columns() * s_.w.packing, format.block_k), k_step) * k_step;
  const int n_blocks = p_.scales.n_blocks =
      format.is_packed()
          ? parts * ceil_div(p_.w.rows / parts, kPackedScaleColumns) * kPackedScaleColumns
          : ceil_div(p_.w.rows, format.block_n);

  const auto take = [&](const char* name, Type type, int rows, int columns, const char*& data) {
    Buffer buffer;
    JG_RETURN_IF_ERROR(arguments_.take(name, buffer));
    JG_RETURN_IF_ERROR(buffer.check(type, 2, format.is_packed() ? 16 : 4));
    data = buffer.data();
    return buffer.check_size(matrices * rows, columns);
  };
  if (!format.is_packed())
    return take("w's scales", format.scale, n_blocks, k_blocks, scales.values);
  JG_RETURN_IF_ERROR(take("w's scales", format.scale, k_blocks, n_blocks, scales.values));
  if (format.has_zeros) {
    JG_RETURN_IF_ERROR(take("w's zeros", Type::kU8, k_blocks, n_blocks, scales.zeros));
  }
  return format.has_multiplier ? take("w's multiplier", Type::kF32, 1, n_blocks, scales.multiplier)
                               : ffi::Error::Success();
}

ffi::Error GemmCall::take_second(const char* name, const Buffer& first, Type type, Buffer& second) {
  JG_RETURN_IF_ERROR(arguments_.take(name, second));
  // Only scales are float32, and they are read one at a time.
  JG_RETURN_IF_ERROR(second.check(type, 2, type == Type::kF32 ? 4 : 16));
  return second.check_size(first.rows(), first.columns());
}

ffi::Error GemmCall::set_scales(const Buffer& x_scales, const Buffer& w_scales, int block_n) {
  JG_REQUIRE(s_.scale_block > 0, "the kernel takes no scales");
  JG_REQUIRE(block_n == 1 || block_n == 64 || block_n == 128, "block_n must be 1, 64 or 128, got ",
             block_n);
  arguments_.note(x_scales), arguments_.note(w_scales);
  p_.scales = {x_scales.data<float>(),
               {w_scales.data(), nullptr, nullptr},
               int(ceil_div(p_.k, s_.scale_block)),
               int(ceil_div(p_.n + p_.up_offset, block_n)),
               __builtin_ctz(block_n)};
  if (s_.kind == KernelKind::kGroupedWgrad) {
    const auto check = [&](const Buffer& scales, int columns) {
      JG_RETURN_IF_ERROR(scales.check(Type::kF32, 2, 8));
      return scales.check_size(p_.scales.k_blocks,
                               ceil_div(columns, kWgradScaleColumns) * kWgradScaleColumns);
    };
    JG_RETURN_IF_ERROR(check(x_scales, p_.m));
    return check(w_scales, p_.n);
  }
  if (!quantizes_x()) JG_RETURN_IF_ERROR(x_scales.check_size(x_.rows(), p_.scales.k_blocks));
  JG_RETURN_IF_ERROR(
      w_scales.check_size(w_.rows() / p_.w.rows * p_.scales.n_blocks, p_.scales.k_blocks));

  if (s_.pairing == Pairing::kNone) return ffi::Error::Success();
  Buffer second;
  JG_RETURN_IF_ERROR(take_second("the second w's scales", w_scales, Type::kF32, second));
  p_.w2_scales.values = second.data();
  return ffi::Error::Success();
}

ffi::Error GemmCall::take_scales(int block_n) {
  if (s_.scale_block == 0) return ffi::Error::Success();
  const auto take = [&](const char* name, Buffer& scales) {
    JG_RETURN_IF_ERROR(arguments_.take(name, scales));
    return scales.check(Type::kF32, 2, 4);
  };
  Buffer x_scales, w_scales;
  if (!quantizes_x()) JG_RETURN_IF_ERROR(take("x_scales", x_scales));
  JG_RETURN_IF_ERROR(take("w_scales", w_scales));
  return set_scales(x_scales, w_scales, block_n);
}

ffi::Error GemmCall::set_batch(uint32_t summed_axes) {
  const int axes = x_.rank() - 2;
  JG_REQUIRE(x_.rank() == w_.rank() && axes <= kMaxBatchAxes, x_, " and ", w_,
             " must have the same number of batch axes, at most ", kMaxBatchAxes);
  JG_REQUIRE(summed_axes >> axes == 0, "summed_axes names an axis that ", x_, " lacks");
  p_.batch.size = p_.summed.size = 1;
  int x_stride = 1, w_stride = 1;
  for (int i = axes - 1; i >= 0; --i) {
    const int x_size = x_.axis(i), w_size = w_.axis(i), size = std::max(x_size, w_size);
    JG_REQUIRE(x_size == w_size || x_size == 1 || w_size == 1, x_, " and ", w_,
               " must have batch axes that broadcast");
    Batch& batch = summed_axes >> i & 1 ? p_.summed : p_.batch;
    JG_REQUIRE(int64_t{batch.size} * size <= kMaxRows, "the batch of ", x_, " and ", w_,
               " is too large");
    batch.axes[batch.axis_count++] = {size, x_size > 1 ? x_stride : 0, w_size > 1 ? w_stride : 0};
    batch.size *= size;
    x_stride *= x_size, w_stride *= w_size;
  }
  result_rows_ = int64_t{p_.batch.size} * p_.m;
  return ffi::Error::Success();
}

ffi::Error GemmCall::set_groups(const Buffer& bounds, bool are_sizes, bool has_ids,
                                int64_t experts) {
  JG_RETURN_IF_ERROR(bounds.check_indices());
  arguments_.note(bounds);
  const int count = bounds.columns() - !are_sizes;
  p_.groups = {bounds.data<int>(), nullptr, count, int(experts), are_sizes, false};
  group_rows_ = count;
  if (!has_ids) {
    JG_REQUIRE(count == experts, bounds, " must describe one group for each of ", experts,
               " experts");
    return ffi::Error::Success();
  }
  Buffer ids;
  JG_RETURN_IF_ERROR(arguments_.take("expert_ids", ids));
  JG_RETURN_IF_ERROR(ids.check_indices());
  p_.groups.expert_ids = ids.data<int>();
  return ids.check_size(1, count);
}

ffi::Error GemmCall::set_row_groups(const Buffer& bounds, bool are_sizes, bool has_ids,
                                    bool skips_unrouted) {
  JG_REQUIRE(w_.rank() == 3, w_, " must have 3 axes");
  JG_REQUIRE(x_.rows() / p_.x.rows == s_.planes, x_, " must hold ", s_.planes, " planes");
  result_rows_ = p_.m;
  JG_RETURN_IF_ERROR(set_groups(bounds, are_sizes, has_ids, w_.axis(0)));
  p_.groups.skips_unrouted = skips_unrouted;
  return ffi::Error::Success();
}

ffi::Error GemmCall::set_contracted_groups(const Buffer& bounds, bool are_sizes, bool has_ids,
                                           int experts) {
  JG_REQUIRE(s_.scale_block > 0 || (x_.rank() == 2 && w_.rank() == 2), x_, " and ", w_,
             " must be matrices");
  JG_REQUIRE(experts > 0, "experts must be positive, got ", experts);
  result_rows_ = int64_t{experts} * p_.m;
  return set_groups(bounds, are_sizes, has_ids, experts);
}

ffi::Error GemmCall::set_unsorted_pairs(const Buffer& expert_ids) {
  JG_RETURN_IF_ERROR(expert_ids.check_indices());
  arguments_.note(expert_ids);
  JG_REQUIRE(w_.rank() == 3, w_, " must have 3 axes");
  result_rows_ = expert_ids.columns(), group_rows_ = w_.axis(0);
  JG_REQUIRE(p_.m == 1 && result_rows_ % x_.rows() == 0, x_,
             " must be matrices of one row, each for equally many of ", expert_ids);
  JG_REQUIRE(!quantizes_x() || p_.k % 16 == 0, x_, " must have a multiple of 16 columns");
  p_.groups = {nullptr, expert_ids.data<int>(), int(result_rows_), int(group_rows_), false, false};
  p_.pairs_per_x_row = result_rows_ / x_.rows();
  return ffi::Error::Success();
}

ffi::Error GemmCall::set_input(const InputPort& port, int repeat, Input& input) {
  Buffer buffer;
  JG_RETURN_IF_ERROR(arguments_.take("an epilogue operand", buffer));
  JG_RETURN_IF_ERROR(buffer.check(port.type, 2, size_of(port.type) * (port.by_column ? 2 : 1)));
  JG_REQUIRE(repeat > 0, "repeats must be positive, got ", repeat);
  input = {buffer.data(), int(ceil_div(p_.n, 2) * 2), int(buffer.rows()), repeat};
  const int64_t rows = port.rows == RowMap::kOnly    ? 1
                       : port.rows == RowMap::kSame  ? result_rows_
                       : port.rows == RowMap::kGroup ? group_rows_
                                                     : buffer.rows();
  JG_RETURN_IF_ERROR(buffer.check_size(rows, port.parts * (port.by_column ? input.pitch : 1)));

  for (int part = 0; part < port.parts && port.tile_input >= 0; ++part) {
    JG_RETURN_IF_ERROR(buffer.check(port.type, 2));
    JG_REQUIRE(input.pitch % 8 == 0, buffer, " must have rows of a multiple of 16 bytes");
    JG_RETURN_IF_ERROR(encode_tensor_map(p_.input_maps[port.tile_input + part],
                                         view_of(buffer, port.type, part, port.parts),
                                         kSubtileSize));
  }
  return ffi::Error::Success();
}

ffi::Error GemmCall::set_output(const OutputPort& port, Output& output) {
  Buffer buffer;
  JG_RETURN_IF_ERROR(results_.take("a result", buffer));
  JG_RETURN_IF_ERROR(buffer.check(port.type, 2));
  const bool is_reduced = port.store == Store::kRowSums || port.store == Store::kScales;
  output = {buffer.data(), int(is_reduced ? ceil_div(p_.n, port.columns) : ceil_div(p_.n, 8) * 8)};
  JG_RETURN_IF_ERROR(buffer.check_size(result_rows_, port.parts * output.pitch));

  for (int part = 0; part < port.parts; ++part) {
    if (s_.store_box_rows == 0 || !can_store_by_tma(port, part)) continue;
    JG_RETURN_IF_ERROR(encode_tensor_map(p_.store_maps[port.value + part],
                                         view_of(buffer, port.type, part, port.parts),
                                         store_box_rows_for(port.type, s_.store_box_rows)));
  }
  return ffi::Error::Success();
}

ffi::Error GemmCall::set_fusion(ffi::Span<const int32_t> repeats, ffi::Span<const float> constants,
                                int padding) {
  JG_REQUIRE(padding >= 0 && padding < std::min(p_.n, 16), "padding is out of range: ", padding);
  p_.unpadded_n = p_.n - padding;
  JG_REQUIRE(repeats.size() >= size_t(s_.ports.input_count),
             "repeats must have an entry for each epilogue operand");
  JG_REQUIRE(constants.size() <= kMaxConstants, "at most ", kMaxConstants, " constants fit");
  std::copy(constants.begin(), constants.end(), p_.constants);
  for (int i = 0; i < s_.ports.input_count; ++i) {
    JG_RETURN_IF_ERROR(set_input(s_.ports.inputs[i], repeats[i], p_.inputs[i]));
  }
  for (int i = 0; i < s_.ports.output_count; ++i) {
    JG_RETURN_IF_ERROR(set_output(s_.ports.outputs[i], p_.outputs[i]));
  }
  return ffi::Error::Success();
}

ffi::Error GemmCall::set_workspace(int64_t tiles) {
  Buffer workspace;
  JG_RETURN_IF_ERROR(results_.take("the split-K workspace", workspace));
  JG_RETURN_IF_ERROR(workspace.check(Type::kF32, 2));
  p_.workspace = workspace.data<float>();
  return workspace.check_size(tiles, s_.workspace_bytes / sizeof(float));
}

ffi::Error GemmCall::set_tile_counter() {
  Buffer counter;
  JG_RETURN_IF_ERROR(results_.take("the tile counter", counter));
  JG_RETURN_IF_ERROR(counter.check(Type::kS32, 1));
  p_.counts = counter.data<TileCounts>();
  p_.init_tag = counter_init_tag();
  return counter.check_size(1, sizeof(TileCounts) / sizeof(int));
}

ffi::Error GemmCall::launch(int64_t workers) {
  const Kernel& kernel = launcher_.kernel();
  JG_REQUIRE(s_.scale_block == 0 || p_.scales.w.values, "the kernel needs scales");
  JG_REQUIRE(workers > 0 && workers <= INT32_MAX, "workers is out of range: ", workers);
  if (kernel.finish) JG_RETURN_IF_ERROR(set_workspace(workers));
  if (s_.dynamic_scheduler) JG_RETURN_IF_ERROR(set_tile_counter());
  JG_RETURN_IF_ERROR(arguments_.check_finished("arguments"));
  JG_RETURN_IF_ERROR(results_.check_finished("results"));
  JG_RETURN_IF_ERROR(check_apart(arguments_.taken(), results_.taken()));

  // Launch no more persistent CTAs than can be resident: one that had to wait for an SM would start
  // all its tiles late.
  const int64_t ctas = s_.split_k > 1
                           ? workers * s_.split_k
                           : std::min<int64_t>(workers, kernel.resident_clusters) * s_.cluster_size;
  JG_RETURN_IF_ERROR(launcher_.launch(kernel.entry, &p_, ctas));
  return kernel.finish ? launcher_.launch(kernel.finish, &p_, workers) : ffi::Error::Success();
}

}  // namespace jax_gemm
