// Barriers and clusters. Shared memory is named by 32-bit address.
// PTX ISA, "Parallel Synchronization and Communication Instructions".
#pragma once

#include "matmux/device/simt/overlap.cuh"

namespace matmux::sm90_sm100 {

using simt::griddepcontrol_launch_dependents;
using simt::griddepcontrol_wait;

MATMUX_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

MATMUX_DEVICE u32 lane() { return threadIdx.x % 32; }

/// The shuffle proves the value warp-uniform, which keeps what follows from it in uniform registers.
MATMUX_DEVICE u32 warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

/// True in one lane of a converged warp, always the same. Branching on it directly tells the compiler that a
/// single thread runs, without which it wraps every TMA instruction in a loop over lanes.
MATMUX_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// The low 32 bits of a clock that counts nanoseconds.
MATMUX_DEVICE u32 globaltimer() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

/// The same place in the shared memory of the cluster's block `rank`.
MATMUX_DEVICE u32 mapa(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

/// Reads 4 or 16 bytes of distributed shared memory.
template <class T>
MATMUX_DEVICE T load_from_peer(u32 address) {
  u32 words[sizeof(T) / 4];
  if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
  T value;
  memcpy(&value, words, sizeof value);
  return value;
}

struct Mbarrier {
  u32 address;

  MATMUX_DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  MATMUX_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  MATMUX_DEVICE void arrive_at_peer(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(address, rank)) : "memory");
  }

  /// Adds to the bytes that the phase waits for, without arriving.
  MATMUX_DEVICE void expect(u32 bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  MATMUX_DEVICE void arrive_expect_tx(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// Whether the phase of this parity has completed.
  MATMUX_DEVICE bool test(u32 parity) const {
    u32 done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address), "r"(parity)
        : "memory");
    return done != 0;
  }

  /// Returns once the phase of this parity has completed.
  MATMUX_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

MATMUX_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// A named barrier. Number 0 belongs to __syncthreads().
MATMUX_DEVICE void bar_sync(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

MATMUX_DEVICE void bar_arrive(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// A barrier for the whole cluster that does not wait for earlier writes to land.
MATMUX_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// A barrier for the whole cluster, which then sees what this thread wrote to its own block's shared memory.
MATMUX_DEVICE void cluster_sync() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // The barrier's own release would be a fence across the whole GPU.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_sync_relaxed();
#else
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

template <int kRegisters>
MATMUX_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MATMUX_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace matmux::sm90_sm100
