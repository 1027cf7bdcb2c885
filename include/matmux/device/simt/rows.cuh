// The general way out of every kernel: threads take neighbours along N from a region of sums, run the
// epilogue and the hooks on them, and store them. The loops are rolled, so even a kernel that serves any
// epilogue is short.
#pragma once

#include "matmux/device/common/epilogue.hpp"
#include "matmux/device/common/hooks.hpp"
#include "matmux/device/simt/dialect.cuh"

namespace matmux::simt {

/// A rectangle of c that lies within its bounds. Where gates and ups are interleaved, its columns are those
/// of b.
struct Region {
  i64 m, n;
  int rows, cols;
  int up =
      0;  ///< Where the gates are b's first half, how far to the right of a gate's sum its up's sum lies.
  Group group{};

  /// What exists of the `height` by `width` from (row, col).
  static MATMUX_DEVICE Region clipped(const EpilogueParams& p, i64 row, i64 col, int height, int width,
                                      int up = 0) {
    return {row, col, int(min<i64>(height, p.m - row)), int(min<i64>(width, p.n - col)), up};
  }

  [[nodiscard]] MATMUX_DEVICE Region in_c(const EpilogueOps& ops) const {
    return ops.interleaved ? Region{m, n / 2, rows, cols / 2, up, group} : *this;
  }
};

#ifdef __HIP__
template <class T>
MATMUX_DEVICE void store_if(bool wanted, void* to, const T& value) {
  if (wanted) *static_cast<T*>(to) = value;
}

MATMUX_DEVICE void prefetch(const void* /*address*/) {}
#else
/// One predicated instruction. Left to itself, the compiler branches around each such store, and then the
/// conversions for one no longer overlap those for the next.
template <class T>
MATMUX_DEVICE void store_if(bool wanted, void* to, const T& value) {
  u32 words[4] = {};
  memcpy(words, &value, sizeof value);
#define MATMUX_STORE_IF(type, operands)                                                      \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." type " [%1], " operands \
               "; }" ::"r"(u32{wanted}),                                                     \
               "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])           \
               : "memory")
  if constexpr (sizeof value == 1) MATMUX_STORE_IF("u8", "%2");
  if constexpr (sizeof value == 2) MATMUX_STORE_IF("u16", "%2");
  if constexpr (sizeof value == 4) MATMUX_STORE_IF("u32", "%2");
  if constexpr (sizeof value == 8) MATMUX_STORE_IF("v2.u32", "{%2, %3}");
  if constexpr (sizeof value == 16) MATMUX_STORE_IF("v4.u32", "{%2, %3, %4, %5}");
#undef MATMUX_STORE_IF
}

MATMUX_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
}
#endif

/// Takes 128 threads, each of which covers two lines.
template <class AnyEpilogue>
MATMUX_DEVICE void prefetch_scales_and_bias(const AnyEpilogue& epilogue, const Region& region, int thread) {
  const EpilogueOps ops = epilogue.ops();
  const EpilogueParams& p = epilogue.params();
  if (region.rows <= 0 || region.cols <= 0) return;
  if (ops.token_scale && 2 * thread < region.rows)
    prefetch(p.scale_a.at(region.group.row_of_a(region.m + 2 * thread), region.group.a));
  for (int half = 0; 2 * thread < region.cols && half < (epilogue.is_gated() ? 2 : 1); ++half) {
    const i64 n = epilogue.column_of_b(region.n + 2 * thread, half);
    if (ops.channel_scale) prefetch(p.scale_b.at(n, region.group.b));
    if (ops.has_bias) prefetch(p.bias.at(ops.bias, 0, n, region.group.b));
  }
}

/// Asks for what the epilogue will read of a region, so that it arrives during the main loop.
template <class AnyEpilogue>
MATMUX_DEVICE void prefetch_inputs(const AnyEpilogue& epilogue, const Region& of_sums, int thread,
                                   int threads) {
  const EpilogueOps ops = epilogue.ops();
  const Region region = of_sums.in_c(ops);
  const EpilogueParams& p = epilogue.params();
  prefetch_scales_and_bias(epilogue, region, thread);
  if (!ops.has_residual || region.cols <= 0) return;
  constexpr int apart = 16;
  const int across = ceil_div(region.cols, apart);
#pragma unroll 1
  for (int i = thread; i < region.rows * across; i += threads) {
    prefetch(
        p.residual.at(ops.residual, region.m + i / across, region.n + i % across * apart, region.group.c));
  }
}

