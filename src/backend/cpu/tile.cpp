// The CPU kernels. Highway compiles this file once for each instruction set, and picks one at run time.
//
// Operands are widened to FP32 in registers or in short panels, so no converted copy of a whole one ever
// exists.
#include "backend/cpu/tile.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/cpu/thread_scratch.hpp"
#include "plan/cpu_blocked.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/tile.cpp"
#include <hwy/foreach_target.h>  // before highway.h

#include "backend/cpu/widen-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {
namespace {

// A block of sums and the operands of one step fill the registers.
constexpr bool kHas32Registers = HWY_ARCH_X86 ? HWY_TARGET <= HWY_AVX3 : HWY_TARGET != HWY_SCALAR;
constexpr int kDotRows = 4;
constexpr int kDotCols = kHas32Registers ? 4 : 2;
constexpr int kOuterRows = 6;
constexpr int kOuterVectors = kHas32Registers ? 4 : 2;

HWY_INLINE void add_to(float* sums, Vector terms) {
  hn::StoreU(hn::Add(hn::LoadU(Floats(), sums), terms), Floats(), sums);
}

HWY_INLINE void add_to(int* sums, Vector terms) {
  const hn::RebindToSigned<Floats> d;
  hn::StoreU(hn::Add(hn::LoadU(d, sums), hn::ConvertTo(d, terms)), d, sums);
}

/// The dot products of kHeight rows of a with each column of b, which is read once, where it lies.
template <int kHeight, class In>
void take_dots(const Panel a, const ConstView b, const Panel dots) {
  const Floats d;
  const int64_t vectorised = b.rows / kLanes * kLanes;
  for (int64_t first = 0; first < b.cols; first += kDotCols) {
    const In* columns[kDotCols];
    for (int col = 0; col < kDotCols; ++col)
      columns[col] = static_cast<const In*>(b.data) + std::min(first + col, b.cols - 1) * b.col_stride;
    const int64_t ahead = first + 2 * int64_t{kDotCols} <= b.cols ? kDotCols * b.col_stride : 0;
    Vector sums[kHeight * kDotCols];
    for (Vector& sum : sums) sum = hn::Zero(d);
    for (int64_t k = 0; k < vectorised; k += kLanes) {
#pragma GCC unroll 4
      for (int col = 0; col < kDotCols; ++col) {
        __builtin_prefetch(columns[col] + ahead + k, 0, 2);
        const Vector y = load_widened(columns[col] + k);
#pragma GCC unroll 4
        for (int row = 0; row < kHeight; ++row)
          sums[row * kDotCols + col] = hn::MulAdd(hn::Load(d, a.row(row) + k), y, sums[row * kDotCols + col]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kHeight * kDotCols; ++i)
      dots.row(i / kDotCols)[first + i % kDotCols] = hn::GetLane(hn::SumOfLanes(d, sums[i]));
    for (int64_t k = vectorised; k < b.rows; ++k) {
      for (int i = 0; i < kHeight * kDotCols; ++i)
        dots.row(i / kDotCols)[first + i % kDotCols] +=
            a.row(i / kDotCols)[k] * to_float(columns[i % kDotCols][k]);
    }
  }
}

using TakeDots = void (*)(Panel, ConstView, Panel);

/// Null where this instruction set cannot load the type in vectors.
TakeDots dots_for(DType type, int64_t height) {
  return with_input_type(type, [&](auto zero) -> TakeDots {
    using In = decltype(zero);
    if constexpr (kHasVectorLoad<In>) {
      return std::array{take_dots<1, In>, take_dots<2, In>, take_dots<3, In>, take_dots<4, In>}[height - 1];
    }
    return nullptr;
  });
}

/// For few rows, and b stored (N,K). The vectors run along K, and a's panel takes b's scales too.
template <class Sum>
void add_dots(const View& tile, const Piece& a, const Piece& b, float* scratch) {
  const int64_t depth = a.values.cols;
  const Panel a_panel{scratch, pitch_for(depth)};
  const Panel dots{a_panel.row(kDotRows), pitch_for(kScaleBlock)};
  for (int64_t col = 0, width = 0; col < tile.cols; col += width) {
    width = std::min(tile.cols - col, kScaleBlock - (b.first_col + col) % kScaleBlock);
    for (int64_t row = 0; row < tile.rows; row += kDotRows) {
      const int64_t height = std::min<int64_t>(kDotRows, tile.rows - row);
      widen(a.block(row, 0, height, depth), a_panel);
      for (int64_t i = 0; i < height; ++i)
        apply_scales(b.block(0, col, depth, 1).transposed(), {a_panel.row(i), 0});
      dots_for(b.values.type, height)(a_panel, b.values.block(0, col, depth, width), dots);
      for (int64_t i = 0; i < height; ++i) {
        Sum* sums = static_cast<Sum*>(tile.address(row + i, col));
        for (int64_t j = 0; j < width; ++j) sums[j] += static_cast<Sum>(dots.row(i)[j]);
      }
    }
  }
}

/// Adds `depth` outer products to kHeight rows of the tile.
template <int kHeight, class Sum>
void add_to_rows(const View rows, const Panel a, const Panel b, int64_t depth) {
  const Floats d;
  for (int64_t col = 0; col < rows.cols; col += kOuterVectors * kLanes) {
    Vector sums[kHeight * kOuterVectors];
    for (Vector& sum : sums) sum = hn::Zero(d);
    for (int64_t k = 0; k < depth; ++k) {
      Vector y[kOuterVectors];
#pragma GCC unroll 4
      for (int i = 0; i < kOuterVectors; ++i) y[i] = hn::Load(d, b.row(k) + col + i * kLanes);
#pragma GCC unroll 24
      for (int i = 0; i < kHeight * kOuterVectors; ++i)
        sums[i] = hn::MulAdd(hn::Set(d, a.row(i / kOuterVectors)[k]), y[i % kOuterVectors], sums[i]);
    }
    Sum* corner = static_cast<Sum*>(rows.data) + col;
#pragma GCC unroll 24
    for (int i = 0; i < kHeight * kOuterVectors; ++i)
      add_to(corner + i / kOuterVectors * rows.row_stride + i % kOuterVectors * kLanes, sums[i]);
  }
}

/// For any shape and layout. The vectors run along N, through a panel of b that all rows share.
template <class Sum>
void add_outer_products(const View& tile, const Piece& a, const Piece& b, float* scratch) {
  constexpr std::array by_height{add_to_rows<1, Sum>, add_to_rows<2, Sum>, add_to_rows<3, Sum>,
                                 add_to_rows<4, Sum>, add_to_rows<5, Sum>, add_to_rows<6, Sum>};
  const int64_t depth = a.values.cols;
  const Panel a_panel{scratch, pitch_for(depth)};
  const Panel b_panel{a_panel.row(kOuterRows), pitch_for(tile.cols)};
  widen(b, b_panel);
  for (int64_t k = 0; k < depth; ++k)
    std::fill(b_panel.row(k) + tile.cols, b_panel.row(k) + round_up(tile.cols, kOuterVectors * kLanes), 0.0F);
  for (int64_t row = 0; row < tile.rows; row += kOuterRows) {
    const int64_t height = std::min<int64_t>(kOuterRows, tile.rows - row);
    widen(a.block(row, 0, height, depth), a_panel);
    by_height[height - 1](tile.block(row, 0, height, tile.cols), a_panel, b_panel, depth);
  }
}

template <class Sum>
void add_product_as(const View& tile, const Piece& a, const Piece& b, int64_t depth) {
  // With few rows a panel of b is hardly reused, so it is kept short enough to stay in L1.
  constexpr int64_t unshared_depth = 16;
  const bool has_few_rows = tile.rows <= kMostDottedRows;
  const bool takes_dots = has_few_rows && !b.values.is_packed() && b.values.row_stride == 1 &&
                          dots_for(b.values.type, 1) != nullptr;
  const int64_t step =
      std::min(has_few_rows && !takes_dots && !b.values.is_packed() ? unshared_depth : depth, a.values.cols);

  thread_local ThreadScratch<float> panels;
  float* scratch =
      panels.at_least(kOuterRows * pitch_for(step) +
                      (takes_dots ? kDotRows * pitch_for(kScaleBlock) : step * pitch_for(tile.cols)));
  for (int64_t k = 0; k < a.values.cols; k += step) {
    const int64_t run = std::min(step, a.values.cols - k);
    (takes_dots ? add_dots<Sum> : add_outer_products<Sum>)(tile, a.block(0, k, tile.rows, run),
                                                           b.block(k, 0, run, tile.cols), scratch);
  }
}

}  // namespace

void add_product(const View& tile, const Piece& a, const Piece& b, int depth) {
  // FP32 holds a sum of so many INT8 products exactly.
  constexpr int exact_depth = (1 << 24) / (128 * 128);
  if (tile.type == DType::i32) return add_product_as<int>(tile, a, b, std::min(depth, exact_depth));
  add_product_as<float>(tile, a, b, depth);
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace matmux::cpu {

HWY_EXPORT(add_product);
HWY_EXPORT(target_name);

void add_product(const View& tile, const Piece& a, const Piece& b, int depth) {
  HWY_DYNAMIC_DISPATCH(add_product)(tile, a, b, depth);
}

std::string instruction_set() {
  return fmt::format("Highway {}.{}.{} {}", HWY_MAJOR, HWY_MINOR, HWY_PATCH,
                     HWY_DYNAMIC_DISPATCH(target_name)());
}

}  // namespace matmux::cpu
#endif
