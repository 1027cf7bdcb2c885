#include "matmux/pack.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "api/state.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

constexpr std::initializer_list<DType> kWideFloats = {DType::bf16, DType::f16, DType::f32};

/// A lossless weight stays plain if it would take more of its bytes than this, or if more of its units than
/// this have so many exceptions that the kernel must fetch some from global memory.
constexpr double kLargestLosslessShare = 0.76;
constexpr double kLargestShareOfLongLists = 0.125;

Stack stack_of(const ConstView& view) {
  return {{const_cast<void*>(view.data), view.row_stride, view.col_stride}, view.batch_stride, view.type};
}

/// Checks a view that has a matrix for each of the weight's.
void check_part(std::string_view operation, std::string_view name, const ConstView& view, std::int64_t batch,
                std::int64_t rows, std::int64_t cols, std::initializer_list<DType> types) {
  const Argument part{operation, name, view};
  part.require_addressable(Takes::batch);
  part.require_batch(batch);
  part.require_shape(rows, cols);
  if (view.type != DType::i8 && *types.begin() == DType::i8)
    fail(ErrorKind::type, "{}: {} must be bytes, but it is {}", operation, name, name_of(view.type));
  part.require_type(types);
}

void check_codes(std::string_view operation, const ConstCodes& parts, const PackParams& p) {
  const Format format = p.packing.format;
  const std::int64_t groups = ceil_div(p.k, p.group);
  check_part(operation, "codes", parts.codes, p.matrices, p.n, p.k / 2, {DType::i8});
  check_part(operation, "scale", parts.scale, p.matrices, p.n, groups, {p.packing.scale_type});
  if (parts.zero.has_value() != p.packing.has_zeros)
    fail(ErrorKind::argument, "{}: this {} weight has {} zero points", operation, name_of(format),
         parts.zero ? "no" : "its own");
  if (parts.zero) check_part(operation, "zero", *parts.zero, p.matrices, p.n, groups, {DType::i8});
  if (parts.global_scale.has_value() != (format == Format::nvfp4))
    fail(ErrorKind::argument, "{}: {} {} global_scale", operation, name_of(format),
         parts.global_scale ? "has no" : "needs a");
  if (parts.global_scale)
    check_part(operation, "global_scale", *parts.global_scale, p.matrices, 1, p.n, {DType::f32});
}

void use_codes(PackParams& p, const ConstCodes& parts) {
  p.codes = stack_of(parts.codes);
  p.scale = stack_of(parts.scale);
  p.zero = stack_of(parts.zero.value_or(ConstView{}));
  p.global_scale = stack_of(parts.global_scale.value_or(ConstView{}));
}

/// One call of pack() or pack_codes().
class PackJob {
 public:
  PackJob(Backend& backend, const ConstView& rows, std::int64_t k, Format format, DType scale_type,
          bool has_zeros, const PackOptions& options)
      : backend_(backend), options_(options) {
    if (format == Format::plain)
      fail(ErrorKind::argument, "pack: the format must be int4, mxfp4, nvfp4 or lossless");
    if (rows.empty() || k > kMaxExtent)
      fail(ErrorKind::argument, "pack: a weight's extents must be from 1 to {}, but (E,N,K) is ({},{},{})",
           kMaxExtent, rows.batch, rows.rows, k);
    if (format != Format::lossless && k % 2 != 0)
      fail(ErrorKind::argument, "pack: {} needs an even K, but K is {}", name_of(format), k);
    const bool is_one_group = format == Format::int4 && options.group >= k;
    p_.packing = packing_of(format, is_one_group ? std::nullopt : options.group, scale_type, has_zeros);
    p_.matrices = rows.batch;
    p_.n = rows.rows;
    p_.k = k;
    p_.group = is_one_group ? k : options.group.value_or(p_.packing.scale_depth);
    summaries_ = backend.allocate(p_.matrices * sizeof(PackSummary));
    p_.summaries = static_cast<PackSummary*>(summaries_.get());
  }

