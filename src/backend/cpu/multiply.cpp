#include <algorithm>
#include <vector>

#include "backend/cpu/kernels.hpp"
#include "backend/cpu/tile.hpp"
#include "support/parallel.hpp"

namespace matmux::cpu {
namespace {

using std::int64_t;

constexpr double kProductsWorthThreads = 1 << 18;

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
        scales_(call.block_scales()) {}

  void run() {
    planes_.resize(config_.planes * problem_.m * problem_.n);
    for_each_tile(problem_.n, config_.planes,
                  [&](int64_t plane, int64_t m, int64_t n, int64_t rows, int64_t cols) {
                    sum(plane_view(plane).block(m, n, rows, cols), m, n, plane * depth_,
                        std::min(problem_.k, (plane + 1) * depth_));
                  });
    for_each_tile(problem_.c_cols(), 1, [&](int64_t, int64_t m, int64_t n, int64_t rows, int64_t cols) {
      const std::vector<Sum> gates = whole_sums(m, n, rows, cols);
      finish(m, n, cols, gates,
             problem_.is_gated() ? whole_sums(m, problem_.c_cols() + n, rows, cols) : std::vector<Sum>{});
    });
  }

 private:
  template <class Task>
  void for_each_tile(int64_t width, int64_t planes, const Task& task) const {
    const Tiling& t = config_.tiling;
    const int64_t tiles_m = ceil_div(problem_.m, t.m);
    const int64_t tiles = tiles_m * ceil_div(width, t.n);
    const auto run_tile = [&](int64_t index) {
      const int64_t m = index % tiles_m * t.m;
      const int64_t n = index % tiles / tiles_m * t.n;
      task(index / tiles, m, n, std::min<int64_t>(t.m, problem_.m - m), std::min<int64_t>(t.n, width - n));
    };
    parallel_for(tiles * planes, run_tile,
                 double(problem_.m) * double(width) * double(problem_.k + 16) > kProductsWorthThreads);
  }

  View plane_view(int64_t plane) {
    return view(&planes_[plane * problem_.m * problem_.n], problem_.m, problem_.n);
  }

  void sum(const View& tile, int64_t m, int64_t n, int64_t begin, int64_t end) const {
    if (begin == end) return;  // the operands may be null, and the sums are zero already
    const Lines a{call_.a.block(m, begin, tile.rows, end - begin), scales_.a, 1, m, begin};
    const Lines b{call_.b.transposed().block(n, begin, tile.cols, end - begin), scales_.b, kScaleBlock, n,
                  begin};
    sum_tile(tile, a, b, config_.tiling.k);
  }

  std::vector<Sum> whole_sums(int64_t m, int64_t n, int64_t rows, int64_t cols) {
    std::vector<Sum> sums(rows * cols);
    if (config_.planes == 0) sum(view(sums.data(), rows, cols), m, n, 0, problem_.k);
    for (int plane = 0; plane < config_.planes; ++plane) {
      for (int64_t i = 0; i < rows * cols; ++i)
        sums[i] += *static_cast<Sum*>(plane_view(plane).address(m + i / cols, n + i % cols));
    }
    return sums;
  }

  void finish(int64_t m, int64_t n, int64_t cols, const std::vector<Sum>& gates,
              const std::vector<Sum>& ups) const {
    using Column = Epilogue<AnySteps>::Column;
    const EpilogueParams params =
        params_;  // a copy that no store can alias lets the steps' tests leave the loops
    const Epilogue<AnySteps> epilogue(params);
    std::vector<Column> columns(ups.empty() ? cols : 2 * cols);
    for (int64_t i = 0; i < std::ssize(columns); ++i)
      columns[i] = epilogue.column(n + i % cols + i / cols * params.n);

    std::vector<float> y(cols);
    for (int64_t first = 0; first < std::ssize(gates); first += cols, ++m) {
      if (params.steps.out == DType::i32) {
        for (int64_t i = 0; i < cols; ++i) *params.c.at<Sum>(m, n + i) = gates[first + i];
        continue;
      }
      const float row_scale = epilogue.row_scale(m);
      for (int64_t i = 0; i < cols; ++i)
        y[i] = epilogue.linear(static_cast<float>(gates[first + i]), row_scale, columns[i]);
      for (int64_t i = 0; i < cols && params.steps.activation != Activation::none; ++i) {
        y[i] = epilogue.activate(y[i], ups.empty() ? 0
                                                   : epilogue.linear(static_cast<float>(ups[first + i]),
                                                                     row_scale, columns[cols + i]));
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
    with_element_type(params_.steps.out, [&, c = params_.c](auto zero) {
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
  std::vector<Sum> planes_;
};

}  // namespace

void multiply(const Problem& problem, const Config& config, const Schedule& schedule, const Call& call) {
  if (problem.mainloop().sums_integers()) return Product<int>(problem, config, schedule, call).run();
  Product<float>(problem, config, schedule, call).run();
}

}  // namespace matmux::cpu
