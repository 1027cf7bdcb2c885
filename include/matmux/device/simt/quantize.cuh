// A residual add, RMSNorm and quantisation, each optional. A block takes a row at a time, and a thread eight
// neighbours of it. A row that must be measured before it is written stays in registers meanwhile, unless it
// is very long.
#pragma once

#include "matmux/device/common/hooks.hpp"
#include "matmux/device/common/quantize.hpp"
#include "matmux/device/simt/overlap.cuh"

namespace matmux::simt {

/// A dynamic scale for a whole tensor takes three launches, and so needs no scratch memory.
enum class QuantizePass { reset_scale, raise_scale, write };

template <Quantization Q, QuantizePass kPass>
class Quantize {
 public:
  using Params = QuantizeParams;
  static constexpr int threads = Q.most_threads();
  static constexpr int blocks_per_sm = 1;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& /*none*/) {
    if (p.prefetch.lines > 0) ask_into_l2(p.prefetch);
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if constexpr (kPass == QuantizePass::reset_scale) {
      *p.scale.at<float>(0, 0) = scale_for(0, Q.out);
    } else if constexpr (kPass == QuantizePass::raise_scale) {
      float peak = 0;
      Batch<kLongBatch> held;
      for (i64 row = blockIdx.x; row < p.m; row += gridDim.x)
        peak = raise_peak(peak, measure(p, row, held, false).peak, Q.out);
      // Positive floats order as their bits do, and a maximum does not depend on the order of its terms.
      if (threadIdx.x == 0) atomicMax(p.scale.at<u32>(0, 0), __float_as_uint(scale_for(peak, Q.out)));
    } else if (p.k <= batch_length(1)) {  // as in decoding, where a product is waiting for every instruction
      for (i64 row = blockIdx.x; row < p.m; row += gridDim.x) write<1>(p, row);
    } else {
      for (i64 row = blockIdx.x; row < p.m; row += gridDim.x) write<kLongBatch>(p, row);
    }
  }

 private:
  static constexpr int kRun = 8;
#ifdef __HIP__
  // More would spill the elements' addresses, or the residual.
  static constexpr int kLongBatch = !Q.is_aligned ? 1 : Q.adds_residual ? 2 : 4;
#else
  static constexpr int kLongBatch = 4;  // runs in flight in a thread
#endif
  static constexpr bool kFindsRowScale =
      Q.has_scales() && Q.granularity == Granularity::token && !Q.is_static;
  static constexpr bool kFindsGroupScale = Q.granularity == Granularity::group && !Q.is_static;
  using Out = Element<Q.out>;

  /// Neighbouring lines go to different blocks, since each SM makes requests at a limited rate.
  static MATMUX_DEVICE void ask_into_l2([[maybe_unused]] const Prefetch& wanted) {
#if __CUDA_ARCH__ >= 900
    for (int line = threadIdx.x * gridDim.x + blockIdx.x; line < wanted.lines; line += blockDim.x * gridDim.x)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(wanted.data + line * wanted.pitch),
                   "r"(wanted.bytes));
#endif
  }

  /// Zeros beyond the row.
  template <DType kType>
  static MATMUX_DEVICE Vec<kRun> load(const Strided<const void>& from, i64 row, i64 k, i64 length) {
    using In = Element<kType>;
    Vec<kRun, In> narrow{};
    if constexpr (Q.is_aligned) {
      uint4 words[sizeof narrow / 16] = {};
#pragma unroll
      for (int i = 0; i < sizeof narrow / 16; ++i) {
        if (k < length) words[i] = reinterpret_cast<const uint4*>(from.at<const In>(row, 0) + k)[i];
      }
      memcpy(&narrow, words, sizeof narrow);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (k + i < length) narrow[i] = *from.at<const In>(row, k + i);
      }
    }
    Vec<kRun> wide;
#pragma unroll
    for (int i = 0; i < kRun; ++i) wide[i] = to_float(narrow[i]);
    return wide;
  }

  template <class To>
  static MATMUX_DEVICE void store(const Strided<void>& to, i64 row, i64 k, i64 length,
                                  const Vec<kRun, To>& values) {
    if constexpr (Q.is_aligned) {
      using Word = conditional_t<sizeof values == 8, uint2, uint4>;
      Word words[sizeof values / sizeof(Word)];
      memcpy(words, &values, sizeof values);
#pragma unroll
      for (int i = 0; i < sizeof values / sizeof(Word); ++i) {
        if (k < length) reinterpret_cast<Word*>(to.at<To>(row, 0) + k)[i] = words[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (k + i < length) *to.at<To>(row, k + i) = values[i];
      }
    }
  }

  template <int kBatch>
  using Batch = Vec<kRun>[kBatch];

  static MATMUX_DEVICE int batch_length(int runs) { return runs * blockDim.x * kRun; }
  static MATMUX_DEVICE i64 run_start(i64 first, int turn) {
    return first + (turn * blockDim.x + threadIdx.x) * kRun;
  }

  /// The sums may overwrite their terms, so only the last reading of a row stores them.
  template <int kBatch>
  static MATMUX_DEVICE void add_residual(const Params& p, i64 row, i64 first, Batch<kBatch>& y,
                                         bool is_last_reading) {
    using Sum = Element<Q.residual>;
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      const Vec<kRun> residual = load<Q.residual>(p.residual, row, run_start(first, turn), p.k);
#pragma unroll
      for (int i = 0; i < kRun; ++i) y[turn][i] = to_float(from_float<Sum>(y[turn][i] + residual[i]));
    }
    // The stores come after all loads, since the compiler may not move a load past one.
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      if (is_last_reading) store(p.sum, row, run_start(first, turn), p.k, rounded<Sum>(y[turn]));
    }
  }

  /// x, plus any residual, times any weight. Returns the sum of the squares before the weight.
  template <int kBatch>
  static MATMUX_DEVICE float load_batch(const Params& p, i64 row, i64 first, Batch<kBatch>& y,
                                        bool is_last_reading) {
    // In decoding, the weight is asked for with the rest, so that all arrive in one trip to memory.
    const auto load_weight = [&](int turn) {
      return load<Q.norm_weight>(p.norm_weight, 0, run_start(first, turn), p.k);
    };
    constexpr bool is_weight_early = Q.normalizes && kBatch == 1;
    const Vec<kRun> only_weight = is_weight_early ? load_weight(0) : Vec<kRun>{};
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) y[turn] = load<Q.in>(p.x, row, run_start(first, turn), p.k);
    if constexpr (Q.adds_residual) add_residual(p, row, first, y, is_last_reading);
    float squares = 0;
