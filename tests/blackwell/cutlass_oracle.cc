// Prints a line for each thing that CUTLASS also knows: its name, our value, and CUTLASS's.
#include <cstdint>
#include <cstdio>

// A CTA's shared memory, as far as addresses go.
alignas(1024) static char smem[1 << 18];
static size_t __cvta_generic_to_shared(const void* place) {
  return static_cast<const char*>(place) - smem;
}
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1

#include <cute/tensor.hpp>
// These need the one above.
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

// Enough of CUDA for the kernels' headers to parse.
extern uint3 threadIdx;
int __shfl_sync(unsigned, int, int), __shfl_up_sync(unsigned, int, int);
float __shfl_xor_sync(unsigned, float, int);

#include "loader/operand.cuh"
#include "model/layout.cuh"
#include "ptx/tcgen05_descriptors.cuh"

using namespace cute;
using jax_gemm::Type;
namespace ptx = jax_gemm::ptx;

void report(const char* name, unsigned long long ours, unsigned long long theirs) {
  std::printf("%s %llx %llx\n", name, ours, theirs);
}

constexpr UMMA::Major major_of(bool k_major) { return k_major ? UMMA::Major::K : UMMA::Major::MN; }

template <Type kType, class T, bool kAKMajor, bool kBKMajor, int kM, int kN>
void instruction() {
  report(
      "instruction", ptx::instruction_descriptor(kType, kAKMajor, kBKMajor, kM, kN),
      UMMA::make_instr_desc<T, T, float, kM, kN, major_of(kAKMajor), major_of(kBKMajor)>().desc_);
}

// Each MMA's share of a tile: its descriptor, and where the model finds its elements.
template <Type kType, class T, bool kKMajor, int kMN, int kTileK, int kRows>
void matrices() {
  using Tile = jax_gemm::OperandTile<kType, 1, kMN, kTileK, 1, kKMajor, 8, false>;
  using Atom = conditional_t<kKMajor, UMMA::Layout_K_SW128_Atom<T>, UMMA::Layout_MN_SW128_Atom<T>>;
  using PanelOrder = conditional_t<kKMajor, Step<_1, _2>, Step<_2, _1>>;
  constexpr int kStart = 5 * 1024, kMmaK = 32 / sizeof(T);
  const auto tile =
      make_tensor(make_smem_ptr(reinterpret_cast<T*>(smem + kStart)),
                  tile_to_shape(Atom{}, Shape<Int<kMN>, Int<kTileK>>{}, PanelOrder{}));
  for (int slab = 0; slab < kMN / kRows; ++slab) {
    for (int step = 0; step < kTileK / kMmaK; ++step) {
      const auto share = local_tile(tile, Shape<Int<kRows>, Int<kMmaK>>{}, make_coord(slab, step));
      const uint64_t theirs = UMMA::make_umma_desc<major_of(kKMajor)>(share);
      // In a cluster, an address also names its CTA.
      const unsigned address = 3 << 24 | kStart;
      report("matrix",
             ptx::matrix_descriptor<Tile>(address, Tile::matrix_offset(slab * kRows, step * 2)),
             theirs);
      const model::Matrix decoded = {theirs, kKMajor, sizeof(T)};
      for (int i = 0; i < kRows * kMmaK; i += 37) {
        report("element", decoded.address(i / kMmaK, i % kMmaK),
               __cvta_generic_to_shared(&share(i / kMmaK, i % kMmaK)));
      }
    }
  }
}

// Where a CTA keeps each element of its kM x kN share of D.
template <class Fragment, int kM, int kN>
void accumulator() {
  const auto cells = Fragment::make(Shape<Shape<Int<kM>, Int<kN>>, _1, _1>{}).layout();
  for (int i = 0; i < kM * kN; i += 37) {
    const model::Cell cell = model::accumulator_cell(kM, kN, i / kN, i % kN);
    report("cell", ptx::tmem_address(cell.lane, cell.column),
           cells(make_coord(i / kN, i % kN), 0, 0));
  }
}

