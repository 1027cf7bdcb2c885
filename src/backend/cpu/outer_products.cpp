// The kernel for any shape and layout. For each step along K it copies b into a panel that all rows of the
// tile share, with N along the vectors. It then copies a few rows of a at a time, and adds outer products to
// a block of sums that stays in registers.
#include <fmt/format.h>

#include <algorithm>

#include "backend/cpu/thread_scratch.hpp"
#include "backend/cpu/tile.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/outer_products.cpp"
#include <hwy/foreach_target.h>  // before highway.h

#include "backend/cpu/decode-inl.hpp"
#include "backend/cpu/multiply_add-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {
namespace {

// A block of sums and the operands of one step fill the registers.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kHas32Registers ? 4 : 2;
constexpr int64_t kBlockCols = kBlockVectors * kLanes;

/// After every so many words along K, some cache lines of the next operands are prefetched.
constexpr int kWordsPerPrefetch = 16;

/// With 16 registers a word's arithmetic is too short to hide L2's latency, so b's panel is prefetched this
/// far.
constexpr int kWordsAhead = 8;

/// One step along K, for a few rows of the tile.
struct Step {
  Panel a, b;
  int64_t words;
  const float* row_scales;  ///< Null without block scales.
  const float* column_scales;
  Prefetcher &next_a, &next_b;
  int lines_per_prefetch;
};

HWY_INLINE Vector as_float_values(Vector sums) { return sums; }
HWY_INLINE hn::Vec<Integers> as_integer_values(Vector sums) { return hn::ConvertTo(Integers(), sums); }
[[maybe_unused]] HWY_INLINE Vector as_float_values(hn::Vec<Integers> sums) {
  return hn::ConvertTo(Floats(), sums);
}
[[maybe_unused]] HWY_INLINE hn::Vec<Integers> as_integer_values(hn::Vec<Integers> sums) { return sums; }

/// The two block scales meet each other first, so a huge one and a tiny one cannot overflow on the way.
template <int kCount, class Sums>
HWY_INLINE void add_block(const View& rows, int64_t col, const Sums (&sums)[kCount], const Step& step) {
  const Floats d;
  const Panel to{static_cast<float*>(rows.data) + col, rows.row_stride};
  if (rows.type == DType::i32) {
#pragma GCC unroll 24
    for (int i = 0; i < kCount; ++i) {
      int* at = to.row<int>(i / kBlockVectors) + i % kBlockVectors * kLanes;
      hn::Store(hn::Add(hn::Load(Integers(), at), as_integer_values(sums[i])), Integers(), at);
    }
  } else if (step.row_scales == nullptr) {
#pragma GCC unroll 24
    for (int i = 0; i < kCount; ++i) {
      float* at = to.row(i / kBlockVectors) + i % kBlockVectors * kLanes;
      hn::Store(hn::Add(hn::Load(d, at), as_float_values(sums[i])), d, at);
    }
  } else {
#pragma GCC unroll 24
    for (int i = 0; i < kCount; ++i) {
      float* at = to.row(i / kBlockVectors) + i % kBlockVectors * kLanes;
      const Vector scales = hn::Mul(hn::Set(d, step.row_scales[i / kBlockVectors]),
                                    hn::Load(d, step.column_scales + col + i % kBlockVectors * kLanes));
      hn::Store(hn::MulAdd(as_float_values(sums[i]), scales, hn::Load(d, at)), d, at);
    }
  }
}

template <class Instruction, int kHeight>
void add_to_rows_of(const View rows, const Step step) {
  const Floats d;
  using Sums = decltype(Instruction::start(nullptr, 0));
  Sums starts[kHeight];
  for (int row = 0; row < kHeight; ++row) starts[row] = Instruction::start(step.a.row(row), step.words);
  for (int64_t col = 0; col < rows.cols; col += kBlockCols) {
    Sums sums[kHeight * kBlockVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kHeight * kBlockVectors; ++i) sums[i] = starts[i / kBlockVectors];
    for (int64_t first = 0; first < step.words; first += kWordsPerPrefetch) {
      step.next_b.advance(step.next_a.advance(step.lines_per_prefetch));
      for (int64_t word = first; word < std::min(first + kWordsPerPrefetch, step.words); ++word) {
        if constexpr (!kHas32Registers) __builtin_prefetch(step.b.row(word + kWordsAhead) + col);
        Vector y[kBlockVectors];
#pragma GCC unroll 4
        for (int i = 0; i < kBlockVectors; ++i) y[i] = hn::Load(d, step.b.row(word) + col + i * kLanes);
#pragma GCC unroll 24
        for (int i = 0; i < kHeight * kBlockVectors; ++i)
          sums[i] = Instruction::add(sums[i], hn::Set(d, step.a.row(i / kBlockVectors)[word]),
                                     y[i % kBlockVectors]);
      }
    }
    add_block(rows, col, sums, step);
  }
}

template <class Instruction>
void add_to_rows(const View& rows, const Step& step) {
  constexpr std::array by_height{add_to_rows_of<Instruction, 1>, add_to_rows_of<Instruction, 2>,
                                 add_to_rows_of<Instruction, 3>, add_to_rows_of<Instruction, 4>,
                                 add_to_rows_of<Instruction, 5>, add_to_rows_of<Instruction, 6>};
  by_height[rows.rows - 1](rows, step);
}

/// Rounds finite values to BF16, ties to even. The results are in the upper halves of the words.
[[maybe_unused]] HWY_INLINE Bits rounded_to_bf16(Vector values) {
  const Bits exact = hn::BitCast(Words(), values);
  return hn::Add(hn::Add(exact, bits(0x7fff)), hn::And(hn::ShiftRight<16>(exact), bits(1)));
}

/// Fills b's panel from a packed weight, in whole halves of units.
template <class Element>
void decode_columns(const Lines& b, const Panel to) {
  const bool must_round = b.values.packed.packing.format == Format::int4;
  with_decoder(b, [&](auto decoder) HWY_ATTR {
    decoder.for_each_half(
        b.count(), b.depth(), [&](int64_t col, int64_t first_k, int first) MATMUX_INLINED_LAMBDA {
          const Panel half = to.from(first_k / kPerWord<Element>, col + first);
          decoder.for_each_pair(first, [&](int k, int /*step*/,
                                           const WeightPair& weights) MATMUX_INLINED_LAMBDA {
            if constexpr (std::is_same_v<Element, float>) {
              store_as(half.row(k), weights.even);
              store_as(half.row(k + 1), weights.odd);
            } else {
              const Bits even =
                  must_round ? rounded_to_bf16(weights.even) : hn::BitCast(Words(), weights.even);
              const Bits odd = must_round ? rounded_to_bf16(weights.odd) : hn::BitCast(Words(), weights.odd);
              store_as(half.row(k / 2),
                       as_floats(hn::OrAnd(hn::ShiftRight<16>(even), odd, bits(0xffff0000))));
            }
          });
        });
  });
}

/// Whether the lines lie in memory as whole vectors of the panel's words.
template <class Element>
bool is_in_words(const ConstView& lines) {
  return lines.type == dtype_of<Element>() && lines.col_stride == 1 && lines.rows == kLanes &&
         lines.cols % (kLanes * kPerWord<Element>) == 0 && lines.row_stride % kPerWord<Element> == 0;
}

/// Fills b's panel with words of several elements, by transposing a few columns at a time. Those that are not
/// yet in words go through a buffer that stays in L1.
template <class Element>
void transpose_columns(const ConstView& b, const Panel to) {
  constexpr int64_t most_words = 256, per_word = kPerWord<Element>, depth = most_words * per_word;
  HWY_ALIGN float buffer[kLanes * pitch_for(most_words)];
  const Panel staged{buffer, pitch_for(most_words)};
  for (int64_t col = 0; col < b.rows; col += kLanes) {
    for (int64_t k = 0; k < b.cols; k += depth) {
      const ConstView lines = b.block(col, k, std::min(kLanes, b.rows - col), std::min(depth, b.cols - k));
      const bool is_ready = is_in_words<Element>(lines);
      if (!is_ready) {
        fill_lines<Element>(lines, staged);
        std::fill(staged.row(lines.rows), staged.row(kLanes), 0.0F);
      }
      const float* words = is_ready ? static_cast<const float*>(lines.data) : staged.data;
      const int64_t pitch = is_ready ? lines.row_stride / per_word : staged.pitch;
      for (int64_t word = 0; word * per_word < lines.cols; word += kLanes)
        transpose_square<float, float>(words + word, pitch, to.from(k / per_word + word, 0), col);
    }
  }
}

/// The panel has a row for each word along K. Its columns beyond b's are zero, up to a whole block.
template <class Element>
void fill_columns(const Lines& b, const Panel to) {
  if (b.values.is_packed()) {
    if constexpr (!std::is_same_v<Element, Int8>) decode_columns<Element>(b, to);
  } else if constexpr (std::is_same_v<Element, float>) {
    fill_panel<float>(b.values.transposed(), to);
  } else {
    transpose_columns<Element>(b.values, to);
  }
  const int64_t padding = round_up(b.count(), kBlockCols) - b.count();
  for (int64_t word = 0; padding > 0 && word * kPerWord<Element> < b.depth(); ++word)
    std::fill_n(to.row(word) + b.count(), padding, 0.0F);
}

/// What an instruction needs beyond the panels' plain contents.
template <class Instruction>
struct Multiplier {
  Multiplier(Panel /*b*/, int64_t /*words*/, int64_t /*cols*/) {}
  void add(const View& rows, const Step& step) const { add_to_rows<Instruction>(rows, step); }
};

#if MATMUX_HAS_NARROW_DOTS
template <>
struct Multiplier<Bf16Dot> {
  Multiplier(Panel b, int64_t words, int64_t cols)
      : b_could_underflow(Bf16Dot::could_underflow(b, words, cols)) {}
  void add(const View& rows, const Step& step) const {
    if (b_could_underflow || Bf16Dot::could_underflow(step.a, rows.rows, step.words))
      return add_to_rows<Bf16Fma>(rows, step);
    add_to_rows<Bf16Dot>(rows, step);
  }

