// The kernels before and after NCCL's all-reduce, which adds in the type that it is given: FP32.
#pragma once

#include "matmux/device/comm/rank_barrier.cuh"

namespace matmux::comm {

struct AroundNccl {
  using Params = comm::Params;
  static constexpr int threads = kThreads;
  static constexpr int blocks_per_sm = 1;
  static constexpr int width = kRunBytes / 4;

  static MATMUX_DEVICE Vec<width>* sums_of(const Params& p) {
    return reinterpret_cast<Vec<width>*>(p.memory[0] + p.terms);
  }

  static MATMUX_DEVICE float* header_of(const Params& p) {
    return reinterpret_cast<float*>(sums_of(p)) - kHeaderFloats;
  }
};

struct BeforeNccl : AroundNccl {
  static MATMUX_DEVICE void run(const Params& p, const NoHooks& /*hooks*/) {
    if (blockIdx.x == 0 && threadIdx.x < kHeaderFloats)
      header_of(p)[threadIdx.x] = header_value(p.signature, threadIdx.x);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      u32& calls = *reinterpret_cast<u32*>(p.memory[0]);
      calls += 2;
      shared_word(p.report->in_flight) = calls | 1;
    }
    if (p.x.data == nullptr) return;
    const Runs<width> runs(p.piece);
#pragma unroll 1
    for (int half = 0; half < (is_gated(p.epilogue.ops.activation) ? 2 : 1); ++half) {
      runs.in_all(
          [&](u32 index) { return runs[index].moved_right(half * p.epilogue.n).read(p.x, p.x_type); },
          [&](u32 index, const Vec<width>& terms) { sums_of(p)[half * runs.size() + index] = terms; });
    }
  }
};

struct AfterNccl : AroundNccl {
  static MATMUX_DEVICE void run(const Params& p, const NoHooks& /*hooks*/) {
    const Runs<width> runs(p.piece);
    const bool differs = threadIdx.x < kHeaderFloats &&
                         header_of(p)[threadIdx.x] != float(p.ranks) * header_value(p.signature, threadIdx.x);
    if (differs) tell_host(*p.report, same_bits<u32>(Fault{Cause::mismatch}));
    if (blockIdx.x == 0 && threadIdx.x == 0) shared_word(p.report->in_flight) = 0;
    // The host records a fault before it aborts NCCL, so an aborted sum is always seen here.
    if (__syncthreads_or(differs || (threadIdx.x == 0 && shared_word(p.report->fault) != 0)))
      return fill_with_nan(runs, p.epilogue);

    const Epilogue<OpsAfterSum> epilogue(p.epilogue);
    const auto load = [&](u32 index) { return sums_of(p)[index]; };
    runs.in_all(load, [&](u32 index, const Vec<width>& sums) {
      const Run<width> run = runs[index];
      finish(
          epilogue, run, sums, [&] { return load(runs.size() + index); },
          [&](const auto& words) { run.put(p.epilogue.c, words); });
    });
  }
};

}  // namespace matmux::comm
