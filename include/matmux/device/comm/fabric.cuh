// The two ways to reach every rank's memory: peer loads and stores, or multimem. Each can load the ranks'
// terms, add them, and store a result to all ranks.
#pragma once

#include "matmux/device/comm/multimem.cuh"
#include "matmux/device/comm/runs.cuh"

namespace matmux::comm {

using RunWords = Vec<kRunBytes / 4, u32>;

/// Ordinary loads and stores, rank by rank. Sums run in the order of the ranks.
template <int kRanks>
struct Peers {
  static constexpr int batch = kRanks > 4 ? 1 : kRanks > 2 ? 2 : 4;

  struct Terms {
    RunWords of[kRanks];
  };

  template <class T>
  static MATMUX_DEVICE Terms load(const Params& p, u32 offset) {
    Terms terms;
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank)
      terms.of[rank] = *reinterpret_cast<const RunWords*>(p.memory[rank] + offset);
    return terms;
  }

  template <class T>
  static MATMUX_DEVICE auto sum(const Terms& terms) {
    auto sums = widened<T>(terms.of[0]);
#pragma unroll
    for (int rank = 1; rank < kRanks; ++rank) {
      const auto next = widened<T>(terms.of[rank]);
#pragma unroll
      for (int i = 0; i < sums.size(); ++i) sums[i] += next[i];
    }
    return sums;
  }

  template <int kWords>
  static MATMUX_DEVICE void broadcast(const Params& p, u32 offset, const Vec<kWords, u32>& words) {
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank)
      *reinterpret_cast<Vec<kWords, u32>*>(p.memory[rank] + offset) = words;
  }

  static MATMUX_DEVICE void publish() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
};

struct MultimemInstructions {
  template <class T, int kSize>
  static MATMUX_DEVICE Vec<kSize, T> ld_reduce(const T* address) {
    using namespace multimem;
    return multimem::ld_reduce<T, kSize, Op::add, Scope::sys, Consistency::relaxed>(address);
  }

  template <int kSize>
  static MATMUX_DEVICE void st(float* address, const Vec<kSize>& values) {
    multimem::st<multimem::Scope::sys, multimem::Consistency::relaxed>(address, values);
  }
};

/// NVSwitch adds in FP32, in an unspecified order, and rounds the sum to the type of the terms. So the host
/// uses it only for results that are no wider than the terms.
template <class Instructions>
struct Switch {
  static constexpr int batch = 4;

  template <class T>
  static MATMUX_DEVICE RunWords load(const Params& p, u32 offset) {
    return same_bits<RunWords>(Instructions::template ld_reduce<T, kRunBytes / int(sizeof(T))>(
        reinterpret_cast<const T*>(p.multicast + offset)));
  }

  template <class T>
  static MATMUX_DEVICE auto sum(const RunWords& reduced) {
    return widened<T>(reduced);
  }

  /// multimem.st has vector forms only for floats. A store does not change bits, so it serves any type.
  template <int kWords>
  static MATMUX_DEVICE void broadcast(const Params& p, u32 offset, const Vec<kWords, u32>& words) {
    if constexpr (sizeof words <= kRunBytes) {
      Instructions::st(reinterpret_cast<float*>(p.multicast + offset), same_bits<Vec<kWords>>(words));
    } else {
      __trap();
    }
  }

  /// The same memory is accessed through both its multicast and its ordinary address, which needs a proxy
  /// fence.
  static MATMUX_DEVICE void publish() { asm volatile("fence.proxy.alias; fence.acq_rel.sys;" ::: "memory"); }
};

}  // namespace matmux::comm
