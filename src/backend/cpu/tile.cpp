// The CPU kernel. Highway compiles this file once for each instruction set, and picks one at run time.
//
// A tile widens short runs of both operands to FP32, so no converted copy of a whole operand ever exists,
// and takes their dot products. Its vectors run along K, which is how weights are stored.
#include "backend/cpu/tile.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <type_traits>

#include "backend/cpu/thread_scratch.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/tile.cpp"
#include <hwy/foreach_target.h>  // before highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using std::int64_t;
using Floats = hn::ScalableTag<float>;
using Halves = hn::Rebind<std::uint16_t, Floats>;

// Twelve sums, three vectors of b and one of a fill AVX2's sixteen registers.
constexpr int kRows = 4;
constexpr int kCols = 3;

int64_t lanes() { return static_cast<int64_t>(hn::Lanes(Floats())); }

HWY_INLINE auto load_widened(const float* from) { return hn::LoadU(Floats(), from); }

HWY_INLINE auto load_widened(const Bf16* from) {
  const auto words = hn::PromoteTo(hn::RebindToUnsigned<Floats>(), hn::LoadU(Halves(), &from->bits));
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(words));
}

/// Not every instruction set's FP16 conversion keeps infinities and NaNs, but those that are fast do.
constexpr bool kHasHalfConversion =
    HWY_TARGET <= HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR);

HWY_INLINE auto from_half_bits(hn::Vec<Halves> bits) {
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

HWY_INLINE auto load_high_bytes(const std::uint8_t* from) {
  return hn::ShiftLeft<8>(hn::PromoteTo(Halves(), hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), from)));
}

HWY_INLINE auto load_widened(const F16* from) { return from_half_bits(hn::LoadU(Halves(), &from->bits)); }
HWY_INLINE auto load_widened(const E5m2* from) { return from_half_bits(load_high_bytes(&from->bits)); }

/// With a zero above its exponent, an e4m3 is the FP16 of 1/256 its value. Only the NaN's all-ones carry
/// into that bit when one is added, and that makes it an FP16 NaN.
HWY_INLINE auto load_widened(const E4m3* from) {
  const Halves d;
  const auto extended = hn::BitCast(
      d, hn::ShiftRight<1>(hn::BitCast(hn::RebindToSigned<Halves>(), load_high_bytes(&from->bits))));
  const auto top_of_exponent = hn::Set(d, 0x4000);
  const auto number = hn::AndNot(top_of_exponent, extended);
  const auto carry = hn::And(hn::Add(number, hn::Set(d, 0x80)), top_of_exponent);
  return hn::Mul(from_half_bits(hn::Or(number, carry)), hn::Set(Floats(), 256));
}

HWY_INLINE auto load_widened(const Int8* from) {
  return hn::ConvertTo(Floats(), hn::PromoteTo(hn::RebindToSigned<Floats>(),
                                               hn::LoadU(hn::Rebind<std::int8_t, Floats>(), from)));
}

/// Lines of FP32, each padded with zeros to whole vectors.
struct Panel {
  float* data;
  int64_t pitch;

  [[nodiscard]] float* line(int64_t index) const { return data + index * pitch; }
};

template <class In>
void widen_as(const ConstView& lines, const Panel& to) {
  constexpr bool has_vector_load =
      kHasHalfConversion || std::is_same_v<In, float> || std::is_same_v<In, Bf16> || std::is_same_v<In, Int8>;
  const auto* from = static_cast<const In*>(lines.data);
  const int64_t vectorised = has_vector_load && lines.col_stride == 1 ? lines.cols / lanes() * lanes() : 0;
  for (int64_t line = 0; line < lines.rows; ++line) {
    float* widened = to.line(line);
    const In* narrow = from + line * lines.row_stride;
    for (int64_t k = 0; k < vectorised; k += lanes())
      hn::Store(load_widened(narrow + k), Floats(), widened + k);
    std::fill(widened + lines.cols, widened + round_up(lines.cols, lanes()), 0.0F);
  }
  // What is left goes in short runs across all lines, so that a transposed operand is read a cache line once.
  constexpr int64_t run = 8;
  for (int64_t first = vectorised; first < lines.cols; first += run) {
    const int64_t end = std::min(first + run, lines.cols);
    for (int64_t line = 0; line < lines.rows; ++line) {
      for (int64_t k = first; k < end; ++k)
        to.line(line)[k] = to_float(from[line * lines.row_stride + k * lines.col_stride]);
    }
  }
}

