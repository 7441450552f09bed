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
// The warps of two neighbouring CTAs. Each has a lane to keep track of it.
constexpr int kPairWarps = 2 * kMaxWarps;
static_assert(kPairWarps == kWarpSize);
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

// Each warp numbers its loads and stores of tensor memory from 1.
struct Access {
  int warp, number;  // the warp is one of kPairWarps
};

struct WarpState {
  int seen;     // the last MMA that a barrier has told it is complete
  int ordered;  // the same, as of its last fence
  int loads;    // those it has not waited for
  bool is_storing;
  int accesses, fenced_accesses;
  // Of each warp: the last access that a barrier has told this one of, and that as of its last
  // fence.
  int accesses_seen[kPairWarps], accesses_ordered[kPairWarps];
  bool lacks_proxy_fence;  // since it last waited for a cp.async
  int failed_polls, idle_polls, last_progress;
};

// Starts as zeros at each launch.
struct Flags {
  int group;           // the cta_group that the kernel has chosen
  int issuing_thread;  // plus one
  int issued, completed, queue_head, queue_tail;
  uint64_t allocated;
  int allocation_at[kRuns];  // the columns of the one that starts here
  uint64_t loaded;           // the runs that were loaded since an MMA last wrote them
  uint64_t stored;           // those that were ever stored to
  bool stopped_allocating;
  int landing_parity;
  int progress;
  int last_write[kRuns], last_read[kRuns];  // by an MMA
  Access last_load[kRuns][kLanes / kAccessLanes], last_store[kRuns][kLanes / kAccessLanes];
  uint32_t tracked[kTrackedMbarriers];  // the address of each slot's barrier
  int announced[kTrackedMbarriers];     // the last MMA whose commit arrived on it
  int announced_accesses[kTrackedMbarriers][kPairWarps];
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
JG_DEVICE int warp_in_pair() { return cluster_ctarank() % 2 * kMaxWarps + warp_number(); }
JG_DEVICE volatile WarpState& this_warp() { return flags().warps[warp_number()]; }
JG_DEVICE void note_progress() { atomicAdd(&cta(0).flags.progress, 1); }

JG_DEVICE uint32_t rank_of(uint32_t cluster_address) {
  uint32_t rank;
  asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(rank) : "r"(cluster_address));
  return rank;
}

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
