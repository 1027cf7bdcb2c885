#include "backend/cuda/launch.hpp"

#include <algorithm>

#include "backend/cuda/sm90_params.hpp"
#include "matmux/device/sm80/params.hpp"
#include "plan/validate.hpp"

namespace matmux::cuda {
namespace {

struct Grid {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
  int rows = 1;
};

/// One call's launches, on its GPU and stream.
class Queue {
 public:
  Queue(const Gpu& gpu, std::string_view operation, Stream stream, Pdl pdl)
      : current_(gpu.context()),
        operation_(operation),
        stream_(static_cast<CUstream>(stream)),
        overlaps_(pdl != Pdl::off && gpu.overlaps_launches()) {}

  [[nodiscard]] CUstream stream() const { return stream_; }

  /// A kernel would fault on host memory, and take the process's whole CUDA context down with it.
  void require_on_device(std::string_view name, const ConstView& view) const {
    const auto address = reinterpret_cast<CUdeviceptr>(view.data);
    CUdeviceptr mapped = 0;
    CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
    void* answer = &mapped;
    if (view.empty() ||
        (driver().cuPointerGetAttributes(1, &wanted, &answer, address) == CUDA_SUCCESS && mapped == address))
      return;
    // Memory that a graph allocates is unknown to the driver until the graph runs.
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    driver().cuStreamIsCapturing(stream_, &capture);
    if (capture == CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    fail(ErrorKind::argument,
         "{}: {} must be in memory that the context's GPU can reach, but {} is not; for host memory, use "
         "Context({{.device = \"cpu\"}})",
         operation_, name, view.data);
  }

  template <class Params>
  void enqueue(CUfunction function, const Grid& grid, const Params& params,
               const void* hooks = &kNoHooks) const {
    std::array<CUlaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (grid.cluster_size > 1) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
    }
    if (overlaps_) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    const CUlaunchConfig config{
        .gridDimX = static_cast<unsigned>(std::clamp<std::int64_t>(grid.blocks, 1, kMaxExtent)),
        .gridDimY = static_cast<unsigned>(grid.rows),
        .gridDimZ = 1,
        .blockDimX = static_cast<unsigned>(grid.threads),
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
        .hStream = stream_,
        .attrs = attributes.data(),
        .numAttrs = count};
    const void* arguments[] = {&params, hooks};
    check(driver().cuLaunchKernelEx(&config, function, const_cast<void**>(arguments), nullptr),
          "launch a kernel");
  }

 private:
  static constexpr NoHooks kNoHooks{};

