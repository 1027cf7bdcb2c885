#include "python/native/array.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "python/native/pytorch.hpp"
#include "support/fail.hpp"

namespace matmux::python {
namespace {

/// NumPy's PyArrayInterface. Unlike DLPack and the buffer protocol, it is also offered for the types of
/// ml_dtypes.
struct NumpyInterface {
  static constexpr int kNativeByteOrder = 0x200;
  static constexpr int kWritable = 0x400;

  int two, dimensions;
  char kind;
  int item_size, flags;
  const std::int64_t *shape, *strides;
  void* data;
};

/// What each call would otherwise look up by name, which takes longer than a small product.
struct NumPy {
  nb::object ndarray, empty;
  nb::str array_struct = interned("__array_struct__"), dtype = interned("dtype"), type = interned("type"),
          name = interned("__name__");

  static nb::str interned(const char* text) { return nb::steal<nb::str>(PyUnicode_InternFromString(text)); }

  /// It is never freed, since the interpreter may end first. An import may release the interpreter's lock, so
  /// a guarded static could deadlock.
  static const NumPy& get() {
    static const NumPy* found = nullptr;
    if (found == nullptr) {
      const nb::module_ numpy = nb::module_::import_("numpy");
      found = new NumPy{numpy.attr("ndarray"), numpy.attr("empty")};
    }
    return *found;
  }
};

Array::Library library_of(nb::handle object) {
  const PyTorch* torch = PyTorch::imported();
  if (torch != nullptr && torch->owns(object)) return Array::Library::pytorch;
  return nb::hasattr(object.type(), NumPy::get().array_struct) ? Array::Library::numpy
                                                               : Array::Library::other;
}

nb::object numpy_empty(Shape shape, DType type) {
  if (type == DType::bf16 || is_fp8(type))
    nb::module_::import_("ml_dtypes");  // which teaches NumPy the names
  nb::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  return NumPy::get().empty(extents, kKnownTypes[index_of(type)].name);
}

}  // namespace

std::string text_of(Shape shape) { return fmt::format("({})", fmt::join(shape, ",")); }

Array::Array(std::string_view operation, std::string_view name, nb::handle object, Access access)
    : Array(operation, name, nb::borrow(object), library_of(object), access) {
  require_plain_values();
}

Array::Array(std::string_view operation, std::string_view name, nb::object object, Library library,
             Access access)
    : operation_(operation), name_(name), object_(std::move(object)), library_(library), access_(access) {
  if (library == Library::pytorch) read_pytorch();
  if (library == Library::numpy) read_numpy();
  if (library == Library::other) read_other();
}

void Array::read_numpy() {
  const NumPy& numpy = NumPy::get();
  interface_ = object_.attr(numpy.array_struct);
  const auto& array = *static_cast<const NumpyInterface*>(nb::borrow<nb::capsule>(interface_).data());
  const nb::object dtype = object_.attr(numpy.dtype);
  const nb::str type_name(dtype.attr(numpy.type).attr(numpy.name));
  is_64_bit_ = access_ == Access::indices && array.kind == 'i' && array.item_size == 8;
  const std::string_view wanted = is_64_bit_ ? "int32" : type_name.c_str();
  const auto* known = std::ranges::find(kKnownTypes, wanted, &KnownType::name);
  if (known == std::end(kKnownTypes) || (array.flags & NumpyInterface::kNativeByteOrder) == 0)
    refuse_type(operation_, fmt::format("{}.dtype", name_), dtype);
  if (access_ == Access::write && (array.flags & NumpyInterface::kWritable) == 0)
    fail(ErrorKind::argument, "{}: {} must be writable, but it is read-only", operation_, name_);
  data_ = array.data;
  type_ = known->type;
  shape_ = Shape(array.shape, array.dimensions);
  strides_ = Shape(array.strides, array.dimensions);
  stride_unit_ = array.item_size;
}

void Array::read_pytorch() {
  const PyTorch& torch = *PyTorch::imported();
  nb::dlpack::dltensor described;
  try {
    described = torch.describe(object_);
  } catch (const nb::python_error&) {
    fail(ErrorKind::type,
         "{}: {} must be a dense tensor in a CPU's or GPU's memory, but it is a {} of {} on {}, with layout "
         "{}",
         operation_, name_, nb::inst_name(object_).c_str(), text_of(object_.attr("dtype")),
         text_of(object_.attr("device")), text_of(object_.attr("layout")));
  }
  take(described);
  if (!torch.is_backed(object_, described)) {
    fail(ErrorKind::argument,
         "{0}: {1} is a {2} of {3}, but its storage does not hold that many values: it was freed or resized, "
         "or {1} "
         "is a subclass that keeps its values in another form, such as a quantised weight",
         operation_, name_, nb::inst_name(object_).c_str(), text_of(shape_));
  }
}

void Array::read_other() {
  nb::ndarray<> writable;
  if (!nb::try_cast(object_, imported_, false) ||
      (access_ == Access::write && !nb::try_cast(object_, writable, false))) {
    fail(ErrorKind::type, "{}: {} must be a{} NumPy array, PyTorch tensor or DLPack array, but it is a {}",
         operation_, name_, access_ == Access::write ? " writable" : "", nb::inst_name(object_).c_str());
  }
  take({.data = const_cast<void*>(imported_.data()),
        .device = {imported_.device_type(), imported_.device_id()},
        .ndim = static_cast<std::int32_t>(imported_.ndim()),
        .dtype = imported_.dtype(),
        .shape = const_cast<std::int64_t*>(imported_.shape_ptr()),
        .strides = const_cast<std::int64_t*>(imported_.stride_ptr())});
}

void Array::take(const nb::dlpack::dltensor& tensor) {
  is_64_bit_ = access_ == Access::indices && tensor.dtype == nb::dtype<std::int64_t>();
  const nb::dlpack::dtype wanted = is_64_bit_ ? nb::dtype<std::int32_t>() : tensor.dtype;
  const auto* known =
      std::find_if(std::begin(kKnownTypes), std::end(kKnownTypes), [&](const KnownType& candidate) {
        return wanted ==
               nb::dlpack::dtype{std::uint8_t(candidate.code), std::uint8_t(8 * size_of(candidate.type)), 1};
      });
  if (known == std::end(kKnownTypes))
    refuse_type(operation_, fmt::format("{}.dtype", name_),
                nb::getattr(object_, "dtype", nb::str("another")));
  data_ = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  type_ = known->type;
  shape_ = Shape(tensor.shape, tensor.ndim);
  strides_ = Shape(tensor.strides, tensor.ndim);
  const int place = tensor.device.device_type;
  if (place == nb::device::cuda_managed::value) {
    device_ = {nb::device::cuda::value, tensor.device.device_id};
  } else if (place != nb::device::cpu::value && place != nb::device::cuda_host::value &&
             place != nb::device::rocm_host::value) {
    device_ = tensor.device;
  }
}

/// Refuses an array that means more than its memory holds.
void Array::require_plain_values() const {
  if (library_ == Library::numpy && !object_.type().is(NumPy::get().ndarray) &&
      nb::hasattr(object_.type(), "mask"))
    fail(ErrorKind::type, "{}: {} is a masked array, whose mask would be ignored; pass {}.filled(0)",
         operation_, name_, name_);
  if (library_ != Library::pytorch) return;
  const PyTorch& torch = *PyTorch::imported();
  if (torch.needs_gradient(object_)) {
    fail(ErrorKind::argument,
         "{}: {} requires a gradient, but matmux is for inference and computes none; call it under "
         "torch.inference_mode() or torch.no_grad()",
         operation_, name_);
  }
  if (torch.is_lazily_negated(object_))
    fail(ErrorKind::argument, "{}: {} is a lazily negated view; pass {}.resolve_neg()", operation_, name_,
         name_);
}

Array Array::empty(std::string_view name, Shape shape, DType type, Order order) const {
  if (library_ == Library::other) {
    fail(ErrorKind::type,
         "{}: results can be made only for NumPy and PyTorch, but {} is a {}; pass out=", operation_, name_,
         nb::inst_name(object_).c_str());
  }
  return {operation_, name,
          library_ == Library::numpy ? numpy_empty(shape, type)
                                     : PyTorch::imported()->empty(object_, device_, shape, type, order),
          library_, Access::write};
}

std::int64_t Array::stride(std::size_t dimension) const {
  if (stride_unit_ == 1) return strides_[dimension];
  if (strides_[dimension] % stride_unit_ != 0) {
    fail(ErrorKind::argument, "{}: {}'s strides must be whole {}-byte elements, but they are {} bytes",
         operation_, name_, stride_unit_, text_of(strides_));
  }
  return strides_[dimension] / stride_unit_;
}

std::optional<View> Array::folded(std::size_t first_dimension) const {
  View view{data_, type_, 1, shape_.empty() ? 1 : shape_.back()};
  bool has_one_row_stride = true;
  for (std::size_t i = shape_.size(); i-- > first_dimension;) {
    if (shape_[i] == 1) continue;  // whose stride means nothing
    const std::int64_t stride = this->stride(i);
    if (i + 1 == shape_.size()) {
      view.col_stride = stride;
      continue;
    }
    if (view.rows == 1) view.row_stride = stride;
    has_one_row_stride &= stride == view.row_stride * view.rows;
    view.rows *= shape_[i];
  }
  return has_one_row_stride || view.empty() ? std::optional(view) : std::nullopt;
}

View Array::stack() const {
  const bool is_batch = shape_.size() == 3;
  View view = folded(is_batch ? 1 : 0).value_or(View{});
  if (is_batch) {
    view.batch = shape_[0];
    view.batch_stride = view.batch > 1 ? stride(0) : 0;
  }
  return view;
}

Indices Array::indices() {
  if (type_ != DType::i32)
    fail(ErrorKind::type, "{}: {} must be int32 or int64, but it is {}", operation_, name_, name_of(type_));
  const View view = matrix();
  return {view.data, is_64_bit_, view.rows, view.cols, view.row_stride, view.col_stride};
}

void Array::widen() {
  if ((type_ != DType::bf16 && type_ != DType::f16) || library_ == Library::other) return;
  nb::object wide = library_ == Library::numpy ? object_.attr("astype")("float32") : object_.attr("float")();
  *this = Array(operation_, name_, std::move(wide), library_, access_);
  was_copied_ = true;
}

View Array::matrix() {
  if (const std::optional<View> view = folded()) return *view;
  if (access_ == Access::write || library_ == Library::other) {
    fail(ErrorKind::argument, "{}: one stride must step through the rows of {}, but it is {} with strides {}",
         operation_, name_, text_of(shape_), text_of(strides_));
  }
  was_copied_ = true;
  copy_ = object_.attr(library_ == Library::numpy ? "copy" : "contiguous")();
  return Array(operation_, name_, copy_, library_, access_).folded().value_or(View{});
}

}  // namespace matmux::python
