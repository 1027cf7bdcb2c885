#include "backend/cpu/backend.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <new>
#include <thread>

#include "backend/cpu/tile.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace matmux::cpu {
namespace {

constexpr std::align_val_t kAlignment{256};  // as on a GPU, so that the same offsets give the same plans
constexpr double kProductsWorthThreads = 1 << 18;

void multiply(const Tiling& tiling, const Call& call) {
  if (call.options.stream != nullptr) {
    fail(ErrorKind::argument, "matmul: the CPU takes no stream, but stream is {}", call.options.stream);
  }
  const Epilogue epilogue(epilogue_params(call.options));
  const ConstView b_lines = call.b.transposed();
  const std::int64_t m = call.c.rows;
  const std::int64_t n = call.c.cols;
  const std::int64_t k = call.a.cols;
  const std::int64_t tiles_m = ceil_div(m, tiling.m);
  const auto run_tile = [&](std::int64_t tile) {
    const std::int64_t row = tile % tiles_m * tiling.m;
    const std::int64_t col = tile / tiles_m * tiling.n;
    const std::int64_t rows = std::min<std::int64_t>(tiling.m, m - row);
    const std::int64_t cols = std::min<std::int64_t>(tiling.n, n - col);
    // With K = 0 the inputs may be null, and have no blocks to point into.
    const auto lines = [&](const ConstView& v, std::int64_t first, std::int64_t count) {
      return k == 0 ? v : v.block(first, 0, count, k);
    };
    multiply_tile(call.c.block(row, col, rows, cols), lines(call.a, row, rows), lines(b_lines, col, cols),
                  tiling.k, epilogue);
  };
  parallel_for(tiles_m * ceil_div(n, tiling.n), run_tile,
               double(m) * double(n) * double(k + 16) > kProductsWorthThreads);
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] const Device& device() const override { return device_; }
  [[nodiscard]] std::string compiler() const override { return instruction_set(); }

  Launcher prepare(const Problem& /*problem*/, const Plan& plan) override {
    return [tiling = plan.config.tiling](const Call& call) { multiply(tiling, call); };
  }

  Buffer allocate(std::size_t bytes) override {
    void* memory = bytes <= PTRDIFF_MAX ? ::operator new(bytes, kAlignment, std::nothrow) : nullptr;
    if (memory == nullptr) fail(ErrorKind::device, "allocate: the CPU has no room for {} bytes", bytes);
    return {memory, [](void* allocated) { ::operator delete(allocated, kAlignment); }};
  }

  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
  void synchronize() override {}

  Replay record(std::function<void(Stream)> enqueue) override {
    return [enqueue = std::move(enqueue)] {
      const auto start = std::chrono::steady_clock::now();
      enqueue(nullptr);
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
  }

 private:
  Device device_{.platform = Platform::cpu,
                 .name = "CPU",
                 .units = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U))};
};

}  // namespace

std::shared_ptr<Backend> open() { return std::make_shared<CpuBackend>(); }

}  // namespace matmux::cpu
