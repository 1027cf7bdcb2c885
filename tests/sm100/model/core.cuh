// The threads that play a block's tensor cores. They work through its queue while the kernel runs on, and
// watch for a kernel that is stuck.
#pragma once

#include <cassert>
#include <cstdio>

#include "matmux/device/sm90_sm100/sync.cuh"
#include "tests/sm100/model/decode.hpp"
#include "tests/sm100/model/state.hpp"

namespace matmux::model {

/// Other threads change the state, so it is read and written past L1.
using State = volatile Block;

inline __device__ State& block_of(State& own, u32 rank) { return (&own - own.rank)[rank]; }
inline __device__ u32* plain(volatile u32& word) { return const_cast<u32*>(&word); }

/// Ends the kernel. Only the first thread to come here speaks.
inline __device__ __noinline__ void fail(const char* what) {
  static __device__ u32 has_failed;
  if (atomicExch(&has_failed, 1) != 0) {
    for (;;) __nanosleep(1000);
  }
  printf("sm100 model: %s (block %u, thread %u)\n", what, blockIdx.x, threadIdx.x);
  __assert_fail(what, "the sm100 model", 0, "");
}

inline __device__ void require(bool holds, const char* otherwise) {
  if (!holds) fail(otherwise);
}

inline __device__ u32 read_shared(u32 address, u32 rank) {
  return sm90_sm100::load_from_peer<u32>(sm90_sm100::mapa(address / 4 * 4, rank)) >> address % 4 * 8;
}

/// Of the first line of each operand. The others may lie beyond what was loaded, and change freely.
inline __device__ u32 fingerprint(u64 rows, u64 cols) {
  u32 mixed = 0;
  for (u32 i = 0; i < 8; ++i)
    mixed = mixed * 31 + read_shared(Matrix(i < 4 ? rows : cols).address(0, i % 4, 4, false), 0);
  return mixed;
}

class Core {
 public:
  __device__ explicit Core(State& state) : s_(state), lane_(threadIdx.x - state.threads) {}

  __device__ void serve() {
    for (;;) {
      if (lane_ == 0) s_.chore = next_chore();
      sync();
      const u32 chore = s_.chore;
      if (chore == leave) return;
      if (chore == multiply) run(s_.queue[s_.ledger.completed % kQueueLength]);
      if (chore == meet) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      sync();
      if (lane_ == 0 && chore == multiply) complete();
    }
  }

 private:
  /// A cluster's barrier counts these threads too, so they join the kernel's once all of those are there.
  enum Chore : u32 { multiply, meet, leave };

  static constexpr i64 kPatienceClocks = 1'000'000'000;
  static constexpr i64 kLongestPollClocks = 20'000;  ///< beyond that, another process had the GPU

  static __device__ void sync() {
    __threadfence();
    asm volatile("barrier.sync 15, %0;" ::"n"(kCoreThreads) : "memory");
  }

  /// Commits take one thread, and so are done here.
  __device__ Chore next_chore() {
    volatile Ledger& ledger = s_.ledger;
    u32 progress = 0;
    for (i64 idle = 0, last = clock64(); idle < kPatienceClocks;) {
      const u32 exited = ledger.exited, meeting = ledger.meeting;
      __threadfence();
      if (ledger.completed != ledger.issued) {
        __threadfence();
        const volatile Command& next = s_.queue[ledger.completed % kQueueLength];
        require(exited < s_.threads, "the block exited before its tensor cores had finished");
        if (next.size != 0) return multiply;
        arrive(next);
        complete();
      } else if (exited == s_.threads) {
        require(ledger.end_col == 0, "the block exited without freeing its tensor memory");
        return leave;
      } else if (meeting + exited == s_.threads) {
        ledger.meeting = 0;
        return meet;
      }
      const u32 seen =
          block_of(s_, 0).ledger.completed + ledger.loads + block_of(s_, s_.blocks - 1).ledger.loads;
      const i64 now = clock64();
      idle = seen == progress ? idle + min(now - last, i64{kLongestPollClocks}) : 0;
      progress = seen;
      last = now;
    }
    for (u32 warp = 0; warp < s_.threads / 32; ++warp) {
      printf("block %u, warp %u last waited at 0x%x for parity %u\n", blockIdx.x, warp,
             ledger.waits[warp] & ~1, ledger.waits[warp] & 1);
    }
    fail("the kernel is stuck");
    return leave;
  }

  __device__ void complete() const {
    s_.ledger.busy[s_.ledger.completed % kQueueLength] = 0;
    __threadfence();
    s_.ledger.completed = s_.ledger.completed + 1;
    __threadfence();
  }

  __device__ void arrive(const volatile Command& commit) const {
    for (u32 rank = 0; rank < s_.blocks; ++rank) {
      if ((commit.blocks >> rank & 1) == 0) continue;
      require(block_of(s_, rank).ledger.exited < s_.threads, "a commit signals a block that has exited");
      sm90_sm100::Mbarrier{commit.target}.arrive_at_peer(rank);
    }
  }

  /// A thread sums its own lane. Each also reads one of every 32 columns' operands, for its whole warp.
  __device__ void run(const volatile Command& mma) const {
    const u32 size = mma.size, depth = 32 / size, blocks = __popc(mma.blocks), first_col = mma.target;
    const bool adds = mma.adds != 0;
    const Instruction what(mma.instruction, size);
    const Matrix rows(mma.rows), cols(mma.cols);
    const u32 share = what.width / blocks;  // of the columns, in each block's shared memory
    for (u32 rank = 0; rank < blocks; ++rank) {
      auto* const cells = &block_of(s_, rank).cells[first_col];
      for (u32 first = 0; first < what.width; first += 32) {
        const u32 count = min(what.width - first, 32U);
        const u32 own = first + lane_ % 32 % count, holder = own / share, line = own % share;
        float sums[32];
#pragma unroll
        for (u32 i = 0; i < 32; ++i) sums[i] = adds && i < count ? cells[first + i][lane_] : 0;
        const auto read = [&](u32 k) {
          return uint2{read_shared(rows.address(lane_, k, size, what.rows_are_transposed), rank),
                       read_shared(cols.address(line, k, size, what.cols_are_transposed), holder)};
        };
        uint2 next = read(0);
#pragma unroll 1
        for (u32 k = 1; k <= depth; ++k) {
          const float of_row = value_of(next.x, what.rows), of_col = value_of(next.y, what.cols);
          next = read(k & (depth - 1));  // a step ahead, since it takes as long as the sums
#pragma unroll
          for (u32 i = 0; i < 32; ++i) sums[i] += of_row * __shfl_sync(~0U, of_col, i);
        }
#pragma unroll
        for (u32 i = 0; i < 32; ++i) {
          if (i < count) cells[first + i][lane_] = sums[i];
        }
      }
    }
    if (lane_ == 0)
      require(fingerprint(mma.rows, mma.cols) == mma.fingerprint, "an operand changed under an mma");
  }

  State& s_;
  u32 lane_;
};

}  // namespace matmux::model
