#include "support/temporary.hpp"

#include <mutex>
#include <set>

#include "support/fork.hpp"

namespace matmux {
namespace {

struct Temporaries {
  ForkSafeMutex mutex;
  std::set<const TemporaryPath*> all;
};

/// Made as the library loads, so that no fork finds it half made. Never destroyed, since other threads may
/// still run as the process ends.
Temporaries& temporaries = *new Temporaries;

void remove(const TemporaryPath& temporary) {
  std::error_code ignored;
  std::filesystem::remove_all(temporary.path(), ignored);
}

}  // namespace

TemporaryPath::TemporaryPath(const std::function<std::filesystem::path()>& create) {
  const std::lock_guard lock(temporaries.mutex);
  path_ = create();
  temporaries.all.insert(this);
}

TemporaryPath::~TemporaryPath() {
  remove(*this);
  const std::lock_guard lock(temporaries.mutex);
  temporaries.all.erase(this);
}

void TemporaryPath::remove_all() {
  temporaries.mutex.lock();
  for (const TemporaryPath* temporary : temporaries.all) remove(*temporary);
}

}  // namespace matmux
