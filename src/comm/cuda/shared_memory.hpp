// Memory on each rank's GPU that all ranks map, and a multicast address for all of it at once.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "comm/team.hpp"
#include "support/shared_library.hpp"

namespace matmux::comm {

/// The driver functions that this file uses, as a table, so that tests can put a model in their place.
struct MemoryCalls {
  SharedLibrary library{"the NVIDIA driver", {"libcuda.so.1"}};
  MATMUX_IMPORT(cuGetErrorString);
  MATMUX_IMPORT(cuDeviceGetAttribute);
  MATMUX_IMPORT(cuMemGetAllocationGranularity);
  MATMUX_IMPORT(cuMemCreate);
  MATMUX_IMPORT(cuMemRelease);
  MATMUX_IMPORT(cuMemExportToShareableHandle);
  MATMUX_IMPORT(cuMemImportFromShareableHandle);
  MATMUX_IMPORT(cuMemAddressReserve);
  MATMUX_IMPORT(cuMemAddressFree);
  MATMUX_IMPORT(cuMemMap);
  MATMUX_IMPORT(cuMemUnmap);
  MATMUX_IMPORT(cuMemSetAccess);
  MATMUX_IMPORT(cuMulticastGetGranularity);
  MATMUX_IMPORT(cuMulticastCreate);
  MATMUX_IMPORT(cuMulticastAddDevice);
  MATMUX_IMPORT(cuMulticastBindMem);
  MATMUX_IMPORT(cuMulticastUnbind);
};

class SharedMemory {
 public:
  /// All ranks construct theirs together, or all throw Declined. The contents are undefined.
  SharedMemory(const Team& team, const MemoryCalls& calls, CUdevice gpu, std::size_t bytes,
               bool with_multicast);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  [[nodiscard]] std::uint8_t* of(int rank) const { return ranks_[rank]; }
  [[nodiscard]] std::uint8_t* multicast() const { return multicast_; }

 private:
  using Handle = CUmemGenericAllocationHandle;

  SharedMemory(const MemoryCalls& calls, CUdevice gpu) : cu_(calls), gpu_(gpu) {}

  void check(CUresult result, std::string_view action) const;
  void require(CUdevice_attribute attribute, std::string_view feature) const;
  Handle kept(Handle handle);
  std::uint8_t* map(Handle handle, std::size_t bytes, std::size_t alignment);

  /// Returns the handles of the first `senders` ranks, each of which gives its `own`.
  std::vector<Handle> exchange(const Team& team, int senders, Handle own);

  void join_multicast(const Team& team, Handle memory, std::size_t bytes);

  MemoryCalls cu_;
  CUdevice gpu_;
  std::vector<std::uint8_t*> ranks_;
  std::uint8_t* multicast_ = nullptr;
  std::vector<std::function<void()>> undo_;  ///< run from the last to the first
};

}  // namespace matmux::comm
