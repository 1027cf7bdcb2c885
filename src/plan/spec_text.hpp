// The texts that derive from a kernel's description. Each takes its struct apart with a structured binding,
// which must name every field, so a field that is added and not handled here does not compile.
#pragma once

#include <string>

#include "matmux/device/common/kernel_spec.hpp"
#include "matmux/device/common/pack_passes.hpp"
#include "matmux/device/common/quantize.hpp"

namespace matmux {

// C++ expressions for these values, with designated initialisers. They become template arguments in a
// kernel's source, and so part of its key in the cache.
std::string source_text(DType type);
std::string source_text(PackPass pass);
std::string source_text(const EpilogueOps& ops);
std::string source_text(const KernelSpec& spec);
std::string source_text(const Quantization& form);

/// The `dtype` column of a tuning row: all about a main loop that changes which config is fastest.
std::string tuning_kind(const Mainloop& loop);

}  // namespace matmux
