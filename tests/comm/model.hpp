// A software model of NVSwitch: of the driver's multicast calls, and of the instructions.
//
// A multicast object is ordinary memory that holds no data. Every 64 KiB it has the addresses of the members'
// memory, which the instructions follow. So a plain access to a multicast address gives nonsense, as it may
// on hardware.
#pragma once

#include <gtest/gtest.h>

#include <mutex>

#include "backend/cuda/driver.hpp"
#include "comm/cuda/switch_model.hpp"

namespace matmux::test::model {

/// Each access takes the members in an order of its own, and some are late. On any path, some warps also
/// dawdle between the first meeting and their loads, for longer than a peer takes to start its next product.
inline constexpr const char* kInstructions = R"(
#include "matmux/device/comm/fabric.cuh"
#include "matmux/device/simt/overlap.cuh"
namespace matmux::simt {
MATMUX_DEVICE void release_and_dawdle() {
  griddepcontrol_launch_dependents();
  if ((u32(clock64()) * 0x9e3779b1 >> 8) % 256 == 0) __nanosleep(100000);
}
}
#define griddepcontrol_launch_dependents release_and_dawdle

namespace matmux {
struct ModelInstructions {
  template <class Visit>
  static MATMUX_DEVICE void each_member(const void* address, const Visit& visit) {
    const u64* table = reinterpret_cast<const u64*>(u64(address) & ~0xffffULL);
    const u32 members = table[0], dice = u32(clock64() + u64(address)) * 0x9e3779b1 >> 8;
    if (dice % 512 == 0) __nanosleep(dice / 512 % 4096);
#pragma unroll 1
    for (u32 i = 0; i < members; ++i) visit(table[1 + (dice + i) % members] + (u64(address) & 0xffff));
  }

  template <class T, int kSize>
  static MATMUX_DEVICE Vec<kSize, T> ld_reduce(const T* address) {
    Vec<kSize> sums{};
    each_member(address, [&](u64 at) {
      const auto terms = *reinterpret_cast<const Vec<kSize, T>*>(at);
      for (int i = 0; i < kSize; ++i) sums[i] += to_float(terms[i]);
    });
    return rounded<T>(sums);
  }

  template <int kSize>
  static MATMUX_DEVICE void st(float* address, const Vec<kSize>& values) {
    each_member(address, [&](u64 at) { *reinterpret_cast<Vec<kSize>*>(at) = values; });
  }
};
}
)";

using Handle = CUmemGenericAllocationHandle;

constexpr std::size_t kBindingGranule = 2 << 20;
constexpr std::size_t kObjectGranule = 8 << 20;
constexpr std::size_t kTablePitch = 64 << 10;

/// Of this thread's calls that can fail, the one that does: counted from 1, with 0 for none.
inline thread_local int calls_until_failure = 0;

template <auto kCall, class... Arguments>
CUresult fallible(Arguments... arguments) {
  return --calls_until_failure == 0 ? CUDA_ERROR_OUT_OF_MEMORY : kCall(arguments...);
}

/// The one multicast object that there is at a time, over a driver's ordinary calls.
struct Object {
  std::optional<comm::MemoryCalls> cu;
  void (*upload)(CUdeviceptr to, const void* from, std::size_t bytes) = nullptr;
  CUmulticastObjectProp properties{};
  unsigned added = 0;
  unsigned bound = 0;
  std::vector<CUdeviceptr> members{};
};

inline Object object;
inline std::mutex mutex;

inline CUdeviceptr mapped(Handle handle, std::size_t bytes) {
  CUdeviceptr address = 0;
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  const int countdown = std::exchange(calls_until_failure, 0);
  EXPECT_EQ(object.cu->cuMemAddressReserve(&address, bytes, kBindingGranule, 0, 0), CUDA_SUCCESS);
  EXPECT_EQ(object.cu->cuMemMap(address, bytes, 0, handle, 0), CUDA_SUCCESS);
  EXPECT_EQ(object.cu->cuMemSetAccess(address, bytes, &access, 1), CUDA_SUCCESS);
  calls_until_failure = countdown;
  return address;
}