// Where four MMAs in a row find A in tensor memory. CUTLASS counts in elements, two to a cell.
void operand() {
  using Mma =
      SM100_MMA_F16BF16_TS<bfloat16_t, bfloat16_t, float, 128, 64, UMMA::Major::K, UMMA::Major::K>;
  const auto halves = MMA_Traits<Mma>::FrgTypeA::make(Shape<Shape<_128, _16>, _1, _4>{}).layout();
  for (int i = 0; i < 128 * 64; i += 37) {
    const int row = i / 64, k = i % 64;
    const model::Cell cell = model::operand_cell(row, k);
    report("operand", ptx::tmem_address(cell.lane, cell.column) * 2 + k % 2,
           halves(make_coord(row, k % 16), 0, k / 16));
  }
}

// The cell of each thread's registers, in a load or a store.
template <class Traits, class RegisterLayout, int kRegisters>
void registers(model::Cell cell_of(int, int)) {
  for (int thread = 0; thread < 32; ++thread) {
    for (int i = 0; i < kRegisters; ++i) {
      const model::Cell cell = cell_of(thread, i);
      const int bit = typename Traits::ValID{}(RegisterLayout{}(thread, i * 32));
      report("register", ptx::tmem_address(cell.lane, cell.column), bit / 32);
    }
  }
}

template <class Load, int kRegisters, class Traits = Copy_Traits<Load>>
void load() {
  registers<Traits, typename Traits::DstLayout, kRegisters>(model::loaded_cell);
}

// The kernels store the registers of mma.sync's A operand as they are.
void store() {
  using Traits = Copy_Traits<SM100_TMEM_STORE_16dp128b2x>;
  registers<Traits, Traits::SrcLayout, 4>(model::stored_cell);
  for (int i = 0; i < 32 * 8; ++i) {
    const int element = MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>::ALayout{}(i / 8, i % 8);
    const int row = element % 16, k = element / 16;
    const model::Cell stored = model::stored_cell(i / 8, i % 8 / 2);
    const model::Cell read = model::operand_cell(row, k);
    report("fragment", ptx::tmem_address(stored.lane, stored.column) * 2 + i % 2,
           ptx::tmem_address(read.lane, read.column) * 2 + k % 2);
  }
}

int main() {
  instruction<Type::kBF16, bfloat16_t, true, true, 128, 256>();
  instruction<Type::kBF16, bfloat16_t, true, false, 256, 256>();
  instruction<Type::kBF16, bfloat16_t, false, false, 256, 128>();
  instruction<Type::kF16, half_t, false, true, 128, 16>();
  instruction<Type::kE4M3, float_e4m3_t, true, true, 256, 208>();
  instruction<Type::kBF16, bfloat16_t, true, false, 64, 128>();
  instruction<Type::kE4M3, float_e4m3_t, true, true, 32, 64>();
  matrices<Type::kBF16, bfloat16_t, true, 256, 128, 128>();
  matrices<Type::kBF16, bfloat16_t, false, 256, 64, 128>();
  matrices<Type::kE4M3, float_e4m3_t, true, 104, 256, 104>();
  matrices<Type::kBF16, bfloat16_t, true, 32, 128, 32>();
  accumulator<UMMA::tmem_frg_1sm<float>, 128, 64>();
  accumulator<UMMA::tmem_frg_2sm<float>, 128, 64>();
  accumulator<UMMA::tmem_frg_ws_1sm<float>, 64, 64>();
  accumulator<UMMA::tmem_frg_ws_1sm<float>, 64, 256>();
  accumulator<UMMA::tmem_frg_ws_1sm<float>, 32, 128>();
  operand();
  store();
  load<SM100_TMEM_LOAD_16dp256b2x, 8>();
  load<SM100_TMEM_LOAD_16dp256b8x, 32>();
}
