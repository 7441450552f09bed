// The GEMM kernel for sm_80 and later, the `mma` backend: a multistage mainloop on cp.async and
// mma.sync. It is not warp-specialised, so every warp both loads and multiplies.
#pragma once

#include "decoding/weight_reader.cuh"
#include "epilogue/epilogue.cuh"
#include "loader/cp_async.cuh"
#include "ptx/control.cuh"
#include "ptx/mma.cuh"
#include "scaling/blockwise.cuh"
#include "schedule/tile_scheduler.cuh"
#include "split_k.cuh"

namespace jax_gemm {

template <class Traits>
class Sm80Kernel {
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Accumulators = typename Traits::Accumulators;
  static_assert(Traits::kMmaRows == 16 && Traits::kMulticastSize == 1 &&
                Traits::kStagingBuffers == 0);

  struct SharedStorage {
    char stages[Traits::kStages][Traits::kStageBytes];
    ClusterReduction<Traits> reduction;
    StageScales<Traits> scales[Traits::kStages];
  };

 public:
  static constexpr int kThreads = Traits::kTileWarps * kWarpSize;
  static constexpr Signature kSignature = Traits::signature(kThreads, sizeof(SharedStorage));

  static JG_DEVICE void run(const Params& p) {
    SharedStorage& smem = dynamic_smem<SharedStorage>();
    if constexpr (Traits::kSplitKInCluster) {
      if (threadIdx.x == 0) smem.reduction.init();
      ptx::fence_mbarrier_init();
      ptx::cluster_arrive();
    }
    if constexpr (Traits::kPdl) ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start();

    const int warp = warp_index();
    TileScheduler<Traits> scheduler(p);
    const Work& work = scheduler.work();
    while (scheduler.advance(p)) {
      prefetch_inputs<Traits>(p, work);
      WeightReaderOf<Traits>::prefetch(p, work, coord_of(warp));
      Accumulators acc = {};
      do {
        if constexpr (Traits::kDoubleBuffers) {
          double_buffered_mainloop(p, work, smem, coord_of(warp), acc);
        } else {
          mainloop(p, work, smem, coord_of(warp), acc);
        }
      } while (!work.ends_tile && scheduler.advance(p));
      WeightReaderOf<Traits>::finish(p, work, coord_of(warp), acc);

      if constexpr (Traits::kSplitKWorkspace) {
        workspace_partials<Traits>(p, blockIdx.x / Traits::kSplitK, warp)
            .write(acc, [](float4& to, float4 value) { to = value; });
      } else {
        if constexpr (Traits::kSplitKInCluster) ptx::cluster_wait();
        if (smem.reduction.sum(acc, warp)) {
          Epilogue<Traits>::run(p, work, coord_of(warp), acc, nullptr);
        }
      }
    }
  }

 private:
  static JG_DEVICE WarpCoord<Traits> coord_of(uint32_t warp) {
    return {int(warp % Traits::kWarpLayoutA),
            int(warp / Traits::kWarpLayoutA % Traits::kWarpLayoutB)};
  }

  // Loads run kStages - 1 steps ahead of the MMAs.
  static JG_DEVICE void mainloop(const Params& p, const Work& work, SharedStorage& smem,
                                 WarpCoord<Traits> coord, Accumulators& acc) {
    const int steps = ceil_div(work.k.size(), Traits::kTileK);
    int stage = 0;
#pragma unroll 1
    for (int step = 1 - Traits::kStages; step < steps; ++step) {
      if (step >= 0) {
        ptx::cp_async_wait<Traits::kStages - 2>();
        // After this, every warp's copies are complete, and none still reads the stage to refill.
        __syncthreads();
      }
      const int ahead = step + Traits::kStages - 1;
      if (ahead < steps) load_stage(p, work, work.k.begin + ahead * Traits::kTileK, smem, stage);
      ptx::cp_async_commit();
      stage = stage + 1 == Traits::kStages ? 0 : stage + 1;
      // The next stage to fill is the oldest one.
      if (step >= 0) mma_stage(smem, stage, coord, (Traits::kSwapAB ? work.m : work.n).size(), acc);
    }
    __syncthreads();
  }

  // A warp's operands for 16 values of K.
  struct Fragments {
    uint4 a[Traits::kFragmentsA], b[ceil_div(Traits::kFragmentsB, 2)];
  };

