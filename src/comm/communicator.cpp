// The set-up, in which the ranks agree on a path.
#include <fmt/ranges.h>

#include "api/state.hpp"
#include "comm/state.hpp"

namespace matmux {
namespace {

constexpr std::size_t kSmallestBuffer = 4096;
constexpr std::size_t kLargestBuffer = std::size_t{1} << 30;  // offsets have 32 bits
constexpr std::chrono::hours kLongestTimeout{24 * 365};

void check_engine(const Engine& engine) {
  if (engine.rank < 0 || engine.rank >= engine.size) {
    fail(ErrorKind::argument, "Communicator: the rank must be from 0 to below the size, but it is {} of {}",
         engine.rank, engine.size);
  }
  if (!engine.all_gather) fail(ErrorKind::argument, "Communicator: the engine has no all_gather");
}

/// Every rank checks the options of all ranks, so a mistake on one throws on all.
void check_options(const comm::Team& team, const Engine& engine, Platform platform,
                   const CommunicatorOptions& options) {
  struct Given {
    Platform platform;
    bool can_sum;
    CommunicatorOptions options;

    [[nodiscard]] std::string text() const {
      return fmt::format("{}, path {}, timeout {} ms, buffer_bytes {}, narrow_products {}",
                         platform == Platform::cpu    ? "a CPU"
                         : platform == Platform::cuda ? "an NVIDIA GPU"
                                                      : "another GPU",
                         options.path ? name_of(*options.path) : "any", options.timeout.count(),
                         options.buffer_bytes, options.narrow_products);
    }
  };
  const std::vector<Given> all = team.gather(Given{platform, static_cast<bool>(engine.all_reduce), options});
  for (int rank = 0; rank < team.size(); ++rank) {
    if (all[rank].text() != all[0].text()) {
      fail(ErrorKind::argument,
           "Communicator: all ranks must have one kind of device and the same options, but rank 0 has ({}) "
           "and rank {} has ({})",
           all[0].text(), rank, all[rank].text());
    }
    if (platform == Platform::cpu && !all[rank].can_sum)
      fail(ErrorKind::argument, "Communicator: CPU ranks need the engine's all_reduce, but rank {} has none",
           rank);
  }
  if (platform != Platform::cpu && platform != Platform::cuda)
    fail(ErrorKind::argument, "Communicator: the ranks must be NVIDIA GPUs or CPUs, but they are other GPUs");
  if (options.path && (*options.path == Path::host) != (platform == Platform::cpu)) {
    fail(ErrorKind::argument, "Communicator: the path must be {}, but it is {}",
         platform == Platform::cpu ? "host on CPUs" : "multimem, peer or nccl on GPUs",
         name_of(*options.path));
  }
  if (options.buffer_bytes < kSmallestBuffer || options.buffer_bytes > kLargestBuffer) {
    fail(ErrorKind::argument, "Communicator: buffer_bytes must be from {} to {}, but it is {}",
         kSmallestBuffer, kLargestBuffer, options.buffer_bytes);
  }
  if (options.timeout.count() < 1 || options.timeout > kLongestTimeout) {
    fail(ErrorKind::argument, "Communicator: the timeout must be from 1 ms to a year, but it is {} ms",
         options.timeout.count());
  }
}

}  // namespace

std::string_view name_of(Path path) {
  constexpr std::string_view names[] = {"multimem", "peer", "nccl", "host"};
  return names[static_cast<int>(path)];
}

Communicator::State::State(Context of, const Engine& engine, const CommunicatorOptions& chosen)
    : context(std::move(of)), rank(engine.rank), size(engine.size), options(chosen) {
  check_engine(engine);
  const comm::Team team(engine);
  check_options(team, engine, context.device().platform, options);
  options.buffer_bytes = round_up(options.buffer_bytes, kSmallestBuffer);
  if (context.device().platform == Platform::cpu) {
    route = comm::open_host(engine);
    return;
  }

  const comm::Setting setting{team, detail::backend_of(context), options};
  for (const Path candidate : {Path::multimem, Path::peer, Path::nccl}) {
    if (options.path.value_or(candidate) != candidate) continue;
    try {
      route = candidate == Path::nccl ? comm::open_nccl(setting) : comm::open_direct(setting, candidate);
      path = candidate;
      return;
    } catch (const comm::Declined& declined) {
      passed_over.push_back(fmt::format("{}: {}", name_of(candidate), declined.what()));
    }
  }
  fail(ErrorKind::device, "Communicator: no path works for all ranks ({})", fmt::join(passed_over, "; "));
}

void Communicator::State::check(std::string_view operation) const {
  if (const std::string failure = route->failure(); !failure.empty())
    fail(ErrorKind::device, "{}: the communicator has failed, and must be made anew: {}", operation, failure);
}

std::shared_ptr<const Launcher> Communicator::State::launcher(const Problem& problem, bool beside_reduction) {
  if (!beside_reduction) return detail::state_of(context).launcher(problem, nullptr);
  // A product's block takes a whole SM. If it had to wait for an SM that the reduction holds, it would delay
  // the whole product, so the product is planned for the remaining SMs.
  return beside_reductions.get({problem, nullptr}, [&] {
    Device rest = context.device();
    rest.units -= route->units_beside_product();
    return detail::backend_of(context).prepare(problem, plan(problem, rest, context.tuning()), nullptr);
  });
}

Communicator::Communicator(const Context& context, ncclComm* nccl, const CommunicatorOptions& options)
    : Communicator(context, comm::nccl_engine(detail::backend_of(context), nccl), options) {}

Communicator::Communicator(const Context& context, const Engine& engine, const CommunicatorOptions& options)
    : state_(std::make_unique<State>(context, engine, options)) {}

Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;
Communicator::~Communicator() = default;

int Communicator::rank() const { return state_->rank; }
int Communicator::size() const { return state_->size; }
Path Communicator::path() const { return state_->path; }
const std::vector<std::string>& Communicator::passed_over() const { return state_->passed_over; }
void Communicator::check() const { state_->check("Communicator"); }

}  // namespace matmux
