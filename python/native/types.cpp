#include "python/native/types.hpp"

#include <algorithm>

#include "python/native/pytorch.hpp"
#include "support/fail.hpp"

namespace matmux::python {

std::size_t index_of(DType type) {
  const auto is_it = [&](const KnownType& known) { return known.type == type; };
  return std::find_if(std::begin(kKnownTypes), std::end(kKnownTypes), is_it) - std::begin(kKnownTypes);
}

DType dtype_from(std::string_view operation, std::string_view argument, nb::handle object) {
  if (const PyTorch* torch = PyTorch::imported()) {
    for (const KnownType& known : kKnownTypes) {
      if (torch->dtype(known.type).is(object)) return known.type;
    }
  }
  try {
    const nb::object name =
        nb::isinstance<nb::str>(object)
            ? nb::borrow(object)
            : nb::object(nb::module_::import_("numpy").attr("dtype")(object).attr("name"));
    return parse_dtype(nb::borrow<nb::str>(name).c_str());
  } catch (const std::exception&) {
    refuse_type(operation, argument, object);
  }
}

void refuse_type(std::string_view operation, std::string_view argument, nb::handle dtype) {
  std::string names;
  for (const KnownType& known : kKnownTypes) names.append(names.empty() ? "" : ", ").append(known.name);
  fail(ErrorKind::type, "{}: {} is {}, but the types are {}", operation, argument, text_of(dtype), names);
}

}  // namespace matmux::python