  bool b_could_underflow;
};

template <>
struct Multiplier<Int8Dot> {
  Multiplier(Panel b, int64_t words, int64_t cols) {
    for (int64_t word = 0; word < words; ++word) {
      for (float* at = b.row(word); at < b.row(word) + cols; at += kLanes)
        store_as(at, hn::Xor(hn::Load(Floats(), at), Int8Dot::offset()));
    }
  }
  void add(const View& rows, const Step& step) const { add_to_rows<Int8Dot>(rows, step); }
};
#endif

float* scratch_of(int64_t words) {
  thread_local ThreadScratch<float> scratch;
  return scratch.at_least(words);
}

/// A step takes at most `most_words` along K.
template <class Instruction>
void add_product(const View& tile, const Lines& a, const Lines& b, int64_t most_words) {
  using Element = typename Instruction::Element;
  const bool is_scaled = a.has_scales() || b.has_scales();
  // Equal steps leave no short last one, which would pay for a pass over the tile and do little.
  const int64_t steps = ceil_div(a.depth(), most_words * kPerWord<Element>);
  const int64_t depth = is_scaled ? kScaleBlock : round_up(ceil_div(a.depth(), steps), kUnitDepth);
  const int64_t a_pitch = pitch_for(depth / kPerWord<Element>), b_pitch = pitch_for(tile.cols);
  const Panel a_panel{
      scratch_of(kBlockRows * a_pitch + (depth / kPerWord<Element> + 1 + kWordsAhead) * b_pitch), a_pitch};
  float* const column_scales = a_panel.row(kBlockRows);
  const Panel b_panel{column_scales + b_pitch, b_pitch};
  std::fill_n(column_scales, is_scaled ? b_pitch : 0, 0.0F);
  // The passes over this step's panel share the prefetching of the next one between them.
  const int lines_per_prefetch =
      kWordsPerPrefetch * std::max<int>(1, ceil_div(kBlockVectors, ceil_div(tile.rows, kBlockRows)));

  for (int64_t k = 0; k < a.depth(); k += depth) {
    const int64_t run = std::min(depth, a.depth() - k), words = ceil_div(run, kPerWord<Element>);
    fill_columns<Element>(b.part(0, k, tile.cols, run), b_panel);
    const int64_t next_run = std::min(depth, a.depth() - k - run);
    Prefetcher next_b(b.values.block(0, next_run > 0 ? k + run : 0, tile.cols, next_run));
    const Multiplier<Instruction> multiplier(b_panel, words, tile.cols);
    for (int64_t col = 0; is_scaled && col < tile.cols; col += b.sharing_scale(col))
      std::fill_n(column_scales + col, b.sharing_scale(col), b.scale_at(col, k));
    for (int64_t row = 0; row < tile.rows; row += kBlockRows) {
      const int64_t height = std::min<int64_t>(kBlockRows, tile.rows - row);
      fill_lines<Element>(a.values.block(row, k, height, run), a_panel);
      const int64_t next_height = std::min<int64_t>(kBlockRows, tile.rows - row - height);
      Prefetcher next_a(next_height > 0 ? a.values.block(row + height, k, next_height, run) : ConstView{});
      float row_scales[kBlockRows];
      for (int64_t i = 0; is_scaled && i < height; ++i) row_scales[i] = a.scale_at(row + i, k);
      multiplier.add(tile.block(row, 0, height, tile.cols),
                     {a_panel, b_panel, words, is_scaled ? row_scales : nullptr, column_scales, next_a,
                      next_b, lines_per_prefetch});
    }
  }
}

}  // namespace

