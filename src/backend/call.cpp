#include "backend/call.hpp"

#include <cmath>

#include "plan/packing.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr ScaleParam kOne{nullptr, 0, 1};

/// Block scales belong to the main loop, and leave the epilogue a one.
ScaleParam scale_param(const Scale& scale, bool is_block_scaled, std::int64_t ConstView::*stride) {
  if (!scale.tensor) return {nullptr, 0, scale.number};
  return is_block_scaled
             ? kOne
             : ScaleParam{static_cast<const float*>(scale.tensor->data), (*scale.tensor).*stride, 1};
}

/// What the epilogue has left to do for a packed weight: to undo its factor, and to apply NVFP4's global
/// scale.
ScaleParam packed_scale(const PackedMatrix& weight, const Problem& problem) {
  return {problem.ops.channel_scale ? reinterpret_cast<const float*>(weight.tail()) : nullptr, 1,
          1 / weight.factor};
}

}  // namespace

PackedMatrix Call::packed_matrix() const {
  if (!b.is_packed()) return {};
  PackedMatrix matrix = PackedMatrix::at(b.data, b.packed.packing, b.cols, b.rows);
  matrix.factor = std::ldexp(1.0F, -decoding_for(b.packed, a.type).shift);
  return matrix;
}

EpilogueParams Call::epilogue(const Problem& problem) const {
  return {.ops = problem.ops,
          .m = static_cast<int>(c.rows),
          .n = static_cast<int>(c.cols),
          .c = strided(c),
          .scale_a = scale_param(options.scale_a, problem.a.block_scaled, &ConstView::row_stride),
          .scale_b = b.is_packed()
                         ? packed_scale(packed_matrix(), problem)
                         : scale_param(options.scale_b, problem.b.block_scaled, &ConstView::col_stride),
          .out_scale = scale_param(options.out_scale, false, &ConstView::row_stride),
          .bias = strided(options.bias.value_or(ConstView{})),
          .residual = strided(options.residual.value_or(ConstView{}))};
}

BlockScales Call::block_scales(const Problem& problem) const {
  BlockScales scales{};
  if (problem.a.block_scaled) scales.a = strided(*options.scale_a.tensor);
  if (problem.b.block_scaled) scales.b = strided(options.scale_b.tensor->transposed());
  return scales;
}

Buffer Call::callers_scratch(std::int64_t bytes) const {
  if (options.allocator == nullptr || bytes == 0) return nullptr;
  Buffer memory = options.allocator->borrow(static_cast<std::size_t>(bytes), options.stream);
  if (!memory || reinterpret_cast<std::uintptr_t>(memory.get()) % 256 != 0) {
    fail(ErrorKind::argument, "matmul: the allocator must give {} bytes aligned to 256, but it gave {}",
         bytes, memory.get());
  }
  return memory;
}

EpilogueParams no_epilogue(const Problem& kernel_problem, void* planes) {
  return {kernel_problem.ops,
          static_cast<int>(kernel_problem.m),
          static_cast<int>(kernel_problem.n),
          {planes, kernel_problem.n, 1},
          kOne,
          kOne,
          kOne,
          {},
          {}};
}

}  // namespace matmux
