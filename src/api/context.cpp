#include "api/state.hpp"
#include "backend/cpu/backend.hpp"
#include "backend/cuda/backend.hpp"
#include "backend/hip/backend.hpp"
#include "backend/metal/backend.hpp"
#include "matmux/matmux.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

TuningTable tuning_for(const ContextOptions& options) {
  TuningTable table = TuningTable::built_in();
  const std::filesystem::path path =
      options.tuning_table.empty() ? environment("MATMUX_TUNING") : options.tuning_table.string();
  if (!path.empty()) {
    const TuningTable own = TuningTable::load(path);
    table.rows.append_range(own.rows);
  }
  table.rows.append_range(options.tuning_rows);
  return table;
}

struct GpuBackend {
  std::string_view name;
  decltype(&cuda::open) open;
  bool is_numbered = true;
};

/// In the order in which they are tried.
constexpr GpuBackend kGpus[] = {
    {"cuda", cuda::open},
    {"hip", hip::open},
    {"metal", [](std::optional<int>, const jit::Cache&) { return metal::open(); }, false}};

std::shared_ptr<Backend> open_backend(const ContextOptions& options, const jit::Cache& cache,
                                      std::vector<std::string>& passed_over) {
  const std::string choice =
      lowercase(options.device.empty() ? environment("MATMUX_DEVICE") : options.device);
  if (choice == "cpu") return cpu::open();
  for (const auto& [name, open, is_numbered] : kGpus) {
    if (choice == name) return open(std::nullopt, cache);
    if (!is_numbered || !choice.starts_with(fmt::format("{}:", name))) continue;
    const int ordinal = parse_number<int>(choice.substr(name.size() + 1)).value_or(-1);
    if (ordinal >= 0) return open(ordinal, cache);
  }
  if (!choice.empty() && choice != "auto") {
    fail(ErrorKind::argument,
         "Context: the device must be auto, cpu, metal, cuda, cuda:N, hip or hip:N, but it is '{}'", choice);
  }
  for (const auto& [name, open, is_numbered] : kGpus) {
    try {
      return open(std::nullopt, cache);
    } catch (const Error& error) {
      passed_over.push_back(fmt::format("{}: {}", name, error.what()));
    }
  }
  return cpu::open();
}

}  // namespace

detail::ContextState::ContextState(const ContextOptions& options)
    : tuning(tuning_for(options)),
      cache(options.cache_directory.empty() ? jit::Cache::default_directory() : options.cache_directory,
            jit::Cache::Saving::if_possible),
      backend(open_backend(options, cache, passed_over)) {}

Context::Context(const ContextOptions& options) {
  const DelayForks delay;
  state_ = std::make_shared<detail::ContextState>(options);
}

const Device& Context::device() const { return state_->backend->device(); }
const TuningTable& Context::tuning() const { return state_->tuning; }
std::string Context::compiler() const { return state_->backend->compiler(); }
const std::filesystem::path& Context::cache_directory() const { return state_->cache.directory(); }
const std::vector<std::string>& Context::passed_over() const { return state_->passed_over; }

Buffer Context::allocate(std::size_t bytes) const { return state_->backend->allocate(bytes); }

void Context::upload(void* device_to, const void* host_from, std::size_t bytes) const {
  if (bytes > 0) state_->backend->copy(device_to, host_from, bytes);
}

void Context::download(void* host_to, const void* device_from, std::size_t bytes) const {
  if (bytes > 0) state_->backend->copy(host_to, device_from, bytes);
}

void Context::synchronize() const { state_->backend->synchronize(); }

Replay Context::record(std::function<void(Stream)> enqueue) const {
  return state_->backend->record(std::move(enqueue));
}

std::string_view version() { return MATMUX_VERSION; }

}  // namespace matmux
