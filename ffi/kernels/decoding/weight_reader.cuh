// Reads a quantised w from a stage, as the A operand of 16-bit MMAs. A warp has 16 rows of A, and
// each step is 16 values of K. A thread's four registers are pairs along K, at (row, K) =
// (lane_a, lane_b), (lane_a + 8, lane_b), (lane_a, lane_b + 8) and (lane_a + 8, lane_b + 8).
#pragma once

#include "decoding/pair_scales.cuh"
#include "loader/transposing_reader.cuh"

namespace jax_gemm {

// `kFoldsPower` may be set only for stages that `can_fold_power`: see PairScales.
template <class Traits, bool kFoldsPower = false>
class WeightReader {
  using W = typename Traits::W;
  using Stage = WeightStageScales<Traits>;
  using Scales = PairScales<Traits, kFoldsPower>;
  using Coord = WarpCoord<Traits>;
  static constexpr WeightFormat kFormat = Traits::kWFormat;
  using Codes = Decoder<kFormat.code, Traits::kElement>;
  static_assert(Traits::kSwapAB, "only A can come from registers");

 public:
  // The fragment of `step`, in the 16 rows from `origin`. A stage's steps must come in order.
  JG_DEVICE uint4 read(uint32_t tile_smem, const Stage& stage, int origin, int step) {
    if constexpr (kFormat.is_packed() && W::kKMajor) return packed(tile_smem, stage, origin, step);
    if constexpr (kFormat.is_packed() && !W::kKMajor) {
      return packed_transposed(tile_smem, stage, origin, step);
    }
    if constexpr (!kFormat.is_packed() && W::kKMajor) return bytes(tile_smem, stage, origin, step);
    if constexpr (!kFormat.is_packed() && !W::kKMajor) {
      return bytes_transposed(tile_smem, stage, origin, step);
    }
  }

  // All the tile's threads call these, before its first mainloop and after its last.
  static JG_DEVICE void prefetch(const Params& p, const Work& work, Coord coord) {
    for_each_multiplier(p, work, coord, [](const float* at, int, int) { ptx::prefetch_to_l1(at); });
  }

  static JG_DEVICE void finish(const Params& p, const Work& work, Coord coord,
                               typename Traits::Accumulators& acc) {
    for_each_multiplier(p, work, coord, [&](const float* at, int a, int half) {
      const float multiplier = __ldg(at) * Scales::kPowerLeft;
#pragma unroll
      for (int i = 0; i < Traits::kFragmentsB * 2; ++i) {
        acc[a][i / 2 * 4 + half * 2 + i % 2] *= multiplier;
      }
    });
    if constexpr (!kFormat.is_packed() && !W::kKMajor) restore_row_order<Traits>(acc);
  }

 private:
  // A 16-byte chunk is a run of 32 codes. ldmatrix gives a thread two words of it, whose four
  // nibbles are its pairs for two steps.
  JG_DEVICE uint4 packed(uint32_t tile_smem, const Stage& stage, int origin, int step) {
    const auto load_words = [&](int step) {
      return ptx::ldmatrix<false>(
          tile_smem + W::chunk_offset(origin, lane_index() % 16, step / 2 + lane_index() / 16));
    };
    const auto load_scales = [&](int step) {
      return Scales(stage, Stage::index(origin, Coord::lane_a(), step * 16, 0),
                    Stage::index(origin, Coord::lane_a() + 8, step * 16, 0));
    };
    // ptxas moves no load up past a wgmma's wait, so there they run four steps ahead.
    constexpr int kAhead = Traits::kUsesTma && !Traits::kUsesMmaSync ? 4 : 0;
    words_.template advance<4, kAhead>(step, load_words);
    by_row_.template advance<Stage::kRunSteps, kAhead>(step, load_scales);
    const auto pair = [&](int row, int nibble) {
      const uint32_t words[4] = {words_.now.x, words_.now.y, words_.now.z, words_.now.w};
      return by_row_.now.broadcast(row).apply(Codes::pair(words[step % 4 / 2 * 2 + row], nibble));
    };
    const int first = step % 2 * 2;
    return {pair(0, first), pair(1, first), pair(0, first + 1), pair(1, first + 1)};
  }

  // ldmatrix.trans gives a thread the same word of two stored rows. Its nibbles are four rows of A,
  // 8 apart, so this warp's are one byte of it.
  JG_DEVICE uint4 packed_transposed(uint32_t tile_smem, const Stage& stage, int origin, int step) {
    const uint2 loaded = load_transposed(tile_smem, origin / 32, step);
    const uint32_t words = __byte_perm(loaded.x, loaded.y, origin % 32 ? 0x7351 : 0x6240);
    const auto scales = [&](int n) {
      return Scales(stage, Stage::index(step * 16, n, origin, 0),
                    Stage::index(step * 16, n + 1, origin, 0));
    };
    const Scales early = scales(Coord::lane_b()), late = scales(Coord::lane_b() + 8);
    return {early.apply(Codes::pair(words, 0)), early.apply(Codes::pair(words, 1)),
            late.apply(Codes::pair(words, 2)), late.apply(Codes::pair(words, 3))};
  }

