#include "python/native/pytorch.hpp"

#include <optional>

#include "support/fail.hpp"

namespace matmux::python {
namespace {

nb::handle kept(nb::object object) { return object.release(); }

}  // namespace

/// DLPackExchangeAPI, of major version 1. A function returns zero, or sets a Python exception.
struct PyTorch::Exchange {
  std::uint32_t major, minor;
  const Exchange* previous;
  void* owning_functions[3];
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(int device_type, std::int32_t device_id, void** stream);
};

PyTorch::PyTorch(nb::handle module)
    : tensor_type_(kept(module.attr("Tensor"))),
      new_empty_(kept(tensor_type_.attr("new_empty"))),
      is_neg_(kept(tensor_type_.attr("is_neg"))),
      is_grad_enabled_(kept(module.attr("is_grad_enabled"))),
      increment_version_(kept(module.attr("autograd").attr("graph").attr("increment_version"))),
      requires_grad_(PyUnicode_InternFromString("requires_grad")),
      dtype_keyword_(kept(nb::make_tuple(nb::steal(PyUnicode_InternFromString("dtype"))))) {
  for (std::size_t i = 0; i < dtypes_.size(); ++i)
    dtypes_[i] = kept(nb::getattr(module, kKnownTypes[i].name, nb::none()));
  const nb::object table = nb::getattr(tensor_type_, "__dlpack_c_exchange_api__", nb::none());
  if (nb::isinstance<nb::capsule>(table))
    exchange_ = static_cast<const Exchange*>(nb::borrow<nb::capsule>(table).data());
  while (exchange_ != nullptr && exchange_->major != 1) exchange_ = exchange_->previous;
}

const PyTorch* PyTorch::imported() {
  static std::optional<PyTorch> found;
  if (!found) {
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module.is_valid() || !nb::hasattr(module, "autograd")) return nullptr;
    found = PyTorch(module);
  }
  return &*found;
}

bool PyTorch::owns(nb::handle object) const {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

nb::dlpack::dltensor PyTorch::describe(nb::handle tensor) const {
  if (exchange_ == nullptr) {
    fail(ErrorKind::device, "PyTorch must be 2.11 or later, but it is {}",
         text_of(nb::module_::import_("torch").attr("__version__")));
  }
  nb::dlpack::dltensor described;
  if (exchange_->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
  return described;
}

Stream PyTorch::current_stream(nb::dlpack::device device) const {
  Stream stream = nullptr;
  if (exchange_->current_stream(device.device_type, device.device_id, &stream) != 0) throw nb::python_error();
  return stream;
}

bool PyTorch::needs_gradient(nb::handle tensor) const {
  return nb::getattr(tensor, requires_grad_).is(Py_True) && is_grad_enabled_().is(Py_True);
}

bool PyTorch::is_lazily_negated(nb::handle tensor) const { return is_neg_(tensor).is(Py_True); }

nb::object PyTorch::empty(nb::handle like, std::span<const std::int64_t> shape, DType type) const {
  const nb::object extents = nb::steal(PyTuple_New(std::ssize(shape)));
  if (!extents.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(shape); ++i)
    PyTuple_SET_ITEM(extents.ptr(), i, nb::int_(shape[i]).release().ptr());
  PyObject* const arguments[] = {like.ptr(), extents.ptr(), dtype(type).ptr()};
  nb::object tensor = nb::steal(PyObject_Vectorcall(new_empty_.ptr(), arguments, 2, dtype_keyword_.ptr()));
  if (!tensor.is_valid()) throw nb::python_error();
  return tensor;
}

void PyTorch::note_write(nb::handle tensor) const { increment_version_(tensor); }

}  // namespace matmux::python
