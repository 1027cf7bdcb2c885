#include "backend/cuda/tma_params.hpp"

#include "backend/cuda/driver.hpp"
#include "matmux/device/sm90_sm100/geometry.hpp"
#include "plan/validate.hpp"

namespace matmux::cuda {
namespace {

using namespace sm90_sm100;

/// Up to here, all blocks that need a line of b read it at about the same time.
constexpr std::int64_t kLargestStreamingM = 512;

/// What an SM streams while the next kernel is being launched.
constexpr int kReleaseLeadBytes = 48 << 10;

/// What a block may ask for early. From all SMs together, that is about half of L2.
constexpr int kMostEarlyBytes = 192 << 10;

/// Early requests of b go out somewhat faster than the memory serves them, and about its latency ahead. The
/// lead is shorter where the loads that follow the wait have much to bring.
constexpr double kEarlyPace = 1.3;
constexpr int kLongLeadNs = 1200;
constexpr int kShortLeadNs = 700;
constexpr std::int64_t kLargestDecodingM = 64;

/// Boxes of `box_rows` by `box_cols` elements, each row swizzled within its own length. FP32 is rounded to
/// TF32.
void encode(TensorMap& map, const ConstView& matrix, int box_rows, int box_cols, int architecture) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));
  const std::int64_t size = size_of(matrix.type);
  const std::int64_t pitch = matrix.rows > 1 ? matrix.row_stride * size : round_up(matrix.cols * size, 16);
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(pitch)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  const CUtensorMapDataType type = size == 1                   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : size == 2                 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : matrix.type == DType::i32 ? CU_TENSOR_MAP_DATA_TYPE_INT32
                                                               : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const std::int64_t box_bytes = box_cols * size;
  const CUtensorMapSwizzle swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  check(driver().cuTensorMapEncodeTiled(
            reinterpret_cast<CUtensorMap*>(&map), type, 2, const_cast<void*>(matrix.data), extents, strides,
            box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe an operand to TMA");
  correct_tensor_map(map, (matrix.rows - 1) * pitch + matrix.cols * size, architecture);
}

/// Slices of `slice_lines` run to `extent`, which under swiglu is half of the lines.
void encode(OperandMaps& maps, const ConstView& lines, Layout layout, int slice_lines, std::int64_t extent,
            int architecture) {
  const int depth = kBlockBytes / size_of(lines.type);
  if (layout == Layout::mn_major)
    return encode(maps.whole, lines.transposed(), depth, kChunkLines, architecture);
  encode(maps.whole, lines, slice_lines, depth, architecture);
  if (const auto left = static_cast<int>(extent % slice_lines); left > 0)
    encode(maps.edge, lines, left, depth, architecture);
}

void encode_subtiles(Params& params, const Plan& plan, int architecture) {
  const Problem& p = plan.kernel_problem;
  const Tiling& t = plan.config.tiling;
  const TmaSchedule& tma = *plan.schedule.tma;
  const DType unrounded = p.ops.out == DType::f32 ? DType::i32 : p.ops.out;
  const auto encode_like_c = [&](TensorMap& map, const void* data, std::int64_t row_stride) {
    encode(map, {data, unrounded, p.m, p.c_cols(), row_stride}, t.swap ? tma.store_cols : tma.store_rows,
           t.swap ? tma.store_rows : tma.store_cols, architecture);
  };
  const EpilogueParams& epilogue = params.epilogue;
  encode_like_c(params.c_subtiles, epilogue.c.data, epilogue.c.row_stride);
  if (plan.spec.store == Store::staged_residual)
    encode_like_c(params.residual_subtiles, epilogue.residual.data, epilogue.residual.row_stride);
}

PdlParams pdl_params(const Plan& plan, const KernelInputs& inputs) {
  const Pdl pdl = inputs.pdl == Pdl::automatic ? Pdl::on : inputs.pdl;
  const Schedule& schedule = plan.schedule;
  const bool has_little_left = inputs.constant_b && plan.kernel_problem.m <= kLargestDecodingM;
  // Tiles above one another ask the memory for the same lines.
  const auto sharers = double(has_little_left ? ceil_div(plan.kernel_problem.m, plan.config.tiling.m) : 1);
  const int step_bytes = StageGeometry(plan.spec.tiling, plan.spec.loop).b_bytes(schedule.box_n);
  return {.wait_first = pdl != Pdl::no_wait,
          .early_b = pdl == Pdl::off || pdl == Pdl::no_wait ? Early::nowhere
                     : inputs.constant_b                    ? Early::into_smem
                                                            : Early::into_l2,
          .release = pdl == Pdl::on             ? Release::near_end
                     : pdl == Pdl::at_beginning ? Release::after_wait
                                                : Release::on_exit,
          .release_lead = 1 + kReleaseLeadBytes / step_bytes,
          .most_early_steps = ceil_div(kMostEarlyBytes, step_bytes),
          .step_ns = static_cast<int>(schedule.tma->step_us * 1e3 / sharers / kEarlyPace),
          .lead_ns = has_little_left ? kLongLeadNs : kShortLeadNs};
}

}  // namespace

sm90_sm100::Params tma_params(const Plan& plan, const KernelInputs& inputs, int architecture) {
  const Problem& p = plan.kernel_problem;
  const Tiling& t = plan.config.tiling;
  const Schedule& schedule = plan.schedule;
  const TmaSchedule& tma = *schedule.tma;
  const int step_depth = t.k / size_of(p.a.type);

  Params params{};
  params.work = {.order = {.tiles_m = static_cast<u32>(ceil_div(p.m, t.m * t.cluster_m)),
                           .tiles_n = static_cast<u32>(ceil_div(p.n, schedule.box_n * t.cluster_n)),
                           .raster_group = static_cast<u32>(tma.raster_group)},
                 .m = static_cast<int>(p.m),
                 .n = static_cast<int>(p.c_cols()),
                 .k_steps = static_cast<int>(ceil_div(p.k, step_depth)),
                 .split_steps = static_cast<int>(schedule.split_depth / step_depth)};
  params.pdl = pdl_params(plan, inputs);
  params.box_m = tma.a_lines;
  params.box_n = tma.b_lines;
  params.stages = schedule.stages;
  params.barrier_offset = schedule.shared_bytes - kBarrierBytes;
  params.last_scale_block = static_cast<int>((p.k - 1) / kScaleBlock);
  const Strided<const void>& of_a = inputs.scales.a;
  params.copies_scales_in_bulk =
      of_a.data != nullptr &&
      has_rows_aligned_to(
          {of_a.data, DType::f32, params.last_scale_block + 1, p.m, of_a.col_stride, of_a.row_stride}, 16);
  params.streams_b = p.m <= kLargestStreamingM;
  params.epilogue = inputs.epilogue;
  params.scales = inputs.scales;
  encode(params.a, inputs.a, p.a.layout, tma.a_box, p.m, architecture);
  params.packed = inputs.packed;
  if (!p.b.packing.is_packed()) encode(params.b, inputs.b, p.b.layout, tma.b_box, p.c_cols(), architecture);
  if (plan.spec.store != Store::rows && !p.hooks.has_sink) encode_subtiles(params, plan, architecture);
  return params;
}

}  // namespace matmux::cuda
