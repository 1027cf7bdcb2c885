#pragma once

#include <functional>
#include <memory>
#include <string>

#include "matmux/context.hpp"
#include "matmux/device/common/epilogue.hpp"
#include "matmux/device/common/strided.hpp"

namespace matmux {

/// The arguments of one validated, non-empty product.
struct Call {
  const View& c;
  const ConstView& a;
  const ConstView& b;
  const Options& options;
};

/// Runs any call of the Problem that it was prepared for. Thread-safe.
using Launcher = std::function<void(const Call&)>;

/// One device. A back end compiles, loads and launches what the planner chose; it never chooses.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual const Device& device() const = 0;
  [[nodiscard]] virtual std::string compiler() const = 0;

  /// Thread-safe. The result lasts as long as the back end.
  virtual Launcher prepare(const Problem& problem, const Plan& plan) = 0;

  // As in Context.
  virtual Buffer allocate(std::size_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void synchronize() = 0;
  virtual Replay record(std::function<void(Stream)> enqueue) = 0;
};

template <class Void>
Strided<Void> strided(const BasicView<Void>& view) {
  return {view.data, view.row_stride, view.col_stride};
}

inline EpilogueParams epilogue_params(const Options& options) {
  const auto param = [](const Scale& scale) {
    return ScaleParam{scale.tensor ? static_cast<const float*>(scale.tensor->data) : nullptr, scale.number};
  };
  return {param(options.scale_a), param(options.scale_b)};
}

}  // namespace matmux
