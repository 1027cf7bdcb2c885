// The calls behind matmux.packing.
#include <nanobind/stl/string.h>

#include <cmath>

#include "matmux/matmux.hpp"
#include "plan/packing.hpp"
#include "python/native/arguments.hpp"
#include "python/native/bindings.hpp"
#include "python/native/weights.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

/// Gives a packed weight an array of the caller's own library, with a row for each matrix of a stack.
class ResultMemory final : public Allocator {
 public:
  explicit ResultMemory(CallFrame& call) : call_(call) {}

  Buffer borrow(std::size_t bytes, Stream /*stream*/) override {
    const nb::gil_scoped_acquire locked;
    const Shape weight = call_.first().shape();
    const std::int64_t matrices = weight.size() == 3 ? weight[0] : 1;
    const std::int64_t shape[] = {matrices, static_cast<std::int64_t>(bytes) / matrices};
    array_ = &call_.new_output("memory", Shape(shape).last(weight.size() - 1), DType::i8);
    return {Buffer(), array_->matrix().data};
  }

  [[nodiscard]] const nb::object& object() const { return array_->object(); }

 private:
  CallFrame& call_;
  Array* array_ = nullptr;
};

/// The form with a wider range of scales, if that leaves the choice of kernels as it is. Most weights of one
/// shape then have the same form. So they share a compiled graph, and can be loaded over each other in place.
PackedForm with_common_range(const PackedForm& form) {
  if (form.packing.format == Format::plain || form.packing.format == Format::lossless) return form;
  PackedForm wider = form;
  wider.greatest_exponent = static_cast<short>(std::ceil(form.greatest_exponent / 8.0) * 8);
  for (const int width : {24, 16}) {
    wider.least_exponent = static_cast<short>(wider.greatest_exponent - width);
    const auto decodes_alike = [&](DType a) {
      return decoding_for(wider, a).type == decoding_for(form, a).type;
    };
    if (wider.least_exponent <= form.least_exponent &&
        std::ranges::all_of(std::array{DType::bf16, DType::f16, DType::e4m3}, decodes_alike))
      return wider;
  }
  return form;
}

/// A part of a checkpoint, which has as many dimensions as the codes.
View part_of(CallFrame& call, std::string_view name, nb::handle object) {
  Array& array = call.input(name, object);
  const std::size_t dimensions = call.first().shape().size();
  require_dimensions(call, array, dimensions, dimensions);
  return array.stack();
}

nb::tuple pack_weight(nb::handle weight, std::string_view format_name, nb::handle scale, nb::handle zero,
                      nb::handle global_scale, std::optional<std::int64_t> group) {
  refuse_tracers("pack", weight, "pack the weight before it is traced");
  CallFrame call("pack", scale.is_none() ? "the weight" : "codes", weight);
  require_dimensions(call, call.first(), 2, 3);
  const Format format = parse_format(format_name);
  ConstCodes parts{call.first().stack(), scale.is_none() ? View{} : part_of(call, "scale", scale)};
  if (!zero.is_none()) parts.zero = part_of(call, "zero", zero);
  if (!global_scale.is_none()) parts.global_scale = part_of(call, "global_scale", global_scale);

  ResultMemory memory(call);
  PackedWeight packed;
  call.run([&, has_codes = !scale.is_none()](const Context& context, Stream stream, Allocator*) {
    const PackOptions options{group, stream, &memory};
    packed =
        has_codes ? pack_codes(parts, format, context, options) : pack(parts.codes, format, context, options);
  });
  packed.view.packed = with_common_range(packed.view.packed);
  return nb::make_tuple(memory.object(), form_text(packed.view));
}

/// A call on a packed weight alone, which it reads as (..., N, K).
struct Unpacking {
  Unpacking(std::string_view operation, nb::handle object)
      : call(operation, "the weight", memory_of(object)), weight(call, "the weight", object) {
    refuse_tracers(operation, call.first().object(), "unpack the weight before it is traced");
  }

  Array& new_output(std::string_view name, std::int64_t rows, std::int64_t cols, DType type) {
    const std::int64_t shape[] = {weight.view().batch, rows, cols};
    return call.new_output(name, Shape(shape).last(weight.is_stacked() ? 3 : 2), type);
  }

  CallFrame call;
  Weight weight;
};

nb::object unpack_weight(nb::handle object, nb::handle dtype) {
  Unpacking from("unpack", object);
  const View packed = from.weight.view();
  Array& result = from.new_output("out", packed.rows, packed.cols, dtype_from("unpack", "dtype", dtype));
  const View values = result.stack();
  from.call.run(
      [&](const Context& context, Stream stream, Allocator*) { unpack(values, packed, context, stream); });
  return result.object();
}

nb::dict unpack_weight_codes(nb::handle object) {
  Unpacking from("unpack_codes", object);
  const View packed = from.weight.view();
  const Packing& packing = packed.packed.packing;
  nb::dict arrays;
  const auto part = [&](const char* name, std::int64_t rows, std::int64_t cols, DType type) {
    Array& array = from.new_output(name, rows, cols, type);
    arrays[name] = array.object();
    return array.stack();
  };
  const std::int64_t groups = ceil_div(packed.cols, std::max(packed.packed.group, 1));
  Codes parts{part("codes", packed.rows, packed.cols / 2, DType::i8),
              part("scale", packed.rows, groups, packing.scale_type)};
  if (packing.has_zeros) parts.zero = part("zero", packed.rows, groups, DType::i8);
  if (packing.format == Format::nvfp4) parts.global_scale = part("global_scale", 1, packed.rows, DType::f32);
  from.call.run([&](const Context& context, Stream stream, Allocator*) {
    unpack_codes(parts, packed, context, stream);
  });
  return arrays;
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.def("pack", &pack_weight, "weight"_a.none(), "format"_a, "scale"_a.none(), "zero"_a.none(),
             "global_scale"_a.none(), "group"_a.none());
  module.def("unpack", &unpack_weight, "weight"_a, "dtype"_a);
  module.def("unpack_codes", &unpack_weight_codes, "weight"_a);
}

}  // namespace matmux::python
