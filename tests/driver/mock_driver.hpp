#pragma once

#include <atomic>

namespace matmux::mock {

/// The GPUs, by ordinal. MOCK_ARCHITECTURE changes them from sm_90, and MOCK_GPUS says that there are fewer.
enum Gpu { kPlainGpu, kGpuWithoutPools, kSpareGpu, kGpus };

struct Driver {
  std::atomic<int> version;  ///< at first MOCK_DRIVER_VERSION, else R535's 12020
  std::atomic<int> calls_about_contexts;
  std::atomic<int> launches;
  std::atomic<int> launches_with_a_carveout;
  std::atomic<int> modules;
  std::atomic<int> allocations;
  std::atomic<int> frees;
  std::atomic<int> waits_for_events;
};

extern Driver driver;

/// As cudaDeviceReset() on every GPU.
void reset_devices();

}  // namespace matmux::mock