  // ldmatrix would give a thread four neighbours along K, and it needs two and two.
  JG_DEVICE uint4 bytes(uint32_t tile_smem, const Stage& stage, int origin, int step) {
    uint32_t loaded[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t chunk = W::chunk_offset(origin, Coord::lane_a() + i % 2 * 8, step);
      loaded[i] = ptx::load_smem_16_bits(tile_smem + chunk + Coord::lane_b() + i / 2 * 8);
    }
    const auto pair = [&](int i) {
      const int n = Coord::lane_a() + i % 2 * 8, k = Coord::lane_b() + i / 2 * 8;
      return Scales(stage, Stage::index(origin, n, step * 16, k),
                    Stage::index(origin, n, step * 16, k + 1))
          .apply(Codes::pair(loaded[i]));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // The rows are out of order until `restore_row_order`.
  JG_DEVICE uint4 bytes_transposed(uint32_t tile_smem, const Stage& stage, int origin, int step) {
    const uint2 loaded = load_transposed(tile_smem, origin / 16, step);
    const auto pair = [&](int i) {
      const int n = Coord::lane_b() + i / 2 * 8, k = 2 * Coord::lane_a() + i % 2;
      const uint32_t by_row = __byte_perm(i / 2 ? loaded.y : loaded.x, 0, 0x3120);
      return Scales(stage, Stage::index(step * 16, n, origin, k),
                    Stage::index(step * 16, n + 1, origin, k))
          .apply(Codes::pair(by_row >> i % 2 * 16));
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // One chunk of a step's first and second 8 stored rows.
  JG_DEVICE uint2 load_transposed(uint32_t tile_smem, int chunk, int step) {
    words_.template advance<2, 0>(step, [&](int first) {
      return ptx::ldmatrix<true>(tile_smem + W::chunk_offset(first * 16, lane_index(), chunk));
    });
    return step % 2 ? uint2{words_.now.z, words_.now.w} : uint2{words_.now.x, words_.now.y};
  }

  // Calls visit(address, fragment along A, half of its rows) for the multipliers that the mainloop
  // leaves out. Rows with no expert have none.
  template <class Visit>
  static JG_DEVICE void for_each_multiplier(const Params& p, const Work& work, Coord coord,
                                            Visit visit) {
    if (work.k.size() == 0 || !kFormat.has_multiplier || Stage::kHasMultiplier) return;
#pragma unroll
    for (int i = 0; i < Traits::kFragmentsA * 2; ++i) {
      const uint32_t row = coord.origin_a(i / 2) + coord.warp_a() + coord.lane_a() + i % 2 * 8;
      const bool is_up = Traits::kParts == 2 && row >= W::kPartMN;
      const bool is_second = Traits::kPairing == Pairing::kHalves && is_up;
      const char* first = is_second ? paired(p).w2_scales.multiplier : p.scales.w.multiplier;
      const int n = min(work.n.begin + row % W::kPartMN, p.n - 1) +
                    (is_up && !is_second ? p.scales.n_blocks / 2 : 0);
      visit(reinterpret_cast<const float*>(first) + int64_t{work.w_matrix} * p.scales.n_blocks + n,
            i / 2, i % 2);
    }
  }

  // A value that serves a run of steps.
  template <class Value>
  struct Loaded {
    Value now, next;

    // Calls load(first step) for each run of kSteps in the stage, up to kAhead steps early.
    template <int kSteps, int kAhead, class Load>
    JG_DEVICE void advance(int step, Load load) {
      if (step % kSteps == 0) now = step == 0 || kAhead == 0 ? load(step) : next;
      const int following = (step / kSteps + 1) * kSteps;
      const bool is_due = kAhead > 0 && following - step == min(kAhead, kSteps);
      if (is_due && following < Traits::kTileK / 16) next = load(following);
    }
  };

  Loaded<uint4> words_;
  Loaded<Scales> by_row_;
};

// What the mainloops use of it when the tensor cores read w as it is stored.
template <class Traits>
struct NoWeightReader {
  static JG_DEVICE void prefetch(const Params&, const Work&, WarpCoord<Traits>) {}
  static JG_DEVICE void finish(const Params&, const Work&, WarpCoord<Traits>,
                               typename Traits::Accumulators&) {}
};

template <class Traits>
using WeightReaderOf = Conditional<
    Traits::kWeightOnly, WeightReader<Traits>,
    Conditional<Traits::kTransposesW, TransposingReader<Traits>, NoWeightReader<Traits>>>;

}  // namespace jax_gemm
