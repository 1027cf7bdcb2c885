// The process's contexts, one for each device, made at first use. All of this needs the GIL.
#pragma once

#include <string>

#include "matmux/context.hpp"
#include "python/native/types.hpp"

namespace matmux::python {

/// As ContextOptions::device. Empty for a kind of device that has no back end.
std::string name_of(nb::dlpack::device device);

/// A copy, which stays good without the GIL.
Context context_for(nb::dlpack::device device);

/// From None, a name or a torch.device.
Context context_named(nb::handle device);

/// The rows take precedence in every later call.
void use_tuning_rows(const std::vector<TuningRow>& rows);

}  // namespace matmux::python
