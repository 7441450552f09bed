// MMAs are queued when issued, and complete as late as they can: once the issuing warp has run
// so far ahead that it must wait. That warp then does the arithmetic.
#pragma once

#include "hardware/ptx/barrier.cuh"
#include "model/operand.cuh"
#include "ptx/memory.cuh"

namespace model {

// Each CTA of the group supplies its own rows of A, and its share of the rows of B.
JG_DEVICE Operand operand_of(const Queued& mma, bool of_b, int member) {
  const Instruction instruction = {mma.instruction};
  return {{of_b ? mma.b : mma.a, instruction.k_major(of_b), mma.element_bytes},
          instruction.format(of_b),
          (of_b ? instruction.n() : instruction.m()) / flags().group,
          first_of_group() + member};
}

JG_DEVICE uint32_t checksum_of(const Queued& mma, int first, int step) {
  uint32_t sum = 0;
  for (int i = 0; i < 2 * flags().group; ++i) {
    if (i % 2 || !mma.a_in_tmem) sum += operand_of(mma, i % 2, i / 2).checksum(first, step);
  }
  return sum;
}

JG_DEVICE void enqueue(const Queued& entry) {
  volatile Flags& own = flags();
  MODEL_REQUIRE(own.issuing_thread == 0 || own.issuing_thread == threadIdx.x + 1,
                "a commit follows only its own thread's MMAs");
  MODEL_REQUIRE(own.queue_tail - own.queue_head < kMaxQueued, "MMAs are never committed");
  own.issuing_thread = threadIdx.x + 1;
  cta().queue[own.queue_tail % kMaxQueued] = entry;
  own.queue_tail = own.queue_tail + 1;
  note_progress();
}

JG_DEVICE void check_descriptors(const Queued& mma, int group) {
  const Instruction instruction = {mma.instruction};
  MODEL_REQUIRE(!instruction.has_extras() && instruction.d_format() == 1,
                "only dense MMAs into float32 are modelled");
  MODEL_REQUIRE(instruction.format(false) == instruction.format(true) &&
                    instruction.format(false) < mma.element_bytes,
                "only float16, bfloat16 and e4m3 operands are modelled");
  const int m = instruction.m(), n = instruction.n();
  MODEL_REQUIRE(cell_at(mma.d).lane == 0, "an MMA that fills all 128 lanes starts at lane 0");
  if (mma.is_ws) {
    MODEL_REQUIRE(
        group == 1 && (m == 32 || m == 64 || m == 128) && (n == 64 || n == 128 || n == 256),
        "no .ws MMA has this shape");
  } else {
    MODEL_REQUIRE(m == kLanes * group,
                  "without .ws, only MMAs of 128 rows in each CTA are modelled");
    MODEL_REQUIRE(n > 0 && n <= 256 && n % (8 * group) == 0, "no MMA has this N");
    MODEL_REQUIRE(mma.element_bytes > 1 || instruction.k_major(true) || n % (16 * group) == 0,
                  "a transposed 8-bit B has a multiple of 16 rows in each CTA");
    // CUTLASS requires this.
    MODEL_REQUIRE(!mma.a_in_tmem || n % 16 == 0, "with A in tensor memory, N is a multiple of 16");
  }
  MODEL_REQUIRE((mma.a_in_tmem || Matrix{mma.a}.is_valid()) && Matrix{mma.b}.is_valid(),
                "a matrix descriptor is malformed");
  MODEL_REQUIRE((mma.a_in_tmem || Matrix{mma.a}.is_aligned()) && Matrix{mma.b}.is_aligned(),
                "a matrix starts partway through its swizzle's pattern");
}

// One MMA's share of A is one run of columns.
JG_DEVICE void start_reading_tmem(const Queued& mma, int group) {
  const Instruction instruction = {mma.instruction};
  const Cell corner = cell_at(mma.a);
  MODEL_REQUIRE(group == 1 && instruction.m() == kLanes && corner.lane == 0,
                "only an A that fills one CTA's 128 lanes is modelled in tensor memory");
  MODEL_REQUIRE(instruction.k_major(false), "an A in tensor memory cannot be transposed");
  MODEL_REQUIRE(flags().allocated & runs_of(corner.column, kRunColumns),
                "an MMA reads unallocated columns");
  const int run = corner.column / kRunColumns;
  for (const volatile Access& store : flags().last_store[run]) {
    const int warp = store.warp, number = store.number;
    MODEL_REQUIRE(number > 0 && number <= this_warp().accesses_seen[warp],
                  "an MMA comes before its A is known to be stored");
    MODEL_REQUIRE(number <= this_warp().accesses_ordered[warp],
                  "an MMA follows its A's barrier with no fence");
  }
  flags().last_read[run] = mma.number;
}

// Only the first MMA after a load needs this slow check, since one thread issues them all.
JG_DEVICE void require_loads_ended(int rank, uint64_t runs) {
  const uint64_t loaded = flags(rank).loaded & runs;
  if (!loaded) return;
  for (int run = 0; run < kRuns; ++run) {
    if (!(loaded >> run & 1)) continue;
    for (const volatile Access& load : flags(rank).last_load[run]) {
      const int warp = load.warp, number = load.number;
      MODEL_REQUIRE(number <= this_warp().accesses_seen[warp],
                    "an MMA overwrites columns that a warp may still be loading");
      MODEL_REQUIRE(number <= this_warp().accesses_ordered[warp],
                    "an MMA follows its accumulator's barrier with no fence");
    }
  }
  atomicAnd(&cta(rank).flags.loaded, ~loaded);
}

MODEL_FUNCTION void issue_mma(int group, Queued mma) {
  use_group(group);
  check_descriptors(mma, group);
  MODEL_REQUIRE(!this_warp().lacks_proxy_fence, "an MMA follows cp.async with no proxy fence");
  const Instruction instruction = {mma.instruction};
  const int column = cell_at(mma.d).column;
  const int columns = instruction.n() * (instruction.m() / group) / kLanes;
  const uint64_t runs = runs_of(column, columns);
  mma.number = flags().issued + 1;
  flags().issued = mma.number;
  if (mma.a_in_tmem) start_reading_tmem(mma, group);
  for (int member = 0; member < group; ++member) {
    volatile Flags& target = flags(first_of_group() + member);
    MODEL_REQUIRE((target.allocated & runs) == runs, "an MMA writes unallocated columns");
    MODEL_REQUIRE(!(target.stored & runs), "only an A and a D in separate columns are modelled");
    require_loads_ended(first_of_group() + member, runs);
    for (int i = 0; i < columns; i += kRunColumns) {
      target.last_write[(column + i) / kRunColumns] = mma.number;
    }
  }
  mma.checksum = checksum_of(mma, 0, 1);
  enqueue(mma);
}

MODEL_FUNCTION void issue_commit(int group, uint32_t mbarrier, uint32_t ranks) {
  use_group(group);
  MODEL_REQUIRE(ranks != 0 && ranks >> cluster_nctarank() == 0, "a commit names absent CTAs");
  enqueue({.is_commit = true, .number = flags().issued, .mbarrier = mbarrier, .ranks = ranks});
}

// D is m x n. Each thread takes four lanes' worth of it.
MODEL_FUNCTION void multiply(float (*cells)[kLanes], int m, int n, int first_k, bool accumulates) {
  const Cta& own = cta();
  const int share = n * m / kLanes;
  for (int index = lane_index(); index < kLanes; index += kWarpSize) {
    const int row = index % m, begin = index / m * share;
    float4 a[4];
    for (int i = 0; i < 4; ++i) a[i] = reinterpret_cast<const float4*>(own.a[row] + first_k)[i];
    for (int first = begin; first < begin + share; first += 8) {
      const Cell cell = accumulator_cell(m, n, row, first);
      float sums[8] = {};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float4 x = a[i % 4];
        const float4 y = reinterpret_cast<const float4*>(own.b[first + i / 4] + first_k)[i % 4];
        sums[i / 4] += x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        // Unlike a load and a store, these leave the one warp nothing to wait for.
        accumulates ? atomicAdd(&cells[cell.column + j][cell.lane], sums[j])
                    : atomicExch(&cells[cell.column + j][cell.lane], sums[j]);
      }
    }
  }
}

