#include "verify/supported_types.hpp"

#include <optional>

namespace matmux::verify {

bool has_kernel(const Problem& problem, const Device& device) {
  try {
    plan(problem, device);
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool supports_types(const Device& device, DType input, DType output) {
  return has_kernel({.m = 256, .n = 256, .k = 256, .a = {input}, .b = {input}, .ops = {.out = output}},
                    device);
}

bool supports_weight(const Device& device, const Case& spec) {
  const Problem problem =
      Problem{.m = 256, .n = 256, .k = 256, .a = {spec.a_type}, .b = {spec.b_type}}.with(spec.packing);
  return !problem.mainloop().decodes_b() || has_kernel(problem, device);
}

DType nearest_supported_input(DType wanted, const Device& device) {
  if (supports_types(device, wanted)) return wanted;
  std::optional<DType> narrowest;
  for (const DType type : kInputDTypes) {
    const bool is_narrower = !narrowest || size_of(type) < size_of(*narrowest);
    if (is_narrower && !is_integer(type) && supports_types(device, type)) narrowest = type;
  }
  return narrowest.value_or(wanted);
}

Case with_supported_types(Case spec, const Device& device) {
  spec.a_type = nearest_supported_input(spec.a_type, device);
  spec.b_type = nearest_supported_input(spec.b_type, device);
  if (!supports_types(device, spec.a_type, spec.c_type))
    spec.c_type = is_integer(spec.c_type) ? DType::f32 : DType::f16;
  return spec;
}

}  // namespace matmux::verify
