// Programmatic dependent launch. Before Hopper, and on AMD, kernels never overlap, and these do nothing.
#pragma once

#include "matmux/device/simt/dialect.cuh"

namespace matmux::simt {

/// Returns once the previous kernel has completed and its writes are visible.
MATMUX_DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// One thread speaks for its block. The next kernel may start when every block has spoken or exited.
MATMUX_DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace matmux::simt
