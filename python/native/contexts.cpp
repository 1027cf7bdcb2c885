#include "python/native/contexts.hpp"

#include <fmt/format.h>

#include <map>

namespace matmux::python {
namespace {

struct Contexts {
  std::vector<TuningRow> tuning_rows;
  std::map<std::pair<int, int>, Context> by_device;

  [[nodiscard]] Context make(std::string device) const {
    return Context({.device = std::move(device), .tuning_rows = tuning_rows});
  }
};

/// Never destroyed, since a daemon thread may still be calling as the process ends.
Contexts& contexts() {
  static auto& all = *new Contexts;
  return all;
}

}  // namespace

std::string name_of(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value: return "cpu";
    case nb::device::cuda::value: return fmt::format("cuda:{}", device.device_id);
    case nb::device::rocm::value: return fmt::format("hip:{}", device.device_id);
    default: return "";
  }
}

Context context_for(nb::dlpack::device device) {
  Contexts& all = contexts();
  const std::pair key{device.device_type, device.device_id};
  if (const auto found = all.by_device.find(key); found != all.by_device.end()) return found->second;
  return all.by_device.emplace(key, all.make(name_of(device))).first->second;
}

// Loaded kernels belong to the process, so what a context of its own prepares serves the others too.
Context context_named(nb::handle device) { return contexts().make(device.is_none() ? "" : text_of(device)); }

void use_tuning_rows(const std::vector<TuningRow>& rows) {
  Contexts& all = contexts();
  all.tuning_rows.append_range(rows);
  all.by_device.clear();
}

}  // namespace matmux::python
