#include "backend/call.hpp"

#include <cmath>

#include "plan/groups.hpp"
#include "plan/packing.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr ScaleParam kOne{nullptr, 0, 1};

/// Block scales belong to the main loop, and leave the epilogue a one.
ScaleParam scale_param(const Scale& scale, bool is_block_scaled) {
  if (!scale.tensor) return {nullptr, 0, scale.number};
  if (is_block_scaled) return kOne;
  const ConstView& view = *scale.tensor;
  return {static_cast<const float*>(view.data),
          view.rows > 1   ? view.row_stride
          : view.cols > 1 ? view.col_stride
                          : 0,
          1, strided(view).batch_stride};
}

/// What the epilogue has left to do for a packed weight: to undo its factor, and to apply NVFP4's global
/// scale.
ScaleParam packed_scale(const PackedMatrix& weight, const Problem& problem) {
  return {problem.ops.channel_scale ? reinterpret_cast<const float*>(weight.tail()) : nullptr, 1,
          1 / weight.factor, weight.batch_stride / 4};
}

}  // namespace

PackedMatrix Call::packed_matrix() const {
  if (!b.is_packed()) return {};
  PackedMatrix matrix = PackedMatrix::at(b.data, b.packed.packing, b.cols, b.rows);
  matrix.factor = std::ldexp(1.0F, -decoding_for(b.packed, a.type).shift);
  matrix.batch_stride = strided(b).batch_stride;
  return matrix;
}

EpilogueParams Call::epilogue(const Problem& problem) const {
  return {.ops = problem.ops,
          .m = static_cast<int>(c.rows),
          .n = static_cast<int>(c.cols),
          .c = strided(c),
          .scale_a = scale_param(options.scale_a, problem.a.block_scaled),
          .scale_b = b.is_packed() ? packed_scale(packed_matrix(), problem)
                                   : scale_param(options.scale_b, problem.b.block_scaled),
          .out_scale = scale_param(options.out_scale, false),
          .bias = strided(options.bias.value_or(ConstView{})),
          .residual = strided(options.residual.value_or(ConstView{})),
          .limit = options.limit.value_or(0)};
}

ListParams Call::list_params(const Plan& plan, void* memory) const {
  return {options.offsets ? *options.offsets : options.counts.value(), static_cast<int>(c.rows),
          TileList::at(memory, cluster_rows(plan.config.tiling))};
}

EpilogueParams adding_epilogue(const EpilogueOps& ops, const View& c,
                               const std::optional<ConstView>& residual) {
  return {ops,
          static_cast<int>(c.rows),
          static_cast<int>(c.cols),
          strided(c),
          kOne,
          kOne,
          kOne,
          {},
          strided(residual.value_or(ConstView{}))};
}

BlockScales Call::block_scales(const Problem& problem) const {
  BlockScales scales{};
  if (problem.a.block_scaled && options.scale_a.tensor) scales.a = strided(*options.scale_a.tensor);
  if (problem.b.block_scaled) scales.b = strided(options.scale_b.tensor->transposed());
  return scales;
}

Buffer borrow_from(Allocator* allocator, std::int64_t bytes, Stream stream) {
  if (allocator == nullptr || bytes == 0) return nullptr;
  Buffer memory = allocator->borrow(static_cast<std::size_t>(bytes), stream);
  if (!memory || reinterpret_cast<std::uintptr_t>(memory.get()) % 256 != 0) {
    fail(ErrorKind::argument, "matmul: the allocator must give {} bytes aligned to 256, but it gave {}",
         bytes, memory.get());
  }
  return memory;
}

EpilogueParams no_epilogue(const Problem& kernel_problem, void* planes) {
  return adding_epilogue(kernel_problem.ops,
                         {planes, kernel_problem.ops.out, kernel_problem.m, kernel_problem.n}, {});
}

}  // namespace matmux