JG_DEVICE void complete_mma(const Queued& mma) {
  const uint32_t checksum = __reduce_add_sync(kAllLanes, checksum_of(mma, lane_index(), kWarpSize));
  if (lane_index() == 0) {
    MODEL_REQUIRE(checksum == mma.checksum, "an operand changed while it was being multiplied");
  }
  const int group = flags().group, n = Instruction{mma.instruction}.n();
  for (int member = 0; member < group; ++member) {
    operand_of(mma, true, member).decode(cta().b + member * (n / group));
  }
  for (int member = 0; member < group; ++member) {
    const Operand a = operand_of(mma, false, member);
    mma.a_in_tmem ? decode_from_tmem(cta().a, cell_at(mma.a).column, a.format) : a.decode(cta().a);
    __syncwarp();
    for (int k = 0; k < a.mma_k(); k += 16) {
      multiply(cta(a.rank).cells + cell_at(mma.d).column, a.rows, n, k, mma.accumulates || k > 0);
    }
    __syncwarp();
  }
}

JG_DEVICE void complete_commit(const Queued& commit) {
  __threadfence();
  __syncwarp();
  if (lane_index() != 0) return;
  for (int member = 0; member < flags().group; ++member) {
    const int rank = first_of_group() + member;
    flags(rank).completed = commit.number;
    if (commit.ranks >> rank & 1)
      flags(rank).announced[mbarrier_index(commit.mbarrier)] = commit.number;
  }
  __threadfence();
  for (int rank = 0; rank < cluster_nctarank(); ++rank) {
    if (!(commit.ranks >> rank & 1)) continue;
    if (rank == cluster_ctarank()) {
      ptx::mbarrier_arrive(commit.mbarrier);
    } else {
      ptx::mbarrier_arrive_in_cluster(ptx::mapa(commit.mbarrier, rank));
    }
  }
}

