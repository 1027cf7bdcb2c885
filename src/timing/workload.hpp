// Products on random operands, to be checked and timed. tune() and the benchmarks share this method.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "matmux/matmux.hpp"
#include "timing/weights.hpp"
#include "verify/oracle.hpp"
#include "verify/random_experts.hpp"

namespace matmux::timing {

constexpr float kScaleA = 0.5F;
constexpr float kScaleB = 0.125F;
constexpr float kBias = 0.25F;
constexpr float kResidual = -1.5F;
constexpr float kLimit = 7;
constexpr std::int64_t kOperandAlignment = 1024;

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

/// A replay is a whole number of laps through the operands, and long enough for its ends, where nothing
/// overlaps, not to count.
std::int64_t calls_in_a_replay(double call_us, std::int64_t calls_in_a_lap);

/// Refuses a problem that is empty, or too large to allocate.
void require_timeable(const Problem& problem);

/// Makes and owns matrices on the device whose elements are all the same.
class Constants {
 public:
  explicit Constants(Context context) : context_(std::move(context)) {}

  ConstView make(DType type, std::int64_t rows, std::int64_t cols, float value);

 private:
  Context context_;
  std::vector<Buffer> memory_;
};

/// One packed problem, with its weights in so many copies that none stays in L2 from one use to the next. Its
/// scales, bias and residual are constants, though stored in full. Under offsets each row falls into a random
/// group, and counts are even from 0 to M.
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
  void draw_sizes(std::int64_t sets);
  [[nodiscard]] std::int64_t group_of(std::int64_t row) const;
  void work_out_samples();
  [[nodiscard]] View all_of_c() const;
  [[nodiscard]] Options make_steps();

  const OperandPool& pool_;
  Problem problem_;
  std::int64_t weight_pitch_;
  std::int64_t copies_;
  std::int64_t calls_in_a_lap_;
  std::int64_t a_offset_;  ///< in the pool
  Buffer c_;
  std::optional<Weights> weights_;              ///< Without these, b is cut from the pool.
  std::vector<verify::MirroredIndices> sizes_;  ///< the sets of offsets or counts that calls rotate through
  Constants constants_;
  Options steps_;
  std::vector<std::int64_t> sample_rows_, sample_cols_;
  std::vector<verify::Expected> expected_;
};

/// Replays the contenders in turn, for at least so many rounds and seconds, and returns each one's median
/// microseconds a call. Taking turns matters: large products are limited by power, and the first runs cooler.
std::vector<double> time_interleaved(const std::vector<RecordedCalls>& contenders, int rounds,
                                     double seconds = 0);

}  // namespace matmux::timing
