#include "verify/group_trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "support/parallel.hpp"

namespace matmux::verify {

GroupTrial::GroupTrial(const Context& context, const GroupCase& spec)
    : context_(context),
      spec_(spec),
      random_(spec.product.seed),
      b_(context, spec.product, spec.groups, 0.25F, random_),
      sizes_(context, 1, std::ssize(spec.sizes), spec.is_64_bit),
      a_(draw_matrix(context, spec.product.a_type, matrices() * spec.product.m, spec.product.k,
                     spec.product.values, random_, spec.product.a)),
      c_(context, spec.product.c_type, matrices() * spec.product.m,
         spec.product.n / (is_gated(spec.product.activation) ? 2 : 1), spec.product.c, 4096) {
  const Case& product = spec.product;
  const std::int64_t rows = c_.host().rows;
  sizes_.assign(spec.sizes);
  assign_groups();
  a_.fill([&](std::int64_t row, std::int64_t k) {
    return group_of_row_[row] < 0 && product.a_type != DType::i8 ? NAN : float(element(a_.host(), row, k));
  });
  if (product.scale_a == Scaling::line || product.scale_a == Scaling::block) {
    scale_a_
        .emplace(context, DType::f32, rows,
                 product.scale_a == Scaling::block ? ceil_div(product.k, kScaleBlock) : 1, product.extras)
        .fill([&](auto, auto) { return draw_scale_near(0.25F, product.values, random_); });
  }
  if (product.residual)
    residual_ =
        draw_matrix(context, *product.residual, rows, c_.host().cols, product.values, random_, product.c);
}

void GroupTrial::assign_groups() {
  const std::int64_t m = spec_.product.m;
  group_of_row_.assign(matrices() * m, -1);
  std::int64_t next = 0;
  for (std::int64_t group = 0; group < spec_.groups; ++group) {
    const std::int64_t size = spec_.grouping == Grouping::batched ? m : std::min(spec_.sizes[group], m);
    if (spec_.grouping == Grouping::offsets) {
      for (; next < size; ++next) group_of_row_[next] = group;
    } else {
      for (std::int64_t row = 0; row < size; ++row)
        group_of_row_[spec_.interleaves_rows ? row * spec_.groups + group : group * m + row] = group;
    }
  }
}

View GroupTrial::batch_of(const MirroredMatrix& rows) const {
  View batch = as_batch(rows.device(), matrices());
  if (spec_.interleaves_rows)
    batch.batch_stride = std::exchange(batch.row_stride, batch.row_stride * matrices());
  return batch;
}

Options GroupTrial::complete(Options options) const {
  const Case& product = spec_.product;
  const Experts b = b_.on_device();
  if (scale_a_) options.scale_a = batch_of(*scale_a_);
  options.scale_b = b.scale.tensor ? Scale(b.scale.tensor->transposed()) : b.scale;
  options.bias = b.bias;
  if (residual_) options.residual = batch_of(*residual_);
  options.activation = product.activation;
  options.limit = product.limit;
  options.interleaved = product.interleaved;
  options.fast_accum = product.fast_accum;
  options.tf32 = product.tf32;
  if (spec_.grouping == Grouping::offsets) options.offsets = sizes_.device();
  if (spec_.grouping == Grouping::counts) options.counts = sizes_.device();
  return options;
}

Problem GroupTrial::problem(const Options& options) const {
  return Problem::of(batch_of(c_), batch_of(a_), b_.on_device().weight.transposed(), complete(options));
}

std::optional<std::string> GroupTrial::judge_row(std::int64_t row, const Tolerance& tolerance) {
  const View c = c_.host();
  const std::int64_t group = group_of_row_[row];
  std::vector<double> a = row_of(a_.host(), row);
  for (std::int64_t k = 0; scale_a_ && k < std::ssize(a); ++k)
    a[k] *= element(scale_a_->host(), row, std::min(k / kScaleBlock, scale_a_->host().cols - 1));
  for (std::int64_t col = 0; col < c.cols; ++col) {
    if (group < 0) {
      const auto* bytes = static_cast<const unsigned char*>(c.address(row, col));
      if (std::count(bytes, bytes + size_of(c.type), kPoison) == size_of(c.type)) continue;
      return fmt::format("c[{},{}] belongs to no group, but was written", row, col);
    }
    const Expected expected = activated(spec_.product, col, [&](std::int64_t n) {
                                return dot(a, b_.line(group, n)).plus(b_.bias(group, n));
                              }).plus(residual_ ? element(residual_->host(), row, col) : 0);
    if (auto fault = tolerance.judge(element(c, row, col), expected, row, col)) return fault;
  }
  return std::nullopt;
}

std::optional<std::string> GroupTrial::run(const Options& options) {
  c_.poison();
  matmul(batch_of(c_), batch_of(a_), b_.on_device().weight.transposed(), context_, complete(options));
  c_.download();
  const Tolerance tolerance = tolerance_for(spec_.product, problem(options), context_.device());
  std::vector<std::optional<std::string>> faults(group_of_row_.size());
  parallel_for(std::ssize(faults), [&](std::int64_t row) { faults[row] = judge_row(row, tolerance); });
  if (!c_.surroundings_intact()) return "bytes outside c were written";
  const auto first = std::ranges::find_if(faults, [](const auto& fault) { return fault.has_value(); });
  return first == faults.end() ? std::nullopt : *first;
}

}  // namespace matmux::verify
