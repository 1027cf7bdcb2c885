#include "plan/packing.hpp"

#include <algorithm>
#include <numeric>

#include "matmux/pack.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

/// The exponents of the scales that a 16-bit type can take without losing a bit, or overflowing in a decoder.
/// A shift brings the greatest scale to the top of this window.
struct ScaleWindow {
  int least, greatest;
};

ScaleWindow window_for(const Packing& packing, DType a) {
  const bool is_bf16 = a == DType::bf16;
  // The multiplier of an FP4 code is its scale times 2^(bias - 1), so the scale must be at most 2.
  if (packing.format == Format::mxfp4) return {is_bf16 ? -125 : -23, 1};
  // An INT4 code is decoded as a subnormal, whose multiplier is its scale times 2^133.
  if (is_bf16) return {-110, -7};
  // An FP32 scale is split in two FP16 parts, and the lower one needs room below the upper.
  return {a == DType::f16 && packing.scale_type == DType::f32 ? -7 : -14, 11};
}

}  // namespace

Decoding decoding_for(const PackedForm& form, DType a) {
  constexpr Decoding exact{DType::f32, 0};
  constexpr int greatest_shift = 100;
  if (form.packing.format == Format::lossless) return {DType::bf16, 0};
  if (a == DType::f32) return exact;
  // Every E4M3 scale fits under one shift. The decoder has no room for its sign.
  if (form.packing.format == Format::nvfp4) return form.has_negative_scale ? exact : Decoding{a, 8};

  const ScaleWindow window = window_for(form.packing, a);
  // BF16 has FP32's range, so larger weights than the real ones could overflow a sum that would otherwise
  // fit.
  const int least_shift = a == DType::bf16 ? 0 : -greatest_shift;
  const int shift = std::clamp(form.greatest_exponent - window.greatest, least_shift, greatest_shift);
  const bool fits =
      form.least_exponent - shift >= window.least && form.greatest_exponent - shift <= window.greatest;
  return fits ? Decoding{a, shift} : exact;
}

double bytes_per_element(const Operand& operand) {
  return operand.packing.is_packed() ? operand.packing.unit_bytes() / double{kUnitRows * kUnitDepth}
                                     : size_of(operand.type);
}

Packing packing_of(Format format, std::optional<std::int64_t> group, DType scale_type, bool has_zeros) {
  if (format == Format::int4) {
    if (group && (*group < 32 || *group % 32 != 0))
      fail(ErrorKind::argument, "pack: int4's group must be a multiple of 32, or K, but it is {}", *group);
    return {format, static_cast<u8>(std::gcd(group.value_or(kUnitDepth), kUnitDepth)), scale_type, has_zeros};
  }
  if (format == Format::plain) return {};
  const Packing packing = format == Format::mxfp4   ? Packing{format, 32}
                          : format == Format::nvfp4 ? Packing{format, 16, DType::e4m3}
                                                    : Packing{format};
  if (group && format == Format::lossless)
    fail(ErrorKind::argument, "pack: lossless has no groups, but group is {}", *group);
  if (group && *group != packing.scale_depth)
    fail(ErrorKind::argument, "pack: {}'s group is {}, but group is {}", name_of(format), packing.scale_depth,
         *group);
  return packing;
}

}  // namespace matmux
