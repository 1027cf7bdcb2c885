#pragma once

#include <mutex>

#include "matmux/communicator.hpp"
#include "python/native/call_frame.hpp"
#include "support/fail.hpp"

namespace matmux::python {

/// Python's Communicator.
struct Ranks {
  Ranks(Communicator made, nb::dlpack::device on) : communicator(std::move(made)), device(on) {}

  /// Calls `work(communicator)` for one call. The GIL must have been released.
  template <class Work>
  void use(CallFrame& call, const Work& work) {
    const nb::dlpack::device used = call.first().device();
    if (used.device_type != device.device_type || used.device_id != device.device_id) {
      fail(ErrorKind::argument, "{}: {} must be on the communicator's device, {}, but it is on {}",
           call.operation(), call.first().name(), name_of(device), name_of(used));
    }
    const std::lock_guard lock(mutex);
    work(communicator);
  }

  Communicator communicator;
  nb::dlpack::device device;
  std::mutex mutex;
};

}  // namespace matmux::python
