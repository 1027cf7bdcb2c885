// For programs that have Metal buffers of their own.
#pragma once

#include "matmux/context.hpp"

namespace matmux::metal {

/// Lets views point into an id<MTLBuffer>, at any offset from the result's get(). That is the buffer's
/// contents; for private storage it only stands for them, and the CPU cannot follow it.
///
/// The buffer is retained while a copy of the result lives, and until the work that uses it has run. Metal
/// must track its hazards, as it does by default outside a heap.
[[nodiscard]] Buffer adopt(void* mtl_buffer);

}  // namespace matmux::metal
