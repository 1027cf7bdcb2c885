// A product on the CPU: it cuts c into tiles for the threads, and runs the epilogue on each tile's sums.
// Highway compiles this file for each instruction set, so that the compiler vectorizes the epilogue's loops
// for it.
#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "backend/cpu/kernels.hpp"
#include "backend/cpu/tile.hpp"
#include "plan/cpu_blocked.hpp"
#include "support/parallel.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/multiply.cpp"
#include <hwy/foreach_target.h>  // before highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

constexpr double kProductsWorthThreads = 1 << 18;

/// A tile's sums, from zero. The kernels also sum `lead` columns before the tile's first, which are dropped.
template <class Sum>
class Sums {
 public:
  Sums(int64_t rows, int64_t cols, int64_t lead = 0) : rows_(rows), cols_(lead + cols), lead_(lead) {
    if (rows == 0) return;
    values_ = hwy::AllocateAligned<Sum>(rows * pitch_for(cols_));
    if (!values_) throw std::bad_alloc();
    std::fill_n(values_.get(), rows * pitch_for(cols_), 0);
  }

  [[nodiscard]] View view() { return {values_.get(), dtype_of<Sum>(), rows_, cols_, pitch_for(cols_)}; }
  [[nodiscard]] Sum* row(int64_t index) { return values_.get() + index * pitch_for(cols_) + lead_; }

 private:
  int64_t rows_, cols_, lead_;
  hwy::AlignedFreeUniquePtr<Sum[]> values_;
};

struct Tile {
  int64_t m, n, rows, cols;
};

/// One call. A tile's sums come from the operands or, under split-K, from the planes that an earlier pass
/// filled.
template <class Sum>
class Product {
 public:
  Product(const Problem& problem, const Config& config, const Schedule& schedule, const Call& call)
      : problem_(problem),
        config_(config),
        depth_(schedule.split_depth),
        call_(call),
        params_(call.epilogue(problem)),
        scales_(call.block_scales(problem)),
        a_{call.a, scales_.a, 1},
        b_{call.b.transposed(), scales_.b, kScaleBlock, call.packed_matrix()} {}

  void run() {
    const int64_t elements = config_.planes * problem_.m * problem_.n;
    planes_ = call_.callers_scratch(elements * int64_t{sizeof(Sum)});
    if (!planes_ && elements > 0) planes_ = std::shared_ptr<Sum[]>(new Sum[elements]);
    for_each_tile(problem_.n, config_.planes, [&](int64_t plane, const Tile& tile) {
      Sums<Sum> sums = sum(tile, plane * depth_, std::min(problem_.k, (plane + 1) * depth_));
      for (int64_t row = 0; row < tile.rows; ++row)
        std::copy_n(sums.row(row), tile.cols, in_plane(plane, tile.m + row, tile.n));
    });
    for_each_tile(problem_.c_cols(), 1, [&](int64_t, const Tile& tile) {
      if (problem_.ops.interleaved) return finish_interleaved(tile);
      const Tile ups{tile.m, problem_.c_cols() + tile.n, problem_.is_gated() ? tile.rows : 0, tile.cols};
      finish(tile, whole_sums(tile), whole_sums(ups));
    });
  }

 private:
  template <class Task>
  void for_each_tile(int64_t width, int64_t planes, const Task& task) const {
    const Tiling& t = config_.tiling;
    const int64_t tiles_m = ceil_div(problem_.m, t.m);
    const int64_t height = ceil_div(problem_.m, tiles_m);  // equal shares keep the threads equally busy
    const int64_t tiles = tiles_m * ceil_div(width, t.n);
    const auto run_tile = [&](int64_t index) {
      const int64_t m = index % tiles_m * height;
      const int64_t n = index % tiles / tiles_m * t.n;
      task(index / tiles, Tile{m, n, std::min(height, problem_.m - m), std::min<int64_t>(t.n, width - n)});
    };
    parallel_for(tiles * planes, run_tile,
                 double(problem_.m + 2) * double(width) * double(problem_.k + 16) > kProductsWorthThreads);
  }

  [[nodiscard]] Sum* in_plane(int64_t plane, int64_t m, int64_t n) const {
    return static_cast<Sum*>(planes_.get()) + (plane * problem_.m + m) * problem_.n + n;
  }

