// The `sm100` mainloop: persistent and warp-specialised, on TMA and tcgen05.
//
// Each warp of the first warpgroup has one job. One queues the block's work; one fills a ring of
// stages by TMA; one has the tensor cores multiply the stages into tensor memory; one copies FP8
// scales. The other two warpgroups read tensor memory and store, while the next tile is multiplied.
#pragma once

#include "epilogue/epilogue.cuh"
#include "ptx/control.cuh"
#include "schedule/worklist.cuh"
#include "sm100_accumulator.cuh"
#include "sm100_config.cuh"
#include "sm100_loader.cuh"

namespace jax_gemm {

template <class Base>
class Sm100Kernel {
  using C = Sm100Config<Base>;
  static constexpr int kSchedulingWarp = 0, kTmaWarp = 1, kMultiplyingWarp = 2, kFeedingWarps = 4;
  static constexpr int kUnitStagingBytes = C::kStagingBuffers * kSquareBytes;

  // Three warpgroups start with 168 registers a thread; the readers take what the first spares.
  static constexpr int kFeederRegisters = 40;
  static constexpr int kReaderRegisters = (3 * 168 - kFeederRegisters) / 2;

  using Stages = Ring<C::kStages>;
  using WorkQueue = Queue<Work, 4>;

  struct Shared {
    char tiles[C::kStages * C::kStageBytes + C::kUnitsA * kUnitStagingBytes];
    StageScales<C> scales[C::kStages];
    // Scales have a ring of their own: they are needed after their tiles, and by both of a pair.
    Stages stages, scale_stages;
    TensorBuffers<C> buffers;
    WorkQueue queue;

    JG_DEVICE uint32_t stage(int slot) const {
      return shared_address(tiles) + slot * C::kStageBytes;
    }
    JG_DEVICE uint32_t staging(int unit) const {
      return stage(C::kStages) + unit * kUnitStagingBytes;
    }
  };

 public:
  static constexpr Signature kSignature =
      C::signature((kFeedingWarps + C::kTileWarps) * kWarpSize, sizeof(Shared));

  static JG_DEVICE void run(const Params& p) {
    Shared& shared = shared_memory<Shared>();
    const int warp = warp_index();
    if (warp == kTmaWarp && ptx::elect_one()) TmaLoader<C>::prefetch_maps(p);
    if (warp == kSchedulingWarp) init_barriers(shared);
    // A pair allocates together, so both blocks must have started.
    if constexpr (C::kPaired) sync_cluster();
    if (warp == kMultiplyingWarp) shared.buffers.allocate();
    sync_cluster();
    if constexpr (C::kPdl) ptx::wait_for_previous_kernel(), ptx::let_next_kernel_start();

    if (warp < kFeedingWarps) {
      ptx::shrink_registers<kFeederRegisters>();
      if (warp == kSchedulingWarp) {
        schedule(p, shared);
      } else if (warp == kTmaWarp) {
        load(p, shared);
      } else if (warp == kMultiplyingWarp) {
        if (C::rank() == C::leader()) multiply(shared);
      } else if constexpr (C::kScaled) {
        copy_scales(p, shared);
      }
    } else {
      ptx::grow_registers<kReaderRegisters>();
      finish(p, shared);
    }
    sync_cluster();
    if (warp == kMultiplyingWarp) shared.buffers.free();
  }

 private:
  static JG_DEVICE void init_barriers(Shared& shared) {
    shared.stages.init(1, C::kClusterSize / C::kGroup);
    shared.scale_stages.init(kWarpSize, C::kTileWarps);
    shared.buffers.init();
    shared.queue.init(1 + (C::rank() == C::leader()) + C::kScaled + C::kTileWarps);
    ptx::fence_mbarrier_init();
  }

  static JG_DEVICE void sync_cluster() {
    __syncwarp();
    ptx::tcgen05_fence_before_sync();
    __syncthreads();
    if constexpr (C::kClusterSize > 1) ptx::cluster_arrive(), ptx::cluster_wait();
    ptx::tcgen05_fence_after_sync();
  }

