// A call's launches on a GPU of NVIDIA's or AMD's: the passes around a product, and quantisation.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "backend/call.hpp"
#include "jit/instantiate.hpp"

namespace matmux {

/// A cuda::LoadedKernel* or a hipFunction_t.
using Kernel = void*;
using LoadKernel = std::function<Kernel(const jit::Source&)>;

/// What a pool of scratch memory keeps across a synchronisation. Mapping memory afresh takes longer than most
/// products.
constexpr std::uint64_t kRetainedScratchBytes = std::uint64_t{256} << 20;

/// The second parameter of a kernel that has no hooks.
constexpr NoHooks kNoHooks{};

struct Grid {
  std::int64_t blocks;  ///< kernels loop over their work, so fewer will do
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
  int rows = 1;
  bool joins_a_product = false;  ///< its blocks should start beside those of the product before it
};

/// A plan's loaded kernels. A pass that it does not have is null.
struct Prepared {
  Problem problem;
  Plan plan;
  Kernel repack_a = nullptr;
  Kernel repack_b = nullptr;
  Kernel product = nullptr;
  Kernel reducer = nullptr;
  Kernel list_tiles = nullptr;

  /// Loads those that have a source.
  Prepared(Problem of, Plan by, const jit::KernelSources& sources, const LoadKernel& load);
};

/// What a family's kernel is given: the call's own operands and epilogue, or their stand-ins in scratch
/// memory.
struct KernelInputs {
  ConstView a;  ///< (M,K)
  ConstView b;  ///< (N,K)
  BlockScales scales;
  PackedMatrix packed;
  EpilogueParams epilogue;
  Pdl pdl;
  bool constant_b;
  GroupParams groups{};
};

/// The loaded kernels of each form of quantisation.
class Quantizers {
 public:
  struct Passes {
    std::array<Kernel, 3> kernels{};
    int count = 0;
  };

  Quantizers(jit::Dialect dialect, LoadKernel load) : dialect_(std::move(dialect)), load_(std::move(load)) {}

  Passes get(const Quantization& form);

 private:
  jit::Dialect dialect_;
  LoadKernel load_;
  std::mutex mutex_;
  std::vector<std::pair<Quantization, Passes>> known_;
};

/// One stream of one GPU, for the length of a call.
class Queue {
 public:
  virtual ~Queue() = default;

  void launch(const Prepared& prepared, const Call& call) const;
  void launch(const Quantizers::Passes& passes, const QuantizeCall& call, int units) const;
  void launch(Kernel pack, PackPass pass, const PackParams& params) const;
  void launch(Kernel route, const RouteParams& params) const;
  void launch(Kernel combine, const CombineParams& params, int units) const;

  /// Enqueues the family's kernel. This one is for those that take simt::GeneralParams.
  virtual void multiply(const Prepared& prepared, const KernelInputs& inputs, const void* hooks) const;

  /// Every kernel has these two parameters.
  virtual void enqueue(Kernel kernel, const Grid& grid, const void* params, const void* hooks) const = 0;

  /// Memory for the work that the stream is given until the result is destroyed.
  [[nodiscard]] virtual Buffer borrow(std::size_t bytes) const = 0;

  [[nodiscard]] virtual bool reaches(const void* address) const = 0;
  [[nodiscard]] virtual bool is_capturing() const = 0;

  /// Whether a kernel may start before the previous one ends.
  [[nodiscard]] virtual bool overlaps() const { return false; }

  void require_on_device(std::string_view operation, std::string_view name, const ConstView& view) const;

 private:
  void require_on_device(const Routing& routing) const;
  ConstView repack(Kernel kernel, const Plan& plan, const ConstView& lines, void* scratch) const;
};

}  // namespace matmux
