#pragma once

#include <atomic>

#include "comm/cuda/nccl_api.hpp"

namespace matmux::test {

/// What every communicator of the stand-in reports as its state, as after a fault of the network.
extern std::atomic<NcclResult> nccl_async_error;

}  // namespace matmux::test
