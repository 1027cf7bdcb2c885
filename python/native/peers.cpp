#include "python/native/bindings.hpp"
#include "python/native/site.hpp"
#include "tools/cublaslt.hpp"

namespace matmux::python {
namespace {

using namespace nb::literals;

timing::Operands operands_of(Site& site, nb::handle b, nb::handle out) {
  return {site.output("out", out).matrix(), site.first().matrix(), site.input("b", b).matrix(), {}};
}

/// Functions of (a, b, out), which must have the shapes and strides given here. The scales must outlive them.
nb::list cublaslt_proposals(nb::handle a, nb::handle b, nb::handle out, nb::handle scale_a,
                            nb::handle scale_b) {
  Site site("cuBLASLt", "a", a);
  static const auto& vendor = *new tools::VendorLibrary(tools::cublaslt(context_for(site.first().device())));
  timing::Operands like = operands_of(site, b, out);
  if (is_fp8(like.a.type)) {
    like.ops.scale_a = site.input("scale_a", scale_a).matrix();
    like.ops.scale_b = site.input("scale_b", scale_b).matrix();
  }
  nb::list functions;
  for (const timing::Product& product : vendor.proposals(like)) {
    functions.append(nb::cpp_function([product](nb::handle left, nb::handle right, nb::handle result) {
      Site call("cuBLASLt", "a", left);
      const timing::Operands operands = operands_of(call, right, result);
      call.run([&](const Context&, Stream stream, Allocator*) { product(operands, stream); });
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
