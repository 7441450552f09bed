// The GEMM kernel for Blackwell: persistent and warp-specialised, on TMA and tcgen05.
//
// The first warpgroup has the four producer warps. The scheduler warp queues the CTA's work items,
// the TMA warp fills the pipeline's stages in smem, the MMA warp multiplies them into tensor memory
// (TMEM), and the last copies scales. The other two warpgroups consume the accumulators in TMEM and
// run the epilogue, which overlaps the next tile's mainloop. If w is quantised and x is not, they
// spend the mainloop decoding w into TMEM instead. A kernel that gathers rows has a fourth
// warpgroup, which loads them by cp.async.
#pragma once

#include "epilogue/epilogue.cuh"
#include "loader/cp_async.cuh"
#include "ptx/control.cuh"
#include "schedule/tile_scheduler.cuh"
#include "sm100/mma_issuer.cuh"
#include "sm100/pair_loader.cuh"
#include "sm100/traits.cuh"

namespace jax_gemm {

template <class Base>
class Sm100Kernel {
  using Traits = Sm100Traits<Base>;
  static constexpr int kSchedulerWarp = 0, kTmaWarp = 1, kMmaWarp = 2, kProducerWarps = 4;
  static constexpr int kFirstGatherWarp = kProducerWarps + Traits::kTileWarps;
  static constexpr int kGatherWarps = Traits::kGathers ? 4 : 0;
  static constexpr int kWarps = kFirstGatherWarp + kGatherWarps;
  static constexpr int kStagingBytes = Traits::kStagingBuffers * kSubtileBytes;
  static constexpr bool kHasScales = Traits::kScaled || Traits::kWeightOnly;

  // All threads start with equal registers. setmaxnreg then moves the producers' spare ones to the
  // epilogue warps. Beside a gathering warpgroup, an FP8 epilogue needs all that can be spared. A
  // wgrad's gathering warps keep two stages' indices.
  static constexpr int kProducerRegisters = !Traits::kGathers           ? 40
                                            : Traits::kScaled           ? 32
                                            : Traits::Gathered::kKMajor ? 40
                                                                        : 56;
  static constexpr int kEpilogueRegisters =
      consumer_registers(kProducerWarps + kGatherWarps, kProducerRegisters);

  using State = PipelineState<Traits::kStages>;
  using WorkQueue = Queue<Work, 4>;

  struct SharedStorage {
    char tiles[Traits::kStages * Traits::kStageBytes + Traits::kLaneBlocks * kStagingBytes];
    StageScales<Traits> scales[Traits::kStages];
    // Scales have their own pipeline: they are needed later than the operands, and by both CTAs of
    // a pair.
    Pipeline<Traits::kStages> pipeline, scale_pipeline;
    AccumulatorPipeline<Traits> accumulators;
    DecodedPipeline<Traits> decoded;
    WorkQueue queue;

    JG_DEVICE uint32_t stage_address(int stage) const {
      return smem_address(tiles) + stage * Traits::kStageBytes;
    }
    JG_DEVICE uint32_t staging_address(int lane_block) const {
      return stage_address(Traits::kStages) + lane_block * kStagingBytes;
    }
  };

 public:
  static constexpr Signature kSignature =
      Traits::signature(kWarps * kWarpSize, sizeof(SharedStorage));

