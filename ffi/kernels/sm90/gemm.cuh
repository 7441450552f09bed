// The GEMM kernel for Hopper: persistent and warp-specialised, on TMA and wgmma.
//
// The first warpgroup is the producer. Its scheduler warp queues the CTA's work items, and its TMA
// warp fills the pipeline's stages in smem. What TMA cannot load (scales and gathered rows) is
// left to cp.async warps: the producer's other two, or a second producer warpgroup.
//
// The remaining warpgroups are consumers, which run the wgmma mainloop and the epilogue. They
// either cooperate on each tile, or take alternate tiles in ping-pong, so that one's epilogue
// overlaps the other's mainloop.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/gate_up_exchange.cuh"
#include "loader/cp_async.cuh"
#include "loader/prefetch.cuh"
#include "loader/quantizing.cuh"
#include "ptx/control.cuh"
#include "schedule/dynamic_scheduler.cuh"
#include "schedule/tile_scheduler.cuh"
#include "sm90/warpgroup_mma.cuh"
#include "split_k.cuh"

namespace jax_gemm {

template <class Traits>
class Sm90Kernel {
  static constexpr bool kOneWorkPerTile =
      Traits::kKind == KernelKind::kUnsorted ||
      (Traits::kKind == KernelKind::kGrouped && Traits::kPairing != Pairing::kTerms);
  static constexpr int kSchedulerWarp = 0, kTmaWarp = 1;
  static constexpr int kProducerWarps = Traits::kCpAsyncWarps > 2 ? 8 : 4;
  static constexpr int kCpAsyncThreads = Traits::kCpAsyncWarps * kWarpSize;
  static constexpr int kConsumers = Traits::kPingPong ? 2 : Traits::kWarpLayoutA;
  static constexpr int kConsumerWarps = kConsumers * Traits::kMmaWarps;
  static constexpr int kThreads = (kProducerWarps + kConsumerWarps) * kWarpSize;
  static constexpr int kConsumerStagingBytes = Traits::kStagingBuffers * kSubtileBytes;

  // All threads start with equal registers. setmaxnreg then moves the producers' spare ones to the
  // consumers.
  static constexpr bool kReallocatesRegisters = kConsumers == 2 && Traits::kCtasPerSm == 1;
  static constexpr int kProducerRegisters =
      (Traits::kGathers || Traits::kQuantizesX) && kProducerWarps == 4 ? 56 : 40;
  static constexpr int kConsumerRegisters = consumer_registers(kProducerWarps, kProducerRegisters);

  static_assert(Traits::kMmaRows == 64 && Traits::kWarpLayoutB == 1 && kConsumers <= 2 &&
                !Traits::kSplitKWorkspace);
  static_assert(!Traits::kPingPong || (Traits::kWarpLayoutA == 1 && Traits::kSplitK == 1));
  static_assert(Traits::kTileInputs == 0 ||
                (!Traits::kPingPong && Traits::kSplitK == 1 && !Traits::kGateUpExchange));
  static_assert(!Traits::kDynamicScheduler || Traits::kSplitK == 1);
  static_assert(Traits::kSplitK == 1 || Traits::kStagingBuffers == 0,
                "split-K runs each warp's epilogue separately");

  // Fetching a tile from the dynamic scheduler takes at most as long as this many K steps.
  static constexpr int kFetchSteps = 6;

  // The accumulators' layout as the epilogue sees it.
  using EpilogueTraits = AfterExchange<Traits>;
  using State = PipelineState<Traits::kStages>;
  using WorkQueue = Queue<Work, 4>;

  struct SharedStorage {
    char tiles[Traits::kStages * Traits::kStageBytes + kConsumers * kConsumerStagingBytes];
    ClusterReduction<Traits> reduction;
    StageScales<Traits> scales[Traits::kStages];
    Pipeline<Traits::kStages> pipeline;
    WorkQueue queue;
    DynamicTileScheduler<Traits> dynamic_scheduler;
    GateUpExchange<Traits> exchange;
    Mbarrier ping_pong_order[2];

    JG_DEVICE uint32_t stage_address(int stage) const {
      return smem_address(tiles) + stage * Traits::kStageBytes;
    }
    JG_DEVICE uint32_t staging_address(int consumer) const {
      return stage_address(Traits::kStages) + consumer * kConsumerStagingBytes;
    }
  };

 public:
  static constexpr Signature kSignature = Traits::signature(kThreads, sizeof(SharedStorage));