/// Lines [first, first + count) of an operand, over `run` of K from `k` on, with any block scales applied.
void widen(const Lines& operand, int64_t first, int64_t count, int64_t k, int64_t run, const Panel& to) {
  using Widen = void (*)(const ConstView&, const Panel&);
  const Widen as_its_type = with_element_type(operand.values.type, [](auto zero) -> Widen {
    // Validation keeps INT32 from being an input.
    return &widen_as<std::conditional_t<std::is_same_v<decltype(zero), int>, float, decltype(zero)>>;
  });
  as_its_type(operand.values.block(first, k, count, run), to);
  if (operand.scales.data == nullptr) return;
  for (int64_t line = 0; line < count; ++line) {
    const int64_t scale_row = (operand.first_line + first + line) / operand.lines_a_scale;
    for (int64_t start = 0; start < run; start += kScaleBlock) {
      const float scale =
          *operand.scales.at<const float>(scale_row, (operand.first_k + k + start) / kScaleBlock);
      float* values = to.line(line) + start;
      for (int64_t i = 0; i < std::min<int64_t>(kScaleBlock, run - start); ++i) values[i] *= scale;
    }
  }
}

/// Adds the dot products of kHeight lines of a with kCols lines of b to `sums`.
template <int kHeight, class Sum>
void add_dots(const Panel a, const Panel b, int64_t depth, Sum* sums, int64_t pitch) {
  const Floats d;
  hn::Vec<Floats> dots[kHeight * kCols];
  for (auto& dot : dots) dot = hn::Zero(d);
  for (int64_t k = 0; k < depth; k += lanes()) {
    hn::Vec<Floats> y[kCols];
    for (int col = 0; col < kCols; ++col) y[col] = hn::Load(d, b.line(col) + k);
#pragma GCC unroll 4
    for (int row = 0; row < kHeight; ++row) {
      const auto x = hn::Load(d, a.line(row) + k);
      for (int col = 0; col < kCols; ++col)
        dots[row * kCols + col] = hn::MulAdd(x, y[col], dots[row * kCols + col]);
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kHeight * kCols; ++i)
    sums[i / kCols * pitch + i % kCols] += static_cast<Sum>(hn::GetLane(hn::SumOfLanes(d, dots[i])));
}

template <class Sum>
void sum_tile_as(const View& tile, const Lines& a, const Lines& b, int64_t depth) {
  constexpr decltype(&add_dots<1, Sum>) kByHeight[kRows] = {add_dots<1, Sum>, add_dots<2, Sum>,
                                                            add_dots<3, Sum>, add_dots<4, Sum>};
  const int64_t length = a.values.cols;
  const int64_t width = round_up(tile.cols, kCols);
  // An odd number of cache lines keeps the lines of a panel out of each other's cache sets.
  const int64_t pitch = round_up(std::min(depth, length), 128) + std::max<int64_t>(lanes(), 16);
  thread_local ThreadScratch<float> panels;
  thread_local ThreadScratch<Sum> padded_sums;
  const Panel a_panel{panels.at_least((kRows + width) * pitch), pitch};
  const Panel b_panel{a_panel.line(kRows), pitch};
  Sum* sums = padded_sums.at_least(tile.rows * width);
  std::fill(sums, sums + tile.rows * width, Sum{});
  std::fill(b_panel.line(tile.cols), b_panel.line(width), 0.0F);

  // With few rows each line of b is used once, straight after it is widened, so it need not leave L1.
  const bool reuses_b = tile.rows > kRows;
  for (int64_t k = 0; k < length; k += depth) {
    const int64_t run = std::min(depth, length - k);
    if (reuses_b) widen(b, 0, tile.cols, k, run, b_panel);
    for (int64_t row = 0; row < tile.rows; row += kRows) {
      const int64_t height = std::min<int64_t>(kRows, tile.rows - row);
      widen(a, row, height, k, run, a_panel);
      for (int64_t col = 0; col < tile.cols; col += kCols) {
        const Panel b_group{b_panel.line(reuses_b ? col : 0), pitch};
        if (!reuses_b) widen(b, col, std::min<int64_t>(kCols, tile.cols - col), k, run, b_group);
        kByHeight[height - 1](a_panel, b_group, run, sums + row * width + col, width);
      }
    }
  }
  for (int64_t row = 0; row < tile.rows; ++row)
    std::copy_n(sums + row * width, tile.cols, static_cast<Sum*>(tile.address(row, 0)));
}

}  // namespace

void sum_tile(const View& tile, const Lines& a, const Lines& b, int depth) {
  // FP32 holds a sum of so many INT8 products exactly.
  constexpr int exact_depth = (1 << 24) / (128 * 128);
  if (tile.type == DType::i32) return sum_tile_as<int>(tile, a, b, std::min(depth, exact_depth));
  sum_tile_as<float>(tile, a, b, depth);
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace matmux::cpu {

HWY_EXPORT(sum_tile);
HWY_EXPORT(target_name);

void sum_tile(const View& tile, const Lines& a, const Lines& b, int depth) {
  HWY_DYNAMIC_DISPATCH(sum_tile)(tile, a, b, depth);
}

std::string instruction_set() {
  return fmt::format("Highway {}.{}.{} {}", HWY_MAJOR, HWY_MINOR, HWY_PATCH,
                     HWY_DYNAMIC_DISPATCH(target_name)());
}

}  // namespace matmux::cpu
#endif
