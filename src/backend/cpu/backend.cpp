#include "backend/cpu/backend.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <new>
#include <thread>

#include "backend/cpu/kernels.hpp"
#include "backend/cpu/tile.hpp"
#include "support/fail.hpp"

namespace matmux::cpu {
namespace {

constexpr std::align_val_t kAlignment{256};  // as on a GPU, so that the same offsets give the same plans

void refuse_stream(Stream stream) {
  if (stream != nullptr) fail(ErrorKind::argument, "the CPU takes no stream, but stream is {}", stream);
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] const Device& device() const override { return device_; }
  [[nodiscard]] std::string compiler() const override { return instruction_set(); }

  Launcher prepare(const Problem& problem, const Plan& plan, const detail::FusedKernels* /*fused*/) override {
    if (problem.grouping != Grouping::none) {
      return [this, problem, plan](const Call& call) {
        refuse_stream(call.options.stream);
        multiply_groups(problem, plan, device_, call);
      };
    }
    return [problem, config = plan.config, schedule = plan.schedule](const Call& call) {
      refuse_stream(call.options.stream);
      multiply(problem, config, schedule, call);
    };
  }

  void quantize(const QuantizeCall& call) override {
    refuse_stream(call.options.stream);
    cpu::quantize(call.form, call.params());
  }

  RoutingPasses prepare_routing(DType terms, const EpilogueOps& /*ops*/) override {
    return {[](const RouteParams& params, Stream stream, Pdl) {
              refuse_stream(stream);
              route(params);
            },
            [terms](const CombineParams& params, Stream, Pdl) { combine(terms, params); }};
  }

  void pack(PackPass pass, const PackParams& params, Stream stream) override {
    refuse_stream(stream);
    cpu::pack(pass, params);
  }

  Buffer allocate(std::size_t bytes) override {
    void* memory = bytes <= PTRDIFF_MAX ? ::operator new(bytes, kAlignment, std::nothrow) : nullptr;
    if (memory == nullptr) fail(ErrorKind::device, "allocate: the CPU has no room for {} bytes", bytes);
    return {memory, [](void* allocated) { ::operator delete(allocated, kAlignment); }};
  }

  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
  void synchronize() override {}

  Replay record(std::function<void(Stream)> enqueue) override {
    return [enqueue = std::move(enqueue)] {
      const auto start = std::chrono::steady_clock::now();
      enqueue(nullptr);
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
  }

 private:
  Device device_{.platform = Platform::cpu,
                 .name = "CPU",
                 .units = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U))};
};

}  // namespace

std::shared_ptr<Backend> open() { return std::make_shared<CpuBackend>(); }

}  // namespace matmux::cpu
