#pragma once

#include "python/native/types.hpp"

namespace matmux::python {

/// Communicator and all_reduce.
void bind_ranks(nb::module_& module);

/// matmul.
void bind_products(nb::module_& module);

/// linear, quantize and rms_norm.
void bind_layers(nb::module_& module);

/// moe.
void bind_experts(nb::module_& module);

/// pack, unpack and unpack_codes.
void bind_packing(nb::module_& module);

/// explain, prepare and tune.
void bind_planning(nb::module_& module);

/// The vendor's library, for the benchmark.
void bind_peers(nb::module_& module);

}  // namespace matmux::python