  static JG_DEVICE void run(const Params& p) {
    SharedStorage& smem = dynamic_smem<SharedStorage>();
    const int warp = warp_index();
    if (warp == kTmaWarp && ptx::elect_one()) TmaLoader<Traits>::prefetch_maps(p);
    if (warp == kSchedulerWarp) init_mbarriers(smem);
    // A CTA pair allocates TMEM together, so both CTAs must have started.
    if constexpr (Traits::kPaired) sync_cluster();
    if (warp == kMmaWarp) smem.accumulators.allocate();
    sync_cluster();
    if constexpr (Traits::kPdl) ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start();

    if (Traits::kGathers && warp >= kFirstGatherWarp) {
      ptx::setmaxnreg_dec<kProducerRegisters>();
      if constexpr (Traits::kGathers) run_gather_producer(p, smem);
    } else if (warp < kProducerWarps) {
      ptx::setmaxnreg_dec<kProducerRegisters>();
      if (warp == kSchedulerWarp) {
        run_scheduler(p, smem);
      } else if (warp == kTmaWarp) {
        run_tma_producer(p, smem);
      } else if (warp == kMmaWarp) {
        if (Traits::rank() == Traits::leader()) run_mma(smem);
      } else if constexpr (kHasScales) {
        run_scale_producer(p, smem);
      }
    } else {
      ptx::setmaxnreg_inc<kEpilogueRegisters>();
      run_epilogue(p, smem);
    }
    sync_cluster();
    // Keeping `warp` until now would cost the epilogue a register.
    if (warp_index() == kMmaWarp) smem.accumulators.free();
  }

 private:
  static JG_DEVICE void init_mbarriers(SharedStorage& smem) {
    smem.pipeline.init(1 + kGatherWarps * kWarpSize, Traits::kClusterSize / Traits::kCtaGroup);
    smem.scale_pipeline.init(kWarpSize, Traits::kTileWarps);
    smem.accumulators.init();
    if constexpr (Traits::kWeightOnly) smem.decoded.init();
    smem.queue.init(1 + (Traits::rank() == Traits::leader()) + kHasScales + kGatherWarps +
                    Traits::kTileWarps);
    ptx::fence_mbarrier_init();
  }

  static JG_DEVICE void sync_cluster() {
    __syncwarp();
    ptx::tcgen05_fence_before_sync();
    __syncthreads();
    if constexpr (Traits::kClusterSize > 1) ptx::cluster_arrive(), ptx::cluster_wait();
    ptx::tcgen05_fence_after_sync();
  }

  static JG_DEVICE void run_scheduler(const Params& p, SharedStorage& smem) {
    TileScheduler<Traits> scheduler(p);
    typename WorkQueue::State queue_state;
    for (bool exists = true; exists;) {
      exists = scheduler.advance(p);
      smem.queue.push(queue_state, scheduler.work(), exists);
    }
  }

  static JG_DEVICE auto loader_for(const Params& p, const Work& work) {
    if constexpr (Traits::kPaired) {
      return PairLoader<Traits>(p, work);
    } else {
      return TmaLoader<Traits>(p, work);
    }
  }

  static JG_DEVICE void run_tma_producer(const Params& p, SharedStorage& smem) {
    State state;
    smem.queue.for_each([&](const Work& work) {
      const auto loader = loader_for(p, work);
#pragma unroll 1
      for (int k = work.k.begin; k < work.k.end; k += Traits::kTileK, state.advance()) {
        smem.pipeline.producer_acquire(state);
        if (ptx::elect_one()) {
          loader.load(p, k, smem.stage_address(state.stage),
                      smem.pipeline.full[state.stage].address());
        }
      }
    });
    // The cluster barrier does not wait for tcgen05.commit's arrivals, which must come before this
    // CTA exits.
    for (int i = 0; i < Traits::kStages; ++i, state.advance()) {
      smem.pipeline.producer_acquire(state);
    }
  }

  static JG_DEVICE void run_gather_producer(const Params& p, SharedStorage& smem) {
    State state;
    smem.queue.for_each([&](const Work& work) {
      GatherLoader<Traits, kGatherWarps * kWarpSize> loader(p, work);
#pragma unroll 1
      for (int k = work.k.begin; k < work.k.end; k += Traits::kTileK, state.advance()) {
        loader.load(smem.stage_address(state.stage), k,
                    [&] { smem.pipeline.producer_acquire(state); });
        ptx::cp_async_arrive(smem.pipeline.full[state.stage].address());
      }
    });
    finish_cp_async();
  }