  [[nodiscard]] Sums<Sum> sum(const Tile& tile, int64_t begin, int64_t end) const {
    // A packed weight is read in whole units, but the up half of a gated one may start inside a unit.
    const int64_t lead = call_.b.is_packed() ? tile.n % kUnitRows : 0;
    Sums<Sum> sums(tile.rows, tile.cols, lead);
    if (begin >= end || tile.rows == 0) return sums;  // The operands may be null.
    const Lines a = a_.part(tile.m, begin, tile.rows, end - begin);
    const Lines b = b_.part(tile.n - lead, begin, lead + tile.cols, end - begin);
    const bool is_invariant = problem_.batch_invariant;
    if (is_invariant || !add_few_rows(sums.view(), a, b))
      add_outer_products(sums.view(), a, b, problem_.mainloop(),
                         is_invariant ? kInvariantDepth : config_.tiling.k);
    return sums;
  }

  [[nodiscard]] Sums<Sum> whole_sums(const Tile& tile) const {
    Sums<Sum> sums = sum(tile, 0, config_.planes == 0 ? problem_.k : 0);
    for (int plane = 0; plane < config_.planes; ++plane) {
      for (int64_t row = 0; row < tile.rows; ++row) {
        Sum* so_far = sums.row(row);
        std::transform(so_far, so_far + tile.cols, in_plane(plane, tile.m + row, tile.n), so_far,
                       std::plus{});
      }
    }
    return sums;
  }

  void finish_interleaved(const Tile& tile) const {
    Sums<Sum> both = whole_sums({tile.m, 2 * tile.n, tile.rows, 2 * tile.cols});
    Sums<Sum> gates(tile.rows, tile.cols), ups(tile.rows, tile.cols);
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t col = 0; col < 2 * tile.cols; ++col)
        (col % 2 == 0 ? gates : ups).row(row)[col / 2] = both.row(row)[col];
    }
    finish(tile, std::move(gates), std::move(ups));
  }

  void finish(const Tile& tile, Sums<Sum> gates, Sums<Sum> ups) const {
    const auto [first_m, n, rows, cols] = tile;
    const bool is_gated = problem_.is_gated();
    using Column = Epilogue<DynamicOps>::Column;
    const EpilogueParams params =
        params_;  // a copy that no store can alias lets the steps' tests leave the loops
    const Epilogue<DynamicOps> epilogue(params);
    std::vector<Column> columns(is_gated ? 2 * cols : cols);
    for (int64_t i = 0; i < cols; ++i) columns[i] = epilogue.column(epilogue.column_of_b(n + i, 0));
    for (int64_t i = 0; i < cols && is_gated; ++i)
      columns[cols + i] = epilogue.column(epilogue.column_of_b(n + i, 1));

    std::vector<float> y(cols);
    for (int64_t m = first_m; m < first_m + rows; ++m) {
      const Sum* gate = gates.row(m - first_m);
      const Sum* up = is_gated ? ups.row(m - first_m) : nullptr;
      if (params.ops.out == DType::i32) {
        for (int64_t i = 0; i < cols; ++i) *params.c.at<Sum>(m, n + i) = gate[i];
        continue;
      }
      const float row_scale = epilogue.row_scale(m);
      for (int64_t i = 0; i < cols; ++i)
        y[i] = epilogue.linear(static_cast<float>(gate[i]), row_scale, columns[i]);
      for (int64_t i = 0; i < cols && params.ops.activation != Activation::none; ++i) {
        y[i] = epilogue.activate(
            y[i], is_gated ? epilogue.linear(static_cast<float>(up[i]), row_scale, columns[cols + i]) : 0);
      }
      for (int64_t i = 0; i < cols; ++i) y[i] = epilogue.finish(y[i], epilogue.residual(m, n + i));
      store_row(m, n, y);
    }
  }

  void store_row(int64_t m, int64_t n, std::vector<float>& y) const {
    if (const detail::ErasedHooks* hooks = call_.lambdas) {
      hooks->run_on_host(hooks->lambdas, {m, n}, y.data(), static_cast<int>(y.size()));
      if (hooks->has_sink) return;
    }
    with_element_type(params_.ops.out, [&, c = params_.c](auto zero) {
      using Out = decltype(zero);
      for (int64_t i = 0; i < std::ssize(y); ++i) *c.at<Out>(m, n + i) = from_float<Out>(y[i]);
    });
  }

  const Problem& problem_;
  const Config& config_;
  int64_t depth_;
  const Call& call_;
  EpilogueParams params_;
  BlockScales scales_;
  Lines a_, b_;
  Buffer planes_;
};

}  // namespace

void multiply(const Problem& problem, const Config& config, const Schedule& schedule, const Call& call) {
  if (problem.mainloop().sums_integers()) return Product<int>(problem, config, schedule, call).run();
  Product<float>(problem, config, schedule, call).run();
}

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace matmux::cpu {

HWY_EXPORT(multiply);

void multiply(const Problem& problem, const Config& config, const Schedule& schedule, const Call& call) {
  HWY_DYNAMIC_DISPATCH(multiply)(problem, config, schedule, call);
}

}  // namespace matmux::cpu
#endif
