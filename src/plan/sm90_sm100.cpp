#include "plan/sm90_sm100.hpp"

#include <algorithm>
#include <cmath>

namespace matmux::sm90_sm100 {

double soft_max(std::initializer_list<double> limits, double sharpness) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, sharpness);
  return std::pow(sum, 1 / sharpness);
}

std::string_view operand_refusal(const Problem& p) {
  constexpr std::int64_t largest_extent = kMaxExtent - 4096;      // so that a tile's far corner fits an int
  constexpr std::int64_t largest_output = std::int64_t{1} << 36;  // so that the count of blocks does
  if (p.mainloop().multiplied_type() == DType::f32 && !p.mainloop().tf32)
    return "tensor cores have no exact FP32";
  if (p.m == 0 || p.n == 0 || p.k == 0) return "the product is empty";
  for (const Operand& operand : {p.a, p.b}) {
    if (is_fnuz(operand.type)) return "the tensor cores read FP8 in the OCP formats, not FNUZ";
    if (operand.layout == Layout::mn_major && size_of(operand.type) != 2)
      return "only 16-bit operands are read transposed";
    if (operand.layout == Layout::k_major_unaligned || operand.layout == Layout::strided) {
      return "TMA needs a contiguous axis, and addresses and strides that are multiples of 16 bytes";
    }
  }
  if (p.has_halves() && p.b.layout == Layout::mn_major && p.c_cols() % 8 != 0)
    return "the second half of b is not aligned for TMA";
  if (p.has_halves() && p.block_scaled() && p.c_cols() % kScaleBlock != 0)
    return "the second half of b starts inside a block of scales";
  if (std::max({p.m, p.n, p.k}) > largest_extent ||
      double(p.batch) * double(p.m * p.n) > double(largest_output)) {
    return "the problem is too large for 32-bit tile coordinates";
  }
  return {};
}

int raster_group(const Tiling& t, const Problem& p) {
  constexpr std::int64_t resident_bytes = 16 << 20;
  constexpr std::int64_t fewest_rows = 2048;
  const std::int64_t groups = ceil_div(p.m, max(fewest_rows, resident_bytes / (p.k * size_of(p.a.type))));
  return static_cast<int>(ceil_div(ceil_div(p.m, t.m * t.cluster_m), groups));
}

Store fastest_store(const Problem& p) {
  const EpilogueOps& ops = p.ops;
  if (ops.interleaved || (p.hooks.are_compiled && !ops.are_linear())) return Store::rows;
  if (p.hooks.has_sink) return ops.vectorized && !ops.has_residual ? Store::staged : Store::rows;
  // TMA writes whole units of 16 bytes.
  const int size = size_of(ops.out);
  if (!p.c_is_aligned || p.c_cols() * size % 16 != 0) return Store::rows;
  if (ops.has_residual) return size == 2 && ops.residual == ops.out ? Store::staged_residual : Store::rows;
  if (size == 2) return Store::staged;
  if (is_fnuz(ops.out)) return Store::rows;
  return p.hooks.are_compiled ? Store::rows : size == 1 ? Store::staged_bytes : Store::staged_words;
}

}  // namespace matmux::sm90_sm100
