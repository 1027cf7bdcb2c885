#include "python/native/call_frame.hpp"

#include <algorithm>

#include "python/native/pytorch.hpp"
#include "support/fail.hpp"

namespace matmux::python {

CallFrame::CallFrame(std::string_view operation, std::string_view name, nb::handle first)
    : operation_(operation) {
  input(name, first);
}

bool CallFrame::has_copies() const {
  return std::ranges::any_of(arrays_,
                             [](const std::optional<Array>& array) { return array && array->was_copied(); });
}

Array& CallFrame::input(std::string_view name, nb::handle object) {
  return admit(Array(operation_, name, object));
}

Array& CallFrame::indices(std::string_view name, nb::handle object) {
  return admit(Array(operation_, name, object, Array::Access::indices));
}

Array& CallFrame::output(std::string_view name, nb::handle object) {
  Array& array = admit(Array(operation_, name, object, Array::Access::write));
  if (array.library() == Array::Library::pytorch) PyTorch::imported()->note_write(object);
  return array;
}

Array& CallFrame::new_output(std::string_view name, Shape shape, DType type, Order order) {
  return admit(first().empty(name, shape, type, order));
}

Array& CallFrame::admit(Array array) {
  const auto [kind, ordinal] = array.device();
  if (kind != nb::device::cpu::value && kind != nb::device::cuda::value && kind != nb::device::rocm::value) {
    fail(ErrorKind::argument, "{}: {} must be on a CPU, CUDA or ROCm device, but it is on {}", operation_,
         array.name(), text_of(nb::getattr(array.object(), "device", nb::int_(kind))));
  }
  if (count_ > 0 && (kind != first().device().device_type || ordinal != first().device().device_id)) {
    fail(ErrorKind::argument, "{0}: {1} must be on the device of {2}, but {1} is on {3} and {2} is on {4}",
         operation_, array.name(), first().name(), name_of(array.device()), name_of(first().device()));
  }
  has_unknown_stream_ |= kind != nb::device::cpu::value && array.library() != Array::Library::pytorch;
  return arrays_.at(count_++).emplace(std::move(array));
}

Stream CallFrame::current_stream() {
  return is_on_gpu() && !has_unknown_stream_ ? PyTorch::imported()->current_stream(first().device())
                                             : nullptr;
}

Buffer CallFrame::borrow(std::size_t bytes, Stream /*stream*/) {
  const nb::gil_scoped_acquire locked;
  const std::int64_t shape[] = {static_cast<std::int64_t>(bytes)};
  Array memory = first().empty("scratch", shape, DType::i8);
  scratch_ = memory.object();
  return {Buffer(), memory.matrix().data};
}

}  // namespace matmux::python