  static JG_DEVICE void run(const Params& p) {
    SharedStorage& smem = dynamic_smem<SharedStorage>();
    const int warp = warp_index();
    if (warp == kTmaWarp && ptx::elect_one()) TmaLoader<Traits>::prefetch_maps(p);
    if (warp == kProducerWarps - 1) init_mbarriers(smem);
    if constexpr (Traits::kKind == KernelKind::kBatched) {
      if (warp >= kProducerWarps) prefetch_first_stages<Traits, kConsumerWarps * kWarpSize>(p);
    }
    if constexpr (Traits::kPdl) ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start();
    // This one reads the expert ids, which the previous kernel may have written.
    if constexpr (Traits::kKind == KernelKind::kUnsorted) {
      if (warp >= kProducerWarps) prefetch_first_stages<Traits, kConsumerWarps * kWarpSize>(p);
    }

    if (warp < kProducerWarps) {
      if constexpr (kReallocatesRegisters) ptx::setmaxnreg_dec<kProducerRegisters>();
      if (warp == kSchedulerWarp) {
        run_scheduler(p, smem);
      } else {
        wait_for_mbarrier_init();
        if (warp == kTmaWarp) {
          run_tma_producer(p, smem);
        } else if constexpr (Traits::kCpAsyncWarps > 0) {
          if (warp >= kProducerWarps - Traits::kCpAsyncWarps) run_cp_async_producer(p, smem);
        }
      }
    } else {
      if constexpr (kReallocatesRegisters) ptx::setmaxnreg_inc<kConsumerRegisters>();
      wait_for_mbarrier_init();
      run_consumer(p, smem, warp - kProducerWarps);
    }
    // A CTA must not exit while others in its cluster may still arrive on its mbarriers.
    if constexpr (Traits::kMulticastSize > 1) ptx::cluster_arrive(), ptx::cluster_wait();
  }

 private:
  static JG_DEVICE void init_mbarriers(SharedStorage& smem) {
    smem.pipeline.init(1 + kCpAsyncThreads, Traits::kTileWarps * Traits::kMulticastSize);
    smem.queue.init(1 + Traits::kCpAsyncWarps + kConsumerWarps);
    if (lane_index() == 0) {
      if constexpr (Traits::kPingPong) {
        smem.ping_pong_order[0].init(Traits::kMmaWarps);
        smem.ping_pong_order[1].init(Traits::kMmaWarps);
      }
      if constexpr (Traits::kDynamicScheduler) smem.dynamic_scheduler.init();
      smem.reduction.init();
      smem.exchange.init();
    }
    ptx::fence_mbarrier_init();
  }

  // Every warp calls this once, before it uses an mbarrier.
  static JG_DEVICE void wait_for_mbarrier_init() {
    ptx::cta_barrier_unaligned();
    // CTAs that split K use each other's mbarriers only in the reduction, so they wait only then.
    if constexpr (Traits::kClusterSize > 1) ptx::cluster_arrive();
    if constexpr (Traits::kMulticastSize > 1) ptx::cluster_wait();
  }

  static JG_DEVICE void run_scheduler(const Params& p, SharedStorage& smem) {
    TileScheduler<Traits> scheduler(p);
    typename WorkQueue::State queue_state;
    for (int fetched = 0, first = true;; first = false) {
      const bool exists = scheduler.advance(p);
      // Finding the first work item overlaps the mbarriers' initialisation.
      if (first) wait_for_mbarrier_init();
      smem.queue.push(queue_state, scheduler.work(), exists);
      if constexpr (Traits::kDynamicScheduler) {
        if (first) smem.dynamic_scheduler.enter(p);
        if (!exists) smem.dynamic_scheduler.exit(p);
        if (exists && scheduler.work().ends_tile) {
          scheduler.set_next_tile(smem.dynamic_scheduler.fetch_next(p, fetched++));
        }
      }
      if (!exists) return;
    }
  }

  static JG_DEVICE int input_stages(const Work& work) {
    return work.ends_tile ? TileInputs<Traits>::kStages : 0;
  }

  static JG_DEVICE void run_tma_producer(const Params& p, SharedStorage& smem) {
    State state;
    smem.queue.for_each([&](const Work& work) {
      const TmaLoader<Traits> loader(p, work);
      bool must_request = Traits::kDynamicScheduler && work.ends_tile;
#pragma unroll 1
      for (int k = work.k.begin;; k += Traits::kTileK, state.advance()) {
        if (must_request && work.k.end - k <= kFetchSteps * Traits::kTileK) {
          if (lane_index() == 0) smem.dynamic_scheduler.request_next();
          must_request = false;
        }
        if (k >= work.k.end) break;
        smem.pipeline.producer_acquire(state);
        if (ptx::elect_one()) {
          loader.load(p, k, smem.stage_address(state.stage),
                      smem.pipeline.full[state.stage].address());
        }
      }
#pragma unroll 1
      for (int i = 0; i < input_stages(work); ++i, state.advance()) {
        smem.pipeline.producer_acquire(state);
        if (ptx::elect_one()) {
          TileInputs<Traits>::load(p, work, i, smem.stage_address(state.stage),
                                   smem.pipeline.full[state.stage].address());
        }
      }
    });
  }