  PackedWeight from_codes(const ConstCodes& parts) {
    check_codes("pack", parts, p_);
    use_codes(p_, parts);
    const std::int64_t tail_bytes = p_.packing.format == Format::nvfp4 ? round_up(p_.n, kUnitRows) * 4 : 0;
    PackedWeight packed = allocate(tail_bytes);
    const PackSummary found = run({PackPass::lay_out});
    if (found.peak >= detail::kFloatInfinity) {
      fail(ErrorKind::argument, "pack: {}",
           p_.wide.first.data != nullptr ? "the weight holds Inf or NaN" : "a scale is Inf or NaN");
    }
    if (found.largest_zero > 15)
      fail(ErrorKind::argument, "pack: a zero point must be from 0 to 15, but one is {}", found.largest_zero);
    const auto exponent_of = [](u32 bits) { return static_cast<short>(int(bits >> 23) - 127); };
    PackedForm& form = packed.view.packed;
    form.greatest_exponent = exponent_of(found.peak);
    form.least_exponent =
        exponent_of(~found.not_least);  // Without any weights, this is above every exponent.
    form.has_negative_scale = found.has_negative_scale != 0;
    return packed;
  }

  PackedWeight from_wide(const ConstView& weight) {
    p_.wide = stack_of(weight);
    if (p_.packing.format == Format::lossless) return compress(weight);
    std::vector<Buffer> temporaries;
    const auto temporary = [&](DType type, std::int64_t rows, std::int64_t cols) {
      temporaries.push_back(backend_.allocate(p_.matrices * rows * cols * size_of(type)));
      return ConstView{temporaries.back().get(), type, rows, cols, cols, 1, p_.matrices, rows * cols};
    };
    ConstCodes parts{temporary(DType::i8, p_.n, p_.k / 2),
                     temporary(p_.packing.scale_type, p_.n, ceil_div(p_.k, p_.group))};
    if (p_.packing.format == Format::nvfp4) parts.global_scale = temporary(DType::f32, 1, p_.n);
    use_codes(p_, parts);
    parts.global_scale ? run({PackPass::find_peak, PackPass::quantize}) : run({PackPass::quantize});
    return from_codes(parts);
  }

 private:
  [[nodiscard]] std::int64_t units_bytes() const {
    return PackedMatrix::at(nullptr, p_.packing, p_.n, p_.k).tail_offset;
  }

  [[nodiscard]] PackedWeight allocate_bytes(std::int64_t bytes) const {
    const auto size = static_cast<std::size_t>(bytes);
    Buffer memory = options_.allocator != nullptr ? options_.allocator->borrow(size, options_.stream)
                                                  : backend_.allocate(size);
    if (!memory || reinterpret_cast<std::uintptr_t>(memory.get()) % 16 != 0)
      fail(ErrorKind::argument, "pack: the allocator must give {} aligned bytes, but it gave {}", bytes,
           memory.get());
    return {std::move(memory), size, {}};
  }

  PackedWeight allocate(std::int64_t tail_bytes) {
    p_.matrix_bytes = units_bytes() + round_up(tail_bytes, 16);
    PackedWeight packed = allocate_bytes(p_.matrices * p_.matrix_bytes);
    p_.units = static_cast<u8*>(packed.memory.get());
    packed.view = {p_.units,
                   DType::i8,
                   p_.n,
                   p_.k,
                   0,
                   1,
                   p_.matrices,
                   p_.matrix_bytes,
                   {.packing = p_.packing, .group = int(p_.group), .n = int(p_.n), .k = int(p_.k)}};
    return packed;
  }

  PackedWeight compress(const ConstView& weight) {
    Argument{"pack", "a lossless weight", weight}.require_type({DType::bf16});
    const PackSummary found = run({PackPass::count_exceptions});
    const std::int64_t tail_bytes = std::int64_t{found.tail_words} * 4;
    const bool is_small =
        double(units_bytes() + round_up(tail_bytes, 16)) <= kLargestLosslessShare * 2 * double(p_.n * p_.k);
    const bool is_fast =
        found.long_lists <= kLargestShareOfLongLists * double(p_.items_per_matrix(PackPass::compress));
    if (is_small && is_fast) {
      PackedWeight packed = allocate(tail_bytes);
      run({PackPass::compress});
      return packed;
    }
    PackedWeight plain = allocate_bytes(p_.matrices * p_.n * p_.k * 2);
    plain.view = {plain.memory.get(), DType::bf16, p_.n, p_.k, p_.k, 1, p_.matrices, p_.n * p_.k};
    p_.codes = stack_of(plain.view);
    run({PackPass::copy});
    return plain;
  }

