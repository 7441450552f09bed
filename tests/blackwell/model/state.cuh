// What the model knows of each CTA, in global memory, and how it reaches the cluster's CTAs.
#pragma once

#include "common.cuh"
#include "model/layout.cuh"

#define MODEL_REQUIRE(condition, rule) \
  if (!(condition)) model::fail("the model: " rule, __FILE__, __LINE__)

#define MODEL_FUNCTION __device__ __noinline__

namespace model {

using namespace jax_gemm;

__device__ int failures;

// Traps, and has the driver print the rule. It prints nothing if many threads fail at once.
MODEL_FUNCTION void fail(const char* rule, const char* file, int line) {
  if (atomicAdd(&failures, 1) == 0) __assertfail(rule, file, line, "", 1);
  for (int milliseconds = 0; milliseconds < 2000; ++milliseconds) __nanosleep(1'000'000);
  __trap();
}

constexpr int kLanes = 128, kColumns = 512;
// The height of the loads and stores that are modelled.
constexpr int kAccessLanes = 16;
// Hazards are tracked for runs of this many columns, one to each bit of a mask.
constexpr int kRunColumns = 8, kRuns = kColumns / kRunColumns;
constexpr int kMaxWarps = 16, kMaxLoads = 16, kMaxQueued = 1024, kTrackedMbarriers = 256;
constexpr uint32_t kNan = 0xffffffff;

// An MMA or a commit that has been issued. MMAs are numbered from 1, in that order.
struct Queued {
  bool is_commit, accumulates, is_ws, a_in_tmem;
  int number;  // of the MMA, or of the last one before the commit
  int element_bytes;
  uint32_t d, instruction, checksum, mbarrier, ranks;
  uint64_t a, b;  // descriptors, or for A an address in tensor memory
};

struct Load {
  float* registers;
  uint32_t address;
  int count;
};

// Each warp numbers its stores to tensor memory from 1.
struct Store {
  int warp, number;
};

struct WarpState {
  int seen;          // the last MMA that a barrier has told it is complete
  int ordered;       // the same, as of its last fence
  uint64_t reading;  // the runs that it has loaded since its last fence
  int loads;         // those it has not waited for
  int stores, awaited_stores, fenced_stores;
  // Of each warp: the last store that a barrier has told this one of, and that as of its last
  // fence.
  int stores_seen[kMaxWarps], stores_ordered[kMaxWarps];
  bool lacks_proxy_fence;  // since it last waited for a cp.async
  int failed_polls, idle_polls, last_progress;
};

// Starts as zeros at each launch.
struct Flags {
  int group;           // the cta_group that the kernel has chosen
  int issuing_thread;  // plus one
  int issued, completed, queue_head, queue_tail;
  uint64_t allocated;
  uint64_t released;  // the runs that were read, until the issuing thread's next fence
  bool stopped_allocating;
  int landing_parity;
  int progress;
  int last_write[kRuns], last_read[kRuns];  // by an MMA
  Store last_store[kRuns][kLanes / kAccessLanes];
  int announced[kTrackedMbarriers];  // the last MMA whose commit arrived on each barrier
  int announced_stores[kTrackedMbarriers][kMaxWarps];
  bool follows_cp_async[kTrackedMbarriers];
  WarpState warps[kMaxWarps];
};

struct Cta {
  Flags flags;
  float cells[kColumns][kLanes];
  alignas(16) float a[kLanes][32];
  alignas(16) float b[256][32];
  Queued queue[kMaxQueued];
  Load loads[kMaxWarps * kWarpSize][kMaxLoads];
  const TensorMap *x_map, *x2_map;
  int x_box_bytes, w_box_bytes;
};

__device__ Cta ctas[MODEL_MULTIPROCESSORS];

#define MODEL_REGISTER(name)                       \
  JG_DEVICE uint32_t name() {                      \
    uint32_t value;                                \
    asm("mov.u32 %0, %%" #name ";" : "=r"(value)); \
    return value;                                  \
  }
MODEL_REGISTER(cluster_ctarank)
MODEL_REGISTER(cluster_nctarank)
MODEL_REGISTER(dynamic_smem_size)

JG_DEVICE Cta& cta(int rank = cluster_ctarank()) {
  return ctas[blockIdx.x - cluster_ctarank() + rank];
}
JG_DEVICE volatile Flags& flags(int rank = cluster_ctarank()) { return cta(rank).flags; }
JG_DEVICE int warp_number() { return threadIdx.x / kWarpSize; }
JG_DEVICE volatile WarpState& this_warp() { return flags().warps[warp_number()]; }
JG_DEVICE void note_progress() { atomicAdd(&cta(0).flags.progress, 1); }

// The first of the CTAs that this one's instructions act on.
JG_DEVICE int first_of_group() { return cluster_ctarank() & -flags().group; }

JG_DEVICE void use_group(int group) {
  MODEL_REQUIRE(flags().group == 0 || flags().group == group, "a kernel keeps to one cta_group");
  MODEL_REQUIRE(cluster_nctarank() % group == 0, "every CTA of a pair needs its peer");
  flags().group = group;
}

JG_DEVICE uint64_t runs_of(int column, int count) {
  MODEL_REQUIRE(column + count <= kColumns, "tensor memory has 512 columns");
  MODEL_REQUIRE(column % kRunColumns == 0, "only aligned columns are modelled");
  return ~0ull >> (kRuns - count / kRunColumns) << column / kRunColumns;
}

// Shared memory, by the 18 bits of an address that are the same in every CTA.
constexpr uint32_t kOffsetMask = 0x3ffff;

JG_DEVICE uint32_t smem_start() { return smem_address(&dynamic_smem<char>()); }

JG_DEVICE char* smem_at(int rank, uint32_t address) {
  const uint32_t offset = (address & kOffsetMask) - (smem_start() & kOffsetMask);
  MODEL_REQUIRE(offset < dynamic_smem_size(), "an operand lies outside shared memory");
  char* place = &dynamic_smem<char>() + offset;
  if (rank != cluster_ctarank()) asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(rank));
  return place;
}

// The model's own barrier, behind the kernel's shared memory.
constexpr int kOwnSmemBytes = 16;
JG_DEVICE uint32_t landing_mbarrier() { return smem_start() + dynamic_smem_size() - kOwnSmemBytes; }

JG_DEVICE int mbarrier_index(uint32_t mbarrier) { return mbarrier / 8 % kTrackedMbarriers; }

JG_DEVICE bool phase_has_ended(uint32_t mbarrier, int parity) {
  uint32_t ended;
  asm volatile(
      "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
      : "=r"(ended)
      : "r"(mbarrier), "r"(parity)
      : "memory");
  return ended;
}

}  // namespace model
