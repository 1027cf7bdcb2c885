// Sums over all the GPUs in sight, against NCCL, with a thread for each. The sizes are those of Llama 405B's
// attention output on eight GPUs, and the arguments are values of M.
#include <algorithm>
#include <barrier>
#include <cmath>
#include <random>
#include <thread>

#include "backend/cuda/driver.hpp"
#include "comm/cuda/nccl_api.hpp"
#include "support/text.hpp"
#include "verify/mirrored_matrix.hpp"

namespace {

using namespace matmux;
using comm::nccl;

constexpr std::int64_t kN = 16384;
constexpr std::int64_t kK = 2048;

/// A packed matrix of -1, 0 and 1, whose rows repeat.
struct Matrix {
  Matrix(const Context& context, DType type, std::int64_t rows, std::int64_t cols, unsigned seed)
      : memory(context.allocate(rows * cols * size_of(type))), view{memory.get(), type, rows, cols} {
    std::minstd_rand random(seed);
    verify::MirroredMatrix some(context, type, std::min<std::int64_t>(rows, 61), cols);
    some.fill([&](std::int64_t, std::int64_t) { return float(random() % 3) - 1; });
    const View host = some.host();
    for (std::int64_t row = 0; row < rows; row += host.rows)
      context.upload(view.address(row, 0), host.data, std::min(host.rows, rows - row) * cols * size_of(type));
  }

  Buffer memory;
  View view;
};

class Rank {
 public:
  Rank(int rank, int size, const NcclId& id, std::barrier<>& all)
      : rank_(rank), all_(all), context_({.device = fmt::format("cuda:{}", rank)}) {
    CUcontext primary = nullptr;
    cuda::check(cuda::driver().cuDevicePrimaryCtxRetain(&primary, rank), "open the GPU");
    cuda::check(cuda::driver().cuCtxPushCurrent(primary), "open the GPU");
    const NcclResult made = nccl().ncclCommInitRank(&nccl_, size, id, rank);
    nccl().finish(made, nccl_, "make a communicator");
  }

  void run(const std::vector<std::int64_t>& sizes) {
    Communicator wide(context_, nccl_);
    Communicator narrow(context_, nccl_, {.narrow_products = true});
    if (rank_ == 0) {
      fmt::print("{} x {}, by {}\n", wide.size(), context_.device().name, name_of(wide.path()));
      for (const std::string& reason : wide.passed_over()) fmt::print("not by {}\n", reason);
      fmt::print("microseconds for (M,{}) of bf16, and e4m3 products with K = {} a rank\n", kN, kK);
      fmt::print(kRow, "M", "all_reduce", "NCCL", "matmul", "matmul_all_reduce", "narrow_products",
                 "matmul+NCCL");
    }
    const Matrix weight(context_, DType::e4m3, kN, kK, 100 + rank_);
    for (const std::int64_t m : sizes) compare(m, weight.view.transposed(), wide, narrow);
    wide.check();
    narrow.check();
    nccl().ncclCommDestroy(nccl_);
  }

 private:
  static constexpr std::string_view kRow = "{:>6}{:>12}{:>9}{:>9}{:>19}{:>17}{:>13}\n";

