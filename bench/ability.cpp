#include "bench/ability.hpp"

#include <optional>

namespace matmux::bench {

bool serves(const Problem& problem, const Device& device) {
  try {
    plan(problem, device);
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool takes(const Device& device, DType input, DType output) {
  return serves({.m = 256, .n = 256, .k = 256, .a = {input}, .b = {input}, .ops = {.out = output}}, device);
}

DType input_like(DType wanted, const Device& device) {
  if (takes(device, wanted)) return wanted;
  std::optional<DType> narrowest;
  for (const DType type : kInputDTypes) {
    const bool is_narrower = !narrowest || size_of(type) < size_of(*narrowest);
    if (is_narrower && !is_integer(type) && takes(device, type)) narrowest = type;
  }
  return narrowest.value_or(wanted);
}

Case adapted(Case spec, const Device& device) {
  spec.a_type = input_like(spec.a_type, device);
  spec.b_type = input_like(spec.b_type, device);
  if (!takes(device, spec.a_type, spec.c_type))
    spec.c_type = is_integer(spec.c_type) ? DType::f32 : DType::f16;
  return spec;
}

}  // namespace matmux::bench
