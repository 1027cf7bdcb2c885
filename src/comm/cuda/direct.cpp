// The paths on which ranks reach each other's memory: by multimem, or by ordinary loads and stores.
#include <algorithm>
#include <climits>
#include <cstring>

#include "comm/cuda/gpu_route.hpp"
#include "comm/cuda/kernels.hpp"
#include "comm/cuda/switch_model.hpp"
#include "support/parallel.hpp"

namespace matmux::comm {
namespace {

constexpr std::array kTermTypes{DType::bf16, DType::f16, DType::f32};
static_assert(int(DType::f32) - int(DType::bf16) + 1 == kTermTypes.size());

/// A rank barrier and its fence take about 3 us, in which a link of 400 GB/s carries this much. Two-shot pays
/// for its extra barrier only if it saves more traffic than that.
constexpr std::int64_t kBytesPerBarrier = 1200 << 10;

/// For each byte that n ranks sum, multimem sends 1 + 1/n over a rank's link, since its own terms travel to
/// the switch too. Peer loads send 2(n - 1)/n, which is no more up to n = 3.
constexpr int kFewestRanksForSwitch = 4;

/// The ranks make the trial sums right after a barrier, so none can be late. A broken path is therefore given
/// up sooner than the caller's timeout.
constexpr std::chrono::seconds kTrialTimeout{10};

/// The layout of the memory that each rank shares: the Control, two buffers for small terms, two for terms of
/// any size, and one for results.
struct Places {
  std::int64_t large_bytes;
  std::int64_t small_bytes = large_bytes / 16;

  [[nodiscard]] u32 small(int slot) const { return round_up(sizeof(Control), 1024) + slot * small_bytes; }
  [[nodiscard]] u32 large(int slot) const { return small(2) + slot * large_bytes; }
  [[nodiscard]] u32 results() const { return large(2); }
  [[nodiscard]] u32 end() const { return large(3); }
};

/// What the ranks' GPUs allow between them.
struct Census {
  int sharers = 1;  ///< the most ranks on one GPU
  int most_blocks = kMostBlocks;
  int blocks_beside_product = kMostBlocks;
  int oldest_architecture = INT_MAX;

  Census(const Team& team, const cuda::Gpu& gpu, const Device& device) {
    struct Member {
      CUuuid gpu;
      int units, architecture;
    } own{{}, device.units, device.architecture};
    team.together(
        [&] { cuda::check(cuda::driver().cuDeviceGetUuid(&own.gpu, gpu.handle()), "identify the GPU"); });
    const std::vector<Member> members = team.gather(own);
    for (const Member& member : members) {
      const auto here = int(std::ranges::count_if(members, [&](const Member& other) {
        return std::memcmp(&other.gpu, &member.gpu, sizeof(CUuuid)) == 0;
      }));
      sharers = std::max(sharers, here);
      // Ranks that share a GPU spin while they wait for each other. All their blocks must be resident at
      // once, with SMs to spare for the kernels of a rank that is behind.
      most_blocks = std::clamp(here > 1 ? member.units / (2 * here) : member.units, 1, most_blocks);
      blocks_beside_product = std::min({blocks_beside_product, most_blocks, member.units / 4}) / 2 * 2;
      oldest_architecture = std::min(oldest_architecture, member.architecture);
    }
    if (oldest_architecture < 90) blocks_beside_product = 0;
  }
};

class DirectRoute final : public GpuRoute {
 public:
  DirectRoute(const Setting& setting, bool has_switch)
      : GpuRoute(setting),
        census_(setting.team, gpu_, setting.backend.device()),
        places_{std::int64_t(setting.options.buffer_bytes)},
        has_switch_(has_switch) {
    const Team& team = setting.team;
    if (team.size() > kMostRanks)
      throw Declined(
          fmt::format("at most {} ranks map each other's memory, but there are {}", kMostRanks, team.size()));
    if (has_switch && team.size() == 1) throw Declined("there is only one rank");
    if (has_switch && team.size() < kFewestRanksForSwitch && !setting.options.path)
      throw Declined(fmt::format("with {} ranks, peer loads move no more bytes", team.size()));
    if (has_switch && census_.oldest_architecture < 90)
      throw Declined(fmt::format("it needs sm_90 or later, but a GPU is sm_{}", census_.oldest_architecture));
    const std::optional<SwitchModel>& model = switch_model();
    if (has_switch && census_.sharers > 1 && !model) throw Declined("some ranks share a GPU");

    const cuda::CurrentContext current(gpu_.context());
    std::optional<MemoryCalls> calls;
    team.together([&] { calls = model ? model->calls : MemoryCalls{}; });
    memory_.emplace(team, *calls, gpu_.handle(), places_.end(), has_switch);
    for (int rank = 0; rank < team.size(); ++rank) common_.memory[rank] = memory_->of(rank);
    common_.multicast = memory_->multicast();

    team.together([&] {
      const std::vector<u8> zeros(sizeof(Control));
      setting.backend.copy(memory_->of(team.rank()), zeros.data(), zeros.size());
      load_kernels(setting.backend, model);
    });
    require_known_answer(team);
    // The trial frees pinned memory, which waits for the whole GPU. This barrier keeps a faster rank on the
    // same GPU from starting a call that would spin, and so block that wait.
    team.meet();
  }

  DirectRoute(const DirectRoute&) = delete;
  DirectRoute& operator=(const DirectRoute&) = delete;
  ~DirectRoute() override {  // NOLINT(bugprone-exception-escape): driver() throws only on its first use
    const cuda::CurrentContext current(gpu_.context());
    finish_work();
    memory_.reset();
  }

