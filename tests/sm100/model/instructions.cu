// What assemble.py puts in the place of Blackwell's instructions, and before some of Hopper's. Each ends the
// kernel, saying why, where the PTX ISA would leave the outcome undefined.
#include "tests/sm100/model/core.cuh"

using namespace matmux;
using namespace matmux::model;

namespace {

/// What a thread must do before its next use of the tensor cores, or before it signals others.
enum Owed : u8 { tcgen05_fence_after_sync = 1, wait_for_load = 2, tcgen05_fence_before_sync = 4 };

__device__ volatile u8& owed(State& s) { return s.owed[threadIdx.x]; }

__device__ void sync_cluster() {
  __threadfence();
  asm volatile("fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ u32 claim(Pool& pool, u32 blocks) {
  u32 index = blockIdx.x / blocks % Pool::kSize;
  while (atomicCAS(&pool.clusters[index].running, 0, blocks) != 0) index = (index + 1) % Pool::kSize;
  return index;
}

__device__ void poison(volatile void* memory, u32 bytes, u32 thread, u32 threads) {
  for (u32 i = thread; i < bytes / 8; i += threads) static_cast<volatile u64*>(memory)[i] = ~0ULL;
}

/// A whole warp, with one value.
__device__ void require_uniform(u32 value) {
  require(value == __shfl_sync(~0U, value, 0), "the threads of a warp disagree on an operand");
}

__device__ void require_allocated(State& s, u32 first, u32 end) {
  require(s.ledger.first_col <= first && end <= s.ledger.end_col, "columns are outside the allocation");
}

/// Takes a whole warp.
__device__ void require_idle(State& s, u32 first, u32 end) {
  const u32 busy = block_of(s, 0).ledger.busy[sm90_sm100::lane()];
  require(busy >> 16 >= end || (busy & 0xffff) <= first, "columns are used before their mma has completed");
}

/// Those of columns [first, end) that lie in a word of Ledger::unread.
__device__ u32 bits_of(u32 word, u32 first, u32 end) {
  const auto below = [&](u32 col) {
    return u32((1ULL << (min(max(col, 32 * word), 32 * word + 32) - 32 * word)) - 1);
  };
  return below(end) & ~below(first);
}

__device__ void enqueue(State& s, u32 blocks, const Command& command, u32 busy) {
  require(blocks == s.blocks && s.rank == 0,
          "the model takes commands from the first block of a whole group");
  const u32 position = s.ledger.issued;
  while (position - s.ledger.completed == kQueueLength) __nanosleep(500);
  const_cast<Command&>(s.queue[position % kQueueLength]) = command;
  s.ledger.busy[position % kQueueLength] = busy;
  __threadfence();
  s.ledger.issued = position + 1;
  __threadfence();
}

}  // namespace

extern "C" {

/// The first thing that every thread does. Those from `threads` on stay here.
__device__ State* model_enter(Pool& pool, u32 threads) {
  u32 rank, blocks, shared_bytes;
  asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%cluster_nctarank; mov.u32 %2, %%dynamic_smem_size;"
      : "=r"(rank), "=r"(blocks), "=r"(shared_bytes));
  require(blocks <= 2 && blockDim.x == threads + kCoreThreads, "the launch does not fit the model");
  if (rank == 0 && threadIdx.x == 0) *reinterpret_cast<u32*>(shared_memory()) = claim(pool, blocks);
  sync_cluster();
  Cluster& cluster = pool.clusters[read_shared(sm90_sm100::shared_address(shared_memory()), 0)];
  State& s = cluster.blocks[rank];
  for (u32 i = threadIdx.x; i < sizeof(Ledger) / 4; i += blockDim.x)
    reinterpret_cast<volatile u32*>(&s.ledger)[i] = 0;
  s.rank = rank;
  s.blocks = blocks;
  s.threads = threads;
  owed(s) = 0;
  sync_cluster();
  poison(shared_memory(), shared_bytes, threadIdx.x, blockDim.x);
  poison(s.cells, sizeof s.cells, threadIdx.x, blockDim.x);
  sync_cluster();
  if (threadIdx.x < threads) return &s;

  Core(s).serve();
  asm volatile("barrier.sync 15, %0;" ::"n"(kCoreThreads) : "memory");
  if (threadIdx.x == threads) atomicSub(&cluster.running, 1);
  asm volatile("exit;");
  return nullptr;
}

__device__ void model_before_exit(State& s) {
  __threadfence();
  atomicAdd(plain(s.ledger.exited), 1);
}

__device__ void model_before_cluster_barrier(State& s) {
  __threadfence();
  atomicAdd(plain(s.ledger.meeting), 1);
}

/// Now and then it holds the warp up for longer than a stage takes, so that each role is at times the
/// slowest.
__device__ void model_before_wait(State& s, u32 barrier, u32 parity) {
  s.ledger.waits[threadIdx.x / 32] = barrier | parity;
  owed(s) = owed(s) | tcgen05_fence_after_sync;
  if (const u32 dice = u32(clock()) * 0x9e3779b1; dice >> 28 == 0) __nanosleep(dice >> 11);
}

__device__ void model_before_arrive(State& s) {
  require((owed(s) & wait_for_load) == 0, "a thread signals before tcgen05.wait::ld");
  require((owed(s) & tcgen05_fence_before_sync) == 0, "a thread signals without fence::before_thread_sync");
}

__device__ void model_fence_before_thread_sync(State& s) {
  if ((owed(s) & wait_for_load) == 0) owed(s) = owed(s) & ~tcgen05_fence_before_sync;
}

__device__ void model_fence_after_thread_sync(State& s) { owed(s) = owed(s) & ~tcgen05_fence_after_sync; }

/// It gives the last columns, so that a kernel cannot assume the first.
__device__ void model_alloc(State& s, u32 blocks, u32 result, u32 cols) {
  require_uniform(cols);
  require(blocks == s.blocks, "cta_group is not the size of the cluster");
  require(cols >= 32 && cols <= kCols && __popc(cols) == 1, "an allocation is a power of two from 32 to 512");
  if (sm90_sm100::lane() == 0) {
    require(s.ledger.has_relinquished == 0, "an allocation follows relinquish_alloc_permit");
    require(s.ledger.end_col == 0, "the model keeps one allocation a block");
    s.ledger.first_col = kCols - cols;
    s.ledger.end_col = kCols;
    *static_cast<u32*>(__cvta_shared_to_generic(result)) = kCols - cols;
    __threadfence();
  }
  __syncwarp();
}

__device__ void model_relinquish_alloc_permit(State& s, u32 blocks) {
  require_uniform(blocks);
  s.ledger.has_relinquished = 1;
}

__device__ void model_dealloc(State& s, u32 /*blocks*/, u32 first, u32 cols) {
  require_uniform(first);
  require(first == s.ledger.first_col && first + cols == s.ledger.end_col, "what is freed was not allocated");
  require_idle(s, first, first + cols);
  __syncwarp();
  s.ledger.end_col = 0;
}

__device__ void model_mma(State& s, u32 blocks, u32 size, u32 sums, u64 rows, u64 cols, u32 instruction,
                          u32 adds) {
  const Instruction what(instruction, size);
  require(what.is_known, "the instruction descriptor is invalid, or beyond the model");
  require(Matrix(rows).is_known && Matrix(cols).is_known,
          "a matrix descriptor is invalid, or beyond the model");
  require(what.height == blocks * kLanes && what.width >= 8 && what.width <= 256 &&
              what.width % (8 * blocks) == 0,
          "the mma's shape is invalid, or beyond the model");
  require((owed(s) & tcgen05_fence_after_sync) == 0,
          "an mma follows a wait without fence::after_thread_sync");
  const u32 end = sums + what.width;
  for (u32 rank = 0; rank < blocks; ++rank) {
    State& block = block_of(s, rank);
    require_allocated(block, sums, end);
    for (u32 i = sums / 32 * 4; adds == 0 && i < ceil_div(end, 32) * 4; ++i) {
      const u32 bits = bits_of(i / 4, sums, end);
      require((atomicOr(plain(block.ledger.unread[i % 4][i / 4]), bits) & bits) == 0,
              "an mma overwrites sums that were never read");
    }
  }
  enqueue(s, blocks, {size, sums, (1U << blocks) - 1, instruction, adds, fingerprint(rows, cols), rows, cols},
          sums << 16 | end);
}

__device__ void model_commit(State& s, u32 blocks, u32 barrier, u32 mask) {
  enqueue(s, blocks, {.target = barrier, .blocks = mask}, 0);
}

/// Returns this thread's first cell, for the caller to read.
__device__ volatile float* model_ld(State& s, u32 address, u32 count) {
  const u32 first = address & 0xffff, end = first + count, quarter = threadIdx.x / 32 % 4;
  require_uniform(address);
  require(address >> 16 == 32 * quarter, "a warp loads from another's lanes");
  require((owed(s) & tcgen05_fence_after_sync) == 0,
          "a load follows a wait without fence::after_thread_sync");
  require_allocated(s, first, end);
  require_idle(s, first, end);
  if (const u32 word = sm90_sm100::lane(); word < kCols / 32)
    atomicAnd(plain(s.ledger.unread[quarter][word]), ~bits_of(word, first, end));
  if (sm90_sm100::lane() == 0) atomicAdd(plain(s.ledger.loads), 1);
  owed(s) = owed(s) | wait_for_load | tcgen05_fence_before_sync;
  __syncwarp();
  return &s.cells[first][threadIdx.x % kLanes];
}

__device__ void model_wait_ld(State& s) {
  owed(s) = owed(s) & ~wait_for_load;
  __threadfence();
  __syncwarp();
}
}