/// kParts groups of kThreads share a region of at most kRows by kCols.
template <int kRows, int kCols, int kThreads, int kParts, class AnyEpilogue, class Hooks>
class RowWriter {
 public:
  MATMUX_DEVICE RowWriter(const AnyEpilogue& epilogue, const Hooks& hooks, u32 thread, u32 part = 0)
      : epilogue_(epilogue), hooks_(hooks), thread_(thread), part_(part) {}

  /// `sums.read<kWidth>(row, col)` returns a Vec of the region's sums.
  template <class Sums>
  MATMUX_DEVICE void write(const Region& region, const Sums& sums) const {
    if (epilogue_.ops().vectorized) {
      write<4>(region.in_c(epilogue_.ops()), sums);
    } else {
      write<1>(region.in_c(epilogue_.ops()), sums);
    }
    __syncwarp();
  }

  /// Whether each thread has at most one batch, so that write_after() can serve.
  MATMUX_DEVICE bool takes_one_batch() const {
    return AnyEpilogue::specialization == Specialization::full && epilogue_.ops().vectorized &&
           kCols / 4 <= kThreads && kRows <= Lanes<4>::batch * Lanes<4>::stride;
  }

  /// Loads the scales, the bias and the residual into registers, has `work` make the sums, and writes those.
  template <class Sums, class Work>
  MATMUX_DEVICE void write_after(const Region& of_sums, const Sums& sums, const Work& work) const {
    const Region region = of_sums.in_c(epilogue_.ops());
    using L = Lanes<4>;
    const int col = thread_ % L::across * 4;
    const int first = part_ * L::down + thread_ / L::across;
    const bool takes_part = thread_ < L::across * L::down && col < region.cols && first < region.rows;
    Columns<4> columns{};
    Rows<4> rows{};
    if (takes_part) {
      columns = load_columns<4>(region, col);
      rows = load_rows<4>(region, first, col);
    }
    __syncwarp();
    work();
    if (takes_part) write_batch(region, sums, first, col, columns, rows);
    __syncwarp();
  }

 private:
  template <int kWidth>
  struct Lanes {
    static constexpr int across = min(kCols / kWidth, kThreads);
    static constexpr int down = kThreads / across;
    static constexpr int stride = down * kParts;
    /// The rows whose loads are in flight together.
    static constexpr int batch =
        min(ceil_div(kRows, stride), AnyEpilogue::specialization == Specialization::none ? 1 : 4);

    /// A turn beyond the region repeats the first, and is dropped.
    static MATMUX_DEVICE int row(const Region& region, int first, int turn) {
      return first + turn * stride < region.rows ? first + turn * stride : first;
    }
  };

  template <int kWidth>
  struct Columns {
    typename AnyEpilogue::Column gates[kWidth], ups[kWidth];
  };

  template <int kWidth>
  struct Rows {
    float scales[Lanes<kWidth>::batch];
    Vec<kWidth> residuals[Lanes<kWidth>::batch];
  };

  template <int kWidth, class Sums>
  MATMUX_DEVICE void write(const Region& region, const Sums& sums) const {
    using L = Lanes<kWidth>;
    if (thread_ >= L::across * L::down) return;
#pragma unroll 1
    for (int col = thread_ % L::across * kWidth; col < region.cols; col += L::across * kWidth) {
      const Columns<kWidth> columns = load_columns<kWidth>(region, col);
#pragma unroll 1
      for (int first = part_ * L::down + thread_ / L::across; first < region.rows;
           first += L::batch * L::stride)
        write_batch(region, sums, first, col, columns, load_rows<kWidth>(region, first, col));
    }
  }

