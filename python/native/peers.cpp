#include "python/native/bindings.hpp"
#include "python/native/call_frame.hpp"
#include "tools/cublaslt.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

timing::Operands operands_of(CallFrame& call, nb::handle b, nb::handle out) {
  return {call.output("out", out).matrix(), call.first().matrix(), call.input("b", b).matrix(), {}};
}

/// Functions of (a, b, out), which must have the shapes and strides given here. The scales must outlive them.
nb::list cublaslt_proposals(nb::handle a, nb::handle b, nb::handle out, nb::handle scale_a,
                            nb::handle scale_b) {
  CallFrame call("cuBLASLt", "a", a);
  static const auto& vendor = *new tools::VendorLibrary(tools::cublaslt(context_for(call.first().device())));
  timing::Operands like = operands_of(call, b, out);
  if (is_fp8(like.a.type)) {
    like.ops.scale_a = call.input("scale_a", scale_a).matrix();
    like.ops.scale_b = call.input("scale_b", scale_b).matrix();
  }
  nb::list functions;
  for (const timing::Product& product : vendor.proposals(like)) {
    functions.append(nb::cpp_function([product](nb::handle left, nb::handle right, nb::handle result) {
      CallFrame launch("cuBLASLt", "a", left);
      const timing::Operands operands = operands_of(launch, right, result);
      launch.run([&](const Context&, Stream stream, Allocator*) { product(operands, stream); });
    }));
  }
  return functions;
}

}  // namespace

void bind_peers(nb::module_& module) {
  module.def("cublaslt_proposals", &cublaslt_proposals, "a"_a, "b"_a, "out"_a, "scale_a"_a.none(),
             "scale_b"_a.none());
}

}  // namespace matmux::python
