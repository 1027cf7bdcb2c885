#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/call.hpp"
#include "matmux/device/common/pack_passes.hpp"
#include "support/fail.hpp"

namespace matmux {

/// Runs any call of the Problem that it was prepared for. Thread-safe.
using Launcher = std::function<void(const Call&)>;

/// The passes of moe() around its products.
struct RoutingPasses {
  std::function<void(const RouteParams&, Stream, Pdl)> route;
  std::function<void(const CombineParams&, Stream, Pdl)> combine;
};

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
  /// Compiles now what quantize() would compile on its first call.
  virtual void prepare_quantizer(const Quantization& /*form*/) {}

  /// Only a back end whose families take groups is asked for these.
  virtual RoutingPasses prepare_routing(DType /*terms*/, const EpilogueOps& /*ops*/) {
    fail(ErrorKind::type, "moe: {} takes no experts; use Context({{.device = \"cpu\"}})", device().name);
  }

  /// Enqueues a pass of packing or unpacking. A back end that has no packed weights leaves this as it is.
  virtual void pack(PackPass /*pass*/, const PackParams& /*params*/, Stream /*stream*/) {
    fail(ErrorKind::type, "pack: {} takes no packed weights; use Context({{.device = \"cpu\"}})",
         device().name);
  }

  /// Memory for the work that `stream` is given until the result is destroyed.
  virtual Buffer borrow(std::size_t bytes, Stream /*stream*/) { return allocate(bytes); }

  // As in Context.
  virtual Buffer allocate(std::size_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void synchronize() = 0;
  virtual Replay record(std::function<void(Stream)> enqueue) = 0;
};

}  // namespace matmux
