#include "backend/cuda/scratch_pool.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <list>
#include <mutex>

#include "backend/queue.hpp"

namespace matmux::cuda {
namespace {

/// The driver's pools belong to no context, so this one outlives a reset of the device.
class DriverPool final : public ScratchPool {
 public:
  explicit DriverPool(CUdevice gpu) : gpu_(gpu) {}

  std::shared_ptr<void> borrow(std::size_t bytes, CUstream stream, ContextId /*context*/) override {
    if (bytes == 0) return nullptr;
    const RelaxedCapture relaxed;
    std::call_once(has_pool_, [&] {
      CUmemPoolProps properties{};
      properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
      properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      properties.location.id = gpu_;
      cuuint64_t retained = kRetainedScratchBytes;
      check(driver().cuMemPoolCreate(&pool_, &properties), "make a pool of scratch memory");
      check(driver().cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &retained),
            "size the pool of scratch memory");
    });
    CUdeviceptr memory = 0;
    check(driver().cuMemAllocFromPoolAsync(&memory, bytes, pool_, stream), "borrow scratch memory");
    return {reinterpret_cast<void*>(memory), [memory, stream](void*) {
              const RelaxedCapture returning;
              driver().cuMemFreeAsync(memory, stream);
            }};
  }

 private:
  CUdevice gpu_;
  std::once_flag has_pool_;
  CUmemoryPool pool_ = nullptr;
};

/// Keeps plain allocations, and orders their users with events. They are never freed, since that would wait
/// for the whole device; their sizes are powers of two, so there are few.
class EventOrderedPool final : public ScratchPool {
 public:
  std::shared_ptr<void> borrow(std::size_t bytes, CUstream stream, ContextId context) override {
    if (bytes == 0) return nullptr;
    const RelaxedCapture relaxed;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t capture = 0;
    CUgraph graph = nullptr;
    check(driver().capture_info(stream, &status, &capture, &graph, nullptr, nullptr), "query a stream");
    const bool is_captured = status != CU_STREAM_CAPTURE_STATUS_NONE;

    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(blocks_, [&](const Block& block) {
      if (block.is_lent || block.context != context || block.bytes < bytes) return false;
      // Calls in one stream of one capture run in turn, so they can share.
      if (block.belongs_to_a_graph) return is_captured && block.capture == capture && block.stream == stream;
      // A graph cannot wait for an event from outside it.
      return !is_captured || driver().cuEventQuery(block.returned) == CUDA_SUCCESS;
    });
    Block& block = found != blocks_.end() ? *found : allocate(std::bit_ceil(bytes), context);
    if (!is_captured) {
      check(driver().cuStreamWaitEvent(stream, block.returned, 0), "wait for scratch memory");
    } else if (!block.belongs_to_a_graph) {
      give_to(graph, block);
    }
    block.capture = capture;
    block.stream = stream;
    block.is_lent = true;
    return {reinterpret_cast<void*>(block.memory), [&block, is_captured](void*) {
              if (!is_captured) driver().cuEventRecordWithFlags(block.returned, block.stream, 0);
              block.is_lent = false;
            }};
  }

 private:
  struct Block {
    CUdeviceptr memory;
    std::size_t bytes;
    ContextId context;
    CUevent returned;  ///< follows the work of its last borrower outside a graph
    cuuint64_t capture = 0;
    CUstream stream = nullptr;
    std::atomic<bool> is_lent = false;
    std::atomic<bool> belongs_to_a_graph = false;
  };

  Block& allocate(std::size_t bytes, ContextId context) {
    CUdeviceptr memory = 0;
    CUevent returned = nullptr;
    check(driver().cuMemAlloc(&memory, bytes), "borrow scratch memory");
    check(driver().cuEventCreate(&returned, CU_EVENT_DISABLE_TIMING), "create an event");
    return blocks_.emplace_back(memory, bytes, context, returned);
  }

  /// The driver gives it back once the graph and all that were instantiated from it are gone, and have run.
  static void give_to(CUgraph graph, Block& block) {
    const CUhostFn give_back = [](void* held) { static_cast<Block*>(held)->belongs_to_a_graph = false; };
    CUuserObject owner = nullptr;
    check(driver().cuUserObjectCreate(&owner, &block, give_back, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "lend scratch memory to a graph");
    check(driver().cuGraphRetainUserObject(graph, owner, 1, CU_GRAPH_USER_OBJECT_MOVE),
          "lend scratch memory to a graph");
    block.belongs_to_a_graph = true;
  }

  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace

std::unique_ptr<ScratchPool> make_scratch_pool(CUdevice gpu) {
  if (attribute_of(gpu, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0)
    return std::make_unique<DriverPool>(gpu);
  return std::make_unique<EventOrderedPool>();
}

}  // namespace matmux::cuda
