#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "matmux/plan.hpp"

namespace matmux {

/// An empty member takes its value from the environment variable named, else the default.
struct ContextOptions {
  /// "auto", "cpu", "metal", "cuda" or "cuda:N". MATMUX_DEVICE; by default the best GPU present, else the
  /// CPU.
  std::string device{};
  /// Rows that take precedence over the built-in ones. MATMUX_TUNING.
  std::filesystem::path tuning_table{};
  /// MATMUX_CACHE_DIR; by default matmux/ in the user's cache directory.
  std::filesystem::path cache_directory{};
  /// Rows that take precedence over all others.
  std::vector<TuningRow> tuning_rows{};
};

/// Runs recorded work again, waits for it, and returns the seconds that it took on the device.
using Replay = std::function<double()>;

/// Is told how many of all the steps are done, by any thread, but by one at a time.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

class Backend;
class Context;

namespace detail {
struct ErasedHooks;
struct ContextState;
ContextState& state_of(const Context& context);
Backend& backend_of(const Context& context);
void matmul(const View& c, const ConstView& a, const ConstView& b, const Context& context,
            const Options& options, const ErasedHooks* hooks);
}  // namespace detail

/// A device, with its kernels and tuning rows. Make one and keep it. Thread-safe; copies share all state.
class Context {
 public:
  Context() : Context(ContextOptions{}) {}
  explicit Context(const ContextOptions& options);

  [[nodiscard]] const Device& device() const;
  [[nodiscard]] const TuningTable& tuning() const;
  [[nodiscard]] std::string compiler() const;
  [[nodiscard]] const std::filesystem::path& cache_directory() const;

  /// Why each better device was not used.
  [[nodiscard]] const std::vector<std::string>& passed_over() const;

  /// Compiles and loads, in parallel, the kernels that these problems will use.
  void prepare(std::span<const Problem> problems, const Progress& progress = {}) const;

  // For programs with no GPU runtime of their own. Copies follow earlier work on the default stream, and
  // are complete when they return.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  void upload(void* device_to, const void* host_from, std::size_t bytes) const;
  void download(void* host_to, const void* device_from, std::size_t bytes) const;
  void synchronize() const;

  /// Records what `enqueue` puts on the stream that it is given, on CUDA as a graph. The CPU and Metal call
  /// `enqueue` anew at each replay, so whatever it refers to must outlive the result.
  [[nodiscard]] Replay record(std::function<void(Stream)> enqueue) const;

 private:
  friend detail::ContextState& detail::state_of(const Context& context);

  std::shared_ptr<detail::ContextState> state_;
};

}  // namespace matmux
