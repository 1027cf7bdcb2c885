// The CPU kernel. Highway compiles this file once for each instruction set, and picks one at run time.
//
// A tile widens short runs of both operands to FP32, so no converted copy of a whole operand ever exists,
// and takes their dot products. Its vectors run along K, which is how weights are stored.
#include "backend/cpu/tile.hpp"

#include <fmt/format.h>
#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <new>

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

/// Lines of FP32, each padded with zeros to whole vectors.
struct Panel {
  float* data;
  int64_t pitch;

  [[nodiscard]] float* line(int64_t index) const { return data + index * pitch; }
};

template <class In>
void widen_as(const ConstView& lines, const Panel& to) {
  constexpr bool has_vector_load =
      kHasHalfConversion || std::is_same_v<In, float> || std::is_same_v<In, Bf16>;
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

void widen(const ConstView& lines, const Panel& to) {
  using Widen = void (*)(const ConstView&, const Panel&);
  with_element_type(lines.type, [](auto zero) -> Widen { return &widen_as<decltype(zero)>; })(lines, to);
}

/// Adds the dot products of kHeight lines of a with kCols lines of b to `sums`.
template <int kHeight>
void add_dots(const Panel a, const Panel b, int64_t depth, const Panel sums) {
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
    sums.line(i / kCols)[i % kCols] += hn::GetLane(hn::SumOfLanes(d, dots[i]));
}

float* thread_scratch(int64_t floats) {
  thread_local hwy::AlignedFreeUniquePtr<float[]> scratch;
  thread_local int64_t capacity = 0;
  if (floats > capacity) {
    capacity = 0;
    scratch = hwy::AllocateAligned<float>(static_cast<std::size_t>(floats));
    if (!scratch) throw std::bad_alloc();
    capacity = floats;
  }
  return scratch.get();
}

template <class Out>
void store_as(const View& c, const Panel& sums, const Epilogue epilogue) {
  for (int64_t row = 0; row < c.rows; ++row) {
    Out* to = static_cast<Out*>(c.address(row, 0));
    const float* from = sums.line(row);
    for (int64_t col = 0; col < c.cols; ++col) to[col * c.col_stride] = from_float<Out>(epilogue(from[col]));
  }
}

}  // namespace

void multiply_tile(const View& c, const ConstView& a, const ConstView& b_lines, int depth,
                   const Epilogue& epilogue) {
  constexpr decltype(&add_dots<1>) kByHeight[kRows] = {add_dots<1>, add_dots<2>, add_dots<3>, add_dots<4>};
  const int64_t width = round_up(c.cols, kCols);
  // An odd number of cache lines keeps the lines of a panel out of each other's cache sets.
  const int64_t pitch = round_up(std::min<int64_t>(depth, a.cols), 128) + std::max<int64_t>(lanes(), 16);
  const Panel a_panel{thread_scratch((kRows + width) * pitch + c.rows * width), pitch};
  const Panel b_panel{a_panel.line(kRows), pitch};
  const Panel sums{b_panel.line(width), width};
  std::fill(b_panel.line(c.cols), sums.line(c.rows), 0.0F);

  // With few rows each line of b is used once, straight after it is widened, so it need not leave L1.
  const bool reuses_b = c.rows > kRows;
  for (int64_t k = 0; k < a.cols; k += depth) {
    const int64_t run = std::min<int64_t>(depth, a.cols - k);
    if (reuses_b) widen(b_lines.block(0, k, c.cols, run), b_panel);
    for (int64_t row = 0; row < c.rows; row += kRows) {
      const int64_t height = std::min<int64_t>(kRows, c.rows - row);
      widen(a.block(row, k, height, run), a_panel);
      for (int64_t col = 0; col < c.cols; col += kCols) {
        const Panel b_group{b_panel.line(reuses_b ? col : 0), pitch};
        if (!reuses_b) widen(b_lines.block(col, k, std::min<int64_t>(kCols, c.cols - col), run), b_group);
        kByHeight[height - 1](a_panel, b_group, run, {sums.line(row) + col, width});
      }
    }
  }

  using Store = void (*)(const View&, const Panel&, Epilogue);
  with_element_type(c.type, [](auto zero) -> Store { return &store_as<decltype(zero)>; })(c, sums, epilogue);
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace matmux::cpu {

HWY_EXPORT(multiply_tile);
HWY_EXPORT(target_name);

void multiply_tile(const View& c, const ConstView& a, const ConstView& b_lines, int depth,
                   const Epilogue& epilogue) {
  HWY_DYNAMIC_DISPATCH(multiply_tile)(c, a, b_lines, depth, epilogue);
}

std::string instruction_set() {
  return fmt::format("Highway {}.{}.{} {}", HWY_MAJOR, HWY_MINOR, HWY_PATCH,
                     HWY_DYNAMIC_DISPATCH(target_name)());
}

}  // namespace matmux::cpu
#endif
