#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/reference.hpp"
#include "matmux/matmux.hpp"

namespace matmux::bench {

/// How a matrix lies in its allocation. By default it is row-major, with rows padded to 16 bytes.
struct Placement {
  bool transposed = false;
  bool packed = false;       ///< no padding to 16 bytes
  bool reversed = false;     ///< the outer stride is negative
  std::int64_t padding = 0;  ///< further elements after each line
  std::int64_t offset = 0;   ///< elements before the first
  std::int64_t step = 1;     ///< the inner stride
};

/// A matrix on the host and its twin on the device. Every byte around and between its elements is poison.
class Mirrored {
 public:
  Mirrored(const Context& context, DType type, std::int64_t rows, std::int64_t cols,
           const Placement& placement = {}, std::int64_t guard_bytes = 0);

  [[nodiscard]] View host() { return at(bytes_.data()); }
  [[nodiscard]] View device() const { return at(buffer_.get()); }

  /// The whole allocation, on the host.
  [[nodiscard]] const std::vector<unsigned char>& bytes() const { return bytes_; }
  [[nodiscard]] void* device_allocation() const { return buffer_.get(); }

  void fill(const std::function<float(std::int64_t, std::int64_t)>& value);
  void poison();
  void download();

  /// Whether the host's bytes outside the elements are still poison.
  [[nodiscard]] bool surroundings_intact() const;

 private:
  [[nodiscard]] View at(void* allocation) const;

  Context context_;
  View shape_;
  std::int64_t origin_ = 0;
  std::vector<unsigned char> bytes_;
  Buffer buffer_;
};

enum class Values { small_integers, normal };

struct Case {
  std::int64_t m, n, k;
  DType a_type = DType::e4m3;
  DType b_type = a_type;
  DType c_type = default_output(a_type);
  Values values = Values::normal;
  Placement a{};
  Placement b{.transposed = true};
  Placement c{};
  unsigned seed = 1;
};

/// Random operands and the right answer, to hold any number of calls against, element by element.
class Trial {
 public:
  Trial(const Context& context, const Case& spec);

  [[nodiscard]] Mirrored& a() { return a_; }
  [[nodiscard]] Mirrored& b() { return b_; }
  [[nodiscard]] Mirrored& c() { return c_; }
  [[nodiscard]] Mirrored& scale_b() { return scale_b_; }

  [[nodiscard]] Problem problem(const Options& options = {}) const;

  /// With the trial's own scales: scale_a is a plain number, and scale_b lies on the device.
  void enqueue(Options options = {}) const;

  /// Waits for the device, and returns the first thing wrong with c. It poisons c again for the next call.
  std::optional<std::string> judge(const Options& options = {});

  std::optional<std::string> run(const Options& options = {}) {
    enqueue(options);
    return judge(options);
  }

 private:
  Context context_;
  Values values_;
  Mirrored a_, b_, c_, scale_b_;
  std::vector<Expected> expected_;
};

}  // namespace matmux::bench