  static JG_DEVICE void schedule(const Params& p, Shared& shared) {
    Worklist<C> list(p);
    typename WorkQueue::Cursor item;
    for (bool exists = true; exists;) {
      exists = list.advance(p);
      shared.queue.push(item, list.work(), exists);
    }
  }

  static JG_DEVICE auto loader_for(const Params& p, const Work& work) {
    if constexpr (C::kPaired) {
      return PairLoader<C>(p, work);
    } else {
      return TmaLoader<C>(p, work);
    }
  }

  static JG_DEVICE void load(const Params& p, Shared& shared) {
    typename Stages::Cursor at;
    shared.queue.for_each([&](const Work& work) {
      const auto loader = loader_for(p, work);
#pragma unroll 1
      for (int k = work.k.begin; k < work.k.end; k += C::kTileK, at.advance()) {
        shared.stages.wait_until_empty(at);
        if (ptx::elect_one()) {
          loader.load(p, k, shared.stage(at.slot), shared.stages.full[at.slot].address());
        }
      }
    });
    // No barrier of the cluster waits for commits, and they must not find this block gone.
    for (int i = 0; i < C::kStages; ++i, at.advance()) shared.stages.wait_until_empty(at);
  }

  static JG_DEVICE void multiply(Shared& shared) {
    BufferWriter<C> writer(shared.buffers, shared.stages, shared.stage(0));
    shared.queue.for_each([&](const Work& work) {
      writer.multiply(uniform(work.m.size()), uniform(work.k.size()));
      if (uniform(work.ends_tile)) writer.hand_over();
    });
    writer.drain();
  }

  static JG_DEVICE void copy_scales(const Params& p, Shared& shared) {
    typename Stages::Cursor at;
    shared.queue.for_each([&](const Work& work) {
#pragma unroll 1
      for (int k = work.k.begin; k < work.k.end; k += C::kTileK, at.advance()) {
        shared.scale_stages.wait_until_empty(at);
        shared.scales[at.slot].template copy<kWarpSize>(p, work, k);
        ptx::cp_async_arrive(shared.scale_stages.full[at.slot].address());
      }
    });
    // The copies arrive on this block's barriers, so they must not outlive their threads.
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  static JG_DEVICE void finish(const Params& p, Shared& shared) {
    const Unit<C> unit = {C::unit_of_warp(), 0};
    BufferReader<C> reader(shared.buffers, unit);
    Staging<C> staging(p, shared.staging(unit.a), 1 + unit.a);
    typename Stages::Cursor scales;

    for (typename WorkQueue::Cursor item; shared.queue.wait_for_front(item);
         shared.queue.pop(item)) {
      prefetch_inputs<C>(p, shared.queue.front(item));
      typename C::Accumulators acc = {};
      bool has_product = false;
      // This leaves the last of the tile's works in the queue.
      for (;; shared.queue.pop(item), shared.queue.wait_for_front(item)) {
        const int depth = uniform(shared.queue.front(item).k.size());
        has_product |= depth > 0;
        if constexpr (C::kScaled) promote(shared, reader, scales, depth, acc);
        if (uniform(shared.queue.front(item).ends_tile)) break;
      }
      if (!C::kScaled && has_product) reader.take(acc);
      Epilogue<C>::run(p, shared.queue.front(item), unit, acc, &staging);
    }
    staging.drain();
  }

  static JG_DEVICE void promote(Shared& shared, BufferReader<C>& reader,
                                typename Stages::Cursor& at, int depth,
                                typename C::Accumulators& acc) {
#pragma unroll 1
    for (; depth > 0; depth -= C::kTileK, at.advance()) {
      shared.scale_stages.wait_until_full(at);
      const int blocks = ceil_div(least(depth, C::kTileK), C::kScaleBlock);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block)
        reader.promote(acc, shared.scales[at.slot], block);
      shared.scale_stages.empty[at.slot].arrive_as_warp();
    }
  }
};

}  // namespace jax_gemm