  void compare(std::int64_t m, const View& b, Communicator& wide, Communicator& narrow) {
    const Matrix a(context_, DType::e4m3, m, kK, 200 + rank_);
    const Matrix x(context_, DType::bf16, m, kN, 300 + rank_);
    const Matrix ours(context_, DType::bf16, m, kN, 1);
    const Matrix theirs(context_, DType::bf16, m, kN, 2);
    const auto by_nccl = [&](const View& terms, Stream stream) {
      nccl().finish(nccl().ncclAllReduce(terms.data, theirs.view.data, m * kN, NcclType::bfloat16,
                                         NcclOp::sum, nccl_, static_cast<CUstream>(stream)),
                    nccl_, "enqueue an all-reduce");
    };
    const auto product = [&](Stream stream) { matmul(theirs.view, a.view, b, context_, {.stream = stream}); };
    const auto fused = [&](Communicator& communicator) {
      std::string time = timed(
          [&](Stream stream) { matmul_all_reduce(ours.view, a.view, b, communicator, {.stream = stream}); });
      require_close(ours.view, theirs.view, 8);  // NCCL rounds after each rank
      return time;
    };

    const std::string sum =
        timed([&](Stream stream) { all_reduce(ours.view, x.view, wide, {.stream = stream}); });
    const std::string their_sum = timed([&](Stream stream) { by_nccl(x.view, stream); });
    require_close(ours.view, theirs.view, 0);
    const std::string alone = timed(product);
    const std::string chained = timed([&](Stream stream) {
      product(stream);
      by_nccl(theirs.view, stream);
    });
    const std::string in_fp32 = fused(wide);
    const std::string in_bf16 = fused(narrow);
    if (rank_ == 0) fmt::print(kRow, m, sum, their_sum, alone, in_fp32, in_bf16, chained);
  }

  /// The median over replays of a graph of calls, which are many so that the ranks' starts matter little.
  std::string timed(const std::function<void(Stream)>& call) {
    constexpr int calls = 50;
    all_.arrive_and_wait();
    call(nullptr);
    context_.synchronize();
    const Replay replay = context_.record([&](Stream stream) {
      for (int i = 0; i < calls; ++i) call(stream);
    });
    std::array<double, 7> seconds{};
    for (double& time : seconds) {
      all_.arrive_and_wait();
      time = replay();
    }
    all_.arrive_and_wait();
    std::ranges::sort(seconds);
    return fmt::format("{:.1f}", seconds[seconds.size() / 2] / calls * 1e6);
  }

  void require_close(const View& ours, const View& theirs, float tolerance) const {
    for (const std::int64_t row : {std::int64_t{0}, ours.rows / 2, ours.rows - 1}) {
      std::vector<Bf16> found(kN);
      std::vector<Bf16> expected(kN);
      context_.download(found.data(), ours.address(row, 0), kN * sizeof(Bf16));
      context_.download(expected.data(), theirs.address(row, 0), kN * sizeof(Bf16));
      for (std::int64_t col = 0; col < kN; ++col) {
        if (std::abs(to_float(found[col]) - to_float(expected[col])) <= tolerance) continue;
        fail(ErrorKind::device, "at ({},{}), matmux has {} and NCCL has {}", row, col, to_float(found[col]),
             to_float(expected[col]));
      }
    }
  }

  int rank_;
  std::barrier<>& all_;
  Context context_;
  ncclComm* nccl_ = nullptr;
};

/// The other ranks would wait for ever.
template <class Work>
void or_exit(const Work& work) try {
  work();
} catch (const std::exception& error) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s\n", error.what());
  std::_Exit(1);
}

}  // namespace

int main(int argc, char** argv) {
  int size = 0;
  NcclId id{};
  or_exit([&] {
    cuda::check(cuda::driver().cuInit(0), "start");
    cuda::check(cuda::driver().cuDeviceGetCount(&size), "count the GPUs");
    nccl().check(nccl().ncclGetUniqueId(&id), "make an id");
  });
  or_exit([&] {
    std::vector<std::int64_t> sizes{1, 4, 16, 64, 256, 1024, 4096, 8192};
    if (argc > 1) sizes.clear();
    for (const char* word : std::span(argv + 1, argc - 1)) {
      sizes.push_back(parse_number<int>(word).value_or(0));
      if (sizes.back() < 1)
        fail(ErrorKind::argument, "each argument must be an M of 1 or more, but one is '{}'", word);
    }
    std::barrier all(size);
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank)
      threads.emplace_back([&, rank] { or_exit([&] { Rank(rank, size, id, all).run(sizes); }); });
  });
}
