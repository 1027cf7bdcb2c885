// The fifth-generation tensor cores and their tensor memory (TMEM). `kBlocks` is 2 for a pair of blocks, and
// is the same throughout a kernel. PTX ISA, "TensorCore 5th Generation Family Instructions".
#pragma once

#include "matmux/device/sm90_sm100/sync.cuh"

namespace matmux::sm100 {

using sm90_sm100::Mbarrier;

/// Called by one whole warp, of each block of a pair. Leaves the address in shared memory, at `result`.
template <int kBlocks, int kCols>
MATMUX_DEVICE void tcgen05_alloc(u32 result) {
  asm volatile("tcgen05.alloc.cta_group::%1.sync.aligned.shared::cta.b32 [%0], %2;" ::"r"(result),
               "n"(kBlocks), "r"(kCols)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kBlocks) : "memory");
}

/// Also called by one whole warp of each block, once neither block of the pair uses the memory any more.
template <int kBlocks, int kCols>
MATMUX_DEVICE void tcgen05_dealloc(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::%1.sync.aligned.b32 %0, %2;" ::"r"(address), "n"(kBlocks),
               "r"(kCols)
               : "memory");
}

// tcgen05 instructions are asynchronous. A barrier orders them only if these two fences stand before and
// after it.
MATMUX_DEVICE void tcgen05_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
MATMUX_DEVICE void tcgen05_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

/// Starts sums (+)= rows * cols^T, on elements of `kSize` bytes. One thread issues it, for a pair in its
/// first block.
template <int kBlocks, int kSize>
MATMUX_DEVICE void mma(u32 sums, u64 rows, u64 cols, u32 instruction, bool adds) {
#define MATMUX_MMA(kind)                                                             \
  asm volatile(                                                                      \
      "{ .reg .pred p; setp.ne.u32 p, %4, 0;\n"                                      \
      "tcgen05.mma.cta_group::%5.kind::" kind " [%0], %1, %2, %3, p; }" ::"r"(sums), \
      "l"(rows), "l"(cols), "r"(instruction), "r"(u32{adds}), "n"(kBlocks)           \
      : "memory")
  if constexpr (kSize == 1) MATMUX_MMA("f8f6f4");
  if constexpr (kSize == 2) MATMUX_MMA("f16");
  if constexpr (kSize == 4) MATMUX_MMA("tf32");
#undef MATMUX_MMA
}

/// Arrives on the barrier, in each block of a pair, when all of this thread's mma() so far have completed.
template <int kBlocks>
MATMUX_DEVICE void tcgen05_commit(Mbarrier barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address)
        : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], "
        "%1;" ::"r"(barrier.address),
        "h"(u16{0b11})
        : "memory");
  }
}

/// A whole warp starts to load 16 columns of 32 lanes, a lane for each thread. An address is lane << 16 |
/// column, and warp w may name only lane 32 * (w % 4).
MATMUX_DEVICE void tcgen05_ld_16(float* to, u32 address) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x16.b32"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]), "=f"(to[4]), "=f"(to[5]), "=f"(to[6]),
        "=f"(to[7]), "=f"(to[8]), "=f"(to[9]), "=f"(to[10]), "=f"(to[11]), "=f"(to[12]), "=f"(to[13]),
        "=f"(to[14]), "=f"(to[15])
      : "r"(address)
      : "memory");
}

MATMUX_DEVICE void tcgen05_wait_ld() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }

}  // namespace matmux::sm100
