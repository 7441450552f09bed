// The `sm90` mainloop: persistent and warp-specialised, on TMA and wgmma.
//
// The first warpgroup feeds the others. Its scheduling warp queues the block's work, and its TMA
// warp fills a ring of stages. Copying warps add what TMA cannot fetch (scales, gathered rows): its
// other two, or a warpgroup of their own. The other warpgroups multiply and store: together on each
// tile, or in ping-pong on alternate tiles, so that one stores while the other multiplies.
#pragma once

#include "epilogue/epilogue.cuh"
#include "epilogue/trade.cuh"
#include "loader/copy.cuh"
#include "loader/prefetch.cuh"
#include "ptx/control.cuh"
#include "schedule/claims.cuh"
#include "schedule/worklist.cuh"
#include "sm90_multiply.cuh"
#include "split_k.cuh"

namespace jax_gemm {

template <class C>
class Sm90Kernel {
  using Gathered = typename C::template Side<C::kGatherX>;
  static constexpr bool kGathers = C::kGatherX || C::kGatherW;
  static constexpr int kSchedulingWarp = 0, kTmaWarp = 1;
  static constexpr int kFeedingWarps = C::kCopyingWarps > 2 ? 8 : 4;
  static constexpr int kCopyingThreads = C::kCopyingWarps * kWarpSize;
  static constexpr int kConsumers = C::kPingPong ? 2 : C::kUnitsA;
  static constexpr int kConsumerWarps = kConsumers * C::kUnitWarps;
  static constexpr int kThreads = (kFeedingWarps + kConsumerWarps) * kWarpSize;
  static constexpr int kConsumerStagingBytes = C::kStagingBuffers * kSquareBytes;

  // All threads start with an equal share of the registers; the consumers take what feeders spare.
  static constexpr bool kMovesRegisters = kConsumers == 2 && C::kBlocksPerSm == 1;
  static constexpr int kFeederRegisters = kGathers && kFeedingWarps == 4 ? 56 : 40;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (kFeedingWarps + 8) - kFeederRegisters * kFeedingWarps) / 8;

  static_assert(C::kUnitRows == 64 && C::kUnitsB == 1 && kConsumers <= 2 && !C::kSumsInScratch);
  static_assert(!C::kPingPong || (C::kUnitsA == 1 && C::kSplitK == 1));
  static_assert(C::kTileInputs == 0 || (!C::kPingPong && C::kSplitK == 1 && !C::kTrades));
  static_assert(!C::kClaimsTiles || C::kSplitK == 1);
  static_assert(C::kSplitK == 1 || C::kStagingBuffers == 0, "a split's warps finish one by one");

  // A claim takes at most as long as this many stages.
  static constexpr int kClaimSteps = 6;

  // The configuration as the epilogue sees it.
  using Finishing = AfterTrade<C>;
  using Stages = Ring<C::kStages>;
  using WorkQueue = Queue<Work, 4>;

  struct Shared {
    char tiles[C::kStages * C::kStageBytes + kConsumers * kConsumerStagingBytes];
    ClusterSum<C> cluster_sum;
    StageScales<C> scales[C::kStages];
    Stages stages;
    WorkQueue queue;
    TileClaims<C> claims;
    HalfTrade<C> trade;
    Barrier turns[2];

    JG_DEVICE uint32_t stage(int slot) const {
      return shared_address(tiles) + slot * C::kStageBytes;
    }
    JG_DEVICE uint32_t staging(int consumer) const {
      return stage(C::kStages) + consumer * kConsumerStagingBytes;
    }
  };

 public:
  static constexpr Signature kSignature = C::signature(kThreads, sizeof(Shared));

  static JG_DEVICE void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index();
    if (warp == kTmaWarp && ptx::elect_one()) TmaLoader<C>::prefetch_maps(p);
    if (warp == kFeedingWarps - 1) init_barriers(shared);
    if constexpr (C::kOperation == Operation::kBatched) {
      if (warp >= kFeedingWarps) prefetch_first_stages<C, kConsumerWarps * kWarpSize>(p);
    }
    if constexpr (C::kPdl) ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start();

