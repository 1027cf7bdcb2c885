#include "timing/weights.hpp"

#include <algorithm>
#include <cmath>

#include "timing/workload.hpp"
#include "verify/random_experts.hpp"

namespace matmux::timing {
namespace {

/// The same weight with its zero points stored, as an asymmetric checkpoint has them.
PackedWeight with_zero_points(const PackedWeight& symmetric, const Context& context) {
  const ConstView& w = symmetric.view;
  const std::int64_t groups = ceil_div(w.cols, w.packed.group);
  std::vector<Buffer> memory;
  const auto stack = [&](DType type, std::int64_t cols) {
    memory.push_back(context.allocate(w.batch * w.rows * cols * size_of(type)));
    return verify::as_batch(View{memory.back().get(), type, w.batch * w.rows, cols}, w.batch);
  };
  const Codes parts{stack(DType::i8, w.cols / 2), stack(w.packed.packing.scale_type, groups)};
  unpack_codes(parts, w, context);
  const std::uint8_t eight = 8;
  context.upload(memory.emplace_back(context.allocate(1)).get(), &eight, 1);
  const ConstView zeros{memory.back().get(), DType::i8, w.rows, groups, 0, 0, w.batch, 0};
  return pack_codes({parts.codes, parts.scale, zeros}, Format::int4, context, {.group = w.packed.group});
}

}  // namespace

std::int64_t rotation_for(double bytes) {
  constexpr double rotated_bytes = 320e6, most_copies = 512;
  return static_cast<std::int64_t>(std::min(std::ceil(rotated_bytes / bytes), most_copies));
}

std::vector<double> fetch_row(const Context& context, const ConstView& on_device, std::int64_t row) {
  std::vector<std::byte> bytes(((on_device.cols - 1) * on_device.col_stride + 1) * size_of(on_device.type));
  context.download(bytes.data(), on_device.address(row, 0), bytes.size());
  return verify::row_of({bytes.data(), on_device.type, 1, on_device.cols, 0, on_device.col_stride}, 0);
}

Weights::Weights(OperandPool& pool, const Problem& p, std::int64_t matrices, std::int64_t copies)
    : context_(pool.context()), copies_(copies) {
  const Packing& packing = p.b.packing;
  const bool is_int4 = packing.format == Format::int4;
  OperandPool own(context_,
                  is_int4               ? packing.scale_type
                  : packing.is_packed() ? DType::bf16
                                        : p.b.type,
                  [&] { pool.interrupt(); });
  OperandPool& values = own.type() == pool.type() ? pool : own;
  const std::int64_t distinct = std::min(matrices, kDistinct);
  values.reserve(distinct * p.n * p.k);
  const View drawn = verify::as_batch(
      is_k_by_n(p) ? values.cut(0, distinct * p.k, p.n) : values.cut(0, distinct * p.n, p.k), distinct);
  PackedWeight few{nullptr, std::size_t(distinct * p.n * p.k * size_of(drawn.type)), drawn};
  if (packing.is_packed())
    few = pack(drawn, packing.format, context_,
               {.group = is_int4 ? std::optional<std::int64_t>(packing.scale_depth) : std::nullopt});
  if (packing.has_zeros) few = with_zero_points(few, context_);

  const std::int64_t matrix_bytes = static_cast<std::int64_t>(few.bytes) / distinct;
  pitch_ = round_up(matrices * matrix_bytes, kOperandAlignment);
  memory_ = context_.allocate(copies * pitch_);
  auto* const bytes = static_cast<std::byte*>(memory_.get());
  for (std::int64_t matrix = 0; matrix < matrices; matrix += distinct) {
    pool.interrupt();
    context_.upload(bytes + matrix * matrix_bytes, few.view.data,
                    std::min(distinct, matrices - matrix) * matrix_bytes);
  }
  for (std::int64_t index = 1; index < copies; ++index)
    context_.upload(bytes + index * pitch_, bytes, matrices * matrix_bytes);
  first_ = is_k_by_n(p) ? few.view : few.view.transposed();
  first_.data = bytes;
  first_.batch = matrices;
}

ConstView Weights::copy(std::int64_t index) const {
  ConstView b = first_;
  b.data = static_cast<const std::byte*>(b.data) + index % copies_ * pitch_;
  return b;
}

std::vector<std::vector<double>> Weights::columns(std::int64_t matrix,
                                                  std::span<const std::int64_t> which) const {
  ConstView lines = first_.matrix(matrix).transposed();
  Buffer unpacked;
  if (lines.is_packed()) {
    const DType type = lines.packed.packing.format == Format::lossless ? DType::bf16 : DType::f32;
    unpacked = context_.allocate(lines.rows * lines.cols * size_of(type));
    const View values{unpacked.get(), type, lines.rows, lines.cols};
    unpack(values, lines, context_);
    lines = values;
  }
  std::vector<std::vector<double>> found;
  for (const std::int64_t n : which) found.push_back(fetch_row(context_, lines, n));
  return found;
}

}  // namespace matmux::timing
