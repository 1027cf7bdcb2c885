// Products on random operands, to be checked and timed. tune() and the benchmarks share this method.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "matmux/matmux.hpp"
#include "verify/oracle.hpp"

namespace matmux::timing {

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
class OperandPool {
 public:
  /// The pool and its workloads call `interrupt` between their steps. It may throw to stop them.
  OperandPool(Context context, DType type, std::function<void()> interrupt = {})
      : context_(std::move(context)), type_(type), interrupt_(std::move(interrupt)) {}

  /// Growing invalidates what was cut earlier.
  void reserve(std::int64_t elements);

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] View cut(std::int64_t first, std::int64_t rows, std::int64_t cols) const;

  void interrupt() const {
    if (interrupt_) interrupt_();
  }

 private:
  Context context_;
  DType type_;
  std::function<void()> interrupt_;
  std::int64_t elements_ = 0;
  Buffer buffer_;
};

/// Each side has its own copies of the weights. If they shared, a kernel that marks its reads evict-first
/// would leave in L2 the lines that the other had loaded, and gain by hitting them.
enum class Side { ours, peer };

struct RecordedCalls {
  Replay replay;
  std::int64_t calls;
};

/// One packed problem, with its weights in so many copies that none stays in L2 from one use to the next. Its
/// scales, bias and residual are constants, though stored in full. With block scales, both operands have
/// them.
class Workload {
 public:
  Workload(OperandPool& pool, const Problem& problem);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Context& context() const { return pool_.context(); }
  [[nodiscard]] Operands operands(Side side, std::int64_t copy) const;
  void interrupt() const { pool_.interrupt(); }

  /// The problem that these operands make. It differs from problem() where that has padded or odd strides.
  [[nodiscard]] Problem packed_problem() const;

  /// Runs the product once. Some rows of c, the first and last among them, must be written in full, and right
  /// at a sample of columns.
  [[nodiscard]] std::optional<std::string> check(const Product& product) const;

  /// Back-to-back calls that rotate through the copies. It keeps a reference to the workload.
  [[nodiscard]] RecordedCalls record(const Product& product, Side side) const;

 private:
  void make_narrow_weights();
  [[nodiscard]] Options make_steps();
  [[nodiscard]] std::vector<double> fetch_row(const ConstView& on_device, std::int64_t row) const;

  const OperandPool& pool_;
  Problem problem_;
  std::int64_t weight_pitch_;
  std::int64_t copies_;
  std::int64_t a_offset_;  ///< in the pool
  Buffer c_;
  /// Where b is decoded, the pool has only the values that it was rounded from. Its copies are in `narrow_`.
  PackedWeight narrow_;
  std::int64_t narrow_pitch_ = 0;
  std::vector<Buffer> extras_;
  Options steps_;
  std::vector<std::int64_t> sample_rows_, sample_cols_;
  std::vector<verify::Expected> expected_;
};

/// Replays the contenders in turn, for at least so many rounds and seconds, and returns each one's median
/// microseconds a call. Taking turns matters: large products are limited by power, and the first runs cooler.
std::vector<double> time_interleaved(const std::vector<RecordedCalls>& contenders, int rounds,
                                     double seconds = 0);

}  // namespace matmux::timing
