// NCCL as the path of last resort, and as the engine that sets up the others.
#include <algorithm>
#include <condition_variable>
#include <future>
#include <thread>

#include "comm/cuda/gpu_route.hpp"
#include "comm/cuda/kernels.hpp"
#include "comm/cuda/nccl_api.hpp"

namespace matmux::comm {
namespace {

using namespace std::chrono_literals;

/// In the buffer, the terms follow the call counter and the header, at an offset that is aligned for both
/// NCCL and TMA.
constexpr u32 kTermsOffset = 256;

/// A network error leaves NCCL's kernel running for ever, and shows only in the communicator's state.
void wait_for(const cuda::OwnStream& stream, ncclComm* comm) {
  while (cuda::driver().cuStreamQuery(stream.get()) == CUDA_ERROR_NOT_READY) {
    nccl().finish(nccl().state_of(comm), comm, "finish its work");
    std::this_thread::sleep_for(100us);
  }
  stream.synchronize();
}

/// This route makes an NCCL communicator of its own. The only way to stop waiting for a missing rank is to
/// abort the communicator, and the caller's is not ours to abort.
class NcclRoute final : public GpuRoute {
 public:
  explicit NcclRoute(const Setting& setting) : GpuRoute(setting), units_(setting.backend.device().units) {
    const Team& team = setting.team;
    Backend& backend = setting.backend;
    const cuda::CurrentContext current(gpu_.context());
    NcclId id{};
    team.together([&] {
      memory_ = backend.allocate(kTermsOffset + setting.options.buffer_bytes);
      common_.memory[0] = static_cast<u8*>(memory_.get());
      common_.terms = kTermsOffset;
      const std::array<u8, kTermsOffset> zeros{};
      backend.copy(memory_.get(), zeros.data(), zeros.size());
      before_ = cuda::load_kernel(backend, around_nccl_source(backend.device(), "Before"));
      after_ = cuda::load_kernel(backend, around_nccl_source(backend.device(), "After"));
      const Nccl& library = nccl();
      if (team.rank() == 0) library.check(library.ncclGetUniqueId(&id), "make an id");
    });
    id = team.gather(id).front();
    team.together([&] {
      ncclComm* made = nullptr;
      const NcclResult result = nccl().ncclCommInitRank(&made, team.size(), id, team.rank());
      if (result == NcclResult::success || result == NcclResult::in_progress)
        comm_ = {made, nccl().ncclCommAbort};
      nccl().finish(result, made, "make a communicator");
    });
    // NCCL connects the ranks for each of its algorithms at first use, and blocks the host until all do.
    team.together([&] {
      const cuda::OwnStream stream;
      for (std::size_t floats = setting.options.buffer_bytes / 4; floats > 0; floats /= 4)
        sum(floats, stream.get());
      wait_for(stream, comm_.get());
    });
    watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }

  NcclRoute(const NcclRoute&) = delete;
  NcclRoute& operator=(const NcclRoute&) = delete;
  ~NcclRoute() override {  // NOLINT(bugprone-exception-escape): the libraries throw only on their first use
    finish_work();
    watchdog_ = {};
    // An abort could drop what the network has yet to deliver of the last call.
    end(failure().empty() ? nccl().ncclCommDestroy : nccl().ncclCommAbort);
  }

  View place_for(const Reduction& reduction) override {
    return terms_at(common_.memory[0] + kTermsOffset, reduction);
  }

  void reduce(const Reduction& reduction) override {
    const cuda::CudaQueue queue(gpu_, reduction.stream, Pdl::off);
    const Params params = params_for(reduction, queue);
    const std::int64_t runs = runs_in(reduction, DType::f32);
    const std::int64_t blocks = std::min<std::int64_t>(ceil_div(runs, kThreads), std::int64_t{2} * units_);
    queue.enqueue(before_, {reduction.x.data != nullptr ? blocks : 1, kThreads}, &params, &kNoHooks);
    try {
      const std::lock_guard lock(in_nccl_);
      if (failure().empty())
        sum(runs * reduction.halves() * kRunBytes / 4, static_cast<CUstream>(reduction.stream));
    } catch (const Error&) {
      note(Cause::nccl);
    }
    queue.enqueue(after_, {blocks, kThreads}, &params, &kNoHooks);
  }

 private:
  /// All-reduces the header and the `floats` terms that follow it.
  void sum(std::size_t floats, CUstream stream) const {
    float* header = reinterpret_cast<float*>(common_.memory[0] + kTermsOffset) - kHeaderFloats;
    nccl().finish(nccl().ncclAllReduce(header, header, kHeaderFloats + floats, NcclType::float32, NcclOp::sum,
                                       comm_.get(), stream),
                  comm_.get(), "enqueue an all-reduce", [&] { return !failure().empty(); });
  }

