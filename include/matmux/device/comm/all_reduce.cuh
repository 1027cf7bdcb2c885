// The sum over ranks that map each other's memory, with its epilogue.
//
// One-shot: every rank loads and adds all ranks' terms. Two-shot: each rank adds one slice, runs the epilogue
// on it, and stores it to all ranks. That moves fewer bytes, but needs a second rank barrier.
#pragma once

#include "matmux/device/comm/fabric.cuh"
#include "matmux/device/comm/rank_barrier.cuh"
#include "matmux/device/simt/overlap.cuh"

namespace matmux::comm {

template <class T, int kRanks, int kShots, class Fabric>
class AllReduce {
  static_assert(kShots == 2 || is_same_v<Fabric, Peers<kRanks>>,
                "ranks that each add an element agree only if they add in one order");

  static constexpr int kWidth = kRunBytes / int(sizeof(T));
  using OwnRuns = Runs<kWidth, kShots == 2 ? kRanks : 1>;

 public:
  using Params = comm::Params;
  static constexpr int threads = kThreads;
  static constexpr int blocks_per_sm = 1;

  static MATMUX_DEVICE void run(const Params& p, const NoHooks& /*hooks*/) {
    const OwnRuns runs(p.piece);
    simt::griddepcontrol_wait();
    RankBarrier<kRanks, Fabric> barrier(p);
    if (!reduce(p, runs, barrier)) fill_with_nan(runs, p.epilogue);
  }

 private:
  static MATMUX_DEVICE bool reduce(const Params& p, const OwnRuns& runs,
                                   RankBarrier<kRanks, Fabric>& barrier) {
    const Epilogue<OpsAfterSum> epilogue(p.epilogue);
    const u32 terms = barrier.is_odd_call() ? p.terms_when_odd : p.terms;
    const bool copies_in = p.x.data != nullptr;
    if (copies_in && !barrier.has_failed()) copy_in(p, runs, terms, epilogue.is_gated() ? 2 : 1);
    if (!barrier.open(copies_in)) return false;
    // The next kernel is released only now. Earlier, its blocks could take the SMs that another rank on the
    // same GPU needs to reach the barrier.
    simt::griddepcontrol_launch_dependents();

    const auto load = [&](u32 index) { return Fabric::template load<T>(p, terms + index * kRunBytes); };
    runs.template in_slice<Fabric::batch>(kShots == 2 ? p.rank : 0, load, [&](u32 index, const auto& loaded) {
      const Run<kWidth> run = runs[index];
      finish(
          epilogue, run, Fabric::template sum<T>(loaded),
          [&] { return Fabric::template sum<T>(load(runs.size() + index)); },
          [&](const auto& words) {
            if constexpr (kShots == 2) {
              Fabric::broadcast(p, p.results + index * sizeof words, words);
            } else {
              run.put(p.epilogue.c, words);
            }
          });
    });

    // Terms that are double-buffered need no closing barrier. Their buffer is next written two calls from
    // now, and the next call's opening barrier comes first. Otherwise a rank must not return until all have
    // read its terms.
    if constexpr (kShots == 1) return p.terms != p.terms_when_odd || barrier.close(false);
    if (!barrier.close(true)) return false;
    copy_out(p, runs);
    return true;
  }

  static MATMUX_DEVICE void copy_in(const Params& p, const OwnRuns& runs, u32 terms, int halves) {
    if (const void* packed = runs.template start_if_packed<T>(p.x); packed != nullptr && halves == 1)
      return runs.template copy_packed<T>(p.memory[p.rank] + terms, packed);
#pragma unroll 1
    for (int half = 0; half < halves; ++half) {
      auto* to = reinterpret_cast<RunWords*>(p.memory[p.rank] + terms) + half * runs.size();
      runs.in_all(
          [&](u32 index) { return runs[index].moved_right(half * p.epilogue.n).template fetch<T>(p.x); },
          [&](u32 index, const RunWords& words) { to[index] = words; });
    }
  }

  static MATMUX_DEVICE void copy_out(const Params& p, const OwnRuns& runs) {
    with_bits_of(p.epilogue.ops.out, [&]<class Bits>(Bits) {
      const auto* from = reinterpret_cast<const Words<Bits, kWidth>*>(p.memory[p.rank] + p.results);
      if (void* packed = runs.template start_if_packed<Bits>(p.epilogue.c))
        return runs.template copy_packed<Bits>(packed, from);
      runs.in_all([&](u32 index) { return from[index]; },
                  [&](u32 index, const auto& words) { runs[index].put(p.epilogue.c, words); });
    });
  }
};

}  // namespace matmux::comm
