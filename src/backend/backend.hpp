#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/call.hpp"

namespace matmux {

/// Runs any call of the Problem that it was prepared for. Thread-safe.
using Launcher = std::function<void(const Call&)>;

/// One device. A back end compiles, loads and launches what the planner chose; it never chooses.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual const Device& device() const = 0;
  [[nodiscard]] virtual std::string compiler() const = 0;

  /// Thread-safe. The result lasts as long as the back end. `fused` is for a call with device lambdas.
  virtual Launcher prepare(const Problem& problem, const Plan& plan, const detail::FusedKernels* fused) = 0;

  /// Which of a call's fused kernels this device can run.
  virtual bool can_run(const detail::FusedKernels& /*fused*/, const detail::FusedKernel& /*kernel*/) {
    return false;
  }

  virtual void quantize(const QuantizeCall& call) = 0;

  // As in Context.
  virtual Buffer allocate(std::size_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void synchronize() = 0;
  virtual Replay record(std::function<void(Stream)> enqueue) = 0;
};

}  // namespace matmux