inline void unmap(CUdeviceptr address, std::size_t bytes) {
  object.cu->cuMemUnmap(address, bytes);
  object.cu->cuMemAddressFree(address, bytes);
}

inline CUresult attribute(int* value, CUdevice_attribute which, CUdevice gpu) {
  *value = 1;
  return which == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
             ? CUDA_SUCCESS
             : object.cu->cuDeviceGetAttribute(value, which, gpu);
}

inline CUresult granularity(std::size_t* granule, const CUmulticastObjectProp* /*properties*/,
                            CUmulticastGranularity_flags which) {
  *granule = which == CU_MULTICAST_GRANULARITY_MINIMUM ? kBindingGranule : kObjectGranule;
  return CUDA_SUCCESS;
}

inline CUresult create(Handle* handle, const CUmulticastObjectProp* properties) {
  if (properties->size % kBindingGranule != 0 || properties->numDevices < 2) return CUDA_ERROR_INVALID_VALUE;
  object.properties = *properties;
  object.added = 0;
  CUmemAllocationProp memory{};
  memory.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(properties->handleTypes);
  memory.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  return object.cu->cuMemCreate(handle, properties->size, &memory, 0);
}

inline CUresult add_device(Handle /*handle*/, CUdevice /*gpu*/) {
  const std::lock_guard lock(mutex);
  ++object.added;
  return CUDA_SUCCESS;
}

inline CUresult bind(Handle handle, std::size_t offset, Handle memory, std::size_t memory_offset,
                     std::size_t bytes, unsigned long long /*flags*/) {
  const std::lock_guard lock(mutex);
  const unsigned members = object.properties.numDevices;
  EXPECT_EQ(object.added, members) << "the driver would block here until all are added";
  if (offset != 0 || memory_offset != 0 || bytes % kBindingGranule != 0 || bytes > object.properties.size)
    return CUDA_ERROR_INVALID_VALUE;
  object.members.push_back(mapped(memory, bytes));
  if (++object.bound < members) return CUDA_SUCCESS;

  const CUdeviceptr tables = mapped(handle, object.properties.size);
  for (std::size_t at = 0; at < bytes; at += kTablePitch) {
    std::vector<CUdeviceptr> table{members};
    for (const CUdeviceptr member : object.members) table.push_back(member + at);
    object.upload(tables + at, table.data(), table.size() * sizeof(CUdeviceptr));
  }
  unmap(tables, object.properties.size);
  return CUDA_SUCCESS;
}

inline CUresult unbind(Handle /*handle*/, CUdevice /*gpu*/, std::size_t /*offset*/, std::size_t bytes) {
  const std::lock_guard lock(mutex);
  if (--object.bound > 0) return CUDA_SUCCESS;
  for (const CUdeviceptr member : std::exchange(object.members, {})) unmap(member, bytes);
  return CUDA_SUCCESS;
}

inline comm::MemoryCalls with_multicast(comm::MemoryCalls calls, decltype(Object::upload) upload) {
  object = {calls, upload};
  calls.cuDeviceGetAttribute = attribute;
  calls.cuMulticastGetGranularity = fallible<granularity>;
  calls.cuMulticastCreate = fallible<create>;
  calls.cuMulticastAddDevice = fallible<add_device>;
  calls.cuMulticastBindMem = fallible<bind>;
  calls.cuMulticastUnbind = unbind;
  return calls;
}

/// Over the real driver.
inline comm::SwitchModel on_the_gpu() {
  const auto upload = [](CUdeviceptr to, const void* from, std::size_t bytes) {
    cuda::check(cuda::driver().cuMemcpy(to, reinterpret_cast<CUdeviceptr>(from), bytes), "copy");
    cuda::check(cuda::driver().cuStreamSynchronize(nullptr), "copy");
  };
  return {with_multicast({}, upload), "comm::Switch<ModelInstructions>", kInstructions};
}

}  // namespace matmux::test::model
