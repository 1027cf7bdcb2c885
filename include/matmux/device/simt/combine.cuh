// The end of moe(): each token's weighted sum over its experts' outputs, in FP32 and in the order of its ids.
#pragma once

#include "matmux/device/simt/overlap.cuh"
#include "matmux/device/simt/params.hpp"
#include "matmux/device/simt/rows.cuh"

namespace matmux::simt {

/// A warp takes kReduceCols columns of one token at a time.
template <class Term, class Ops>
struct Combine {
  using Params = CombineParams;
  static constexpr int threads = kThreads;
  static constexpr int blocks_per_sm = 4;

  struct Choice {
    int place;
    float weight;
  };

  /// The choices whose terms are in flight together.
  static constexpr int kBatch = 8;

  static MATMUX_DEVICE Choice choice(const Params& p, i64 token, u32 slot) {
    const int place = slot < p.routing.top_k() ? p.places[token * p.routing.top_k() + slot] : -1;
    return {place, slot < p.routing.top_k() ? p.routing.weights.read(p.routing.weight_type, token, slot) : 0};
  }

  struct WeightedSums {
    const Params& p;
    i64 token, n;
    const Choice (&first_choices)[kBatch];

    template <int kWidth>
    MATMUX_DEVICE Vec<kWidth> read(int /*row*/, int col) const {
      Vec<kWidth> sum{};
      add(sum, first_choices, col);
#pragma unroll 1
      for (u32 slot = kBatch; slot < p.routing.top_k(); ++slot)
        add<kWidth, 1>(sum, {choice(p, token, slot)}, col);
      return sum;
    }

    template <int kWidth, int kCount>
    MATMUX_DEVICE void add(Vec<kWidth>& sum, const Choice (&choices)[kCount], int col) const {
      Vec<kWidth, Term> terms[kCount] = {};
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (choices[j].place >= 0)
          terms[j] =
              *reinterpret_cast<const Vec<kWidth, Term>*>(p.terms.at<const Term>(choices[j].place, n + col));
      }
#pragma unroll
      for (int i = 0; i < kCount * kWidth; ++i) {
        const Choice& own = choices[i / kWidth];
        sum[i % kWidth] =
            fmaf(own.place >= 0 ? own.weight : 0, to_float(terms[i / kWidth][i % kWidth]), sum[i % kWidth]);
      }
    }
  };

  /// The grid's y cuts a row into parts, so that even a few tokens fill the GPU.
  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    const i64 token = i64{blockIdx.x} * kReduceRows + threadIdx.x / 32;
    // The places and the weights were complete before the product that this kernel follows began.
    Choice choices[kBatch];
#pragma unroll
    for (u32 slot = 0; slot < kBatch; ++slot)
      choices[slot] = choice(p, min<i64>(token, p.epilogue.m - 1), slot);
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (token >= p.epilogue.m) return;
    const Epilogue<Ops> epilogue(p.epilogue);
    const RowWriter<1, kReduceCols, 32, 1, Epilogue<Ops>, Hooks> writer(epilogue, hooks, threadIdx.x % 32);
#pragma unroll 1
    for (i64 n = blockIdx.y * i64{kReduceCols}; n < p.epilogue.n; n += gridDim.y * kReduceCols)
      writer.write(Region::clipped(p.epilogue, token, n, 1, kReduceCols), WeightedSums{p, token, n, choices});
  }
};

}  // namespace matmux::simt
