#include "python/native/weights.hpp"

#include <charconv>

#include "matmux/matmux.hpp"
#include "python/native/arguments.hpp"

namespace matmux::python {
namespace {

/// These are never released, since they must outlast the interpreter's shutdown.
struct PackedClass {
  nb::handle type = nb::object(nb::module_::import_("matmux.packing").attr("PackedWeight")).release();
  nb::handle memory = PyUnicode_InternFromString("memory");
  nb::handle form = PyUnicode_InternFromString("form");
  nb::handle is_transposed = PyUnicode_InternFromString("is_transposed");
};

const PackedClass& packed_class() {
  static std::optional<PackedClass> found;  // An import may release the GIL, so it cannot be the initialiser.
  if (!found) found = PackedClass();
  return *found;
}

std::optional<PackedForm> parse_form(std::string_view text) {
  const std::size_t name_end = text.find(' ');
  if (name_end == std::string_view::npos) return std::nullopt;
  const char* next = text.data() + name_end + 1;
  const char* const end = text.data() + text.size();
  std::array<int, 9> numbers{};
  for (int& number : numbers) {
    const auto [rest, error] = std::from_chars(next, end, number);
    if (error != std::errc{} || rest == end) return std::nullopt;
    next = rest + 1;
  }
  const auto [n, k, group, depth, scale_type, has_zeros, least, greatest, has_negative] = numbers;
  if (std::string_view(next, end) != version() || std::min({n, k, depth}) < 1) return std::nullopt;
  const std::string_view name = text.substr(0, name_end);
  const Packing packing{name == name_of(Format::plain) ? Format::plain : parse_format(name), u8(depth),
                        DType(scale_type), has_zeros != 0};
  return PackedForm{packing, group, n, k, short(least), short(greatest), has_negative != 0};
}

/// `memory` has a row of bytes for each matrix.
View packed_view(const CallFrame& call, Array& memory, nb::handle form_object) {
  const std::optional<PackedForm> form = parse_form(nb::cast<std::string_view>(form_object));
  if (!form) {
    fail(ErrorKind::argument, "{}: {} was not packed by this release, {}; its form is {}", call.operation(),
         memory.name(), version(), nb::repr(form_object).c_str());
  }
  const View rows = memory.matrix();
  const std::int64_t n = form->n, k = form->k;
  const bool is_packed = form->packing.is_packed();
  const std::int64_t least_bytes =
      is_packed ? PackedMatrix::at(nullptr, form->packing, n, k).tail_offset : n * k * 2;
  if (rows.type != DType::i8 || rows.col_stride != 1 || rows.cols < least_bytes) {
    fail(ErrorKind::argument, "{}: the memory of {} must have rows of at least {} bytes, but it is {} of {}",
         call.operation(), memory.name(), least_bytes, text_of(memory.shape()), name_of(rows.type));
  }
  const std::int64_t stride = rows.rows > 1 ? rows.row_stride : rows.cols;
  if (is_packed) return {rows.data, DType::i8, n, k, 0, 1, rows.rows, stride, *form};
  return {rows.data, DType::bf16, n, k, k, 1, rows.rows, stride / 2};
}

}  // namespace

bool is_packed_weight(nb::handle object) { return object.type().is(packed_class().type); }

nb::object memory_of(nb::handle packed) { return nb::getattr(packed, packed_class().memory); }

std::string form_text(const ConstView& packed) {
  const PackedForm& form = packed.packed;
  return fmt::format("{} {} {} {} {} {} {:d} {} {} {:d} {}", name_of(form.packing.format), packed.rows,
                     packed.cols, form.group, form.packing.scale_depth, int(form.packing.scale_type),
                     form.packing.has_zeros, form.least_exponent, form.greatest_exponent,
                     form.has_negative_scale, version());
}

Weight::Weight(CallFrame& call, std::string_view name, nb::handle object) {
  if (!is_packed_weight(object)) {
    array_ = &call.input(name, object);
    require_dimensions(call, *array_, 2, 3);
    is_stacked_ = array_->shape().size() == 3;
    view_ = array_->stack();
    return;
  }
  array_ = &call.input(name, memory_of(object));
  require_dimensions(call, *array_, 1, 2);
  is_stacked_ = array_->shape().size() == 2;
  view_ = packed_view(call, *array_, nb::getattr(object, packed_class().form));
  if (nb::getattr(object, packed_class().is_transposed).is(Py_True)) view_ = view_.transposed();
}

std::vector<std::int64_t> Weight::shape() const {
  if (is_stacked_) return {view_.batch, view_.rows, view_.cols};
  return {view_.rows, view_.cols};
}

}  // namespace matmux::python