  static JG_DEVICE void run_cp_async_producer(const Params& p, SharedStorage& smem) {
    State state;
    ScalePipelineState<Traits> scales;
    smem.queue.for_each([&](const Work& work) {
      Conditional<Traits::kQuantizesX, QuantizingLoader<Traits, kCpAsyncThreads>,
                  GatherLoader<Traits, kCpAsyncThreads>>
          loader(p, work);
#pragma unroll 1
      for (int k = work.k.begin, step = 0; k < work.k.end;
           k += Traits::kTileK, ++step, state.advance()) {
        const uint32_t stage_smem = smem.stage_address(state.stage);
        const uint32_t full = smem.pipeline.full[state.stage].address();
        auto& stage_scales = smem.scales[Traits::kScaled ? scales.stage(step) : state.stage];
        const auto acquire = [&] { smem.pipeline.producer_acquire(state); };
        if constexpr (Traits::kQuantizesX) {
          loader.load(stage_smem, stage_scales, scales.block(step), step, acquire);
        } else {
          loader.load(stage_smem, k, acquire);
        }
        if (scales.block(step) == 0) stage_scales.template copy<kCpAsyncThreads>(p, work, k);
        if constexpr (Traits::kQuantizesX) {
          // Only an ordinary arrival releases the thread's own stores.
          ptx::cp_async_hold(full), ptx::mbarrier_arrive(full);
        } else {
          ptx::cp_async_arrive(full);
        }
      }
      scales.advance(work.k.size());
      for (int i = 0; i < input_stages(work); ++i, state.advance()) {
        smem.pipeline.producer_acquire(state);
        ptx::cp_async_arrive(smem.pipeline.full[state.stage].address());
      }
    });
    finish_cp_async();
  }

  static JG_DEVICE void run_consumer(const Params& p, SharedStorage& smem, uint32_t warp) {
    const int consumer = warp / Traits::kMmaWarps % kConsumers;
    const WarpCoord<Traits> coord = {Traits::kPingPong ? 0 : consumer, 0};
    WarpgroupMma<Traits> mma(smem.pipeline, smem.stage_address(0), smem.scales, coord);
    TmaStore<EpilogueTraits> tma_store(p, smem.staging_address(consumer), 1 + consumer);

    typename WorkQueue::State queue_state;
    // Calls visit(rows, k_size, ends_tile) for each of a tile's work items, and leaves the last in
    // the queue.
    const auto for_each_work = [&](auto visit) {
      while (true) {
        const Work& work = smem.queue.front(queue_state);
        const bool ends_tile = kOneWorkPerTile || uniform(work.ends_tile);
        visit(uniform(work.m.size()), uniform(work.k.size()), ends_tile);
        if (ends_tile) return;
        smem.queue.pop(queue_state);
        smem.queue.wait_for_front(queue_state);
      }
    };

    for (uint32_t tile = 0; smem.queue.wait_for_front(queue_state);
         ++tile, smem.queue.pop(queue_state)) {
      if (Traits::kPingPong && tile % 2 != consumer) {
        for_each_work([&](int, int k_size, bool) { mma.skip(k_size); });
        continue;
      }
      prefetch_inputs<Traits>(p, smem.queue.front(queue_state));
      WeightReaderOf<Traits>::prefetch(p, smem.queue.front(queue_state), coord);
      typename Traits::Accumulators acc = {};
      // Ping-pong orders the two mainloops. That also keeps a warpgroup from mistaking an earlier
      // phase of the pipeline, with the same parity, for its own.
      if constexpr (Traits::kPingPong) {
        smem.ping_pong_order[consumer].wait((tile / 2 + 1 + consumer) % 2);
      }
      for_each_work([&](int rows, int k_size, bool ends_tile) {
        mma.mainloop(
            acc, rows, k_size, [&] { tma_store.issue_one_deferred(); },
            [&] {
              if (Traits::kPingPong && ends_tile) {
                smem.ping_pong_order[1 - consumer].arrive_as_warp();
              }
            });
      });
      // If shuffles read them first, NVVM would hold them as integers, and move them among wgmmas.
      for (auto& fragment : acc) ptx::pin_registers<Traits::B::kMN / 2>(fragment);
      tma_store.issue_all_deferred();
      WeightReaderOf<Traits>::finish(p, smem.queue.front(queue_state), coord, acc);
      if constexpr (Traits::kSplitKInCluster) ptx::cluster_wait();
      if constexpr (Traits::kGateUpExchange) {
        typename EpilogueTraits::Accumulators exchanged;
        tma_store.drain();
        smem.exchange.run(acc, exchanged, tile, consumer == 0, smem.staging_address(consumer),
                          smem.staging_address(1 - consumer));
        Epilogue<EpilogueTraits>::run(p, smem.queue.front(queue_state), {0, consumer}, exchanged,
                                      &tma_store);
      } else if (smem.reduction.sum(acc, warp)) {
        Epilogue<Traits>::run(p, smem.queue.front(queue_state), coord, acc, &tma_store,
                              [&](auto read) { mma.with_next_stage(read); });
      }
    }
    tma_store.drain();
  }
};

}  // namespace jax_gemm
