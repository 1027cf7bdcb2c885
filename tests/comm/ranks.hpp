// Ranks that are threads of the test, on the CPU or all on one GPU.
#pragma once

#include <deque>
#include <thread>

#include "comm/cuda/gpu_route.hpp"
#include "comm/cuda/nccl_api.hpp"
#include "tests/comm/exchange.hpp"
#include "tests/comm/model.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {

/// Streams that share one of the driver's queues run in turns, and by default it has eight.
inline const int kEnoughQueues = ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);

/// Returns what each thread threw, or "".
inline std::vector<std::string> on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::string> errors(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        work(rank);
      } catch (const std::exception& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

inline Engine engine_over(Exchange& exchange, int rank) {
  return {rank, exchange.size(),
          [&exchange, rank](std::span<const std::byte> own, std::span<std::byte> all) {
            exchange.all_gather(rank, own, all);
          },
          [&exchange, rank](std::span<float> values) { exchange.all_reduce(rank, values); }};
}

inline cuda::Gpu& first_gpu() { return cuda::Gpu::get(0); }

/// On a GPU, a rank's thread must not wait for the whole device, as freeing memory does: the others' kernels
/// may be waiting for it.
class Ranks {
 public:
  /// `before` runs on each rank's thread.
  Ranks(
      const Context& context, int size, const CommunicatorOptions& options,
      const std::function<void(int)>& before = [](int) {})
      : is_on_gpu_(context.device().platform == Platform::cuda),
        exchange_(size, options.timeout),
        communicators_(size) {
    NcclId id{};
    ncclGetUniqueId(&id);
    const auto errors = on_threads(size, [&](int rank) {
      before(rank);
      ncclComm* nccl = nullptr;
      ncclCommInitRank(&nccl, size, id, rank);
      communicators_[rank] = is_on_gpu_ ? Communicator(context, nccl, options)
                                        : Communicator(context, engine_over(exchange_, rank), options);
    });
    if (!errors[0].empty()) throw std::runtime_error(errors[0]);
    if (is_on_gpu_) {
      const cuda::CurrentContext current(first_gpu().context());
      streams_.resize(size);
    }
    // The driver may hold a new stream's first kernel behind another's second, which would be waiting for it.
    const View nothing{nullptr, DType::f32, 0, 0};
    run([&](int rank) { all_reduce(nothing, nothing, (*this)[rank], {.stream = stream(rank)}); });
  }

  [[nodiscard]] int size() const { return exchange_.size(); }
  [[nodiscard]] Communicator& operator[](int rank) { return *communicators_[rank]; }
  [[nodiscard]] CUstream stream(int rank) const { return is_on_gpu_ ? streams_[rank].get() : nullptr; }

  /// Waits for each rank's work, and returns what it threw or its communicator then reports.
  std::vector<std::string> attempt(const std::function<void(int)>& work) {
    return on_threads(size(), [&](int rank) {
      std::optional<cuda::CurrentContext> current;
      if (is_on_gpu_) current.emplace(first_gpu().context());
      work(rank);
      if (is_on_gpu_) streams_[rank].synchronize();
      communicators_[rank]->check();
    });
  }

  void run(const std::function<void(int)>& work) {
    std::string errors;
    for (const std::string& error : attempt(work)) errors += error.empty() ? "" : error + '\n';
    if (!errors.empty()) throw std::runtime_error(errors);
  }

 private:
  bool is_on_gpu_;
  Exchange exchange_;
  std::vector<std::optional<Communicator>> communicators_;
  std::deque<cuda::OwnStream> streams_;
};

/// The multimem path runs on the model of the switch, and the nccl path on the stand-in.
class PathTest : public DeviceTest {
 protected:
  void open_for(Path path) {
    open(path == Path::host ? "cpu" : "cuda:0");
    if (!IsSkipped() && path == Path::multimem) comm::switch_model() = model::on_the_gpu();
  }

  void TearDown() override { comm::switch_model().reset(); }
};

}  // namespace matmux::test
