// mbarriers, and the pipelines that pass stages of smem from producer warps to consumer warps.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

namespace jax_gemm {

struct Mbarrier {
  uint64_t bits;

  JG_DEVICE uint32_t address() const { return smem_address(this); }
  JG_DEVICE void init(int arrivals) { ptx::mbarrier_init(address(), arrivals); }

  // Waits until the phase with this parity completes. On a new mbarrier, parity 1 passes at once.
  JG_DEVICE void wait(int parity) const {
#ifdef JAX_GEMM_WATCHDOG
    const int64_t start = clock64();
    while (!ptx::mbarrier_try_wait(address(), parity)) {
      if (clock64() - start > 4'000'000'000) __trap();
    }
#else
    while (!ptx::mbarrier_try_wait(address(), parity)) {
    }
#endif
  }

  // Arrives once for the whole warp, on this mbarrier in each of the cluster's first kCtas CTAs.
  template <int kCtas = 1>
  JG_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_index() >= kCtas) return;
    if constexpr (kCtas == 1) {
      ptx::mbarrier_arrive(address());
    } else {
      ptx::mbarrier_arrive_in_cluster(ptx::mapa(address(), lane_index()));
    }
  }

  // The same with no branch, for a warp that has synchronised since its last read.
  template <int kCtas>
  JG_DEVICE void arrive_as_warp_if(bool wanted) {
    const uint32_t at = kCtas == 1 ? address() : ptx::mapa(address(), lane_index() % kCtas);
    ptx::mbarrier_arrive_if<(kCtas > 1)>(wanted && lane_index() < kCtas, at);
  }
};

// A warp's position in a pipeline. The phase flips each time the stage wraps around.
template <int kStages>
struct PipelineState {
  int stage = 0, phase = 0;

  JG_DEVICE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
  JG_DEVICE void skip(uint32_t stages) {
    phase ^= (stage + stages) / kStages & 1;
    stage = (stage + stages) % kStages;
  }
};

// A circular buffer's mbarriers. Producers arrive on `full` when they have filled a stage, and
// consumers on `empty` when they have read it.
template <int kStages>
struct Pipeline {
  using State = PipelineState<kStages>;

  Mbarrier full[kStages], empty[kStages];

  // A whole warp calls this, and one lane does the work. Lanes that took a stage each would run one
  // by one, and far slower.
  JG_DEVICE void init(int producer_arrivals, int consumer_arrivals) {
    if (lane_index() != 0) return;
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producer_arrivals);
      empty[stage].init(consumer_arrivals);
    }
  }

  JG_DEVICE void producer_acquire(State state) const { empty[state.stage].wait(state.phase ^ 1); }
  JG_DEVICE void consumer_wait(State state) const { full[state.stage].wait(state.phase); }
};

// A pipeline of small items from one producer warp. The last push has `exists` false.
template <class Item, int kStages>
class Queue {
 public:
  using State = PipelineState<kStages>;

  JG_DEVICE void init(int consumer_warps) { pipeline_.init(1, consumer_warps * kWarpSize); }

  JG_DEVICE void push(State& state, const Item& item, bool exists) {
    pipeline_.producer_acquire(state);
    if (lane_index() == 0) items_[state.stage] = item, exists_[state.stage] = exists;
    pipeline_.full[state.stage].arrive_as_warp();
    state.advance();
  }

  // Returns false at the end of the queue. Otherwise the item is readable until it is popped.
  JG_DEVICE bool wait_for_front(State state) const {
    pipeline_.consumer_wait(state);
    return uniform(exists_[state.stage]);
  }
  JG_DEVICE const Item& front(State state) const { return items_[state.stage]; }

  // Every lane arrives, because compute-sanitizer reports a race if one arrives for its warp.
  JG_DEVICE void pop(State& state) {
    ptx::mbarrier_arrive(pipeline_.empty[state.stage].address());
    state.advance();
  }

  // Pops every item in order, and calls visit(item) on a copy.
  template <class Visit>
  JG_DEVICE void for_each(Visit visit) {
    for (State state; wait_for_front(state);) {
      const Item item = front(state);
      pop(state);
      visit(item);
    }
  }

 private:
  Pipeline<kStages> pipeline_;
  Item items_[kStages];
  int exists_[kStages];
};

// The registers that each thread of two consumer warpgroups can have, in a CTA that has an SM to
// itself, once its producers have given up all but `producer_registers`.
constexpr int consumer_registers(int producer_warps, int producer_registers) {
  const int warps = producer_warps + 8;
  const int at_launch = 65536 / (warps * kWarpSize) / 8 * 8;
  return (at_launch * warps - producer_registers * producer_warps) / 8;
}

}  // namespace jax_gemm
