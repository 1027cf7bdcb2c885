#include "backend/metal/memory.hpp"

#include <sys/mman.h>

#include <map>
#include <mutex>

#include "support/fail.hpp"

namespace matmux::metal {
namespace {

/// A private buffer has no CPU address, but views need one. So it is given a range of addresses that nothing
/// else can have.
void* reserve_addresses(std::size_t bytes) {
  void* begin = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (begin == MAP_FAILED) fail(ErrorKind::device, "adopt: there are no free addresses for {} bytes", bytes);
  return begin;
}

class Registry {
 public:
  /// A buffer that is adopted twice keeps its addresses, or overlaps within it would go unnoticed.
  Buffer adopt(Id buffer) {
    const std::lock_guard lock(mutex_);
    if (Buffer known = adopted_[buffer].lock()) return known;
    const auto bytes = send<UInt>(buffer, "length");
    const bool is_shared = send<UInt>(buffer, "storageMode") == kStorageModeShared;
    void* address = is_shared ? send<void*>(buffer, "contents") : reserve_addresses(bytes);
    const auto begin = reinterpret_cast<std::uintptr_t>(address);
    const auto entry = regions_.emplace(
        begin, Region{Object::retain(buffer), begin, bytes, send<UInt>(buffer, "gpuAddress"), is_shared});
    Buffer handle(address, [this, entry](void* freed) { forget(entry, freed); });
    adopted_[buffer] = handle;
    return handle;
  }

  /// Several buffers may wrap overlapping memory, so the one that starts nearest need not be the one that
  /// holds the range.
  std::optional<Region> holding(std::uintptr_t begin, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    for (auto entry = std::make_reverse_iterator(regions_.upper_bound(begin)); entry != regions_.rend();
         ++entry) {
      const Region& region = entry->second;
      if (bytes <= region.bytes && begin - region.begin <= region.bytes - bytes) return region;
    }
    return std::nullopt;
  }

 private:
  using Regions = std::multimap<std::uintptr_t, Region>;

  void forget(Regions::iterator entry, void* address) {
    const AutoreleasePool pool;
    const std::lock_guard lock(mutex_);
    const Region& region = entry->second;
    if (!region.is_shared) ::munmap(address, region.bytes);
    // Another thread may have adopted it anew.
    if (adopted_[region.buffer.get()].expired()) adopted_.erase(region.buffer.get());
    regions_.erase(entry);
  }

  std::mutex mutex_;
  Regions regions_;
  std::map<Id, std::weak_ptr<void>> adopted_;
};

Registry& registry() {
  static Registry& all = *new Registry;  // a static Buffer is freed at exit
  return all;
}

}  // namespace

Buffer adopt(void* mtl_buffer) {
  if (mtl_buffer == nullptr) fail(ErrorKind::argument, "adopt: the buffer is nil");
  const AutoreleasePool pool;
  if (send<UInt>(mtl_buffer, "hazardTrackingMode") == kHazardTrackingModeUntracked) {
    fail(ErrorKind::argument,
         "adopt: Metal must track the buffer's hazards, or calls could overtake one another, but it is "
         "untracked; make it, or its heap, with MTLHazardTrackingModeTracked");
  }
  return registry().adopt(mtl_buffer);
}

std::optional<Region> region_holding(std::uintptr_t begin, std::size_t bytes) {
  return registry().holding(begin, bytes);
}

}  // namespace matmux::metal
