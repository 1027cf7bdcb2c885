#include "verify/random_experts.hpp"

#include "verify/random_codes.hpp"

namespace matmux::verify {

MirroredIndices::MirroredIndices(const Context& context, std::int64_t rows, std::int64_t cols, bool is_64_bit)
    : context_(context),
      buffer_(context.allocate(rows * cols * (is_64_bit ? 8 : 4))),
      shape_{buffer_.get(), is_64_bit, rows, cols} {}

void MirroredIndices::assign(const std::vector<std::int64_t>& values) {
  values_ = values;
  const std::vector<int> narrow(values.begin(), values.end());
  if (shape_.is_64_bit) return context_.upload(buffer_.get(), values.data(), 8 * values.size());
  context_.upload(buffer_.get(), narrow.data(), 4 * narrow.size());
}

RandomExperts::RandomExperts(const Context& context, const Case& spec, std::int64_t count, float size,
                             std::mt19937& random)
    : count_(count), n_(spec.n), lines_(count * spec.n), biases_(count * spec.n) {
  if (spec.packing.is_packed() && spec.packing.format != Format::lossless) {
    draw_codes(context, spec, random);
  } else {
    draw_plain(context, spec, size, random);
  }
  if (!spec.bias) return;
  bias_ = draw_matrix(context, *spec.bias, count, spec.n, spec.values, random, spec.extras);
  for (std::int64_t i = 0; i < count * n_; ++i) biases_[i] = element(bias_->host(), i / n_, i % n_);
}

void RandomExperts::draw_codes(const Context& context, const Case& spec, std::mt19937& random) {
  RandomCodes codes(context, spec.packing, spec.group, count_ * n_, spec.k,
                    spec.values == Values::small_integers, random);
  for (std::int64_t n = 0; n < count_ * n_; ++n) {
    for (std::int64_t k = 0; k < spec.k; ++k) lines_[n].push_back(codes.value(n, k));
  }
  ConstCodes parts = codes.on_device();
  parts.codes = as_batch(parts.codes, count_);
  parts.scale = as_batch(parts.scale, count_);
  if (parts.zero) parts.zero = as_batch(*parts.zero, count_);
  if (parts.global_scale)
    parts.global_scale = as_batch(parts.global_scale->transposed(), count_).transposed();
  packed_ = pack_codes(parts, spec.packing.format, context, {.group = spec.group});
}

void RandomExperts::draw_plain(const Context& context, const Case& spec, float size, std::mt19937& random) {
  const bool is_lossless = spec.packing.is_packed();
  Placement placement = spec.b;
  placement.transposed = !placement.transposed;
  weight_ = draw_matrix(context, is_lossless ? DType::bf16 : spec.b_type, count_ * n_, spec.k, spec.values,
                        random, placement);
  if (is_lossless) packed_ = pack(as_batch(weight_->device(), count_), Format::lossless, context);

  const Scaling form = is_lossless ? Scaling::none : spec.scale_b;
  const float unit = spec.b_type == DType::i8 && spec.values == Values::normal ? size / 64 : size;
  const auto any = [&](std::int64_t = 0, std::int64_t = 0) {
    return draw_scale_near(unit, spec.values, random);
  };
  const std::int64_t rows = form == Scaling::block  ? ceil_div(n_, kScaleBlock)
                            : form == Scaling::line ? n_
                                                    : 1;
  const bool by_block = form == Scaling::block;
  if (form == Scaling::number) number_ = any();
  if (form != Scaling::none && form != Scaling::number)
    scale_
        .emplace(context, DType::f32, count_ * rows, by_block ? ceil_div(spec.k, kScaleBlock) : 1,
                 spec.extras)
        .fill(any);
  for (std::int64_t i = 0; i < count_ * n_; ++i) {
    lines_[i] = row_of(weight_->host(), i);
    const std::int64_t row = i / n_ * rows + (by_block ? i % n_ / kScaleBlock : i % n_ % rows);
    for (std::int64_t k = 0; k < spec.k; ++k)
      lines_[i][k] *= scale_ ? element(scale_->host(), row, by_block ? k / kScaleBlock : 0) : number_;
  }
}

Experts RandomExperts::on_device() const {
  Experts experts{packed_ ? packed_->view : as_batch(ConstView(weight_->device()), count_), number_};
  if (scale_) experts.scale = as_batch(scale_->device(), count_);
  if (bias_) experts.bias = as_batch(bias_->device(), count_);
  return experts;
}

}  // namespace matmux::verify
