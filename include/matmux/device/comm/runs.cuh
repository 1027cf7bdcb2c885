// Vectorized access to a caller's matrix. A "run" is the 16 bytes of neighbours along a row that one thread
// moves at a time.
#pragma once

#include "matmux/device/comm/params.hpp"
#include "matmux/device/common/hooks.hpp"

namespace matmux::comm {

/// Values are kept as raw words until they are used. Converting them earlier would make the thread wait for
/// the load.
template <class T, int kWidth>
using Words = Vec<kWidth* int(sizeof(T)) / 4, u32>;

template <class To, class From>
MATMUX_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int kWords>
MATMUX_DEVICE auto widened(const Vec<kWords, u32>& words) {
  constexpr int width = kWords * 4 / int(sizeof(T));
  const auto narrow = same_bits<Vec<width, T>>(words);
  Vec<width> wide;
#pragma unroll
  for (int i = 0; i < width; ++i) wide[i] = to_float(narrow[i]);
  return wide;
}

template <int kWidth>
struct Run {
  i64 row, col;
  int count;  ///< fewer than kWidth at the end of a row

  [[nodiscard]] MATMUX_DEVICE Run moved_right(int cols) const { return {row, col + cols, count}; }

  template <class T>
  MATMUX_DEVICE Words<T, kWidth> fetch(const Strided<const void>& matrix) const {
    const T* first = matrix.at<const T>(row, col);
    if (is_one_access(first, matrix.col_stride)) return *reinterpret_cast<const Words<T, kWidth>*>(first);
    Vec<kWidth, T> values{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) values[i] = first[i * matrix.col_stride];
    }
    return same_bits<Words<T, kWidth>>(values);
  }

  /// Of a matrix of BF16, FP16 or FP32.
  MATMUX_DEVICE Vec<kWidth> read(const Strided<const void>& matrix, DType type) const {
    if (type == DType::f32) return widened<float>(fetch<float>(matrix));
    const auto words = fetch<u16>(matrix);
    return type == DType::bf16 ? widened<Bf16>(words) : widened<F16>(words);
  }

  template <int kWords>
  MATMUX_DEVICE void put(const Strided<void>& matrix, const Vec<kWords, u32>& words) const {
    using Bits = conditional_t<kWords == kWidth, u32, conditional_t<2 * kWords == kWidth, u16, u8>>;
    Bits* first = matrix.at<Bits>(row, col);
    if (is_one_access(first, matrix.col_stride)) {
      *reinterpret_cast<Vec<kWords, u32>*>(first) = words;
      return;
    }
    const auto values = same_bits<Vec<kWidth, Bits>>(words);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) first[i * matrix.col_stride] = values[i];
    }
  }

 private:
  template <class T>
  MATMUX_DEVICE bool is_one_access(const T* first, i64 col_stride) const {
    return count == kWidth && col_stride == 1 && reinterpret_cast<u64>(first) % (kWidth * sizeof(T)) == 0;
  }
};

/// A piece's runs, numbered along its rows and cut into kSlices. Which block takes a run depends only on the
/// shape. So a block needs a barrier only with the blocks of the same index on the other ranks.
template <int kWidth, int kSlices = 1>
class Runs {
 public:
  MATMUX_DEVICE explicit Runs(const Piece& piece)
      : piece_(piece),
        across_(ceil_div(piece.cols, kWidth)),
        size_(piece.rows * across_),
        slice_(round_up(ceil_div(size_, kSlices), 32)) {}

  [[nodiscard]] MATMUX_DEVICE u32 size() const { return size_; }

  MATMUX_DEVICE Run<kWidth> operator[](u32 index) const {
    const int col = index % across_ * kWidth;
    return {piece_.row + index / across_, piece_.col + col, min(kWidth, piece_.cols - col)};
  }