  /// Runs passes from empty summaries, waits for them, and returns the greatest of each finding over the
  /// matrices.
  PackSummary run(std::initializer_list<PackPass> passes) {
    std::vector<PackSummary> each(p_.matrices);
    backend_.copy(p_.summaries, each.data(), each.size() * sizeof(PackSummary));
    for (const PackPass pass : passes) backend_.pack(pass, p_, options_.stream);
    backend_.synchronize();
    backend_.copy(each.data(), p_.summaries, each.size() * sizeof(PackSummary));
    PackSummary all{};
    for (const PackSummary& one : each) {
      for (const auto field :
           {&PackSummary::peak, &PackSummary::not_least, &PackSummary::has_negative_scale,
            &PackSummary::largest_zero, &PackSummary::tail_words, &PackSummary::long_lists})
        all.*field = std::max(all.*field, one.*field);
    }
    return all;
  }

  Backend& backend_;
  const PackOptions& options_;
  PackParams p_{};
  Buffer summaries_;
};

PackParams params_of(std::string_view operation, const ConstView& packed) {
  Argument{operation, "the packed weight", packed}.require_addressable(Takes::batch_or_packed);
  if (packed.is_packed() && packed.col_stride != 1)
    fail(ErrorKind::argument, "{}: the packed weight must be (N,K), but it is transposed", operation);
  return {.packing = packed.packed.packing,
          .matrices = packed.batch,
          .n = packed.rows,
          .k = packed.cols,
          .group = packed.packed.group,
          .units = static_cast<u8*>(const_cast<void*>(packed.data)),
          .matrix_bytes = packed.batch_stride};
}

void check_destination(std::string_view operation, std::string_view name, const ConstView& view,
                       const ConstView& packed) {
  const Argument destination{operation, name, view};
  destination.require_distinct_elements();
  destination.require_apart_from({operation, "the packed weight", packed});
}

}  // namespace

PackedWeight pack(const ConstView& weight, Format format, const Context& context,
                  const PackOptions& options) {
  check_part("pack", "the weight", weight, weight.batch, weight.rows, weight.cols, kWideFloats);
  return PackJob(detail::backend_of(context), weight, weight.cols, format, weight.type, false, options)
      .from_wide(weight);
}

PackedWeight pack_codes(const ConstCodes& checkpoint, Format format, const Context& context,
                        const PackOptions& options) {
  if (format == Format::lossless)
    fail(ErrorKind::argument, "pack: lossless takes a BF16 weight, not codes and scales");
  Argument{"pack", "codes", checkpoint.codes}.require_addressable(Takes::batch);
  if (format == Format::int4) Argument{"pack", "scale", checkpoint.scale}.require_type(kWideFloats);
  return PackJob(detail::backend_of(context), checkpoint.codes, 2 * checkpoint.codes.cols, format,
                 checkpoint.scale.type, checkpoint.zero.has_value(), options)
      .from_codes(checkpoint);
}

void unpack(const View& weight, const ConstView& packed, const Context& context, Stream stream) {
  PackParams p = params_of("unpack", packed);
  const bool is_bf16 = !packed.is_packed() || p.packing.format == Format::lossless;
  if (!packed.is_packed())
    Argument{"unpack", "a weight that stayed plain", packed}.require_type({DType::bf16});
  check_part("unpack", "the weight", weight, p.matrices, p.n, p.k,
             is_bf16 ? std::initializer_list<DType>{DType::bf16} : kWideFloats);
  check_destination("unpack", "the weight", weight, packed);
  p.wide = stack_of(packed.is_packed() ? ConstView(weight) : packed);
  if (!packed.is_packed()) p.codes = stack_of(weight);
  detail::backend_of(context).pack(packed.is_packed() ? PackPass::unpack : PackPass::copy, p, stream);
}

void unpack_codes(const Codes& checkpoint, const ConstView& packed, const Context& context, Stream stream) {
  constexpr std::string_view operation = "unpack_codes";
  PackParams p = params_of(operation, packed);
  if (!packed.is_packed() || p.packing.format == Format::lossless)
    fail(ErrorKind::argument, "{}: only a 4-bit weight has codes, but this one is {}", operation,
         name_of(p.packing.format));
  const ConstCodes parts{checkpoint.codes, checkpoint.scale, checkpoint.zero, checkpoint.global_scale};
  check_codes(operation, parts, p);
  check_destination(operation, "codes", parts.codes, packed);
  check_destination(operation, "scale", parts.scale, packed);
  if (parts.zero) check_destination(operation, "zero", *parts.zero, packed);
  if (parts.global_scale) check_destination(operation, "global_scale", *parts.global_scale, packed);
  use_codes(p, parts);
  detail::backend_of(context).pack(PackPass::restore, p, stream);
}

}  // namespace matmux
