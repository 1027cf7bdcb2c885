// The tensor memory accelerator, on 2-D boxes. Coordinates count elements. A load fills
// what lies outside the tensor with zeros and a store drops it.
// PTX ISA, "cp.async.bulk.tensor".
#pragma once

#include "matmux/device/sm90_sm100/params.hpp"
#include "matmux/device/sm90_sm100/sync.cuh"

namespace matmux::sm90_sm100 {

/// The ordinary policy is evict_unchanged. Under evict_normal, rows that many SMs share load a fifth slower.
MATMUX_DEVICE u64 l2_policy(bool evict_first) {
  u64 ordinary, first;
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(ordinary));
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  return evict_first ? first : ordinary;
}

MATMUX_DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// A box's corner in a matrix, and in a batch of them.
struct Corner2 {
  int inner, outer;
};
struct Corner3 {
  int inner, outer, matrix;
};

template <Grouping kGrouping>
MATMUX_DEVICE auto corner(int inner, int outer, int matrix) {
  if constexpr (kGrouping == Grouping::none) {
    return Corner2{inner, outer};
  } else {
    return Corner3{inner, outer, matrix};
  }
}

#define MATMUX_TMA(Corner, dimensions, coordinates, matrix)                                                \
  MATMUX_DEVICE void tma_load(u32 to, const TensorMap& map, Corner at, Mbarrier full, u64 policy) {        \
    asm volatile("cp.async.bulk.tensor." dimensions                                                        \
                 ".shared::cluster.global.mbarrier::complete_tx::bytes"                                    \
                 ".L2::cache_hint [%4], [%0, " coordinates "], [%5], %6;" ::"l"(&map),                     \
                 "r"(at.inner), "r"(at.outer), "r"(matrix), "r"(to), "r"(full.address), "l"(policy)        \
                 : "memory");                                                                              \
  }                                                                                                        \
  MATMUX_DEVICE void tma_multicast(u32 to, const TensorMap& map, Corner at, Mbarrier full, u16 ranks,      \
                                   u64 policy) {                                                           \
    asm volatile(                                                                                          \
        "cp.async.bulk.tensor." dimensions                                                                 \
        ".shared::cluster.global.mbarrier::complete_tx::bytes"                                             \
        ".multicast::cluster.L2::cache_hint [%4], [%0, " coordinates "], [%5], %6, %7;" ::"l"(&map),       \
        "r"(at.inner), "r"(at.outer), "r"(matrix), "r"(to), "r"(full.address), "h"(ranks), "l"(policy)     \
        : "memory");                                                                                       \
  }                                                                                                        \
  MATMUX_DEVICE void tma_prefetch(const TensorMap& map, Corner at, u64 policy) {                           \
    asm volatile("cp.async.bulk.prefetch.tensor." dimensions ".L2.global.L2::cache_hint [%0, " coordinates \
                 "], %4;" ::"l"(&map),                                                                     \
                 "r"(at.inner), "r"(at.outer), "r"(matrix), "l"(policy)                                    \
                 : "memory");                                                                              \
  }                                                                                                        \
  MATMUX_DEVICE void tma_store(const TensorMap& map, Corner at, u32 from) {                                \
    asm volatile("cp.async.bulk.tensor." dimensions ".global.shared::cta.bulk_group [%0, " coordinates     \
                 "], [%4];" ::"l"(&map),                                                                   \
                 "r"(at.inner), "r"(at.outer), "r"(matrix), "r"(from)                                      \
                 : "memory");                                                                              \
  }

// tma_multicast writes the box, and signals the barrier, at the same addresses in each block of the mask
// `ranks`. tma_prefetch brings a box as far as L2.
MATMUX_TMA(Corner2, "2d", "{%1, %2}", 0)
MATMUX_TMA(Corner3, "3d", "{%1, %2, %3}", at.matrix)
#undef MATMUX_TMA

/// Stores only the first `rows` of a box that is `kHeight` high. TMA clips a box at the end of a dimension,
/// so this map has one that is just a box high, and the box starts so far down it that only `rows` are left.
/// The next dimension has the same stride, and brings the address back to `at`. The map starts kHeight rows
/// before the matrix.
template <int kHeight>
MATMUX_DEVICE void tma_store_ragged(const TensorMap& map, Corner3 at, int rows, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
      "r"(at.inner), "r"(kHeight - rows), "r"(at.outer + rows), "r"(at.matrix), "r"(from)
      : "memory");
}

/// Each thread that wrote a box with ordinary stores calls this before the barrier that precedes tma_store.
MATMUX_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MATMUX_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Returns once this thread's stores have left shared memory.
MATMUX_DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Contiguous bytes. Both addresses, and the size, are multiples of 16.
MATMUX_DEVICE void bulk_load(u32 to, const void* from, u32 bytes, Mbarrier full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full.address)
      : "memory");
}

MATMUX_DEVICE void bulk_load(u32 to, const void* from, u32 bytes, Mbarrier full, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full.address), "l"(policy)
      : "memory");
}

MATMUX_DEVICE void bulk_multicast(u32 to, const void* from, u32 bytes, Mbarrier full, u16 ranks, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full.address), "h"(ranks), "l"(policy)
      : "memory");
}

MATMUX_DEVICE void bulk_prefetch(const void* from, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
               "l"(policy)
               : "memory");
}

}  // namespace matmux::sm90_sm100
