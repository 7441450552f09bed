// What the handlers and the kernels agree on. Compiled by both the host compiler and NVRTC.
#pragma once

namespace jax_gemm {

constexpr int kMaxBatchAxes = 8;
constexpr int kMaxInputs = 16;
constexpr int kMaxOutputs = 5;
constexpr int kMaxTmaStoredValues = 4;
constexpr int kMaxTileInputs = 2;
constexpr int kMaxConstants = 64;

// A tile in smem has rows of this many bytes, the span of the 128-byte swizzle mode.
constexpr int kSwizzleBytes = 128;
// TMA stores results from smem in epilogue subtiles of 64 x 64 16-bit elements.
constexpr int kSubtileSize = 64;
constexpr int kSubtileBytes = kSubtileSize * kSwizzleBytes;
constexpr int kShortBoxRows = 16;
// The size of a tensor map's row axis: see tensor_map.cc.
constexpr int kTmaRowSpan = 1 << 30;

// Numbered as XLA numbers them.
enum class Type {
  kBool = 1,
  kS8 = 2,
  kS16 = 3,
  kS32 = 4,
  kU8 = 6,
  kU16 = 7,
  kU32 = 8,
  kF16 = 10,
  kF32 = 11,
  kBF16 = 16,
  kE4M3 = 20,
};

constexpr int size_of(Type type) {
  if (type == Type::kS32 || type == Type::kU32 || type == Type::kF32) return 4;
  if (type == Type::kS16 || type == Type::kU16 || type == Type::kF16 || type == Type::kBF16) {
    return 2;
  }
  return 1;
}

// ---- What a kernel was compiled for. The handlers read it from the cubin. ----

enum class KernelKind {
  kBatched,
  kGrouped,
  kGroupedWgrad,
  kUnsorted,
  kQuantize,
  kQuantizeColumns,
  kRoute,
  kCombine
};

// Which row of an epilogue input goes with row r of the result.
enum class RowMap {
  kOnly,      // 0
  kSame,      // r
  kPeriodic,  // r / repeat % rows
  kGroup,     // r's group, or in an unsorted GEMM its expert
};

struct InputPort {
  Type type;
  RowMap rows;
  bool by_column;
  int parts;       // 2 if the columns are two halves, read together
  int tile_input;  // the first of the tile inputs that TMA loads it as, or -1
};

enum class Store {
  kMatrix,
  kRowSums,    // one sum for each `columns` columns
  kQuantized,  // followed by its kScales
  kScales,     // one scale for each `columns` columns
};

struct OutputPort {
  Type type;
  Store store;
  int value;  // the first of the epilogue's values that it takes
  int parts;
  int columns;
};

struct Ports {
  int input_count;
  InputPort inputs[kMaxInputs];
  int output_count;
  OutputPort outputs[kMaxOutputs];
};

// Whether TMA can store an output's part, in a kernel that has staging buffers.
constexpr bool can_store_by_tma(OutputPort port, int part) {
  return port.store == Store::kMatrix && size_of(port.type) >= 2 &&
         port.value + part < kMaxTmaStoredValues;
}

// A staging buffer holds half of a float32 subtile. If one TMA store would take all 64 rows, it
// takes 32 instead.
constexpr int store_box_rows_for(Type type, int rows) {
  return size_of(type) == 4 && rows == kSubtileSize ? rows / 2 : rows;
}

// The number of values, up to the last 16-bit one that TMA can store.
constexpr int deferrable_values(const Ports& ports) {
  int count = 0;
  for (int i = 0; i < ports.output_count; ++i) {
    for (int part = 0; part < ports.outputs[i].parts; ++part) {
      const OutputPort port = ports.outputs[i];
      if (can_store_by_tma(port, part) && size_of(port.type) == 2) count = port.value + part + 1;
    }
  }
  return count;
}

// What a grouped GEMM does with a second w, of the first one's shape but in a buffer of its own.
enum class Pairing {
  kNone,
  kHalves,  // w is the gate's half of a gated GEMM, and the second is the up half
  kTerms,   // there is a second x too, and the result is the sum of two GEMMs
};

enum class Code { kNone, kE4M3, kE2M1, kUint4 };

// The side of a scale block that spans its axis.
constexpr int kWholeAxis = 1 << 30;

// How a weight-only GEMM's w is stored. An element is worth (code - zero) * scale * multiplier.
struct WeightFormat {
  Code code;             // kNone in any other GEMM
  Type scale;            // kU8 is E8M0
  int block_n, block_k;  // along w's stored axes
  bool has_zeros, has_multiplier;