  static JG_DEVICE void run_mma(SharedStorage& smem) {
    MmaIssuer<Traits> issuer(smem.accumulators, smem.decoded, smem.pipeline, smem.stage_address(0));
    smem.queue.for_each([&](const Work& work) {
      issuer.mainloop(uniform(work.m.size()), uniform(work.k.size()));
      if (uniform(work.ends_tile)) issuer.commit_accumulator();
    });
    issuer.drain();
  }

  static JG_DEVICE void run_scale_producer(const Params& p, SharedStorage& smem) {
    State state;
    smem.queue.for_each([&](const Work& work) {
#pragma unroll 1
      for (int k = work.k.begin; k < work.k.end; k += Traits::kTileK, state.advance()) {
        smem.scale_pipeline.producer_acquire(state);
        smem.scales[state.stage].template copy<kWarpSize>(p, work, k);
        ptx::cp_async_arrive(smem.scale_pipeline.full[state.stage].address());
      }
    });
    finish_cp_async();
  }

  static JG_DEVICE void run_epilogue(const Params& p, SharedStorage& smem) {
    const int block = uniform(Traits::lane_block());
    const WarpCoord<Traits> coord = {Traits::kWs ? 0 : block, Traits::kWs ? block : 0};
    AccumulatorReader<Traits> reader(smem.accumulators, coord);
    WeightDecoder<Traits> decoder(smem.decoded, coord, smem.accumulators.base);
    TmaStore<Traits> tma_store(p, smem.staging_address(block), 1 + block);
    State state;

    for (typename WorkQueue::State queue_state; smem.queue.wait_for_front(queue_state);
         smem.queue.pop(queue_state)) {
      prefetch_inputs<Traits>(p, smem.queue.front(queue_state));
      WeightReaderOf<Traits>::prefetch(p, smem.queue.front(queue_state), coord);
      typename Traits::Accumulators acc = {};
      bool has_accumulator = false;
      // This leaves the tile's last work item in the queue.
      for (;; smem.queue.pop(queue_state), smem.queue.wait_for_front(queue_state)) {
        const int k_size = uniform(smem.queue.front(queue_state).k.size());
        has_accumulator |= k_size > 0;
        if constexpr (Traits::kScaled) promote(smem, reader, state, k_size, acc);
        if constexpr (Traits::kWeightOnly) decode(smem, decoder, state, k_size);
        if (uniform(smem.queue.front(queue_state).ends_tile)) break;
      }
      if (!Traits::kScaled && has_accumulator) reader.load(acc);
      WeightReaderOf<Traits>::finish(p, smem.queue.front(queue_state), coord, acc);
      Epilogue<Traits>::run(p, smem.queue.front(queue_state), coord, acc, &tma_store);
    }
    tma_store.drain();
  }

  // The MMAs wait for this, so their release of a stage of smem also covers its reads.
  static JG_DEVICE void decode(SharedStorage& smem, WeightDecoder<Traits>& decoder, State& state,
                               int k_left) {
#pragma unroll 1
    for (; k_left > 0; k_left -= Traits::kTileK, state.advance()) {
      smem.pipeline.consumer_wait(state);
      smem.scale_pipeline.consumer_wait(state);
      decoder.decode(smem.stage_address(state.stage), smem.scales[state.stage], k_left);
      smem.scale_pipeline.empty[state.stage].arrive_as_warp();
    }
  }

  static JG_DEVICE void promote(SharedStorage& smem, AccumulatorReader<Traits>& reader,
                                State& state, int k_left, typename Traits::Accumulators& acc) {
#pragma unroll 1
    for (; k_left > 0; k_left -= Traits::kTileK, state.advance()) {
      smem.scale_pipeline.consumer_wait(state);
      const int blocks = ceil_div(min(k_left, Traits::kTileK), Traits::kScaleBlock);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        reader.promote(acc, smem.scales[state.stage], block);
      }
      smem.scale_pipeline.empty[state.stage].arrive_as_warp();
    }
  }
};

}  // namespace jax_gemm