void add_outer_products(const View& tile, const Lines& a, const Lines& b,
                        [[maybe_unused]] const Mainloop& loop, int depth) {
#if MATMUX_HAS_NARROW_DOTS
  if (loop.a.type == DType::i8) {
    if (Int8Dot::is_fast()) return add_product<Int8Dot>(tile, a, b, depth);
  } else if (Bf16Dot::holds(loop.a) && Bf16Dot::holds(loop.b) && Bf16Dot::is_fast()) {
    return add_product<Bf16Dot>(tile, a, b, depth);
  }
#endif
  add_product<Fma>(tile, a, b, tile.type == DType::i32 ? std::min(depth, kExactDepth) : depth);
}

std::string instruction_set() {
  std::string name =
      fmt::format("Highway {}.{}.{} {}", HWY_MAJOR, HWY_MINOR, HWY_PATCH, hwy::TargetName(HWY_TARGET));
#if MATMUX_HAS_NARROW_DOTS
  if (Bf16Dot::is_fast()) name += " BF16";
  if (Int8Dot::is_fast()) name += " VNNI";
#endif
  return name;
}

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace matmux::cpu {

HWY_EXPORT(add_outer_products);
HWY_EXPORT(instruction_set);

void add_outer_products(const View& tile, const Lines& a, const Lines& b, const Mainloop& loop, int depth) {
  HWY_DYNAMIC_DISPATCH(add_outer_products)(tile, a, b, loop, depth);
}

std::string instruction_set() { return HWY_DYNAMIC_DISPATCH(instruction_set)(); }

}  // namespace matmux::cpu
#endif