JG_DEVICE bool is_issuing_warp() {
  const int thread = uniform(flags().issuing_thread) - 1;
  return thread >= 0 && thread / kWarpSize == threadIdx.x / kWarpSize;
}

// Completes all that has been committed. Any whole warp may call this.
MODEL_FUNCTION void complete_committed() {
  __syncwarp();
  if (!is_issuing_warp()) return;
  const Queued* queue = cta().queue;
  const int head = uniform(flags().queue_head);
  int end = uniform(flags().queue_tail);
  while (end > head && !queue[(end - 1) % kMaxQueued].is_commit) --end;
  for (int i = head; i < end; ++i) {
    const Queued entry = queue[i % kMaxQueued];
    entry.is_commit ? complete_commit(entry) : complete_mma(entry);
    if (lane_index() == 0) note_progress();
    __syncwarp();
  }
  if (lane_index() == 0) flags().queue_head = end;
  __syncwarp();
}

// An arrival in the warp's CTA or its neighbour tells of its loads and stores up to its last fence.
JG_DEVICE void announce_accesses(int rank, uint32_t mbarrier) {
  const int accesses = this_warp().fenced_accesses;
  if (accesses == 0 || rank / 2 != cluster_ctarank() / 2) return;
  flags(rank).announced_accesses[mbarrier_index(mbarrier)][warp_in_pair()] = accesses;
  __threadfence();
}

// One try at a barrier, by a whole warp. Waits are counted in tries, since other processes may have
// the GPU for any length of time.
MODEL_FUNCTION bool poll(uint32_t mbarrier, int parity) {
  constexpr int kPatience = 16, kDeadlock = 30'000;
  __syncwarp();
  const bool ended = __all_sync(kAllLanes, phase_has_ended(mbarrier, parity));
  volatile WarpState& warp = this_warp();
  const int slot = mbarrier_index(mbarrier);
  if (ended) {
    const int told = flags().announced_accesses[slot][lane_index()];
    volatile int& seen = warp.accesses_seen[lane_index()];
    if (told > 0) seen = jax_gemm::max(seen, told);
  }
  int failed_polls = 0;
  if (lane_index() == 0) {
    if (ended) {
      const uint32_t tracked = flags().tracked[slot];
      MODEL_REQUIRE(tracked == 0 || tracked == mbarrier, "barriers 2 KiB apart are not modelled");
      flags().tracked[slot] = mbarrier;
      warp.seen = jax_gemm::max(warp.seen, flags().announced[slot]);
      if (flags().follows_cp_async[slot]) warp.lacks_proxy_fence = true;
      note_progress();
    } else {
      const int progress = flags(0).progress;
      const int idle_polls = progress == warp.last_progress ? warp.idle_polls + 1 : 0;
      MODEL_REQUIRE(idle_polls < kDeadlock, "deadlock: nothing will end this barrier's phase");
      warp.last_progress = progress, warp.idle_polls = idle_polls;
      failed_polls = warp.failed_polls + 1;
    }
    warp.failed_polls = failed_polls;
  }
  if (uniform(failed_polls) >= kPatience) complete_committed();
  if (!ended) __nanosleep(1000);
  return ended;
}

}  // namespace model
