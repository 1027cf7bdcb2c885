// The kernels for few rows, which stream b from memory once and convert it in registers.
#include <algorithm>

#include "backend/cpu/thread_scratch.hpp"
#include "backend/cpu/tile.hpp"
#include "plan/cpu_blocked.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/few_rows.cpp"
#include <hwy/foreach_target.h>  // before highway.h

#include "backend/cpu/decode-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {
namespace {

// A block of sums and the operands of one step fill the registers.
constexpr int kDotRows = kMostDecodedRows;
template <int kHeight>
constexpr int kDotCols = kHas32Registers || kHeight <= 2 ? 4 : 2;

/// The kernels take this many elements of a at a time. More would not stay close to the core.
constexpr int64_t kElementsAtOnce = 16384;

/// So many rows of a (K,N) operand are read side by side.
constexpr int kStreams = 4;

/// A kernel multiplies `a`, widened into `rows`, by all of `b`, and leaves the results in `products`.
using Kernel = void (*)(const Lines& a, Panel rows, const Lines& b, Panel products);

/// Each kernel reads a few rows of b side by side. Those lie far apart, so that each starts a long stream
/// through memory, row after row. This is how far ahead in its stream a read prefetches.
int64_t bytes_ahead(const ConstView& rows) {
  return rows.rows == 1 || rows.row_stride == rows.cols ? 2048 : rows.row_stride * size_of(rows.type);
}

/// One prefetch for each cache line is enough, and more would take up the slots of other misses.
template <class In>
constexpr bool starts_line(int64_t element) {
  return element * sizeof(In) % kCacheLine == 0;
}

/// The dot products of kHeight rows with a few columns, in whole vectors from `begin` to `end`.
template <class Instruction, int kHeight, class In>
HWY_INLINE void dot_vectors(const Panel rows, const In* const* columns, int64_t begin, int64_t end,
                            int64_t ahead, Vector* sums) {
  constexpr int width = kDotCols<kHeight>;
  const Floats d;
#pragma GCC unroll 16
  for (int i = 0; i < kHeight * width; ++i) sums[i] = hn::Zero(d);
  constexpr int64_t per_word = kPerWord<typename Instruction::Element>;
  for (int64_t word = begin / per_word; word < end / per_word; word += kLanes) {
    const int64_t k = word * per_word;
#pragma GCC unroll 4
    for (int col = 0; col < width; ++col) {
      if (starts_line<In>(k)) prefetch(columns[col] + k, ahead);
      const Vector y = Instruction::load(columns[col] + k);
#pragma GCC unroll 4
      for (int row = 0; row < kHeight; ++row)
        sums[row * width + col] =
            Instruction::add(sums[row * width + col], hn::Load(d, rows.row(row) + word), y);
    }
  }
}

/// For b stored (N,K). The vectors run along K. All of b's columns share their block scales.
template <class Instruction, int kHeight, class In>
void take_dots(const Lines& a, const Panel rows, const Lines& b, const Panel products) {
  constexpr int width = kDotCols<kHeight>;
  const Floats d;
  const int64_t count = b.count(), depth = b.depth(), stride = b.values.row_stride;
  using Element = typename Instruction::Element;
  const int64_t vectorised = depth - depth % (kLanes * kPerWord<Element>);
  const bool is_scaled = a.has_scales() || b.has_scales();
  const auto scale = [&](int row, int64_t k) {
    return is_scaled ? a.scale_at(row, k) * b.scale_at(0, k) : 1;
  };
  const int64_t apart = ceil_div(count, width);
  const int64_t ahead = bytes_ahead(b.values);
  for (int64_t first = 0; first < apart; ++first) {
    const In* columns[width];
    for (int col = 0; col < width; ++col)
      columns[col] =
          static_cast<const In*>(b.values.data) + std::min(first + col * apart, count - 1) * stride;
    Vector sums[kHeight * width];
    dot_vectors<Instruction, kHeight>(rows, columns, 0, is_scaled ? 0 : vectorised, ahead, sums);
    for (int64_t k = 0; is_scaled && k < vectorised; k += kScaleBlock) {
      Vector block[kHeight * width];
      dot_vectors<Instruction, kHeight>(rows, columns, k, std::min(k + kScaleBlock, vectorised), ahead,
                                        block);
#pragma GCC unroll 16
      for (int i = 0; i < kHeight * width; ++i)
        sums[i] = hn::MulAdd(block[i], hn::Set(d, scale(i / width, k)), sums[i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kHeight * width; ++i)
      products.row(i / width)[first + i % width * apart] = hn::GetLane(hn::SumOfLanes(d, sums[i]));
    for (int i = 0; vectorised < depth && i < kHeight * width; ++i) {
      float rest = 0;
      for (int64_t k = vectorised; k < depth; ++k)
        rest += to_float(rows.row<Element>(i / width)[k]) * to_float(columns[i % width][k]);
      products.row(i / width)[first + i % width * apart] += rest * scale(i / width, vectorised);
    }
  }
}

/// Adds kCount rows of a (K,N) operand, each times an element of a, to every row of the products. Those rows
/// lie `apart` from each other along K.
template <int kCount, class In>
HWY_INLINE void add_multiples(const Panel rows, int64_t height, const ConstView& b, int64_t apart,
                              const Panel products) {
  const Floats d;
  const auto* values = static_cast<const In*>(b.data);
  const int64_t width = b.cols, stride = apart * b.row_stride, ahead = bytes_ahead(b);
  float first_row[kCount];  // No store can alias this copy, so it stays in registers.
  for (int k = 0; k < kCount; ++k) first_row[k] = rows.row(0)[k * apart];
  int64_t col = 0;
  for (; col + kLanes <= width; col += kLanes) {
    Vector y[kCount];
#pragma GCC unroll 8
    for (int k = 0; k < kCount; ++k) {
      if (starts_line<In>(col)) prefetch(values + k * stride + col, ahead);
      y[k] = load_widened(values + k * stride + col);
    }
    const auto add_to_row = [&](int64_t row, const float* factors, int64_t step) MATMUX_INLINED_LAMBDA {
      Vector sum = hn::Load(d, products.row(row) + col);
#pragma GCC unroll 8
      for (int k = 0; k < kCount; ++k) sum = hn::MulAdd(hn::Set(d, factors[k * step]), y[k], sum);
      hn::Store(sum, d, products.row(row) + col);
    };
    add_to_row(0, first_row, 1);
    for (int64_t row = 1; row < height; ++row) add_to_row(row, rows.row(row), apart);
  }
  for (; col < width; ++col) {
    for (int64_t i = 0; i < height * kCount; ++i)
      products.row(i / kCount)[col] +=
          rows.row(i / kCount)[i % kCount * apart] * to_float(values[i % kCount * stride + col]);
  }
}

/// For b stored (K,N). The vectors run along N. It applies no block scales.
template <class In>
void take_multiples(const Lines& a, const Panel rows, const Lines& b, const Panel products) {
  const int64_t height = a.count(), depth = b.depth(), apart = depth / kStreams;
  const auto from = [&](int64_t k) { return b.values.transposed().block(k, 0, depth - k, b.count()); };
  std::fill_n(products.data, height * products.pitch, 0.0F);
  for (int64_t k = 0; k < apart; ++k)
    add_multiples<kStreams, In>(rows.from(0, k), height, from(k), apart, products);
  for (int64_t k = apart * kStreams; k < depth; ++k)
    add_multiples<1, In>(rows.from(0, k), height, from(k), 0, products);
}

/// Adds the products of kHeight rows with the open half of a unit, for kLanes of its columns.
template <int kHeight, class AnyDecoder>
HWY_INLINE void add_half(Fma /*instruction*/, const Panel rows, const AnyDecoder& decoder, int first,
                         const Panel products) {
  const Floats d;
  // Each row has enough sums to hide the latency of a multiply-add.
  constexpr int chains = kHeight == 1 ? 4 : kHeight == 2 ? 2 : 1;
  Vector sums[kHeight][2 * chains];
#pragma GCC unroll 16
  for (int i = 0; i < kHeight * 2 * chains; ++i) sums[i / (2 * chains)][i % (2 * chains)] = hn::Zero(d);
  decoder.for_each_pair(first, [&](int k, int step, const WeightPair& weights) MATMUX_INLINED_LAMBDA {
#pragma GCC unroll 4
    for (int row = 0; row < kHeight; ++row) {
      Vector* own = &sums[row][step % chains * 2];
      own[0] = hn::MulAdd(hn::Set(d, rows.row(row)[k]), weights.even, own[0]);
      own[1] = hn::MulAdd(hn::Set(d, rows.row(row)[k + 1]), weights.odd, own[1]);
    }
  });
#pragma GCC unroll 4
  for (int row = 0; row < kHeight; ++row) {
    Vector sum = sums[row][0];
#pragma GCC unroll 8
    for (int i = 1; i < 2 * chains; ++i) sum = hn::Add(sum, sums[row][i]);
    hn::Store(hn::Add(sum, hn::Load(d, products.row(row) + first)), d, products.row(row) + first);
  }
}

#if MATMUX_HAS_NARROW_DOTS
/// The same in BF16. Each step of 16 along K has a sum of its own, to which its scale is applied afterwards.
template <int kHeight, class AnyDecoder>
HWY_INLINE void add_half(Bf16Dot /*instruction*/, const Panel rows, const AnyDecoder& decoder, int /*first*/,
                         const Panel products) {
  const Floats d;
  Vector sums[kHeight][kSteps];
#pragma GCC unroll 16
  for (int i = 0; i < kHeight * kSteps; ++i) sums[i / kSteps][i % kSteps] = hn::Zero(d);
  decoder.for_each_unscaled_pair([&](int k, int step, Vector pairs) MATMUX_INLINED_LAMBDA {
#pragma GCC unroll 4
    for (int row = 0; row < kHeight; ++row)
      sums[row][step] = Bf16Dot::add(sums[row][step], hn::Set(d, rows.row(row)[k / 2]), pairs);
  });
#pragma GCC unroll 4
  for (int row = 0; row < kHeight; ++row) {
    Vector sum = hn::Load(d, products.row(row));
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step) sum = hn::MulAdd(sums[row][step], decoder.scale(step, 0), sum);
    hn::Store(sum, d, products.row(row));
  }
}
#endif

/// For a packed b, whose units it visits in the order in which they lie. It applies no block scales.
template <class Instruction, int kHeight>
void take_decoded(const Lines& /*a*/, const Panel rows, const Lines& b, const Panel products) {
  using Element = typename Instruction::Element;
  const int64_t width = b.count(), depth = b.depth();
  std::fill_n(products.data, kHeight * products.pitch, 0.0F);
  for (int row = 0; row < kHeight; ++row)
    std::fill(rows.row<Element>(row) + depth, rows.row<Element>(row) + round_up(depth, kHalfDepth),
              Element{});
  with_decoder(b, [&]<Format kFormat>(Decoder<kFormat> decoder) HWY_ATTR {
    if constexpr (std::is_same_v<Element, float> || kFormat != Format::lossless) {
      decoder.for_each_half(width, depth, [&](int64_t col, int64_t k, int first) MATMUX_INLINED_LAMBDA {
        add_half<kHeight>(Instruction{}, rows.from(0, k / kPerWord<Element>), decoder, first,
                          products.from(0, col));
      });
    }
  });
}

using ByHeight = std::array<Kernel, kDotRows>;

template <class Instruction>
constexpr ByHeight kDecoded{take_decoded<Instruction, 1>, take_decoded<Instruction, 2>,
                            take_decoded<Instruction, 3>, take_decoded<Instruction, 4>};

template <class Instruction, class In>
constexpr ByHeight kDots{take_dots<Instruction, 1, In>, take_dots<Instruction, 2, In>,
                         take_dots<Instruction, 3, In>, take_dots<Instruction, 4, In>};

/// The kernels for b's type and layout, if there are any.
struct Method {
  ByHeight in_fp32{};
  bool applies_scales = false;
  ByHeight in_bf16{};  ///< These take fewer instructions, but not every a.

  Method([[maybe_unused]] const ConstView& a, const ConstView& b) {
    // Emulated vectors take long to compile, and gain little from decoding in registers.
    if constexpr (HWY_TARGET != HWY_EMU128) {
      if (b.is_packed()) in_fp32 = kDecoded<Fma>;
    }
    with_input_type(b.type, [&]<class In>(In) {
      if constexpr (kHasVectorLoad<In>) {
        if (b.is_packed()) return;
        if (b.row_stride == 1) in_fp32.fill(take_multiples<In>);
        if (b.col_stride == 1) in_fp32 = kDots<Fma, In>;
        applies_scales = b.col_stride == 1;
      }
    });
#if MATMUX_HAS_NARROW_DOTS
    if (!Bf16Dot::is_fast() || !Bf16Dot::holds({a.type})) return;
    if (b.is_packed() && b.packed.packing.format != Format::lossless) in_bf16 = kDecoded<Bf16Dot>;
    if (b.type == DType::bf16 && b.col_stride == 1) in_bf16 = kDots<Bf16Fma, Bf16>;
    if (b.type == DType::e4m3 && b.col_stride == 1) in_bf16 = kDots<Bf16Dot, E4m3>;
#endif
  }

  /// Copies `a` into the panel, and returns the kernel that reads that.
  [[nodiscard]] Kernel prepare(const ConstView& a, const Panel rows) const {
#if MATMUX_HAS_NARROW_DOTS
    if (in_bf16[0] != nullptr) {
      fill_lines<Bf16>(a, rows);
      const int64_t words = ceil_div(a.cols, 2);
      if (!Bf16Dot::could_underflow(rows, a.rows, words) && !Bf16Dot::could_overflow(rows, a.rows, words))
        return in_bf16[a.rows - 1];
    }
#endif
    fill_panel<float>(a, rows);
    return in_fp32[a.rows - 1];
  }
};

/// With `scaled`, `a` and `b` lie within one block along K, whose scales are applied here.
void add_to_tile(const View& tile, const Panel products, const Lines& a, const Lines& b, bool scaled) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    const float* terms = products.row(row);
    if (tile.type == DType::i32) {
      int* sums = static_cast<int*>(tile.address(row, 0));
      for (int64_t col = 0; col < tile.cols; ++col) sums[col] += static_cast<int>(terms[col]);
      continue;
    }
    auto* sums = static_cast<float*>(tile.address(row, 0));
    for (int64_t col = 0, end = 0; col < tile.cols; col = end) {
      end = col + b.sharing_scale(col);
      const float scale = scaled ? a.scale_at(row, 0) * b.scale_at(col, 0) : 1;
      for (int64_t i = col; i < end; ++i) sums[i] += terms[i] * scale;
    }
  }
}

}  // namespace

