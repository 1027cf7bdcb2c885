#include "backend/metal/launch.hpp"

#include <algorithm>
#include <vector>

#include "backend/metal/memory.hpp"
#include "backend/metal/source.hpp"
#include "matmux/device/metal/params.hpp"
#include "support/fail.hpp"

namespace matmux::metal {
namespace {

static_assert(m5::kNamedBuffers == kMostBuffers);
static_assert(sizeof(m5::ProductParams) <= 4096, "the most that setBytes takes");

constexpr UInt kReadWrite = kResourceUsageRead | kResourceUsageWrite;

constexpr m5::Matrix absent(float value) { return {0, 0, 0, m5::kAbsent, value}; }

m5::Format format_of(DType type) {
  switch (type) {
    case DType::f16: return m5::kF16;
    case DType::bf16: return m5::kBf16;
    case DType::f32: return m5::kF32;
    case DType::i8: return m5::kI8;
    case DType::i32: return m5::kI32;
    default: fail(ErrorKind::type, "matmul: Metal takes no {}", name_of(type));
  }
}

struct Use {
  Object buffer;
  UInt usage;
};

/// Turns a call's views into a kernel's matrices, and notes the buffers that they lie in.
class Operands {
 public:
  [[nodiscard]] const std::vector<Use>& uses() const { return uses_; }

  /// The stride along an extent of 1 is zero, so one scale serves every row or column.
  m5::Matrix matrix(std::string_view name, const ConstView& view, UInt usage = kResourceUsageRead) {
    if (view.empty()) return absent(0);
    const std::int64_t size = size_of(view.type);
    const std::int64_t down = (view.rows - 1) * view.row_stride * size;
    const std::int64_t across = (view.cols - 1) * view.col_stride * size;
    const std::int64_t before = -std::min<std::int64_t>(down, 0) - std::min<std::int64_t>(across, 0);
    const std::int64_t bytes = std::abs(down) + std::abs(across) + size;
    const auto region = region_holding(reinterpret_cast<std::uintptr_t>(view.data) - before, bytes);
    if (!region) {
      fail(
          ErrorKind::argument,
          "matmul: {} must lie within one buffer from Context::allocate or metal::adopt, but its {} bytes at "
          "{} do not; for host memory, use Context({{.device = \"cpu\"}})",
          name, bytes, view.data);
    }
    uses_.push_back({region->buffer, usage});
    return {region->gpu_address(view.data), view.rows > 1 ? view.row_stride : 0,
            view.cols > 1 ? view.col_stride : 0, format_of(view.type), 0};
  }

  m5::Matrix scale(std::string_view name, const Scale& scale) {
    return scale.tensor ? matrix(name, *scale.tensor) : absent(scale.number);
  }

  m5::Matrix planes(const Gpu& gpu, const Plan& plan, const Call& call) {
    const Problem& p = plan.kernel_problem;
    if (const Buffer lent = call.callers_scratch(plan.scratch.bytes()))
      return matrix("the allocator's memory", {lent.get(), DType::f32, plan.config.planes * p.m, p.n},
                    kReadWrite);
    const Object scratch = gpu.new_buffer(plan.scratch.bytes(), kResourceStorageModePrivate);
    uses_.push_back({scratch, kReadWrite});
    return {send<UInt>(scratch.get(), "gpuAddress"), p.n, 1, m5::kF32, 0};
  }

