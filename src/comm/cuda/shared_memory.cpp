#include "comm/cuda/shared_memory.hpp"

#include <algorithm>

#include "backend/cuda/driver.hpp"
#include "comm/cuda/mailbox.hpp"
#include "matmux/device/common/base.hpp"

namespace matmux::comm {
namespace {

constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmulticastObjectProp multicast_of(const Team& team, std::size_t bytes) {
  return {.numDevices = static_cast<unsigned>(team.size()),
          .size = bytes,
          .handleTypes = kByDescriptor,
          .flags = 0};
}

CUmemLocation location_of(CUdevice gpu) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = gpu;
  return location;
}

}  // namespace

// Delegating makes the destructor run even if this body throws.
SharedMemory::SharedMemory(const Team& team, const MemoryCalls& calls, CUdevice gpu, std::size_t bytes,
                           bool with_multicast)
    : SharedMemory(calls, gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kByDescriptor;  // a multicast object that is shared binds no other
  properties.location = location_of(gpu);

  std::size_t granule = 0;
  team.together([&] {
    require(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, "sharing memory");
    check(cu_.cuMemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "size shared memory");
    if (!with_multicast) return;
    require(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, "multicast");
    const CUmulticastObjectProp multicast = multicast_of(team, bytes);
    std::size_t of_binding = 0;
    check(cu_.cuMulticastGetGranularity(&of_binding, &multicast, CU_MULTICAST_GRANULARITY_MINIMUM),
          "size a multicast object");
    granule = std::max(granule, of_binding);
  });
  granule = std::ranges::max(team.gather(granule));
  bytes = round_up(bytes, granule);

  Handle own = 0;
  team.together([&] {
    check(cu_.cuMemCreate(&own, bytes, &properties, 0), fmt::format("allocate {} bytes to share", bytes));
    kept(own);
  });
  const std::vector<Handle> handles = exchange(team, team.size(), own);
  team.together([&] {
    for (const Handle handle : handles) ranks_.push_back(map(handle, bytes, granule));
  });
  if (with_multicast) join_multicast(team, own, bytes);
}

SharedMemory::~SharedMemory() {
  for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
}

void SharedMemory::check(CUresult result, std::string_view action) const {
  if (result != CUDA_SUCCESS) cuda::fail_to(action, result, cu_.cuGetErrorString);
}

void SharedMemory::require(CUdevice_attribute attribute, std::string_view feature) const {
  int is_supported = 0;
  check(cu_.cuDeviceGetAttribute(&is_supported, attribute, gpu_), "query the GPU");
  if (is_supported == 0) fail(ErrorKind::device, "the driver reports no support for {}", feature);
}

SharedMemory::Handle SharedMemory::kept(Handle handle) {
  undo_.emplace_back([this, handle] { cu_.cuMemRelease(handle); });
  return handle;
}

std::uint8_t* SharedMemory::map(Handle handle, std::size_t bytes, std::size_t alignment) {
  CUdeviceptr address = 0;
  check(cu_.cuMemAddressReserve(&address, bytes, alignment, 0, 0), "reserve addresses");
  undo_.emplace_back([this, address, bytes] { cu_.cuMemAddressFree(address, bytes); });
  check(cu_.cuMemMap(address, bytes, 0, handle, 0), "map shared memory");
  undo_.emplace_back([this, address, bytes] { cu_.cuMemUnmap(address, bytes); });
  const CUmemAccessDesc access{location_of(gpu_), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(cu_.cuMemSetAccess(address, bytes, &access, 1), "reach another GPU's memory");
  return reinterpret_cast<std::uint8_t*>(address);
}

std::vector<SharedMemory::Handle> SharedMemory::exchange(const Team& team, int senders, Handle own) {
  const bool sends = team.rank() < senders;
  std::optional<Mailbox> mailbox;
  team.together([&] { mailbox.emplace(); });
  const std::vector<Mailbox::Address> addresses = team.gather(mailbox->address());

  team.together([&] {
    if (!sends) return;
    int exported = -1;
    check(cu_.cuMemExportToShareableHandle(&exported, own, kByDescriptor, 0), "export a handle");
    const Descriptor descriptor(exported);
    for (int rank = 0; rank < team.size(); ++rank) {
      if (rank != team.rank()) mailbox->send(rank, addresses[rank], {team.rank(), exported});
    }
  });

  std::vector<Handle> handles(senders, own);
  team.together([&] {
    for (int left = senders - (sends ? 1 : 0); left > 0; --left) {
      const Mailbox::Letter letter = mailbox->receive();
      const Descriptor descriptor(letter.descriptor);
      Handle imported = 0;
      check(cu_.cuMemImportFromShareableHandle(
                &imported, reinterpret_cast<void*>(static_cast<std::uintptr_t>(letter.descriptor)),
                kByDescriptor),
            fmt::format("import rank {}'s handle", letter.sender));
      handles.at(letter.sender) = kept(imported);
    }
  });
  return handles;
}

void SharedMemory::join_multicast(const Team& team, Handle memory, std::size_t bytes) {
  // A multicast object has a much coarser granularity than memory has. Rounding its size up is free, since
  // only what is bound to it takes memory.
  CUmulticastObjectProp properties = multicast_of(team, bytes);
  std::size_t granule = 0;
  Handle object = 0;
  team.together([&] {
    check(cu_.cuMulticastGetGranularity(&granule, &properties, CU_MULTICAST_GRANULARITY_RECOMMENDED),
          "size a multicast object");
    properties.size = round_up(bytes, granule);
    if (team.rank() != 0) return;
    check(cu_.cuMulticastCreate(&object, &properties), "create a multicast object");
    kept(object);
  });
  object = exchange(team, 1, object).front();

  // Binding and mapping block until every GPU has been added. So the ranks first agree that all were, or a
  // failure on one would hang the others.
  team.together([&] { check(cu_.cuMulticastAddDevice(object, gpu_), "join a multicast object"); });
  team.together([&] {
    check(cu_.cuMulticastBindMem(object, 0, memory, 0, bytes, 0), "bind memory to a multicast object");
    undo_.emplace_back([this, object, bytes] { cu_.cuMulticastUnbind(object, gpu_, 0, bytes); });
  });
  team.together([&] { multicast_ = map(object, properties.size, granule); });
}

}  // namespace matmux::comm