bool add_few_rows(const View& tile, const Lines& a, const Lines& b) {
  const Method method(a.values, b.values);
  if (method.in_fp32[0] == nullptr ||
      tile.rows > (b.values.is_packed() ? kMostDecodedRows : kMostStreamedRows))
    return false;

  const bool scales_afterwards = (a.has_scales() || b.has_scales()) && !method.applies_scales;
  const int64_t longest = tile.type == DType::i32 ? kExactDepth
                          : scales_afterwards
                              ? kScaleBlock
                              : kElementsAtOnce / std::bit_ceil(std::min<u32>(tile.rows, kDotRows));
  const int64_t step = std::min(longest, a.depth());
  thread_local ThreadScratch<float> scratch;
  const Panel rows{scratch.at_least(kDotRows * (pitch_for(step) + pitch_for(tile.cols))), pitch_for(step)};
  const Panel products{rows.row(kDotRows), pitch_for(tile.cols)};
  for (int64_t k = 0; k < a.depth(); k += step) {
    const int64_t run = std::min(step, a.depth() - k);
    for (int64_t col = 0, width = 0; col < tile.cols; col += width) {
      width = method.applies_scales ? b.sharing_scale(col) : tile.cols;
      for (int64_t row = 0; row < tile.rows; row += kDotRows) {
        const int64_t height = std::min<int64_t>(kDotRows, tile.rows - row);
        const Lines of_a = a.part(row, k, height, run), of_b = b.part(col, k, width, run);
        method.prepare(of_a.values, rows)(of_a, rows, of_b, products);
        add_to_tile(tile.block(row, col, height, width), products, of_a, of_b, scales_afterwards);
      }
    }
  }
  return true;
}

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace matmux::cpu {

HWY_EXPORT(add_few_rows);

bool add_few_rows(const View& tile, const Lines& a, const Lines& b) {
  return HWY_DYNAMIC_DISPATCH(add_few_rows)(tile, a, b);
}

}  // namespace matmux::cpu
#endif
