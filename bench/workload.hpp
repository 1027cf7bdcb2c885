#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/reference.hpp"
#include "matmux/matmux.hpp"

namespace matmux::bench {

constexpr float kScaleA = 0.5F;
constexpr float kScaleB = 0.125F;

struct Operands {
  View c;
  ConstView a, b;
  Options ops;  ///< the problem's scales and epilogue
};

/// Enqueues one product: ours, or a peer's.
using Product = std::function<void(const Operands&, Stream)>;

Product our_product(const Context& context, const Options& options);

/// Random normal values on the device, to cut operands from. Making them takes longer than timing a product,
/// so one pool serves a whole sweep.
class Pool {
 public:
  Pool(Context context, DType type) : context_(std::move(context)), type_(type) {}

  /// Growing invalidates what was cut earlier.
  void reserve(std::int64_t elements);

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] View cut(std::int64_t first, std::int64_t rows, std::int64_t cols) const;

 private:
  Context context_;
  DType type_;
  std::int64_t elements_ = 0;
  Buffer buffer_;
};

/// Whose weights a product reads. One that marks its reads evict-first would otherwise leave the other's
/// lines in L2, and then hit them.
enum class Side { ours, peer };

struct Contender {
  Replay replay;
  std::int64_t calls;
};

/// One packed problem, with its weights in so many copies that none stays in L2 from one use to the next. Its
/// scales, bias and residual are constants, though stored in full. With block scales, both operands have
/// them.
class Workload {
 public:
  Workload(Pool& pool, const Problem& problem);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Context& context() const { return pool_.context(); }
  [[nodiscard]] Operands operands(Side side, std::int64_t copy) const;

  /// Runs the product once. Some rows of c, the first and last among them, must be written in full, and right
  /// at a sample of columns.
  [[nodiscard]] std::optional<std::string> check(const Product& product) const;

  /// Back-to-back calls that rotate through the copies. It keeps a reference to the workload.
  [[nodiscard]] Contender record(const Product& product, Side side) const;

 private:
  [[nodiscard]] Options make_steps();
  [[nodiscard]] std::vector<double> fetch_row(const ConstView& on_device, std::int64_t row) const;

  const Pool& pool_;
  Problem problem_;
  std::int64_t weight_pitch_;
  std::int64_t copies_;
  Buffer c_;
  std::vector<Buffer> extras_;
  Options steps_;
  std::vector<std::int64_t> sample_rows_, sample_cols_;
  std::vector<Expected> expected_;
};

/// Replays the contenders in turn, for at least so many rounds and seconds, and returns each one's median
/// microseconds a call. Taking turns matters: large products are limited by power, and the first runs cooler.
std::vector<double> race(const std::vector<Contender>& contenders, int rounds, double seconds = 0);

}  // namespace matmux::bench