  // Whether it has four codes in each 16-bit word, and its scales transposed.
  constexpr bool is_packed() const { return code == Code::kE2M1 || code == Code::kUint4; }
};

struct OperandSignature {
  Type stored;
  int packing;  // the values in one stored element
  bool k_major;
  bool gathered;
  int box_rows, box_bytes;       // no rows unless TMA loads it
  bool has_short_box, has_edge;  // see OperandMaps
};

struct Signature {
  KernelKind kind;
  int threads;
  int smem_bytes;
  int cluster_size;
  bool pdl;
  Type element;
  int scale_block;      // the K block of FP8 scales, else 0
  int scale_rows;       // the rows that `quantize` gives one scale
  int workspace_bytes;  // for each tile or CTA, if a second kernel finishes the work
  // The remaining fields are for GEMMs only.
  int split_k;
  int parts;  // 2 if gated
  Pairing pairing;
  int planes;
  int last_plane_start;
  int store_box_rows;  // 0 if TMA stores nothing
  bool dynamic_scheduler;
  OperandSignature x, w;
  WeightFormat w_format;
  Ports ports;
};

// ---- What a GEMM is launched with. ----

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// An operand's tensor maps, for TMA boxes of three heights.
struct OperandMaps {
  TensorMap whole;
  TensorMap short_box;  // of kShortBoxRows
  TensorMap edge;       // of the rows that whole boxes leave over in a matrix, if any
};

// A stack of row-major matrices.
struct Matrices {
  const char* data;
  const int* row_index;  // if gathered, row r is row row_index[r]
  int rows;              // of one matrix
  int row_bytes;
};

// Strides count matrices, and are 0 where an operand is shared.
struct BatchAxis {
  int size, x_stride, w_stride;
};

struct Batch {
  int size;
  int axis_count;
  BatchAxis axes[kMaxBatchAxes];  // fastest first
};

struct Groups {
  const int* bounds;      // count + 1 offsets, or count sizes
  const int* expert_ids;  // null if group g has expert g
  int count;
  int experts;
  bool are_sizes;
  bool skips_unrouted;  // rows with no expert are not written
};

// FP8's are [matrices, n_blocks, k_blocks], with rows padded to four bytes. A packed weight's are
// [matrices, k_blocks, n_blocks], with each part of a row padded to kPackedScaleColumns.
struct WeightScales {
  const char *values, *zeros, *multiplier;
};

constexpr int kPackedScaleColumns = 16;
// Both of an FP8 wgrad's are [k_blocks, columns], with rows padded to a multiple of this.
constexpr int kWgradScaleColumns = 16;

struct BlockScales {
  const float* x;  // [rows of x, k_blocks]
  WeightScales w;
  int k_blocks;
  int n_blocks;
  int block_n_log2;  // for an FP8 GEMM
};

struct Input {
  const void* data;
  int pitch;  // elements in one part of a row
  int rows;
  int repeat;
};

struct Output {
  void* data;
  int pitch;
};

// The dynamic tile scheduler's state in gmem: see schedule/tile_counter.cuh.
struct TileCounts {
  unsigned long long init_tag;
  int tile_count, exit_count;
};

struct Params {
  Matrices x, w;
  int m, n, k;          // n counts the result's columns: half of w's if gated
  int unpadded_n;       // the columns that a reduction along a row includes
  int up_offset;        // along N in w, from a gate column to its up column
  int pairs_per_x_row;  // in an unsorted GEMM, which has a group for each pair
  Groups groups;
  BlockScales scales;
  float* workspace;
  TileCounts* counts;
  unsigned long long init_tag;
  Output outputs[kMaxOutputs];
  Batch batch, summed;
  Input inputs[kMaxInputs];
  float constants[kMaxConstants];
  OperandMaps x_maps, w_maps;
  TensorMap store_maps[kMaxTmaStoredValues], input_maps[kMaxTileInputs];
};

// The second operands differ from the first only in their addresses. Kernels with no pairing take
// only the base, since every byte of parameters adds to a launch's latency.
struct PairedParams : Params {
  const char *x2, *w2;
  WeightScales w2_scales;
  OperandMaps x2_maps, w2_maps;
};

// ---- What the quantize, route and combine kernels are launched with. ----

constexpr int kQuantizeThreadElements = 16;
constexpr int kQuantizeTileSize = 128;
constexpr int kRouteExpertsPerCta = 4096;

struct QuantizeParams {
  const char* input;
  char* values;
  float* scales;
  char* transposed;
  int rows, columns;  // of one matrix
  int row_blocks, column_blocks;
  int blocks;  // of all the matrices
};

// Starts a block of rows that no GEMM will read. Any other index outside the input gives zeros.
constexpr int kUnusedRow = -2;

struct QuantizeColumnsParams {
  const char* input;
  const float* input_scales;
  const int* row_index;
  const int* order;         // in which to take the blocks, if not their own
  const int* destinations;  // of the same rows, in row_values
  char* values;             // [blocks, columns, 128]
  float* scales;            // [blocks, columns]
  char* row_values;         // [output_rows, columns]
  float* row_scales;
  int input_rows, output_rows, columns, blocks;
};

struct RouteParams {
  const int* expert_ids;
  int *offsets, *pairs, *tokens, *rows;
  int* counts;  // of each CTA's pairs, by expert, if a first kernel counts them
  int pair_count, top_k, experts;
};

struct CombineParams {
  const char* y;
  const int* rows;
  const float* weights;  // null for ones
  char* out;
  int tokens, y_rows, top_k, row_chunks;  // a chunk is 8 elements
};

}  // namespace jax_gemm
