// Sums over ranks: one process or thread for each GPU.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "matmux/context.hpp"

struct ncclComm;

namespace matmux {

/// How sums travel. GPUs take the first of these that works for all ranks.
enum class Path {
  multimem,  ///< NVSwitch adds
  peer,      ///< ranks load from each other's memory, and add in the order of the ranks
  nccl,      ///< NCCL adds, also between machines
  host,      ///< for CPU ranks: the engine adds
};

std::string_view name_of(Path path);

/// The library that already joins the ranks, such as MPI. All ranks call each function together, on host
/// memory, and it returns when they are done.
struct Engine {
  int rank = 0;
  int size = 1;
  /// Fills `all` with every rank's `own`, in order. Only the set-up calls it.
  std::function<void(std::span<const std::byte> own, std::span<std::byte> all)> all_gather{};
  /// Sums in place, and throws if a rank does not come in time. Only CPU ranks need it.
  std::function<void(std::span<float> values)> all_reduce{};
};

/// All ranks must pass the same options.
struct CommunicatorOptions {
  /// Demands a path, which is an error where it does not work.
  std::optional<Path> path{};
  /// How long a GPU waits for the other ranks in a call. The default is PyTorch's, since a rank that compiles
  /// or loads weights can be minutes late.
  std::chrono::milliseconds timeout = std::chrono::seconds(600);
  /// Calls are cut into pieces that fill this with FP32 values. A rank holds a little over three times as
  /// much.
  std::size_t buffer_bytes = std::size_t{64} << 20;
  /// Lets matmul_all_reduce round each rank's product to the 16-bit type of c, so that less travels.
  bool narrow_products = false;
};

/// c = (activation(sum over ranks of x + bias) + residual) * out_scale. These are as in Options, and hold the
/// same values on all ranks.
struct AllReduceOptions {
  std::optional<ConstView> bias{};
  std::optional<ConstView> residual{};
  Activation activation = Activation::none;
  Scale out_scale{};
  /// Any level but `off` waits for the previous kernel, and lets the next one start once all ranks have come.
  Pdl pdl = Pdl::automatic;
  Stream stream = nullptr;
};

/// One rank's handle to the group, with the buffers that the ranks share. All ranks construct theirs
/// together, and then make the same calls in the same order. It serves one thread and one stream at a time,
/// and must outlive the graphs that hold its calls.
class Communicator {
 public:
  /// `nccl` is an ncclComm_t on the context's GPU. It is not used after this returns.
  Communicator(const Context& context, ncclComm* nccl, const CommunicatorOptions& options = {});
  Communicator(const Context& context, const Engine& engine, const CommunicatorOptions& options = {});
  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;
  /// Waits for the device.
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] Path path() const;

  /// Why each better path was not used. It is the same on all ranks.
  [[nodiscard]] const std::vector<std::string>& passed_over() const;

  /// Throws if, in a call that has run, a rank was missing or made another call. That call's result holds
  /// NaN, and every later one throws too. This does not wait for the device.
  void check() const;

 private:
  friend void all_reduce(const View& c, const ConstView& x, Communicator& communicator,
                         const AllReduceOptions& options);
  friend void matmul_all_reduce(const View& c, const ConstView& a, const ConstView& b,
                                Communicator& communicator, const Options& options);

  struct State;
  std::unique_ptr<State> state_;
};

/// Sums every rank's `x`, in FP32, and gives all ranks the same bits. `x` is BF16, FP16 or FP32, and may be
/// `c` itself. Both may have any strides. On a GPU the call is enqueued, and can be captured in a graph.
void all_reduce(const View& c, const ConstView& x, Communicator& communicator,
                const AllReduceOptions& options = {});

/// As matmul(), where each rank holds a part of K, with its own scales. The bias and all later steps follow
/// the sum over ranks, and hold the same values on all. It takes no hooks, and no swiglu.
void matmul_all_reduce(const View& c, const ConstView& a, const ConstView& b, Communicator& communicator,
                       const Options& options = {});

}  // namespace matmux
