// The part of NCCL 2's interface that is used, so that a build needs no nccl.h.
#pragma once

#include <cuda.h>

#include <array>
#include <functional>
#include <string_view>
#include <thread>

#include "support/shared_library.hpp"
#include "support/toolkit.hpp"

struct ncclComm;

enum class NcclResult { success = 0, system_error = 2, in_progress = 7 };
enum class NcclType { uint8 = 1, float32 = 7, bfloat16 = 9 };
enum class NcclOp { sum = 0 };

struct NcclId {
  std::array<char, 128> bytes;
};

extern "C" {
const char* ncclGetErrorString(NcclResult result);
NcclResult ncclGetUniqueId(NcclId* id);
NcclResult ncclCommInitRank(ncclComm** comm, int size, NcclId id, int rank);
NcclResult ncclCommDestroy(ncclComm* comm);
NcclResult ncclCommAbort(ncclComm* comm);
NcclResult ncclCommGetAsyncError(ncclComm* comm, NcclResult* state);
NcclResult ncclCommCount(ncclComm* comm, int* size);
NcclResult ncclCommUserRank(ncclComm* comm, int* rank);
NcclResult ncclCommCuDevice(ncclComm* comm, int* device);
NcclResult ncclAllGather(const void* own, void* all, std::size_t count, NcclType type, ncclComm* comm,
                         CUstream stream);
NcclResult ncclAllReduce(const void* terms, void* sums, std::size_t count, NcclType type, NcclOp op,
                         ncclComm* comm, CUstream stream);
}

namespace matmux::comm {

struct Nccl {
  /// By this name, the loader finds the copy that the program or PyTorch has loaded already.
  SharedLibrary library{"NCCL", toolkit_locations({"libnccl.so.2"})};
  MATMUX_IMPORT(ncclGetErrorString);
  MATMUX_IMPORT(ncclGetUniqueId);
  MATMUX_IMPORT(ncclCommInitRank);
  MATMUX_IMPORT(ncclCommDestroy);
  MATMUX_IMPORT(ncclCommAbort);
  MATMUX_IMPORT(ncclCommGetAsyncError);
  MATMUX_IMPORT(ncclCommCount);
  MATMUX_IMPORT(ncclCommUserRank);
  MATMUX_IMPORT(ncclCommCuDevice);
  MATMUX_IMPORT(ncclAllGather);
  MATMUX_IMPORT(ncclAllReduce);

  void check(NcclResult result, std::string_view action) const {
    if (result != NcclResult::success)
      fail(ErrorKind::device, "NCCL could not {}: {}", action, ncclGetErrorString(result));
  }

  /// `in_progress` while a call is being enqueued, or an error that came after its call had returned.
  [[nodiscard]] NcclResult state_of(ncclComm* comm) const {
    NcclResult state = NcclResult::success;
    const NcclResult asked = ncclCommGetAsyncError(comm, &state);
    return asked == NcclResult::success ? state : asked;
  }

  /// Checks a call on a communicator. A non-blocking one, such as PyTorch may make, returns before the work
  /// is in its stream, so this waits until it is, or until `is_abandoned`.
  void finish(NcclResult result, ncclComm* comm, std::string_view action,
              const std::function<bool()>& is_abandoned = {}) const {
    while (result == NcclResult::in_progress && !(is_abandoned && is_abandoned())) {
      std::this_thread::yield();
      result = state_of(comm);
    }
    check(result, action);
  }
};

/// Throws if NCCL cannot be loaded.
inline const Nccl& nccl() {
  static const Nccl instance;
  return instance;
}

}  // namespace matmux::comm