  template <int kWidth>
  MATMUX_DEVICE Columns<kWidth> load_columns(const Region& region, int col) const {
    Columns<kWidth> columns;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const i64 n = region.n + col + i;
      columns.gates[i] = epilogue_.column(epilogue_.column_of_b(n, 0), region.group);
      columns.ups[i] = epilogue_.is_gated() ? epilogue_.column(epilogue_.column_of_b(n, 1), region.group)
                                            : columns.gates[i];
    }
    return columns;
  }

  template <int kWidth>
  MATMUX_DEVICE Rows<kWidth> load_rows(const Region& region, int first, int col) const {
    Rows<kWidth> rows;
#pragma unroll
    for (int turn = 0; turn < Lanes<kWidth>::batch; ++turn) {
      const i64 m = region.m + Lanes<kWidth>::row(region, first, turn);
      rows.scales[turn] = epilogue_.row_scale(m, region.group);
      rows.residuals[turn] = load_residual<kWidth>(m, region.n + col, region.group.c);
    }
    return rows;
  }

  template <int kWidth, class Sums>
  MATMUX_DEVICE void write_batch(const Region& region, const Sums& sums, int first, int col,
                                 const Columns<kWidth>& columns, const Rows<kWidth>& rows) const {
    using L = Lanes<kWidth>;
    decltype(sums.template read<kWidth>(0, 0)) gate[L::batch], up[L::batch];
#pragma unroll
    for (int turn = 0; turn < L::batch; ++turn)
      read_sums(region, sums, L::row(region, first, turn), col, gate[turn], up[turn]);
#pragma unroll
    for (int turn = 0; turn < L::batch; ++turn) {
      Vec<kWidth> y;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        y[i] = epilogue_.activate(epilogue_.linear(gate[turn][i], rows.scales[turn], columns.gates[i]),
                                  epilogue_.linear(up[turn][i], rows.scales[turn], columns.ups[i]));
        y[i] = epilogue_.finish(y[i], rows.residuals[turn][i]);
      }
      const int row = first + turn * L::stride;
      emit(row < region.rows, {region.m + row, region.n + col}, region.group.c, y, gate[turn]);
    }
  }

  template <int kWidth, class Sums, class Sum>
  MATMUX_DEVICE void read_sums(const Region& region, const Sums& sums, int row, int col,
                               Vec<kWidth, Sum>& gate, Vec<kWidth, Sum>& up) const {
    if (epilogue_.ops().interleaved) {
      const Vec<kWidth, Sum> both[] = {sums.template read<kWidth>(row, 2 * col),
                                       sums.template read<kWidth>(row, 2 * col + kWidth)};
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i) (i % 2 == 0 ? gate : up)[i / 2] = both[i / kWidth][i % kWidth];
    } else {
      gate = sums.template read<kWidth>(row, col);
      up = epilogue_.is_gated() ? sums.template read<kWidth>(row, col + region.up) : gate;
    }
  }

  template <int kWidth>
  MATMUX_DEVICE Vec<kWidth> load_residual(i64 m, i64 n, int matrix) const {
    const EpilogueOps ops = epilogue_.ops();
    if (!ops.has_residual) return {};
    const void* from = epilogue_.params().residual.at(ops.residual, m, n, matrix);
    if (ops.residual == DType::f32) return *static_cast<const Vec<kWidth>*>(from);
    const auto narrow = *static_cast<const Vec<kWidth, u16>*>(from);
    Vec<kWidth> wide;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      wide[i] = ops.residual == DType::bf16 ? to_float(Bf16{narrow[i]}) : to_float(F16{narrow[i]});
    return wide;
  }

  template <int kWidth, class Sum>
  MATMUX_DEVICE void emit(bool is_inside, Index at, int matrix, Vec<kWidth> y,
                          const Vec<kWidth, Sum>& sum) const {
    if constexpr (Hooks::has_map) {
      if (!is_inside) return;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) y[i] = hooks_.map({at.row, at.col + i}, y[i]);
    }
    if constexpr (Hooks::has_sink) {
      if (is_inside) hooks_.sink(at, y);
    } else {
      const DType out = epilogue_.ops().out;
      void* to = epilogue_.params().c.at(out, at.row, at.col, matrix);
      if constexpr (AnyEpilogue::specialization == Specialization::full) {  // lambdas are refused these
        if (out == DType::e4m3fnuz) return store_if(is_inside, to, rounded<E4m3Fnuz>(y));
        if (out == DType::e5m2fnuz) return store_if(is_inside, to, rounded<E5m2Fnuz>(y));
      }
      switch (out) {
        case DType::e4m3: return store_if(is_inside, to, rounded<E4m3>(y));
        case DType::e5m2: return store_if(is_inside, to, rounded<E5m2>(y));
        case DType::bf16: return store_if(is_inside, to, rounded<Bf16>(y));
        case DType::f16: return store_if(is_inside, to, rounded<F16>(y));
        case DType::f32: return store_if(is_inside, to, y);
        default: return store_if(is_inside, to, sum);  // INT32 never passes through a float
      }
    }
  }

  const AnyEpilogue& epilogue_;
  const Hooks& hooks_;
  u32 thread_, part_;
};

/// A region of sums in this block's shared memory.
template <class Sum, int kPitch>
struct SharedSums {
  const Sum* data;

  template <int kWidth>
  MATMUX_DEVICE Vec<kWidth, Sum> read(int row, int col) const {
    return *reinterpret_cast<const Vec<kWidth, Sum>*>(data + row * kPitch + col);
  }
};

}  // namespace matmux::simt
