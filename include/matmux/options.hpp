#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "matmux/config.hpp"
#include "matmux/view.hpp"

namespace matmux {

/// A cudaStream_t, CUstream or id<MTLCommandBuffer>. Null is the default stream. The CPU has no streams.
using Stream = void*;

/// Device memory, freed with its last copy.
using Buffer = std::shared_ptr<void>;

/// A caller's own source of scratch memory.
class Allocator {
 public:
  /// Memory aligned to 256 bytes. The result is dropped as soon as the call is enqueued, so until `stream`
  /// has run that call, only later work on `stream` may get the same memory.
  virtual Buffer borrow(std::size_t bytes, Stream stream) = 0;

 protected:
  ~Allocator() = default;
};

/// A plain number, or FP32 values in the device's memory that are read each time the kernel runs.
struct Scale {
  // NOLINTBEGIN(google-explicit-constructor): `.scale_a = 0.5` is the interface.
  Scale(double value = 1) : number(static_cast<float>(value)) {}
  Scale(const ConstView& stored) : tensor(stored) {}
  Scale(const View& stored) : tensor(stored) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] bool is_one() const { return !tensor && number == 1; }

  float number = 1;
  std::optional<ConstView> tensor;
};

/// Programmatic dependent launch: how far a call may overlap its neighbours in the stream.
enum class Pdl {
  automatic,     ///< the library's choice, which is `on`
  off,           ///< a plain launch
  on,            ///< wait for the previous kernel; release the next as the main loop ends
  at_beginning,  ///< wait, then release at once
  no_wait,       ///< the caller promises independence from the previous kernel
};

/// A matrix that source-text hooks may use by name.
struct NamedView {
  std::string name;
  View view;
};

/// c = (activation(scale_a * scale_b * (a @ b) + bias) + residual) * out_scale
struct Options {
  /// One number; (M,1) per token; or (M, ceil(K/128)) per group.
  Scale scale_a{};
  /// One number; (1,N) per channel; or (ceil(K/128), ceil(N/128)) per block.
  Scale scale_b{};
  /// (1,N).
  std::optional<ConstView> bias{};
  /// The shape of c. It may be c itself.
  std::optional<ConstView> residual{};
  Activation activation = Activation::none;
  /// Under a gated activation, it clamps the gate from above, and the up from both sides.
  std::optional<float> limit{};
  /// Under a gated activation, gates and ups alternate along b's columns. Otherwise the gates are its first
  /// half.
  bool interleaved = false;
  /// One number.
  Scale out_scale{};
  /// (1,E), in the device's memory and read when the kernel runs. Rows offsets[e-1] to offsets[e] of a go
  /// with matrix e of b. Rows after the last group are not written.
  std::optional<Indices> offsets{};
  /// (1,E), likewise. Only the first counts[e] rows of matrix e of a and of c exist.
  std::optional<Indices> counts{};
  /// An upper bound on the number of pieces that K is cut into.
  std::optional<int> split_k{};
  Pdl pdl = Pdl::automatic;
  /// A promise that b and scale_b have not been written since the last synchronisation, so that their loads
  /// may start before the previous kernel ends. It always holds directly after a quantize() of something
  /// else.
  bool constant_b = false;
  /// Lets Hopper keep an FP8 sum in its short accumulator.
  bool fast_accum = false;
  /// Lets FP32 inputs be rounded to TF32.
  bool tf32 = false;
  /// A row's bits then depend only on that row and on b. MATMUX_BATCH_INVARIANT=1 sets it for every call.
  bool batch_invariant = false;
  /// A map as source text for a GPU: an expression in `v`, `row`, `col` and the buffers.
  std::string epilogue{};
  /// A sink as source text: statements in the same terms, which store `v` in place of the kernel.
  std::string sink{};
  std::vector<NamedView> buffers{};
  /// Bypasses the planner. A config that cannot serve the problem is an error.
  std::optional<Config> config{};
  Stream stream = nullptr;
  /// Null stands for the library's own pool.
  Allocator* allocator = nullptr;
};

}  // namespace matmux