  void note(Cause cause) const {
    u32 none = 0;
    std::atomic_ref(common_.report->fault).compare_exchange_strong(none, std::bit_cast<u32>(Fault{cause}));
  }

  /// The watchdog. The kernels around NCCL's publish the number of the call in flight, so the timeout also
  /// covers calls that a graph replays.
  void watch(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    u32 seen = 0;
    auto since = std::chrono::steady_clock::now();
    while (failure().empty()) {
      if (never.wait_for(lock, stop, 50ms, [&] { return stop.stop_requested(); })) return;
      const auto now = std::chrono::steady_clock::now();
      const u32 in_flight = std::atomic_ref(common_.report->in_flight).load();
      if (std::exchange(seen, in_flight) != in_flight || in_flight == 0) since = now;
      if (now - since >= timeout_) note(Cause::missing);
      // A communicator serves one thread at a time, and a call that is under way checks the state itself.
      if (const std::unique_lock idle(in_nccl_, std::try_to_lock); idle) {
        const NcclResult state = nccl().state_of(comm_.get());
        if (state != NcclResult::success && state != NcclResult::in_progress) note(Cause::nccl);
      }
    }
    // NCCL should not be aborted during a call, but nothing else ends a call that is stuck.
    const std::unique_lock outside(in_nccl_, 500ms);
    end(nccl().ncclCommAbort);
  }

  /// Both ncclCommDestroy and ncclCommAbort wait for every graph that holds a call, and may wait for other
  /// ranks. So they run on a detached thread, and we wait only a few seconds for it.
  void end(decltype(Nccl::ncclCommAbort) way) {
    if (!comm_) return;
    std::packaged_task task([way, comm = comm_.release(), context = gpu_.context()] {
      const cuda::CurrentContext current(context);
      way(comm);
    });
    const std::future<void> ended = task.get_future();
    std::thread(std::move(task)).detach();
    ended.wait_for(5s);
  }

  int units_;
  Buffer memory_;
  Kernel before_ = nullptr;
  Kernel after_ = nullptr;
  std::unique_ptr<ncclComm, decltype(Nccl::ncclCommAbort)> comm_{nullptr, nullptr};
  std::timed_mutex in_nccl_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Route> open_nccl(const Setting& setting) { return std::make_unique<NcclRoute>(setting); }

Engine nccl_engine(Backend& backend, ncclComm* given) {
  if (given == nullptr) fail(ErrorKind::argument, "Communicator: the NCCL communicator is null");
  if (backend.device().platform != Platform::cuda)
    fail(ErrorKind::argument, "Communicator: NCCL needs an NVIDIA GPU, but the device is {}",
         backend.device().name);
  const cuda::Gpu& gpu = cuda::gpu_of(backend);
  Engine engine;
  int ordinal = 0;
  nccl().finish(nccl().state_of(given), given, "make the communicator");
  nccl().check(nccl().ncclCommUserRank(given, &engine.rank), "tell the rank");
  nccl().check(nccl().ncclCommCount(given, &engine.size), "count the ranks");
  nccl().check(nccl().ncclCommCuDevice(given, &ordinal), "tell its GPU");
  if (ordinal != gpu.handle()) {
    fail(ErrorKind::argument,
         "Communicator: NCCL and the context must share a GPU, but they have cuda:{} and cuda:{}", ordinal,
         gpu.handle());
  }

  // One buffer serves every round, since freeing it could wait for a rank that has begun the next.
  engine.all_gather = [&backend, &gpu, given, rank = engine.rank,
                       buffer = backend.allocate(Team::kLongestMessage * engine.size)](
                          std::span<const std::byte> own, std::span<std::byte> all) {
    const cuda::CurrentContext current(gpu.context());
    const cuda::OwnStream stream;
    std::byte* place = static_cast<std::byte*>(buffer.get()) + rank * own.size();
    backend.copy(place, own.data(), own.size());
    nccl().finish(nccl().ncclAllGather(place, buffer.get(), own.size(), NcclType::uint8, given, stream.get()),
                  given, "gather");
    try {
      wait_for(stream, given);
    } catch (const Error&) {
      // Freeing the buffer would wait for the stuck kernel, which ends only when the caller aborts NCCL.
      std::ignore = new Buffer(buffer);
      throw;
    }
    backend.copy(all.data(), buffer.get(), all.size());
  };
  return engine;
}

}  // namespace matmux::comm