 private:
  std::vector<Use> uses_;
};

m5::Matrix transposed(m5::Matrix matrix) {
  std::swap(matrix.row_stride, matrix.col_stride);
  return matrix;
}

/// Whether a tensor can describe each step of `lines`, in which case `pitch` is its stride. One version of
/// macOS is reported to give wrong results of matmul2d from a stride of 65,536 on, so such operands are
/// gathered.
bool fits_a_tensor(const ConstView& lines, i64& pitch) {
  if (lines.cols > 1 && lines.col_stride != 1) return false;
  if (lines.rows > 1) return pitch >= lines.cols && pitch < 65536;
  pitch = m5::kStepBytes;  // of one line: any will do that is no shorter than a step's
  return true;
}

m5::EpilogueParams no_epilogue(const m5::Matrix& c, std::int64_t m, std::int64_t n) {
  return {c, absent(1), absent(1), absent(1), absent(0), absent(0), {}, m, n, int(Activation::none), false};
}

m5::ProductParams product_params(const Prepared& prepared, const Call& call, Operands& operands) {
  const Problem& problem = prepared.problem;
  const Options& options = call.options;
  m5::ProductParams p{
      .a = operands.matrix("a", call.a),
      .b = operands.matrix("b", call.b.transposed()),
      .group_scales = absent(1),
      .block_scales = absent(1),
      .k = problem.k,
      .split_depth = prepared.plan.schedule.split_depth,
      .is_block_scaled = problem.block_scaled(),
      .reads_in_place = false,
      .epilogue = no_epilogue(problem.hooks.has_sink ? absent(0) : operands.matrix("c", call.c, kReadWrite),
                              call.c.rows, call.c.cols)};
  p.reads_in_place = fits_a_tensor(call.a, p.a.row_stride) &&
                     (b_is_n_by_k(problem) ? fits_a_tensor(call.b.transposed(), p.b.row_stride)
                                           : fits_a_tensor(call.b, p.b.col_stride));

  m5::EpilogueParams& out = p.epilogue;
  const BlockScales along_k = call.block_scales(problem);
  (along_k.a.data != nullptr ? p.group_scales : out.scale_a) = operands.scale("scale_a", options.scale_a);
  (along_k.b.data != nullptr ? p.block_scales : out.scale_b) = operands.scale("scale_b", options.scale_b);
  p.block_scales = transposed(p.block_scales);
  out.out_scale = operands.scale("out_scale", options.out_scale);
  out.bias = operands.matrix("bias", options.bias.value_or(ConstView{}));
  out.residual = operands.matrix("residual", options.residual.value_or(ConstView{}));
  out.activation = int(options.activation);
  out.is_gated = problem.is_gated();
  for (std::size_t i = 0; i < options.buffers.size(); ++i)
    out.buffers[i] = operands.matrix(options.buffers[i].name, options.buffers[i].view, kReadWrite);
  return p;
}

/// A compute pass, whose dispatches run one after another.
class Encoder {
 public:
  Encoder(Id commands, const std::vector<Use>& uses) : commands_(commands) {
    if (send<UInt>(commands, "status") >= kCommandBufferStatusCommitted)
      fail(ErrorKind::argument, "matmul: stream must be a command buffer that is open, but it was committed");
    encoder_ = send<Id>(commands, "computeCommandEncoder");
    if (encoder_ == nullptr) fail(ErrorKind::device, "Metal could not make a command encoder");
    for (const Use& use : uses) {
      send(encoder_, "useResource:usage:", use.buffer.get(), use.usage);
      // Engines often make command buffers with unretained references. Tying the objects to the command
      // buffer's own lifetime keeps them alive then too, and frees them even if it is never committed.
      attach(use.buffer.get(), commands);
    }
  }
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;
  ~Encoder() { send(encoder_, "endEncoding"); }

  template <class Params>
  void dispatch(Id pipeline, const Params& params, Size groups, UInt threadgroup_bytes) const {
    attach(pipeline, commands_);
    send(encoder_, "setComputePipelineState:", pipeline);
    send(encoder_, "setBytes:length:atIndex:", &params, UInt{sizeof params}, UInt{0});
    send(encoder_, "setThreadgroupMemoryLength:atIndex:", threadgroup_bytes, UInt{0});
    send(encoder_, "dispatchThreadgroups:threadsPerThreadgroup:", groups, Size{m5::kThreads});
  }

 private:
  Id commands_;
  Id encoder_ = nullptr;
};

Size grid(const m5::EpilogueParams& out, int rows, int cols, int planes = 1) {
  return {UInt(ceil_div(out.n, cols)), UInt(ceil_div(out.m, rows)), UInt(planes)};
}

}  // namespace

void encode(const Prepared& prepared, const Call& call, Id commands) {
  const AutoreleasePool pool;
  const Plan& plan = prepared.plan;
  const Tiling& t = plan.config.tiling;
  Operands operands;
  m5::ProductParams product = product_params(prepared, call, operands);
  m5::ReduceParams reduce{absent(0), plan.config.planes, product.epilogue};
  if (prepared.reducer != nullptr) {
    reduce.planes = operands.planes(prepared.gpu, plan, call);
    product.epilogue = no_epilogue(reduce.planes, prepared.problem.m, prepared.problem.n);
  }

  const Encoder encoder(commands, operands.uses());
  encoder.dispatch(prepared.product, product,
                   grid(product.epilogue, t.m, t.n, std::max(plan.config.planes, 1)),
                   plan.schedule.shared_bytes);
  // Metal wants memory behind every argument, and in multiples of 16 bytes.
  if (prepared.reducer != nullptr)
    encoder.dispatch(prepared.reducer, reduce, grid(reduce.epilogue, m5::kReduceRows, m5::kReduceCols), 16);
}

}  // namespace matmux::metal