  View place_for(const Reduction& reduction) override {
    return terms_at(common_.memory[common_.rank] + places_.large(reduction.slot), reduction);
  }

  void reduce(const Reduction& reduction) override {
    const std::int64_t bytes = runs_in(reduction, reduction.x.type) * reduction.halves() * kRunBytes;
    // For each byte of terms, one-shot moves n - 1 bytes over a link, and two-shot 2(n - 1)/n.
    const std::int64_t n = common_.ranks;
    const bool is_small = bytes <= places_.small_bytes && bytes * (n - 1) * (n - 2) <= kBytesPerBarrier * n;
    launch(reduction, is_small ? 1 : 2, timeout_);
  }

  [[nodiscard]] bool takes_narrow_products() const override { return true; }
  [[nodiscard]] int units_beside_product() const override { return census_.blocks_beside_product; }

 private:
  enum Method { one_shot, two_shots, two_shots_by_switch };

  Kernel& kernel(Method method, DType terms) { return kernels_[method][int(terms) - int(kTermTypes[0])]; }

  /// Loading a kernel may wait for the GPU, which a call must not do while other ranks wait for it.
  void load_kernels(Backend& backend, const std::optional<SwitchModel>& model) {
    const std::string_view fabric = model ? model->fabric : kRealSwitch;
    parallel_set_up((has_switch_ ? 3 : 2) * std::ssize(kTermTypes), [&](std::size_t index) {
      const auto method = Method(index / kTermTypes.size());
      const DType terms = kTermTypes[index % kTermTypes.size()];
      jit::Source source =
          all_reduce_source(backend.device(), terms, common_.ranks, method == one_shot ? 1 : 2,
                            method == two_shots_by_switch ? fabric : "");
      if (model) source.text.insert(0, model->source);
      kernel(method, terms) = cuda::load_kernel(backend, source);
    });
  }

  /// NVSwitch rounds a sum to the type of its terms. That would lose bits of a wider result, and could
  /// overflow an FP16 sum before out_scale brings it into range.
  [[nodiscard]] bool suits_switch(DType terms, const EpilogueOps& ops) const {
    return has_switch_ && size_of(ops.out) <= size_of(terms) && (terms != DType::f16 || !ops.has_out_scale);
  }

  void launch(const Reduction& reduction, int shots, std::chrono::nanoseconds timeout) {
    const cuda::CudaQueue queue(gpu_, reduction.stream, reduction.pdl);
    Params params = params_for(reduction, queue);
    const bool alternates = shots == 1 && reduction.x.data != nullptr && !reduction.x.empty();
    params.terms = alternates ? places_.small(0) : places_.large(reduction.slot);
    params.terms_when_odd = alternates ? places_.small(1) : params.terms;
    params.results = places_.results();
    params.timeout_ns = timeout.count();

    const DType terms = reduction.x.type;
    const std::int64_t runs = ceil_div(runs_in(reduction, terms), shots == 2 ? common_.ranks : 1);
    Grid grid{std::min<std::int64_t>(ceil_div(runs, kThreads), census_.most_blocks), kThreads};
    if (reduction.beside_product) {  // in pairs, so that the product's clusters fit in what is left
      grid.blocks = census_.blocks_beside_product;
      grid.cluster_size = 2;
    }
    const Method method = shots == 1                                    ? one_shot
                          : suits_switch(terms, reduction.epilogue.ops) ? two_shots_by_switch
                                                                        : two_shots;
    queue.enqueue(kernel(method, terms), grid, &params, &kNoHooks);
  }

  /// A driver may map memory over links that do not deliver, as with PCIe behind an IOMMU.
  void require_known_answer(const Team& team) {
    const int count = std::min<int>(places_.small_bytes / 4, 4096);
    Buffer pinned;
    std::optional<cuda::OwnStream> stream;
    team.together([&] {
      pinned = allocate_pinned(gpu_, count * sizeof(float));
      stream.emplace();
    });
    auto* values = static_cast<float*>(pinned.get());
    const ScaleParam one{nullptr, 0, 1};
    const Reduction reduction{"Communicator",
                              {{.out = DType::f32}, 1, count, {values, count, 1}, one, one, one, {}, {}},
                              view(values, 1, count),
                              0,
                              Pdl::off,
                              stream->get(),
                              {0, 0, 1, count}};
    for (const int shots : {1, 2}) {
      team.together([&] {
        for (int i = 0; i < count; ++i) values[i] = float((i + shots) << team.rank());
        launch(reduction, shots, kTrialTimeout);
        stream->synchronize();
        for (int i = 0; i < count; ++i) {
          const auto expected = float((i + shots) * ((1 << team.size()) - 1));
          if (values[i] != expected)
            fail(ErrorKind::device, "a trial sum gave {}, not {}", values[i], expected);
        }
      });
    }
  }

  Census census_;
  Places places_;
  bool has_switch_;
  std::optional<SharedMemory> memory_;
  std::array<std::array<Kernel, kTermTypes.size()>, 3> kernels_{};
};

}  // namespace

std::optional<SwitchModel>& switch_model() {
  static std::optional<SwitchModel> model;
  return model;
}

std::unique_ptr<Route> open_direct(const Setting& setting, Path multimem_or_peer) {
  return std::make_unique<DirectRoute>(setting, multimem_or_peer == Path::multimem);
}

}  // namespace matmux::comm