#pragma unroll
    for (int turn = 0; turn < (Q.normalizes ? kBatch : 0); ++turn) {
      const Vec<kRun> weight = is_weight_early ? only_weight : load_weight(turn);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        squares += y[turn][i] * y[turn][i];
        y[turn][i] *= weight[i];
      }
    }
    return squares;
  }

  static MATMUX_DEVICE float peak_of(const Vec<kRun>& values, float peak) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      peak = is_fp8(Q.out) ? fmaxf(peak, fabsf(values[i])) : raise_peak(peak, values[i], Q.out);
    return peak;
  }

  struct Measure {
    float peak;    ///< after the norm
    float factor;  ///< of the norm
  };

  /// Leaves the row's last batch in `held`.
  template <int kBatch>
  static MATMUX_DEVICE Measure measure(const Params& p, i64 row, Batch<kBatch>& held, bool is_last_reading) {
    float peak = 0, squares = 0;
#pragma unroll 1
    for (i64 first = 0; first < p.k; first += batch_length(kBatch)) {
      squares += load_batch(p, row, first, held, is_last_reading);
#pragma unroll
      for (const Vec<kRun>& run : held) peak = peak_of(run, peak);
    }

    __shared__ float2 of_warps[32];
    const auto across_warp = [&] {
      peak = __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(peak)));
      if constexpr (Q.normalizes) {
        for (int apart = 16; apart > 0; apart /= 2) squares += __shfl_xor_sync(~0U, squares, apart);
      }
    };
    across_warp();
    __syncthreads();  // the last row's totals have been read
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = {peak, Q.normalizes ? squares : 0};
    __syncthreads();
    const float2 totals = threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : float2{};
    peak = totals.x, squares = totals.y;
    across_warp();

    const float factor = Q.normalizes ? inverse_rms(squares, p.k, p.epsilon) : 1;
    return {raise_peak(0, peak * factor, Q.out), factor};
  }

  template <int kBatch>
  static MATMUX_DEVICE void write(const Params& p, i64 item) {
    const i64 from = Q.scatters ? u32(item) / p.top_k : item, row = Q.scatters ? p.places[item] : item;
    if (Q.scatters && row < 0) return;
    constexpr bool measures = Q.normalizes || kFindsRowScale;
    Batch<kBatch> held;
    // Read first, so that it arrives while the row is measured.
    float scale = Q.granularity == Granularity::tensor ? *p.scale.at<float>(0, 0) : 1;
    const bool is_held = measures && p.k <= batch_length(kBatch);
    const Measure whole = measures ? measure(p, from, held, is_held) : Measure{0, 1};
    if constexpr (kFindsRowScale) {
      scale = scale_for(whole.peak, Q.out);
      if (threadIdx.x == 0) *p.scale.at<float>(row, 0) = scale;
    }
#pragma unroll 1
    for (i64 first = 0; first < p.k; first += batch_length(kBatch)) {
      if (!is_held) load_batch(p, from, first, held, true);
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        if (first + turn * blockDim.x * kRun < p.k)
          write_run(p, row, run_start(first, turn), held[turn], whole.factor, scale);
      }
    }
  }

  /// Whole warps call this, since a group's scale is found across sixteen lanes.
  static MATMUX_DEVICE void write_run(const Params& p, i64 row, i64 k, Vec<kRun> y, float factor,
                                      float scale) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) y[i] *= factor;
    if constexpr (kFindsGroupScale) {
      u32 peak = __float_as_uint(peak_of(y, 0));
#pragma unroll
      for (int apart = kScaleBlock / kRun / 2; apart > 0; apart /= 2)
        peak = max(peak, __shfl_xor_sync(~0U, peak, apart));
      scale = scale_for(__uint_as_float(peak), Q.out);
      if (k < p.k && k % kScaleBlock == 0) *p.scale.at<float>(row, k / kScaleBlock) = scale;
    }
    const float inverse = 1 / scale;
#pragma unroll
    for (int i = 0; i < kRun; ++i) y[i] *= inverse;
    store(p.q, row, k, p.k, rounded<Out>(y));
  }
};

}  // namespace matmux::simt