  CurrentContext current_;
  std::string_view operation_;
  CUstream stream_;
  bool overlaps_;
};

ConstView repack(const Queue& queue, const Prepared& prepared, const ConstView& lines, void* scratch) {
  const View packed{scratch, lines.type, lines.rows, lines.cols, prepared.plan.scratch.line_pitch};
  const std::int64_t tiles = ceil_div(lines.rows, sm80::kRepackLines) *
                             ceil_div(lines.cols * size_of(lines.type), sm80::kRepackBytes);
  queue.enqueue(prepared.repack, {tiles, sm80::kThreads},
                sm80::RepackParams{strided(lines), strided(packed), lines.rows, lines.cols});
  return packed;
}

sm80::Planes planes_of(const Plan& plan) {
  return {std::max(plan.config.planes, 1), plan.schedule.split_depth,
          plan.kernel_problem.m * plan.kernel_problem.n};
}

void multiply(const Queue& queue, const Prepared& prepared, const KernelInputs& inputs, const void* hooks) {
  const Plan& plan = prepared.plan;
  const Tiling& t = plan.config.tiling;
  Grid grid{plan.schedule.blocks, plan.schedule.threads, plan.schedule.shared_bytes,
            t.cluster_m * t.cluster_n * t.split_k};
  if (plan.config.family == Family::sm80_general) {
    const sm80::GeneralParams params{strided(inputs.a), strided(inputs.b), inputs.scales,
                                     inputs.epilogue,   planes_of(plan),   inputs.a.cols};
    return queue.enqueue(prepared.product, grid, params, hooks);
  }
  grid.rows = planes_of(plan).count;
  grid.blocks /= grid.rows;
  queue.enqueue(prepared.product, grid, sm90_params(plan, inputs), hooks);
}

BufferParams buffer_params(const Options& options) {
  BufferParams params{};
  std::transform(options.buffers.begin(), options.buffers.end(), params.buffers, [](const NamedView& buffer) {
    const View& v = buffer.view;
    return Strided<void>{v.data, v.rows == 1 ? 0 : v.row_stride, v.cols == 1 ? 0 : v.col_stride};
  });
  return params;
}

}  // namespace

void launch(const Prepared& prepared, const Call& call) {
  const Options& options = call.options;
  const Plan& plan = prepared.plan;
  const Queue queue(prepared.gpu, "matmul", options.stream, options.pdl);
  queue.require_on_device("a", call.a);
  queue.require_on_device("b", call.b);
  if (!prepared.problem.hooks.has_sink) queue.require_on_device("c", call.c);
  for_each_view(options,
                [&](std::string_view name, const ConstView& view) { queue.require_on_device(name, view); });

  const BufferParams buffers = buffer_params(options);
  const void* hooks = call.lambdas != nullptr ? call.lambdas->lambdas : &buffers;
  const EpilogueParams epilogue = call.epilogue(prepared.problem);
  KernelInputs inputs{call.a,   call.b.transposed(), call.block_scales(),
                      epilogue, options.pdl,         options.constant_b};

  Buffer scratch = call.callers_scratch(plan.scratch.bytes());
  if (!scratch) scratch = prepared.gpu.borrow(plan.scratch.bytes(), queue.stream());
  auto* next = static_cast<std::byte*>(scratch.get());
  // The previous kernel may be the one that last used this memory, or the one that is filling it.
  if (scratch && inputs.pdl == Pdl::no_wait) inputs.pdl = Pdl::on;
  if (plan.scratch.a_bytes > 0)
    inputs.a = repack(queue, prepared, inputs.a, std::exchange(next, next + plan.scratch.a_bytes));
  if (plan.scratch.b_bytes > 0) {
    inputs.b = repack(queue, prepared, inputs.b, std::exchange(next, next + plan.scratch.b_bytes));
    inputs.constant_b = false;
  }
  if (prepared.reducer == nullptr) return multiply(queue, prepared, inputs, hooks);

  inputs.epilogue = no_epilogue(plan.kernel_problem, next);
  multiply(queue, prepared, inputs, &buffers);
  const std::int64_t tiles =
      ceil_div(call.c.rows, sm80::kReduceRows) * ceil_div(call.c.cols, sm80::kReduceCols);
  queue.enqueue(prepared.reducer, {tiles, sm80::kThreads},
                sm80::ReduceParams{{next, call.b.cols, 1}, planes_of(plan), epilogue}, hooks);
}

void launch(const Quantizer& quantizer, const QuantizeCall& call) {
  const Queue queue(*quantizer.gpu, "quantize", call.options.stream, call.options.pdl);
  queue.require_on_device("q", call.q);
  queue.require_on_device("scale", call.scale);
  queue.require_on_device("x", call.x);
  if (call.options.norm_weight) queue.require_on_device("norm_weight", *call.options.norm_weight);

  // A thread takes four runs of eight, unless there are too few rows to fill the GPU that way.
  const std::int64_t elements_a_thread = call.x.rows < quantizer.units ? 8 : 32;
  const auto threads = static_cast<int>(
      std::clamp<std::int64_t>(round_up(ceil_div(call.x.cols, elements_a_thread), 32), 32, 1024));
  const QuantizeParams params = call.params();
  if (quantizer.count > 1) {
    queue.enqueue(quantizer.passes[0], {1, 1}, params);
    queue.enqueue(quantizer.passes[1],
                  {std::min(call.x.rows, std::int64_t{quantizer.units} * (2048 / threads)), threads}, params);
  }
  queue.enqueue(quantizer.passes[quantizer.count - 1], {call.x.rows, threads}, params);
}

}  // namespace matmux::cuda