  static JG_DEVICE Fragments load_fragments(const SharedStorage& smem, int stage,
                                            WarpCoord<Traits> coord, int step) {
    const int matrix = lane_index() / 8;
    Fragments f;
#pragma unroll
    for (int i = 0; i < Traits::kFragmentsA; ++i) {
      f.a[i] =
          load_operand<A>(smem, stage, coord.origin_a(i) + matrix % 2 * 8, step * 2 + matrix / 2);
    }
#pragma unroll
    for (int j = 0; j < Traits::kFragmentsB; j += 2) {
      f.b[j / 2] =
          load_operand<B>(smem, stage, coord.origin_b(j) + matrix / 2 * 8, step * 2 + matrix % 2);
    }
    return f;
  }

  // For warps so few that none hides another's waits. Each step's operands are loaded during the
  // step before, so a stage's barrier comes before its last MMAs rather than after them.
  static JG_DEVICE void double_buffered_mainloop(const Params& p, const Work& work,
                                                 SharedStorage& smem, WarpCoord<Traits> coord,
                                                 Accumulators& acc) {
    constexpr int kSteps = Traits::kTileK / 16, kAhead = (Traits::kStages - 1) * Traits::kTileK;
#pragma unroll 1
    for (int stage = 0; stage < Traits::kStages - 1; ++stage) {
      const int k = work.k.begin + stage * Traits::kTileK;
      if (k < work.k.end) load_stage(p, work, k, smem, stage);
      ptx::cp_async_commit();
    }
    ptx::cp_async_wait<Traits::kStages - 2>();
    __syncthreads();
    int stage = 0, oldest = Traits::kStages - 1;
    Fragments now = load_fragments(smem, stage, coord, 0);
#pragma unroll 1
    for (int k = work.k.begin; k < work.k.end; k += Traits::kTileK) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Fragments next = load_fragments(smem, stage, coord, (step + 1) % kSteps);
        if (step == 0 && k + kAhead < work.k.end) load_stage(p, work, k + kAhead, smem, oldest);
#pragma unroll
        for (int j = 0; j < Traits::kFragmentsB; ++j) {
          const uint4 b = now.b[j / 2];
#pragma unroll
          for (int i = 0; i < Traits::kFragmentsA; ++i) {
            ptx::mma<Traits::kElement>(&acc[i][j * 4], now.a[i], j % 2 ? b.z : b.x,
                                       j % 2 ? b.w : b.y);
          }
        }
        now = next;
        if (step == kSteps - 2) {
          ptx::cp_async_commit();
          ptx::cp_async_wait<Traits::kStages - 2>();
          __syncthreads();
          oldest = stage;
          stage = stage + 1 == Traits::kStages ? 0 : stage + 1;
        }
      }
    }
    __syncthreads();
  }

  static JG_DEVICE void load_stage(const Params& p, const Work& work, int k, SharedStorage& smem,
                                   int stage) {
    const uint32_t stage_smem = smem_address(smem.stages[stage]);
    const bool is_second = Traits::is_second_term(work);
    const char* x_data = is_second ? paired(p).x2 : p.x.data;
    const char* w_data = is_second ? paired(p).w2 : p.w.data;
    const char* up_data = Traits::kPairing == Pairing::kHalves ? paired(p).w2 : w_data;
    const CpAsyncLoader<typename Traits::W, Traits::kGatherW, kThreads> w(p.w, w_slice(p, work),
                                                                          w_data, up_data);
    const CpAsyncLoader<typename Traits::X, Traits::kGatherX, kThreads> x(p.x, x_slice(p, work),
                                                                          x_data, x_data);
    w.load(stage_smem + Traits::X::kBytes, k, w.rows_at(k));
    x.load(stage_smem, k, x.rows_at(k));
    smem.scales[stage].template copy<kThreads>(p, work, k);
  }

  // K advances in slices of 16-byte chunks. An MMA takes 2 chunks, an ldmatrix of B takes 4, and an
  // FP8 scale block is 4 or 8.
  static constexpr int kChunks = Traits::kScaled ? Traits::kScaleBlock / 16 : 4;
  using RegistersA = uint4[Traits::kFragmentsA][kChunks / 2];

  static JG_DEVICE void mma_stage(const SharedStorage& smem, int stage, WarpCoord<Traits> coord,
                                  int size_b, Accumulators& acc) {
    constexpr int kSlices = Traits::kTileK * B::kElementBytes / 16 / kChunks;
    // With FP8, a branch skips fragments outside the result. It also keeps the compiler from
    // starting all the MMAs at once, which would spill registers.
    constexpr int kRun =
        Traits::kScaled && Traits::kPartFragmentsB % 4 == 0 ? 4 : Traits::kFragmentsB;
    const int matrix = lane_index() / 8;
    WeightReaderOf<Traits> readers[Traits::kFragmentsA];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      RegistersA a;
#pragma unroll
      for (int i = 0; i < Traits::kFragmentsA; ++i) {
#pragma unroll
        for (int pair = 0; pair < kChunks / 2; ++pair) {
          const uint32_t tile_smem = smem_address(smem.stages[stage]) + A::kStageOffset;
          const int step = slice * kChunks / 2 + pair;
          if constexpr (Traits::kWeightOnly) {
            a[i][pair] = readers[i].read(tile_smem, smem.scales[stage], coord.origin_a(i), step);
          } else if constexpr (Traits::kTransposesW) {
            a[i][pair] = readers[i].read(tile_smem, coord.origin_a(i), step);
          } else {
            a[i][pair] = load_operand<A>(smem, stage, coord.origin_a(i) + matrix % 2 * 8,
                                         step * 2 + matrix / 2);
          }
        }
      }
#pragma unroll
      for (int first = 0; first < Traits::kFragmentsB; first += kRun) {
        if (first > 0 && coord.position_b(first % Traits::kPartFragmentsB) >= size_b) continue;
#pragma unroll
        for (int j = first; j < first + kRun; ++j) {
          mma_fragment(smem, stage, slice, coord, a, j, acc);
        }
      }
    }
  }

  // Accumulates one slice of K into fragment j along B, for every fragment along A.
  static JG_DEVICE void mma_fragment(const SharedStorage& smem, int stage, int slice,
                                     WarpCoord<Traits> coord, const RegistersA& a, int j,
                                     Accumulators& acc) {
    float partial[Traits::kFragmentsA][4] = {};
#pragma unroll
    for (int quad = 0; quad < kChunks / 4; ++quad) {
      const uint4 b = load_operand<B>(smem, stage, coord.origin_b(j),
                                      slice * kChunks + quad * 4 + lane_index() / 8);
#pragma unroll
      for (int i = 0; i < Traits::kFragmentsA; ++i) {
        float* sum = Traits::kScaled ? partial[i] : &acc[i][j * 4];
        ptx::mma<Traits::kElement>(sum, a[i][quad * 2], b.x, b.y);
        ptx::mma<Traits::kElement>(sum, a[i][quad * 2 + 1], b.z, b.w);
      }
    }
    if constexpr (Traits::kScaled) {
#pragma unroll
      for (int i = 0; i < Traits::kFragmentsA; ++i) {
        Promotion<Traits, 1>(smem.scales[stage], slice, coord, i, j)
            .add(&acc[i][j * 4], partial[i]);
      }
    }
  }

  template <class Operand>
  static JG_DEVICE uint4 load_operand(const SharedStorage& smem, int stage, int origin, int chunk) {
    const uint32_t tile_smem = smem_address(smem.stages[stage]) + Operand::kStageOffset;
    return ptx::ldmatrix<!Operand::kKMajor>(
        tile_smem + Operand::matrix_offset(origin, chunk, lane_index() % 8));
  }

 public:
  // The second kernel, which reduces split-K from the workspace. It has one CTA for each tile.
  static JG_DEVICE void finish(const Params& p) {
    if constexpr (Traits::kPdl) ptx::wait_for_previous_kernel();
    TileScheduler<Traits> scheduler(p, blockIdx.x);
    if (!scheduler.advance(p)) return;
    const int warp = warp_index();
    Accumulators acc;
    workspace_partials<Traits>(p, blockIdx.x, warp).sum(acc);
    Epilogue<Traits>::run(p, scheduler.work(), coord_of(warp), acc, nullptr);
  }
};

}  // namespace jax_gemm
