#include "backend/cuda/launch.hpp"

#include <array>

#include "matmux/device/sm80/params.hpp"
#include "matmux/device/sm90/geometry.hpp"
#include "matmux/device/sm90/params.hpp"

namespace matmux::cuda {
namespace {

/// Up to here, all blocks that need a row of b read it at about the same time.
constexpr std::int64_t kLargestStreamingM = 512;

/// What an SM streams while the next kernel is being launched.
constexpr int kReleaseLeadBytes = 48 << 10;

/// A kernel would fault on host memory, and take the process's whole CUDA context down with it.
void require_on_device(const ConstView& view, std::string_view name, Stream stream) {
  const auto address = reinterpret_cast<CUdeviceptr>(view.data);
  CUdeviceptr mapped = 0;
  CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
  void* answer = &mapped;
  if (view.empty() ||
      (driver().cuPointerGetAttributes(1, &wanted, &answer, address) == CUDA_SUCCESS && mapped == address))
    return;
  // Memory that a graph allocates is unknown to the driver until the graph runs.
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  driver().cuStreamIsCapturing(static_cast<CUstream>(stream), &capture);
  if (capture == CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  fail(ErrorKind::argument,
       "matmul: {} must be in memory that the context's GPU can reach, but {} is not; "
       "for host memory, use Context({{.device = \"cpu\"}})",
       name, view.data);
}

void enqueue(const Prepared& prepared, void* params, Stream stream, bool overlaps) {
  const Tiling& t = prepared.config.tiling;
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (const auto cluster = static_cast<unsigned>(t.cluster_m * t.cluster_n * t.split_k); cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {cluster, 1, 1};
  }
  if (overlaps) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(prepared.schedule.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(prepared.schedule.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(prepared.schedule.shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes.data(),
                              .numAttrs = count};
  check(driver().cuLaunchKernelEx(&config, prepared.function, &params, nullptr), "launch a kernel");
}

/// Boxes of `box_lines` by `box_length` elements, each line swizzled within its own length.
void encode(sm90::TensorMap& map, const ConstView& lines, int box_lines, int box_length) {
  static_assert(sizeof(sm90::TensorMap) == sizeof(CUtensorMap) &&
                alignof(sm90::TensorMap) >= alignof(CUtensorMap));
  const std::int64_t size = size_of(lines.type);
  const std::int64_t pitch = lines.rows > 1 ? lines.row_stride * size : round_up(lines.cols * size, 16);
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(lines.cols), static_cast<cuuint64_t>(lines.rows)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(pitch)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_length), static_cast<cuuint32_t>(box_lines)};
  const cuuint32_t steps[] = {1, 1};
  const std::int64_t box_bytes = box_length * size;
  const CUtensorMapSwizzle swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  check(driver().cuTensorMapEncodeTiled(
            reinterpret_cast<CUtensorMap*>(&map),
            size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
            const_cast<void*>(lines.data), extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe an operand to TMA");
}

void encode(sm90::Source& source, const ConstView& lines, int box_lines) {
  encode(source.whole, lines, box_lines, sm90::kBlockK);
  if (const auto left = static_cast<int>(lines.rows % box_lines); left > 0)
    encode(source.edge, lines, left, sm90::kBlockK);
}

sm90::Overlap overlap_for(const Prepared& prepared, const Options& options) {
  using sm90::Release;
  const int step_bytes = prepared.schedule.box_n * prepared.config.tiling.k;
  const Pdl pdl = options.pdl == Pdl::automatic ? Pdl::on : options.pdl;
  return {.wait_first = pdl != Pdl::no_wait,
          .early_b = options.constant_b && pdl != Pdl::off && pdl != Pdl::no_wait,
          .release = pdl == Pdl::on             ? Release::near_end
                     : pdl == Pdl::at_beginning ? Release::after_wait
                                                : Release::on_exit,
          .release_lead = 1 + kReleaseLeadBytes / step_bytes};
}

void launch_sm90(const Prepared& prepared, const Call& call) {
  const Problem& p = prepared.problem;
  const Tiling& t = prepared.config.tiling;
  const Schedule& schedule = prepared.schedule;

  sm90::Params params{};
  params.c = strided(call.c);
  params.epilogue = epilogue_params(call.options);
  params.order = {.tiles_m = static_cast<u32>(ceil_div(p.m, t.m * t.cluster_m)),
                  .tiles_n = static_cast<u32>(ceil_div(p.n, schedule.box_n * t.cluster_n)),
                  .band_height = static_cast<u32>(schedule.band_height)};
  params.overlap = overlap_for(prepared, call.options);
  params.m = static_cast<int>(p.m);
  params.n = static_cast<int>(p.n);
  params.k_steps = static_cast<int>(ceil_div(p.k, t.k));
  params.box_m = t.cluster_n == 1 ? lesser(t.m, params.m) : t.m;
  params.box_n = schedule.box_n;
  params.stages = schedule.stages;
  params.barrier_offset = schedule.shared_bytes - sm90::kBarrierBytes;
  params.streams_b = p.m <= kLargestStreamingM;
  params.c_aligned = p.c.layout == Layout::aligned;

  encode(params.a, call.a, params.box_m / t.cluster_n);
  encode(params.b, call.b.transposed(), params.box_n / t.cluster_m);
  if (schedule.stages_output) {
    const int piece = sm90::PersistentGeometry(t).piece_cols();
    encode(params.c_pieces, call.c, t.swap ? piece : sm90::kSlabRows, t.swap ? sm90::kSlabRows : piece);
  }
  enqueue(prepared, &params, call.options.stream, call.options.pdl != Pdl::off);
}

/// A plain launch waits for everything and releases nothing early, which honours every PDL level.
void launch_general(const Prepared& prepared, const Call& call) {
  const Problem& p = prepared.problem;
  sm80::GeneralParams params{strided(call.a),
                             strided(call.b.transposed()),
                             strided(call.c),
                             epilogue_params(call.options),
                             p.m,
                             p.n,
                             p.k};
  enqueue(prepared, &params, call.options.stream, false);
}

}  // namespace

void launch(const Prepared& prepared, const Call& call) {
  require_on_device(call.a, "a", call.options.stream);
  require_on_device(call.b, "b", call.options.stream);
  require_on_device(call.c, "c", call.options.stream);
  if (call.options.scale_a.tensor)
    require_on_device(*call.options.scale_a.tensor, "scale_a", call.options.stream);
  if (call.options.scale_b.tensor)
    require_on_device(*call.options.scale_b.tensor, "scale_b", call.options.stream);
  if (prepared.config.family == Family::sm80_general) {
    launch_general(prepared, call);
  } else {
    launch_sm90(prepared, call);
  }
}

}  // namespace matmux::cuda
