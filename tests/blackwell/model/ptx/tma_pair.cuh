// Stands in for ptx/tma_pair.cuh. Hopper's TMA signals only the CTA that it writes to, so the box
// lands here first, by a real TMA load, and this thread passes on the bytes and the signal.
#pragma once

#include "hardware/ptx/barrier.cuh"
#include "model/state.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"

namespace jax_gemm::ptx {

MODEL_FUNCTION void tma_pair_multicast(uint32_t to, const TensorMap& map, int4 at,
                                       uint32_t mbarrier, uint16_t ranks) {
  using namespace model;
  const uint32_t own = cluster_ctarank(), signalled = rank_of(mbarrier);
  MODEL_REQUIRE(signalled / 2 == own / 2, "a load signals its own CTA or the peer");
  MODEL_REQUIRE(ranks >> cluster_nctarank() == 0, "a load names absent CTAs");
  MODEL_REQUIRE(ranks >> own & 1, "only loads that include their own CTA are modelled");

  const bool is_x = &map == cta().x_map || &map == cta().x2_map;
  const int bytes = is_x ? cta().x_box_bytes : cta().w_box_bytes;
  const int parity = flags().landing_parity;
  flags().landing_parity = parity ^ 1;
  mbarrier_arrive_expect_tx(landing_mbarrier(), bytes);
  tma_load(to, map, at, landing_mbarrier());
  for (int polls = 0; !phase_has_ended(landing_mbarrier(), parity); ++polls) {
    MODEL_REQUIRE(polls < 10'000'000, "deadlock: a box never lands");
  }

  const uint4* box = reinterpret_cast<const uint4*>(smem_at(own, to));
  for (int rank = 0; rank < cluster_nctarank(); ++rank) {
    if (rank == own || !(ranks >> rank & 1)) continue;
    uint4* copy = reinterpret_cast<uint4*>(smem_at(rank, to));
    for (int i = 0; i < bytes / 16; ++i) copy[i] = box[i];
  }
  __threadfence();
  for (int rank = 0; rank < cluster_nctarank(); ++rank) {
    if (!(ranks >> rank & 1)) continue;
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(
                     mapa(mbarrier, rank / 2 * 2 + signalled % 2)),
                 "r"(bytes)
                 : "memory");
  }
  note_progress();
}

JG_DEVICE void tma_pair_load(uint32_t to, const TensorMap& map, int4 at, uint32_t mbarrier) {
  tma_pair_multicast(to, map, at, mbarrier, 1 << model::cluster_ctarank());
}

}  // namespace jax_gemm::ptx
