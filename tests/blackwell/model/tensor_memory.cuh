// Allocation, loads, stores and fences. Whole warps call all of these, and lane 0 updates the
// state.
#pragma once

#include "model/tensor_cores.cuh"

namespace model {

JG_DEVICE void require_whole_warp(uint32_t operand) {
  __syncwarp();
  MODEL_REQUIRE(operand == uniform(operand), "all of a warp's threads pass the same operands");
}

MODEL_FUNCTION void allocate(int group, uint32_t to, int count) {
  require_whole_warp(count);
  if (lane_index() == 0) {
    use_group(group);
    MODEL_REQUIRE(count >= 32 && count <= kColumns && !(count & (count - 1)),
                  "an allocation is a power of two from 32 to 512 columns");
    MODEL_REQUIRE(!flags().stopped_allocating, "the CTA has given up its right to allocate");
    // From the top, to catch a kernel that takes column 0 for granted.
    int column = kColumns - count;
    while (column >= 0 && flags().allocated & runs_of(column, count)) column -= count;
    MODEL_REQUIRE(column >= 0, "deadlock: tensor memory is full");
    flags().allocated = flags().allocated | runs_of(column, count);
    flags().allocation_at[column / kRunColumns] = count;
    *reinterpret_cast<volatile uint32_t*>(smem_at(cluster_ctarank(), to)) = column;
    __threadfence();
  }
  __syncwarp();
}

MODEL_FUNCTION void stop_allocating(int group) {
  if (lane_index() == 0) use_group(group), flags().stopped_allocating = true;
  __syncwarp();
}

MODEL_FUNCTION void deallocate(int group, uint32_t address, int count) {
  require_whole_warp(address);
  if (lane_index() == 0) {
    use_group(group);
    volatile Flags& own = flags();
    const uint64_t runs = runs_of(address, count);
    MODEL_REQUIRE(count > 0 && own.allocation_at[address / kRunColumns] == count,
                  "the freed columns are not one allocation");
    own.allocation_at[address / kRunColumns] = 0;
    for (int run = 0; run < kRuns; ++run) {
      MODEL_REQUIRE(!(runs >> run & 1) ||
                        jax_gemm::max(own.last_write[run], own.last_read[run]) <= own.completed,
                    "columns are freed under an MMA");
    }
    // Of any columns, which is exact for a kernel with one allocation.
    for (int member = 0; member < group; ++member) {
      for (const volatile WarpState& warp : flags(first_of_group() + member).warps) {
        MODEL_REQUIRE(warp.fenced_accesses == warp.accesses,
                      "columns are freed under a load or a store");
      }
    }
    own.allocated = own.allocated & ~runs;
  }
  __syncwarp();
}

// The runs that a load or a store touches.
JG_DEVICE uint64_t accessed_runs(Cell corner, int columns) {
  const uint64_t runs = runs_of(corner.column, columns);
  MODEL_REQUIRE(corner.lane % kAccessLanes == 0 && corner.lane / 32 == warp_number() % 4,
                "a warp can access only its own lanes");
  MODEL_REQUIRE((flags().allocated & runs) == runs, "a warp accesses unallocated columns");
  return runs;
}

// The registers hold NaN until the warp waits.
MODEL_FUNCTION void start_load(float* registers, uint32_t address, int count) {
  require_whole_warp(address);
  volatile WarpState& warp = this_warp();
  const int earlier = uniform(warp.loads);
  if (lane_index() == 0) {
    const Cell corner = cell_at(address);
    const uint64_t runs = accessed_runs(corner, count * 2);
    MODEL_REQUIRE(earlier < kMaxLoads, "loads are never waited for");
    const int number = warp.accesses + 1;
    for (int i = 0; i < count * 2; i += kRunColumns) {
      const int run = (corner.column + i) / kRunColumns, writer = flags().last_write[run];
      MODEL_REQUIRE(jax_gemm::max(writer, 1) <= warp.seen,
                    "a load comes before its MMA is known to be complete");
      MODEL_REQUIRE(writer <= warp.ordered, "a load follows its barrier with no fence");
      volatile Access& load = flags().last_load[run][corner.lane / kAccessLanes];
      load.warp = warp_in_pair(), load.number = number;
    }
    atomicOr(&cta().flags.loaded, runs);
    warp.accesses = number, warp.loads = earlier + 1;
  }
  __syncwarp();
  cta().loads[threadIdx.x][earlier] = {registers, address, count};
  for (int i = 0; i < count; ++i) registers[i] = __uint_as_float(kNan);
}

MODEL_FUNCTION void finish_loads() {
  __syncwarp();
  const int loads = uniform(this_warp().loads);
  for (int index = 0; index < loads; ++index) {
    const Load load = cta().loads[threadIdx.x][index];
    const Cell corner = cell_at(load.address);
    for (int i = 0; i < load.count; ++i) {
      const Cell cell = loaded_cell(lane_index(), i);
      load.registers[i] =
          __ldcg(&cta().cells[corner.column + cell.column][corner.lane + cell.lane]);
    }
  }
  if (lane_index() == 0) this_warp().loads = 0;
  __syncwarp();
}

// The values land as early as they can. The rules keep an MMA from counting on that.
MODEL_FUNCTION void start_store(uint32_t address, uint4 fragment) {
  require_whole_warp(address);
  const Cell corner = cell_at(address);
  if (lane_index() == 0) {
    volatile WarpState& warp = this_warp();
    atomicOr(&cta().flags.stored, accessed_runs(corner, kRunColumns));
    const int run = corner.column / kRunColumns, reader = flags().last_read[run];
    MODEL_REQUIRE(!flags().last_write[run], "only an A and a D in separate columns are modelled");
    MODEL_REQUIRE(reader <= warp.seen, "a store overwrites an A that an MMA may still be reading");
    MODEL_REQUIRE(reader <= warp.ordered, "a store follows its barrier with no fence");
    const int number = warp.accesses + 1;
    volatile Access& store = flags().last_store[run][corner.lane / kAccessLanes];
    store.warp = warp_in_pair(), store.number = number;
    warp.accesses = number, warp.is_storing = true;
  }
  __syncwarp();
  const uint32_t registers[4] = {fragment.x, fragment.y, fragment.z, fragment.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Cell cell = stored_cell(lane_index(), i);
    __stcg(&cta().cells[corner.column + cell.column][corner.lane + cell.lane],
           __uint_as_float(registers[i]));
  }
}

MODEL_FUNCTION void finish_stores() {
  __threadfence();
  __syncwarp();
  if (lane_index() == 0) this_warp().is_storing = false;
  __syncwarp();
}

MODEL_FUNCTION void fence_before_sync() {
  // A warp that blocks on anything but an mbarrier could not complete its MMAs.
  complete_committed();
  if (lane_index() == 0) {
    volatile WarpState& warp = this_warp();
    MODEL_REQUIRE(warp.loads == 0, "a warp lets go of columns before it has waited for its loads");
    MODEL_REQUIRE(!warp.is_storing, "a warp passes on columns before it has waited for its stores");
    warp.fenced_accesses = warp.accesses;
  }
  __threadfence();
  __syncwarp();
}

MODEL_FUNCTION void fence_after_sync() {
  __syncwarp();
  this_warp().accesses_ordered[lane_index()] = this_warp().accesses_seen[lane_index()];
  if (lane_index() == 0) this_warp().ordered = this_warp().seen;
  __threadfence();
  __syncwarp();
}

}  // namespace model
