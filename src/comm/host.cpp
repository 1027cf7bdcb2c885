// CPU ranks: the engine sums FP32 copies of the terms.
#include <algorithm>

#include "comm/route.hpp"
#include "support/parallel.hpp"

namespace matmux::comm {
namespace {

class HostRoute final : public Route {
 public:
  explicit HostRoute(const Engine& engine) : engine_(engine) {}

  View place_for(const Reduction& reduction) override {
    const std::int64_t rows = reduction.piece.rows;
    const std::int64_t cols = std::int64_t{reduction.piece.cols} * reduction.halves();
    sums_.resize(rows * cols);
    return view(sums_.data(), rows, cols);
  }

  void reduce(const Reduction& reduction) override {
    const auto [row, col, rows, cols] = reduction.piece;
    const EpilogueParams& p = reduction.epilogue;
    const View sums = place_for(reduction);
    for (std::int64_t half = 0; reduction.x.data != nullptr && half < reduction.halves(); ++half)
      convert(sums.block(0, half * cols, rows, cols), reduction.x.block(row, col + half * p.n, rows, cols));

    const View c{p.c.data, p.ops.out, p.m, p.n, p.c.row_stride, p.c.col_stride};
    try {
      sum(reduction.signature);
    } catch (const std::exception& error) {
      failure_ = error.what();
      const float nan = std::numeric_limits<float>::quiet_NaN();
      convert(c, {&nan, DType::f32, c.rows, c.cols, 0, 0});
      fail(ErrorKind::device, "{}: {}", reduction.operation, failure_);
    }
    finish(reduction, sums);
    convert(c.block(row, col, rows, cols), sums.block(0, 0, rows, cols));
  }

  [[nodiscard]] std::string failure() const override { return failure_; }

 private:
  /// The signatures are compared in a call of their own, since an engine's behaviour is undefined if the
  /// ranks pass different sizes.
  void sum(u32 signature) {
    std::array<float, kHeaderFloats> header{};
    for (int i = 0; i < kHeaderFloats; ++i) header[i] = header_value(signature, i);
    engine_.all_reduce(header);
    for (int i = 0; i < kHeaderFloats; ++i) {
      if (header[i] != float(engine_.size) * header_value(signature, i))
        throw Error(ErrorKind::device, describe(Fault{Cause::mismatch}, {}));
    }
    if (!sums_.empty()) engine_.all_reduce(sums_);
  }

  static void finish(const Reduction& reduction, const View& sums) {
    const Epilogue<OpsAfterSum> epilogue(reduction.epilogue);
    const Piece& piece = reduction.piece;
    const auto finish_row = [&](std::int64_t row) {
      auto* values = static_cast<float*>(sums.address(row, 0));
      for (std::int64_t i = 0; i < piece.cols; ++i) {
        const std::int64_t col = piece.col + i;
        const float gate = epilogue.linear(values[i], 1, epilogue.column(col));
        const float up = epilogue.is_gated() ? epilogue.linear(values[piece.cols + i], 1,
                                                               epilogue.column(reduction.epilogue.n + col))
                                             : gate;
        values[i] = epilogue.finish(epilogue.activate(gate, up), epilogue.residual(piece.row + row, col));
      }
    };
    parallel_for(piece.rows, finish_row, sums.rows * sums.cols > 1 << 16);
  }

  Engine engine_;
  std::vector<float> sums_;
  std::string failure_;
};

}  // namespace

std::unique_ptr<Route> open_host(const Engine& engine) { return std::make_unique<HostRoute>(engine); }

}  // namespace matmux::comm
