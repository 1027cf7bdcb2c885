#include "backend/cuda/tma_params.hpp"

#include <array>
#include <cmath>

#include "backend/cuda/driver.hpp"
#include "matmux/device/sm90_sm100/geometry.hpp"
#include "plan/groups.hpp"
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

/// What a kernel's tensor maps have in common.
struct MapForm {
  int architecture;
  bool is_batched;         ///< They have a third dimension, even for one matrix.
  bool is_ragged = false;  ///< See tma_store_ragged().
};

/// A matrix that a whole batch shares is described once.
int last_matrix(const ConstView& view) {
  return view.batch_stride != 0 ? static_cast<int>(view.batch) - 1 : 0;
}

/// Boxes of `box_rows` by `box_cols` elements, each row swizzled within its own length. FP32 is rounded to
/// TF32.
void encode(TensorMap& map, const ConstView& matrix, int box_rows, int box_cols, const MapForm& form) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));
  const std::int64_t size = size_of(matrix.type);
  const std::int64_t pitch = matrix.rows > 1 ? matrix.row_stride * size : round_up(matrix.cols * size, 16);
  const std::int64_t batch_pitch = last_matrix(matrix) > 0 ? matrix.batch_stride * size : pitch;
  const auto [cols, rows, matrices] =
      std::array{cuuint64_t(matrix.cols), cuuint64_t(matrix.rows), cuuint64_t(last_matrix(matrix)) + 1};
  const auto extents = form.is_ragged ? std::array{cols, cuuint64_t(box_rows), rows + 1, matrices}
                                      : std::array{cols, rows, matrices, cuuint64_t{1}};
  const std::array strides{cuuint64_t(pitch), cuuint64_t(form.is_ragged ? pitch : batch_pitch),
                           cuuint64_t(batch_pitch)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const cuuint32_t dimensions = form.is_ragged ? 4 : form.is_batched ? 3 : 2;
  auto* start = reinterpret_cast<void*>(reinterpret_cast<std::intptr_t>(matrix.data) -
                                        (form.is_ragged ? box_rows * pitch : 0));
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
            reinterpret_cast<CUtensorMap*>(&map), type, dimensions, start, extents.data(), strides.data(),
            box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe an operand to TMA");
  correct_tensor_map(map, (matrix.rows - 1) * pitch + matrix.cols * size, form.architecture);
}

/// Slices of `slice_lines` run to `extent`, which is half of the lines where b has two halves.
void encode(OperandMaps& maps, const ConstView& lines, Layout layout, int slice_lines, std::int64_t extent,
            const MapForm& form) {
  const int depth = kBlockBytes / size_of(lines.type);
  if (layout == Layout::mn_major) return encode(maps.whole, lines.transposed(), depth, kChunkLines, form);
  encode(maps.whole, lines, slice_lines, depth, form);
  if (const auto left = static_cast<int>(extent % slice_lines); left > 0)
    encode(maps.edge, lines, left, depth, form);
}

void encode_subtiles(Params& params, const Plan& plan, const MapForm& form) {
  const Problem& p = plan.kernel_problem;
  const Tiling& t = plan.config.tiling;
  const TmaSchedule& tma = *plan.schedule.tma;
  const DType unrounded = p.ops.out == DType::f32 ? DType::i32 : p.ops.out;
  const auto encode_like_c = [&](TensorMap& map, const auto& like_c, bool is_ragged) {
    const ConstView view{like_c.data,       unrounded, p.m,     p.c_cols(),
                         like_c.row_stride, 1,         p.batch, like_c.batch_stride};
    encode(map, view, t.swap ? tma.store_cols : tma.store_rows, t.swap ? tma.store_rows : tma.store_cols,
           {form.architecture, form.is_batched, is_ragged});
    return last_matrix(view);
  };
  const EpilogueParams& epilogue = params.epilogue;
  encode_like_c(params.c_subtiles, epilogue.c, lists_tiles(p.grouping));
  if (plan.spec.store == Store::staged_residual)
    params.last_of_residual = encode_like_c(params.residual_subtiles, epilogue.residual, false);
}

PdlParams pdl_params(const Plan& plan, const KernelInputs& inputs) {
  const Pdl pdl = inputs.pdl == Pdl::automatic ? Pdl::on : inputs.pdl;
  const Schedule& schedule = plan.schedule;
  const Problem& p = plan.kernel_problem;
  // A block cannot ask for weights before it knows whose they are.
  const bool knows_its_tile =
      inputs.groups.is_ready || p.grouping == Grouping::none || p.grouping == Grouping::batched;
  const bool has_little_left = inputs.constant_b && likely_group_rows(p) <= kLargestDecodingM;
  // Tiles above one another ask the memory for the same lines.
  const auto sharers = has_little_left ? std::ceil(likely_group_rows(p) / plan.config.tiling.m) : 1;
  const int step_bytes = StageGeometry(plan.spec.tiling, plan.spec.loop).b_bytes(schedule.box_n);
  return {.wait_first = pdl != Pdl::no_wait,
          .early_b = pdl == Pdl::off || pdl == Pdl::no_wait || !knows_its_tile ? Early::nowhere
                     : inputs.constant_b                                       ? Early::into_smem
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
                 .n = static_cast<int>(p.has_halves() ? p.c_cols() : p.n),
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
      of_a.data != nullptr && (p.grouping == Grouping::none || batches_rows(p.grouping)) &&
      has_rows_aligned_to({of_a.data, DType::f32, params.last_scale_block + 1, p.m, of_a.col_stride,
                           of_a.row_stride, p.batch, of_a.batch_stride},
                          16);
  params.streams_b = likely_group_rows(p) <= kLargestStreamingM;
  params.epilogue = inputs.epilogue;
  params.scales = inputs.scales;
  params.groups = inputs.groups;
  params.last_of_a = last_matrix(inputs.a);
  params.last_of_b = last_matrix(inputs.b);
  params.rows_of_a = strided(inputs.a);
  params.k = static_cast<int>(p.k);
  const MapForm form{architecture, p.grouping != Grouping::none};
  if (plan.spec.loop.loads_a_by_tma()) encode(params.a, inputs.a, p.a.layout, tma.a_box, p.m, form);
  params.packed = inputs.packed;
  if (!p.b.packing.is_packed()) encode(params.b, inputs.b, p.b.layout, tma.b_box, params.work.n, form);
  if (plan.spec.store != Store::rows && !p.hooks.has_sink) encode_subtiles(params, plan, form);
  return params;
}

}  // namespace matmux::cuda
