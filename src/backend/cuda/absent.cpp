// Takes the place of the CUDA back end where CUDA's headers cannot be had, as on macOS.
#include "backend/cuda/backend.hpp"
#include "backend/cuda/nvrtc.hpp"
#include "comm/route.hpp"
#include "support/absent_device.hpp"

namespace matmux::cuda {
namespace {

[[noreturn]] void refuse() { throw AbsentDevice("the library was built with MATMUX_WITH_CUDA off"); }

}  // namespace

std::shared_ptr<Backend> open(std::optional<int> /*ordinal*/, const jit::Cache& /*cache*/) { refuse(); }

const jit::Compiler& nvrtc(int /*architecture*/) { refuse(); }

}  // namespace matmux::cuda

namespace matmux::comm {

std::unique_ptr<Route> open_direct(const Setting& /*setting*/, Path /*path*/) { cuda::refuse(); }
std::unique_ptr<Route> open_nccl(const Setting& /*setting*/) { cuda::refuse(); }
Engine nccl_engine(Backend& /*backend*/, ncclComm* /*nccl*/) { cuda::refuse(); }

}  // namespace matmux::comm
