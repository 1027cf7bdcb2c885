#include "matmux/matmux.hpp"
#include "python/native/bindings.hpp"

namespace {

PyObject* exception_for(matmux::ErrorKind kind) {
  switch (kind) {
    case matmux::ErrorKind::argument: return PyExc_ValueError;
    case matmux::ErrorKind::type: return PyExc_TypeError;
    case matmux::ErrorKind::file: return PyExc_OSError;
    case matmux::ErrorKind::device: break;
  }
  return PyExc_RuntimeError;
}

}  // namespace

NB_MODULE(_native, module) {
  nanobind::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const matmux::Error& error) {
      PyErr_Format(exception_for(error.kind()), "%s", error.what());
    }
  });
  module.attr("__version__") = std::string(matmux::version()).c_str();
  matmux::python::bind_ranks(module);
  matmux::python::bind_products(module);
  matmux::python::bind_layers(module);
  matmux::python::bind_experts(module);
  matmux::python::bind_packing(module);
  matmux::python::bind_planning(module);
  matmux::python::bind_peers(module);
}
