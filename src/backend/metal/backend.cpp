#include "backend/metal/backend.hpp"

#include <cstring>

#include "backend/known_answer.hpp"
#include "backend/metal/launch.hpp"
#include "backend/metal/memory.hpp"
#include "backend/metal/queue.hpp"
#include "backend/metal/source.hpp"
#include "support/fail.hpp"

namespace matmux::metal {
namespace {

/// The products that a GPU must get right before it is used. Together they cover each type, each tile, both
/// ways of reading an operand, and the reducer.
constexpr KnownAnswer kKnownAnswers[] = {{DType::f16, "metal_matmul2d-64x64x128", 19, 72, 75},
                                         {.type = DType::bf16,
                                          .config = "metal_matmul2d-16x64x128-planes2",
                                          .m = 19,
                                          .n = 72,
                                          .k = 75,
                                          .b_is_n_by_k = false},
                                         {.type = DType::f32,
                                          .config = "metal_matmul2d-64x64x128",
                                          .m = 19,
                                          .n = 72,
                                          .k = 75,
                                          .a_is_k_by_m = true}};

class MetalBackend final : public Backend {
 public:
  [[nodiscard]] const Device& device() const override { return gpu_.device(); }
  [[nodiscard]] std::string compiler() const override { return "Metal Shading Language 4.0"; }

  Launcher prepare(const Problem& problem, const Plan& plan, const detail::FusedKernels* fused) override {
    if (fused != nullptr)
      fail(ErrorKind::argument, "matmul: on {}, hooks must be source text, but they are lambdas",
           device().name);
    Prepared prepared{gpu_, problem, plan, gpu_.pipeline(product_source(plan))};
    prepared.plan.candidates = {};
    if (plan.config.planes > 0) prepared.reducer = gpu_.pipeline(reducer_source(problem));
    return [this, prepared = std::move(prepared)](const Call& call) {
      if (call.options.stream != nullptr)
        encode(prepared, call, call.options.stream);
      else
        queue_->submit([&](Id commands) { encode(prepared, call, commands); });
    };
  }

  void quantize(const QuantizeCall& call) override {
    if (!call.form.has_scales())
      fail(ErrorKind::type, "rms_norm: {} has no such kernel; use Context({{.device = \"cpu\"}})",
           device().name);
    fail(ErrorKind::type, "quantize: {} takes no {}; use Context({{.device = \"cpu\"}})", device().name,
         name_of(call.q.type));
  }

  Buffer allocate(std::size_t bytes) override {
    return adopt(gpu_.new_buffer(bytes, kResourceStorageModeShared).get());
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    for (const void* address : {static_cast<const void*>(to), from}) {
      const auto region = region_holding(reinterpret_cast<std::uintptr_t>(address), 1);
      if (region && !region->is_shared)
        fail(ErrorKind::argument, "copy: the CPU reaches only shared buffers, but {} is not in one", address);
    }
    queue_->finish();
    std::memcpy(to, from, bytes);
  }

  void synchronize() override { queue_->finish(); }

  /// A command buffer runs only once, so each replay encodes anew.
  Replay record(std::function<void(Stream)> enqueue) override {
    return [queue = queue_, enqueue = std::move(enqueue)] {
      const AutoreleasePool pool;
      const Object commands = queue->submit(enqueue);
      queue->finish();
      return send<double>(commands.get(), "GPUEndTime") - send<double>(commands.get(), "GPUStartTime");
    };
  }

 private:
  Gpu gpu_;
  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>(gpu_.get());
};

}  // namespace

// All contexts share one command queue, so that their calls keep their order, as on CUDA's default stream.
std::shared_ptr<Backend> open() {
  static std::mutex mutex;
  static std::weak_ptr<Backend> shared;
  const std::lock_guard lock(mutex);
  if (std::shared_ptr<Backend> in_use = shared.lock()) return in_use;
  const auto made = std::make_shared<MetalBackend>();
  try {
    require_known_answers(
        *made, {nullptr, std::bind_front(&Backend::allocate, made), std::bind_front(&Backend::copy, made)},
        kKnownAnswers);
  } catch (const Error& error) {
    fail(ErrorKind::device, "{} (the kernels need macOS 26.2 or later)", error.what());
  }
  shared = made;
  return made;
}

}  // namespace matmux::metal
