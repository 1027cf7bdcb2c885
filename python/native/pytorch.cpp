#include "python/native/pytorch.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "support/fail.hpp"

namespace matmux::python {
namespace {

nb::handle kept(nb::object object) { return object.release(); }

nb::object tuple_of(std::span<const std::int64_t> numbers) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(numbers)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

std::vector<std::int64_t> strides_for(std::span<const std::int64_t> shape, Order order) {
  std::vector<std::int64_t> strides(shape.size());
  std::uint64_t stride = 1;  // it can wrap only for a size that PyTorch refuses
  for (std::size_t i = shape.size() - (order == Order::packed ? 0 : 1); i-- > 0;) {
    strides[i] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[i], 1);
  }
  if (order == Order::tokens_first) strides.back() = static_cast<std::int64_t>(round_up(stride, 4));
  return strides;
}

/// None if any part of the path is missing.
nb::object find(nb::handle root, std::initializer_list<const char*> path) {
  nb::object found = nb::borrow(root);
  for (const char* name : path) found = nb::getattr(found, name, nb::none());
  return found;
}

template <class Function>
bool load_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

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
      new_empty_strided_(kept(tensor_type_.attr("new_empty_strided"))),
      empty_strided_cuda_(kept(find(module, {"_C", "_dynamo", "guards", "_empty_strided_cuda"}))),
      current_gpu_(kept(find(module, {"_C", "_cuda_getDevice"}))),
      is_neg_(kept(tensor_type_.attr("is_neg"))),
      increment_version_(kept(module.attr("autograd").attr("graph").attr("increment_version"))),
      is_jit_tracing_(kept(find(module, {"_C", "_is_tracing"}))),
      count_dispatch_modes_(kept(find(module, {"_C", "_len_torch_dispatch_stack"}))),
      has_function_mode_(kept(find(module, {"_C", "_is_torch_function_mode_enabled"}))),
      has_dispatch_key_(kept(find(module, {"_C", "_dispatch_tls_is_dispatch_key_included"}))),
      pre_dispatch_(kept(find(module, {"_C", "DispatchKey", "PreDispatch"}))),
      requires_grad_(PyUnicode_InternFromString("requires_grad")),
      is_meta_(PyUnicode_InternFromString("is_meta")),
      cdata_(PyUnicode_InternFromString("_cdata")) {
  for (std::size_t i = 0; i < dtypes_.size(); ++i)
    dtypes_[i] = kept(nb::getattr(module, kKnownTypes[i].name, nb::none()));
  const nb::object table = nb::getattr(tensor_type_, "__dlpack_c_exchange_api__", nb::none());
  if (nb::isinstance<nb::capsule>(table))
    exchange_ = static_cast<const Exchange*>(nb::borrow<nb::capsule>(table).data());
  while (exchange_ != nullptr && exchange_->major != 1) exchange_ = exchange_->previous;

  // The extension module is already loaded, and a search through it also covers libtorch.
  void* library = dlopen(text_of(find(module, {"_C", "__file__"})).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!load_symbol(library, "aoti_torch_get_storage_size", libtorch_.storage_bytes) ||
      !load_symbol(library, "aoti_torch_get_storage_offset", libtorch_.storage_offset) ||
      !load_symbol(library, "aoti_torch_grad_mode_is_enabled", libtorch_.is_grad_enabled))
    exchange_ = nullptr;  // `describe` then names the least version.
  load_symbol(library, "_ZN2at6native6is_negERKNS_6TensorE", libtorch_.is_neg);  // at::native::is_neg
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
  return libtorch_.is_grad_enabled() && nb::getattr(tensor, requires_grad_).is(Py_True);
}

void* PyTorch::implementation_of(nb::handle tensor) const {
  // A tensor object begins with its TensorImpl pointer. The first call checks that against `_cdata`, which
  // gives the same pointer more slowly.
  void* first_member = *reinterpret_cast<void**>(tensor.ptr() + 1);
  if (implementation_follows_header_) return first_member;
  void* implementation = PyLong_AsVoidPtr(nb::getattr(tensor, cdata_).ptr());
  implementation_follows_header_ = implementation == first_member;
  return implementation;
}

bool PyTorch::is_backed(nb::handle tensor, const nb::dlpack::dltensor& described) const {
  std::int64_t last = 0;
  for (int i = 0; i < described.ndim; ++i) {
    if (described.shape[i] == 0) return true;
    last += (described.shape[i] - 1) * described.strides[i];
  }
  void* implementation = implementation_of(tensor);
  std::int64_t bytes = 0;
  std::int64_t offset = 0;
  if (libtorch_.storage_bytes(&implementation, &bytes) != 0 ||
      libtorch_.storage_offset(&implementation, &offset) != 0)
    return false;
  const std::int64_t element_bytes = described.dtype.bits / 8;
  const auto start = reinterpret_cast<std::intptr_t>(described.data) + std::int64_t(described.byte_offset);
  const bool has_memory = described.data != nullptr && start != offset * element_bytes;
  return has_memory && (offset + last + 1) * element_bytes <= bytes;
}

// TorchScript is on its way out of PyTorch.
bool PyTorch::is_jit_tracing() const { return !is_jit_tracing_.is_none() && is_jit_tracing_().is(Py_True); }

bool PyTorch::has_dispatch_mode() const {
  if (nb::cast<int>(count_dispatch_modes_()) > 0) return true;
  // Modes that run before autograd are kept apart, and are slow to ask for. A function mode comes with each.
  return has_function_mode_().is(Py_True) && has_dispatch_key_(pre_dispatch_).is(Py_True);
}

bool PyTorch::may_skip_dispatcher(nb::handle first) const {
  return first.type().is(tensor_type_) && !nb::getattr(first, is_meta_).is(Py_True) && !is_jit_tracing() &&
         !has_dispatch_mode();
}

bool PyTorch::is_tracing() const {
  if (is_jit_tracing()) return true;
  return has_dispatch_mode() &&
         !nb::module_::import_("torch.fx.experimental.proxy_tensor").attr("get_proxy_mode")().is_none();
}

bool PyTorch::is_lazily_negated(nb::handle tensor) const {
  if (libtorch_.is_neg == nullptr) return is_neg_(tensor).is(Py_True);
  void* implementation = implementation_of(tensor);
  return libtorch_.is_neg(&implementation);
}

nb::object PyTorch::empty(nb::handle like, nb::dlpack::device device, std::span<const std::int64_t> shape,
                          DType type, Order order) const {
  const bool is_on_gpu = device.device_type != nb::device::cpu::value;
  const nb::object strides = tuple_of(strides_for(shape, is_on_gpu ? order : Order::packed));
  // Compiled graphs have a way around the dispatcher, which otherwise takes longer than our launch.
  if (is_on_gpu && !empty_strided_cuda_.is_none() && !current_gpu_.is_none() &&
      nb::cast<int>(current_gpu_()) == device.device_id)
    return empty_strided_cuda_(tuple_of(shape), strides, dtype(type));
  return new_empty_strided_(like, tuple_of(shape), strides, nb::arg("dtype") = dtype(type));
}

void PyTorch::note_write(nb::handle tensor) const { increment_version_(tensor); }

}  // namespace matmux::python