    if (warp < kFeedingWarps) {
      if constexpr (kMovesRegisters) ptx::shrink_registers<kFeederRegisters>();
      if (warp == kSchedulingWarp) {
        schedule(p, shared);
      } else {
        wait_for_barriers();
        if (warp == kTmaWarp) {
          load(p, shared);
        } else if constexpr (C::kCopyingWarps > 0) {
          if (warp >= kFeedingWarps - C::kCopyingWarps) copy(p, shared);
        }
      }
    } else {
      if constexpr (kMovesRegisters) ptx::grow_registers<kConsumerRegisters>();
      wait_for_barriers();
      consume(p, shared, warp - kFeedingWarps);
    }
    // A block must not leave while the others may still arrive on its barriers.
    if constexpr (C::kMulticastSize > 1) ptx::cluster_arrive(), ptx::cluster_wait();
  }

 private:
  static JG_DEVICE void init_barriers(Shared& shared) {
    shared.stages.init(1 + kCopyingThreads, C::kTileWarps * C::kMulticastSize);
    shared.queue.init(1 + C::kCopyingWarps + kConsumerWarps);
    if (lane_index() == 0) {
      if constexpr (C::kPingPong)
        shared.turns[0].init(C::kUnitWarps), shared.turns[1].init(C::kUnitWarps);
      if constexpr (C::kClaimsTiles) shared.claims.init();
      shared.cluster_sum.init();
      shared.trade.init();
    }
    ptx::fence_mbarrier_init();
  }

  // Every warp calls this once, before it touches a barrier.
  static JG_DEVICE void wait_for_barriers() {
    ptx::block_barrier_from_anywhere();
    // Blocks that split K touch each other's barriers only at the end, and so wait only then.
    if constexpr (C::kClusterSize > 1) ptx::cluster_arrive();
    if constexpr (C::kMulticastSize > 1) ptx::cluster_wait();
  }

  static JG_DEVICE void schedule(const Params& p, Shared& shared) {
    Worklist<C> list(p);
    typename WorkQueue::Cursor item;
    for (int claimed = 0, first = true;; first = false) {
      const bool exists = list.advance(p);
      // The first work is found while the barriers are made.
      if (first) wait_for_barriers();
      shared.queue.push(item, list.work(), exists);
      if constexpr (C::kClaimsTiles) {
        if (first) shared.claims.open(p);
        if (!exists) shared.claims.close(p);
        if (exists && list.work().ends_tile) list.take(shared.claims.next(p, claimed++));
      }
      if (!exists) return;
    }
  }

  static JG_DEVICE int input_stages(const Work& work) {
    return work.ends_tile ? TileInputs<C>::kStages : 0;
  }

  static JG_DEVICE void load(const Params& p, Shared& shared) {
    typename Stages::Cursor at;
    shared.queue.for_each([&](const Work& work) {
      const TmaLoader<C> loader(p, work);
      bool must_ask = C::kClaimsTiles && work.ends_tile;
#pragma unroll 1
      for (int k = work.k.begin;; k += C::kTileK, at.advance()) {
        if (must_ask && work.k.end - k <= kClaimSteps * C::kTileK) {
          if (lane_index() == 0) shared.claims.ask_for_next();
          must_ask = false;
        }
        if (k >= work.k.end) break;
        shared.stages.wait_until_empty(at);
        if (ptx::elect_one()) {
          loader.load(p, k, shared.stage(at.slot), shared.stages.full[at.slot].address());
        }
      }
#pragma unroll 1
      for (int i = 0; i < input_stages(work); ++i, at.advance()) {
        shared.stages.wait_until_empty(at);
        if (ptx::elect_one()) {
          TileInputs<C>::load(p, work, i, shared.stage(at.slot),
                              shared.stages.full[at.slot].address());
        }
      }
    });
  }

  static JG_DEVICE void copy(const Params& p, Shared& shared) {
    typename Stages::Cursor at;
    ScaleCursor<C> scales;
    shared.queue.for_each([&](const Work& work) {
      const TileCopy<Gathered, kGathers, kCopyingThreads> tile(
          C::kGatherX ? p.x : p.w, C::kGatherX ? x_source(p, work) : w_source(p, work));
      auto rows = tile.rows_at(work.k.begin);
#pragma unroll 1
      for (int k = work.k.begin, step = 0; k < work.k.end; k += C::kTileK, ++step, at.advance()) {
        // Where K picks the rows, their indices are fetched a stage ahead.
        const auto next_rows = Gathered::kKMajor ? rows : tile.rows_at(k + C::kTileK);
        shared.stages.wait_until_empty(at);
        if constexpr (kGathers) tile.to(shared.stage(at.slot) + Gathered::kStageOffset, k, rows);
        if (scales.block(step) == 0) {
          shared.scales[scales.slot(step)].template copy<kCopyingThreads>(p, work, k);
        }
        ptx::cp_async_arrive(shared.stages.full[at.slot].address());
        rows = next_rows;
      }
      scales.pass(work.k.size());
      for (int i = 0; i < input_stages(work); ++i, at.advance()) {
        shared.stages.wait_until_empty(at);
        ptx::cp_async_arrive(shared.stages.full[at.slot].address());
      }
    });
    // The copies arrive on this block's barriers, so they must not outlive their threads.
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  static JG_DEVICE void consume(const Params& p, Shared& shared, uint32_t warp) {
    const int consumer = warp / C::kUnitWarps % kConsumers;
    const Unit<C> unit = {C::kPingPong ? 0 : consumer, 0};
    WarpgroupMultiplier<C> multiplier(shared.stages, shared.stage(0), shared.scales, unit);
    Staging<Finishing> staging(p, shared.staging(consumer), 1 + consumer);

    typename WorkQueue::Cursor item;
    // Calls visit(rows, depth, ends_tile) for a tile's works, and leaves the last in the queue.
    const auto for_each_work = [&](auto visit) {
      while (true) {
        const Work& work = shared.queue.front(item);
        const bool ends_tile = C::kOperation == Operation::kGrouped || uniform(work.ends_tile);
        visit(uniform(work.m.size()), uniform(work.k.size()), ends_tile);
        if (ends_tile) return;
        shared.queue.pop(item);
        shared.queue.wait_for_front(item);
      }
    };

    for (uint32_t tile = 0; shared.queue.wait_for_front(item); ++tile, shared.queue.pop(item)) {
      if (C::kPingPong && tile % 2 != consumer) {
        for_each_work([&](int, int depth, bool) { multiplier.skip(depth); });
        continue;
      }
      prefetch_inputs<C>(p, shared.queue.front(item));
      typename C::Accumulators acc = {};
      // Taking turns also keeps a warpgroup from mistaking an earlier lap of the ring for its own.
      if constexpr (C::kPingPong) shared.turns[consumer].wait((tile / 2 + 1 + consumer) % 2);
      for_each_work([&](int rows, int depth, bool ends_tile) {
        multiplier.multiply(
            acc, rows, depth, [&] { staging.send_one_held(); },
            [&] {
              if (C::kPingPong && ends_tile) shared.turns[1 - consumer].arrive_as_warp();
            });
      });
      staging.send_all_held();
      if constexpr (C::kSumsInCluster) ptx::cluster_wait();
      if constexpr (C::kTrades) {
        typename Finishing::Accumulators traded;
        staging.drain();
        shared.trade.run(acc, traded, tile, consumer == 0, shared.staging(consumer),
                         shared.staging(1 - consumer));
        Epilogue<Finishing>::run(p, shared.queue.front(item), {0, consumer}, traded, &staging);
      } else if (shared.cluster_sum.sum(acc, warp)) {
        Epilogue<C>::run(p, shared.queue.front(item), unit, acc, &staging,
                         [&](auto read) { multiplier.with_next_stage(read); });
      }
    }
    staging.drain();
  }
};

}  // namespace jax_gemm
