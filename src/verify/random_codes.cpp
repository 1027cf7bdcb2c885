#include "verify/random_codes.hpp"

#include <array>
#include <cmath>

namespace matmux::verify {

RandomCodes::RandomCodes(const Context& context, const Packing& packing, std::int64_t group, std::int64_t n,
                         std::int64_t k, bool is_exact, std::mt19937& random)
    : format_(packing.format),
      group_(group),
      codes_(context, DType::i8, n, k / 2),
      scale_(context, packing.scale_type, n, ceil_div(k, group)) {
  const auto below = [&](int limit) { return int(random() % limit); };
  const auto near_one = [&] {
    return std::exp2(is_exact ? float(below(3) - 1) : float(below(2001) - 1000) / 1000);
  };
  const auto as_byte = [](int value) { return float(static_cast<Int8>(value)); };
  codes_.fill([&](auto, auto) { return as_byte(below(256)); });
  scale_.fill([&](auto, auto) {
    if (format_ == Format::mxfp4) return as_byte((is_exact ? 126 : 124) + below(3));
    return near_one() * (is_exact ? 1.0F : format_ == Format::int4 ? 0.2F : 100.0F);
  });
  if (packing.has_zeros)
    zero_.emplace(context, DType::i8, n, ceil_div(k, group)).fill([&](auto, auto) { return below(16); });
  if (format_ == Format::nvfp4)
    global_scale_.emplace(context, DType::f32, 1, n).fill([&](auto, auto) {
      return near_one() * (is_exact ? 1.0F : 0.003F);
    });
}

float RandomCodes::value(std::int64_t n, std::int64_t k) {
  constexpr std::array magnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const auto byte_at = [&](MirroredMatrix& bytes, std::int64_t col) {
    return int(element(bytes.host(), n, col)) & 255;
  };
  const int code = byte_at(codes_, k / 2) >> k % 2 * 4 & 15;
  const double scale = format_ == Format::mxfp4 ? std::exp2(byte_at(scale_, k / group_) - 127)
                                                : element(scale_.host(), n, k / group_);
  if (format_ == Format::int4) return float((code - (zero_ ? byte_at(*zero_, k / group_) : 8)) * scale);
  return float((code < 8 ? 1 : -1) * magnitudes[code % 8] * scale *
               (global_scale_ ? element(global_scale_->host(), 0, n) : 1));
}

ConstCodes RandomCodes::on_device() const {
  ConstCodes parts{codes_.device(), scale_.device()};
  if (zero_) parts.zero = zero_->device();
  if (global_scale_) parts.global_scale = global_scale_->device();
  return parts;
}

PackedWeight RandomCodes::pack(const Context& context) const {
  return pack_codes(on_device(), format_, context, {.group = group_});
}

}  // namespace matmux::verify