  /// Calls `use(index, load(index))` on this thread's runs in a slice, with kBatch loads in flight.
  template <int kBatch, class Load, class Use>
  MATMUX_DEVICE void in_slice(int slice, const Load& load, const Use& use) const {
    const u32 end = min(size_, (slice + 1) * slice_);
#pragma unroll 1
    for (u32 index = slice * slice_ + own_first(); index < end;) {
      decltype(load(index)) values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (index + i * stride() < end) values[i] = load(index + i * stride());
      }
      // The values move down a queue of registers, so that `use`, which may be long, is compiled once.
#pragma unroll 1
      for (int turn = 0; turn < kBatch && index < end; ++turn, index += stride()) {
        use(index, values[0]);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) values[i - 1] = values[i];
      }
    }
  }

  /// As in_slice(), for each slice in turn.
  template <class Load, class Use>
  MATMUX_DEVICE void in_all(const Load& load, const Use& use) const {
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) in_slice<4>(slice, load, use);
  }

  /// The piece's first run in a matrix of T, if the others follow it as they do in a buffer; else null.
  template <class T, class Void>
  MATMUX_DEVICE Void* start_if_packed(const Strided<Void>& matrix) const {
    Void* start =
        matrix.template at<conditional_t<is_same_v<Void, void>, T, const T>>(piece_.row, piece_.col);
    const bool is_packed = matrix.col_stride == 1 && (piece_.rows == 1 || matrix.row_stride == piece_.cols);
    const bool is_aligned =
        piece_.cols % kWidth == 0 && reinterpret_cast<u64>(start) % (kWidth * sizeof(T)) == 0;
    return is_packed && is_aligned ? start : nullptr;
  }

  /// Copies this thread's runs of a contiguous piece. It needs no division to find rows, so even a few SMs
  /// copy as fast as they can load.
  template <class T>
  MATMUX_DEVICE void copy_packed(void* to, const void* from) const {
    using Unit = Words<T, kWidth>;
    constexpr int depth = 8;
    const auto copy = [&](u32 first, u32 step, u32 end) {
      Unit units[depth];
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        if (first + i * step < end) units[i] = static_cast<const Unit*>(from)[first + i * step];
      }
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        if (first + i * step < end) static_cast<Unit*>(to)[first + i * step] = units[i];
      }
    };
    static_assert(kSlices <= depth);
    if (slice_ <= stride()) return own_first() < slice_ ? copy(own_first(), slice_, size_) : void();
#pragma unroll 1
    for (u32 begin = 0; begin < size_; begin += slice_) {
      const u32 end = min(size_, begin + slice_);
#pragma unroll 1
      for (u32 first = begin + own_first(); first < end; first += depth * stride())
        copy(first, stride(), end);
    }
  }

 private:
  static MATMUX_DEVICE u32 own_first() { return blockIdx.x * kThreads + threadIdx.x; }
  static MATMUX_DEVICE u32 stride() { return gridDim.x * kThreads; }

  const Piece& piece_;
  u32 across_, size_, slice_;
};

/// Calls `function` with a zero of an unsigned type that has the size of `type`.
template <class Function>
MATMUX_DEVICE void with_bits_of(DType type, const Function& function) {
  if (size_of(type) == 2) return function(u16{});
  if (size_of(type) == 4) return function(u32{});
  function(u8{});
}

/// Runs the epilogue on a run's sums, and gives `emit` the words of the results. `ups()` are the sums that go
/// with them under swiglu.
template <int kWidth, class Ups, class Emit>
MATMUX_DEVICE void finish(const Epilogue<OpsAfterSum>& epilogue, const Run<kWidth>& run, Vec<kWidth> y,
                          const Ups& ups, const Emit& emit) {
  const EpilogueParams& p = epilogue.params();
  const Vec<kWidth> residual = p.ops.has_residual ? run.read(p.residual, p.ops.residual) : Vec<kWidth>{};
  const auto biased = [&](Vec<kWidth> sums, i64 col) {
    if (!p.ops.has_bias) return sums;
    const Vec<kWidth> bias = Run<kWidth>{0, col, run.count}.read(p.bias, p.ops.bias);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = epilogue.linear(sums[i], 1, {1, bias[i]});
    return sums;
  };
  y = biased(y, run.col);
  if (p.ops.activation != Activation::none) {
    const Vec<kWidth> up = epilogue.is_gated() ? biased(ups(), run.col + p.n) : y;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) y[i] = epilogue.activate(y[i], up[i]);
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) y[i] = epilogue.finish(y[i], residual[i]);

  with_bits_of(p.ops.out, [&]<class Bits>(Bits) {
    using Result = Words<Bits, kWidth>;
    if constexpr (sizeof(Bits) == 4) {
      emit(same_bits<Result>(y));
    } else {
      using First = conditional_t<sizeof(Bits) == 2, Bf16, E4m3>;
      using Second = conditional_t<sizeof(Bits) == 2, F16, E5m2>;
      const bool is_first = p.ops.out == DType::bf16 || p.ops.out == DType::e4m3;
      emit(is_first ? same_bits<Result>(rounded<First>(y)) : same_bits<Result>(rounded<Second>(y)));
    }
  });
}

/// A value with all bits set is a NaN in every output type.
template <int kWidth, int kSlices>
MATMUX_DEVICE void fill_with_nan(const Runs<kWidth, kSlices>& runs, const EpilogueParams& p) {
  with_bits_of(p.ops.out, [&]<class Bits>(Bits) {
    Words<Bits, kWidth> ones;
    for (u32& word : ones.lanes) word = ~0U;
    runs.in_all([](u32) { return 0; }, [&](u32 index, int) { runs[index].put(p.c, ones); });
  });
}

}  // namespace matmux::comm
