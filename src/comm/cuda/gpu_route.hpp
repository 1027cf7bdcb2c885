// What the routes on NVIDIA's GPUs have in common.
#pragma once

#include <atomic>
#include <bit>

#include "backend/cuda/backend.hpp"
#include "backend/cuda/launch.hpp"
#include "comm/route.hpp"

namespace matmux::comm {

/// Host memory that kernels reach at the same address. The GPU's context must be current.
inline Buffer allocate_pinned(const cuda::Gpu& gpu, std::size_t bytes) {
  void* memory = nullptr;
  cuda::check(cuda::driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP), "pin host memory");
  return {memory, [context = gpu.context()](void* pinned) {
            const cuda::CurrentContext current(context);
            cuda::driver().cuMemFreeHost(pinned);
          }};
}

class GpuRoute : public Route {
 public:
  [[nodiscard]] std::string failure() const override {
    return describe(std::bit_cast<Fault>(std::atomic_ref(common_.report->fault).load()), timeout_);
  }

 protected:
  explicit GpuRoute(const Setting& setting)
      : gpu_(cuda::gpu_of(setting.backend)), timeout_(setting.options.timeout) {
    common_.rank = setting.team.rank();
    common_.ranks = setting.team.size();
    common_.timeout_ns = std::chrono::nanoseconds(timeout_).count();
    const cuda::CurrentContext current(gpu_.context());
    setting.team.together([&] { report_ = allocate_pinned(gpu_, sizeof(Report)); });
    common_.report = new (report_.get()) Report{};
  }

  /// Waits for the GPU, which must happen before any buffer is freed. An error here is a sticky device error,
  /// so it is ignored: the next user of the device gets it.
  void finish_work() const {
    const cuda::CurrentContext current(gpu_.context());
    cuda::driver().cuCtxSynchronize();
  }

  static std::int64_t runs_across(const Reduction& reduction, DType terms) {
    return ceil_div(std::int64_t{reduction.piece.cols}, kRunBytes / size_of(terms));
  }

  static std::int64_t runs_in(const Reduction& reduction, DType terms) {
    return reduction.piece.rows * runs_across(reduction, terms);
  }

  static View terms_at(void* address, const Reduction& reduction) {
    const DType type = reduction.x.type;
    return {address, type, reduction.piece.rows, reduction.piece.cols,
            runs_across(reduction, type) * kRunBytes / size_of(type)};
  }

  /// The kernel's parameters, except for the buffer offsets, which each route sets.
  [[nodiscard]] Params params_for(const Reduction& reduction, const Queue& queue) const {
    const EpilogueParams& p = reduction.epilogue;
    const std::pair<std::string_view, const void*> arguments[] = {{"x", reduction.x.data},
                                                                  {"c", p.c.data},
                                                                  {"bias", p.bias.data},
                                                                  {"residual", p.residual.data},
                                                                  {"out_scale", p.out_scale.address}};
    for (const auto& [name, data] : arguments) {
      if (data != nullptr) queue.require_on_device(reduction.operation, name, {data, DType::f32, p.m, p.n});
    }
    Params params = common_;
    params.signature = reduction.signature;
    params.piece = reduction.piece;
    params.x = strided(reduction.x);
    params.x_type = reduction.x.type;
    params.epilogue = p;
    if (p.m == 0 || p.n == 0) params.epilogue.ops.has_out_scale = false;  // whose address was not checked
    return params;
  }

  cuda::Gpu& gpu_;
  std::chrono::milliseconds timeout_;
  Params common_{};  ///< what is the same in every call

 private:
  Buffer report_;
};

}  // namespace matmux::comm
