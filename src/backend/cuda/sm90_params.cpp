#include "backend/cuda/sm90_params.hpp"

#include "backend/cuda/driver.hpp"
#include "matmux/device/sm100/geometry.hpp"
#include "plan/validate.hpp"

namespace matmux::cuda {
namespace {

/// Up to here, all blocks that need a line of b read it at about the same time.
constexpr std::int64_t kLargestStreamingM = 512;

/// What an SM streams while the next kernel is being launched.
constexpr int kReleaseLeadBytes = 48 << 10;

/// Early requests of b go out somewhat faster than the memory serves them, and about its latency ahead. The
/// lead is shorter where the loads that follow the wait have much to bring.
constexpr double kEarlyPace = 1.3;
constexpr int kLongLeadNs = 1200;
constexpr int kShortLeadNs = 700;
constexpr std::int64_t kLargestDecodingM = 64;

/// Boxes of `box_rows` by `box_cols` elements, each row swizzled within its own length. FP32 is rounded to
/// TF32.
void encode(sm90::TensorMap& map, const ConstView& matrix, int box_rows, int box_cols) {
  static_assert(sizeof(sm90::TensorMap) == sizeof(CUtensorMap) &&
                alignof(sm90::TensorMap) >= alignof(CUtensorMap));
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
}

/// Slices of `slice_lines` run to `extent`, which under swiglu is half of the lines.
void encode(sm90::Source& source, const ConstView& lines, Layout layout, int slice_lines,
            std::int64_t extent) {
  const int depth = sm90::kBlockBytes / size_of(lines.type);
  if (layout == Layout::transposed) return encode(source.whole, lines.transposed(), depth, sm90::kChunkLines);
  encode(source.whole, lines, slice_lines, depth);
  if (const auto left = static_cast<int>(extent % slice_lines); left > 0)
    encode(source.edge, lines, left, depth);
}

/// What one TMA store writes, along the rows and the columns of the matrix instruction.
std::pair<int, int> store_box(const Plan& plan) {
  const Tiling& t = plan.config.tiling;
  const Mainloop loop = plan.kernel_problem.mainloop();
  if (plan.config.family == Family::sm100_persistent)
    return {sm100::kWarpLanes, sm100::Geometry(t, loop, plan.schedule.store).piece_cols()};
  return {sm90::kSlabRows, sm90::PersistentGeometry(t, loop, plan.schedule.store).piece_cols()};
}

void encode_pieces(sm90::Params& params, const Plan& plan) {
  const Problem& p = plan.kernel_problem;
  const Tiling& t = plan.config.tiling;
  const std::pair box = store_box(plan);
  const DType unrounded = p.steps.out == DType::f32 ? DType::i32 : p.steps.out;
  const auto encode_like_c = [&](sm90::TensorMap& map, const void* data, std::int64_t row_stride) {
    encode(map, {data, unrounded, p.m, p.c_cols(), row_stride}, t.swap ? box.second : box.first,
           t.swap ? box.first : box.second);
  };
  const EpilogueParams& epilogue = params.epilogue;
  encode_like_c(params.c_pieces, epilogue.c.data, epilogue.c.row_stride);
  if (plan.schedule.store == Store::staged_residual)
    encode_like_c(params.residual_pieces, epilogue.residual.data, epilogue.residual.row_stride);
}

sm90::Overlap overlap_for(const Plan& plan, const KernelInputs& inputs) {
  using sm90::Early;
  using sm90::Release;
  const Pdl pdl = inputs.pdl == Pdl::automatic ? Pdl::on : inputs.pdl;
  const Schedule& schedule = plan.schedule;
  const bool has_little_left = inputs.constant_b && plan.kernel_problem.m <= kLargestDecodingM;
  // Tiles above one another ask the memory for the same lines.
  const auto sharers = double(has_little_left ? ceil_div(plan.kernel_problem.m, plan.config.tiling.m) : 1);
  return {.wait_first = pdl != Pdl::no_wait,
          .early_b = pdl == Pdl::off || pdl == Pdl::no_wait ? Early::nowhere
                     : inputs.constant_b                    ? Early::into_ring
                                                            : Early::into_l2,
          .release = pdl == Pdl::on             ? Release::near_end
                     : pdl == Pdl::at_beginning ? Release::after_wait
                                                : Release::on_exit,
          .release_lead = 1 + kReleaseLeadBytes / (schedule.box_n * plan.config.tiling.k),
          .step_ns = static_cast<int>(schedule.step_us * 1e3 / sharers / kEarlyPace),
          .lead_ns = has_little_left ? kLongLeadNs : kShortLeadNs};
}

}  // namespace

sm90::Params sm90_params(const Plan& plan, const KernelInputs& inputs) {
  const Problem& p = plan.kernel_problem;
  const Tiling& t = plan.config.tiling;
  const Schedule& schedule = plan.schedule;
  const int step_depth = t.k / size_of(p.a.type);

  sm90::Params params{};
  params.order = {.tiles_m = static_cast<u32>(ceil_div(p.m, t.m * t.cluster_m)),
                  .tiles_n = static_cast<u32>(ceil_div(p.n, schedule.box_n * t.cluster_n)),
                  .band_height = static_cast<u32>(schedule.band_height)};
  params.overlap = overlap_for(plan, inputs);
  params.k_steps = static_cast<int>(ceil_div(p.k, step_depth));
  params.split_steps = static_cast<int>(schedule.split_depth / step_depth);
  // A lone short tile is then a whole box, whose descriptor the kernel prefetches.
  params.box_m = t.cluster_n == 1 && p.a.layout == Layout::aligned
                     ? static_cast<int>(lesser<std::int64_t>(t.m, p.m))
                     : t.m;
  params.box_n = schedule.box_n;
  params.stages = schedule.stages;
  params.barrier_offset = schedule.shared_bytes - sm90::kBarrierBytes;
  params.last_scale_block = static_cast<int>((p.k - 1) / kScaleBlock);
  const Strided<const void>& of_a = inputs.scales.a;
  params.copies_scales_in_bulk =
      of_a.data != nullptr &&
      has_rows_aligned_to(
          {of_a.data, DType::f32, params.last_scale_block + 1, p.m, of_a.col_stride, of_a.row_stride}, 16);
  params.streams_b = p.m <= kLargestStreamingM;
  params.epilogue = inputs.epilogue;
  params.scales = inputs.scales;
  encode(params.a, inputs.a, p.a.layout, params.box_m / t.cluster_n, p.m);
  encode(params.b, inputs.b, p.b.layout, params.box_n / t.cluster_m / (p.is_gated() ? 2 : 1), p.c_cols());
  if (schedule.store != Store::rows && !p.hooks.has_sink) encode_pieces(params, plan);
  if (plan.config.family == Family::sm100_persistent) {  // where a block keeps its slice to itself
    params.box_m /= t.cluster_n;
    params.box_n /= t.cluster_m;
  }
  return params;
}

}  // namespace matmux::cuda
