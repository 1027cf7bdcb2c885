// The driver's calls for virtual memory, on the host's own: a handle is a file in memory. With these the
// set-up runs without a GPU.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "tests/comm/model.hpp"

namespace matmux::test::host_driver {

using model::Handle;

/// Handles, reservations and mappings that have not been given back.
inline std::atomic<int> outstanding;

inline CUresult counted(bool has_worked, int change = 0) {
  if (has_worked) outstanding += change;
  return has_worked ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

inline void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

inline CUresult explain(CUresult /*result*/, const char** text) {
  return *text = "out of memory", CUDA_SUCCESS;
}
inline CUresult attribute(int* value, CUdevice_attribute, CUdevice) { return *value = 1, CUDA_SUCCESS; }

inline CUresult granularity(std::size_t* granule, const CUmemAllocationProp*,
                            CUmemAllocationGranularity_flags) {
  return *granule = 1 << 20, CUDA_SUCCESS;
}

inline CUresult create(Handle* handle, std::size_t bytes, const CUmemAllocationProp* properties,
                       unsigned long long) {
  if (properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return counted(false);
  *handle = ::memfd_create("shared", 0);
  return counted(::ftruncate(int(*handle), off_t(bytes)) == 0, 1);
}

inline CUresult release(Handle handle) { return counted(::close(int(handle)) == 0, -1); }

inline CUresult export_handle(void* to, Handle handle, CUmemAllocationHandleType, unsigned long long) {
  return counted((*static_cast<int*>(to) = ::dup(int(handle))) >= 0);
}

inline CUresult import_handle(Handle* handle, void* descriptor, CUmemAllocationHandleType) {
  *handle = ::dup(int(reinterpret_cast<std::intptr_t>(descriptor)));
  return counted(int(*handle) >= 0, 1);
}

inline CUresult reserve(CUdeviceptr* address, std::size_t bytes, std::size_t, CUdeviceptr,
                        unsigned long long) {
  *address =
      reinterpret_cast<CUdeviceptr>(::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return counted(pointer(*address) != MAP_FAILED, 1);
}

inline CUresult free(CUdeviceptr address, std::size_t bytes) {
  return counted(::munmap(pointer(address), bytes) == 0, -1);
}

inline CUresult map(CUdeviceptr address, std::size_t bytes, std::size_t, Handle handle, unsigned long long) {
  return counted(
      ::lseek(int(handle), 0, SEEK_END) == off_t(bytes) &&
          ::mmap(pointer(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, int(handle), 0) != MAP_FAILED,
      1);
}

inline CUresult unmap(CUdeviceptr address, std::size_t bytes) {
  return counted(::mprotect(pointer(address), bytes, PROT_NONE) == 0, -1);
}

inline CUresult set_access(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc*, std::size_t) {
  return counted(::mprotect(pointer(address), bytes, PROT_READ | PROT_WRITE) == 0);
}

inline comm::MemoryCalls calls() {
  using model::fallible;
  const comm::MemoryCalls plain{{"the C library", {"libc.so.6"}},
                                explain,
                                attribute,
                                fallible<granularity>,
                                fallible<create>,
                                release,
                                fallible<export_handle>,
                                fallible<import_handle>,
                                fallible<reserve>,
                                free,
                                fallible<map>,
                                unmap,
                                fallible<set_access>,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};
  return model::with_multicast(plain, [](CUdeviceptr to, const void* from, std::size_t bytes) {
    std::memcpy(pointer(to), from, bytes);
  });
}

}  // namespace matmux::test::host_driver
