// Ranks that share a GPU drift apart at random, through calls of every kind, launched and replayed.

#include "backend/cuda/nvrtc.hpp"
#include "comm/cuda/kernels.hpp"
#include "tests/comm/ranks.hpp"

namespace matmux::test {
namespace {

/// One block, between two calls. It checks the last result and spoils it, and makes the next call's terms.
/// It lets that call start at once and then dawdles, so one that did not wait would read old terms.
constexpr const char* kBetweenCalls = R"(
#include "matmux/device/common/hooks.hpp"
#include "matmux/device/simt/overlap.cuh"
using namespace matmux;
struct Params { Bf16 *x, *c; u32 *calls, *errors; int last_count, next_count, rank, ranks; };
MATMUX_DEVICE u32 mixed(u32 call, u32 rank, u32 i) { return (call * 0x632be5ab + rank * 0x85ebca6b + i) * 0x9e3779b1 >> 12; }
MATMUX_DEVICE float term(u32 call, u32 rank, u32 i) { return float(mixed(call, rank, i) % 32) - 16; }
extern "C" __global__ void between_calls(const Params p, const NoHooks) {
  simt::griddepcontrol_wait();
  simt::griddepcontrol_launch_dependents();
  const u32 call = *p.calls;
  for (int i = threadIdx.x; call > 0 && i < p.last_count; i += blockDim.x) {
    float sum = 0;
    for (int rank = 0; rank < p.ranks; ++rank) sum += term(call - 1, rank, i);
    if (to_float(p.c[i]) != sum) atomicAdd(p.errors, 1);
    p.c[i] = Bf16{0xffff};
  }
  const u32 dice = mixed(call, p.rank, call * call);
  if (dice % 4 == 0) __nanosleep(dice / 4 % (dice % 64 == 0 ? 200000 : 20000));
  __syncthreads();
  for (int i = threadIdx.x; i < p.next_count; i += blockDim.x) p.x[i] = from_float<Bf16>(term(call, p.rank, i));
  *p.calls = call + 1;
}
)";

struct BetweenCalls {
  void *x, *c, *calls, *errors;
  int last_count, next_count, rank, ranks;
};

constexpr int kCols = 256;
constexpr int kMostRows = 200;
constexpr std::size_t kBufferBytes = 64 << 10;

struct Step {
  int rows;
  bool multiplies;  ///< by the identity
};

/// One shot up to 8 rows, or 4 of a product, and pieces beyond 64. The 13 launches of all-reduces are an odd
/// number, so a replay meets both parities.
constexpr Step kRound[] = {{1, false}, {8, false},        {2, true},  {4, true},   {60, false},
                           {3, false}, {kMostRows, true}, {40, true}, {100, false}};
constexpr int kRounds = 1112;  // over 10,000 calls

class Stress : public PathTest, public testing::WithParamInterface<std::tuple<Path, int>> {
 protected:
  void SetUp() override { open_for(Path::multimem); }  // for the model's delays, on both paths
};

INSTANTIATE_TEST_SUITE_P(
    On, Stress, testing::Combine(testing::Values(Path::peer, Path::multimem), testing::Values(2, 4, 8)),
    [](const auto& test) {
      return fmt::format("{}_{}", name_of(std::get<0>(test.param)), std::get<1>(test.param));
    });

TEST_P(Stress, EverySumIsRight) {
  const int size = std::get<int>(GetParam());
  Ranks ranks(context(), size, {std::get<Path>(GetParam()), std::chrono::seconds(5), kBufferBytes});
  const jit::Source source{"between_calls", kBetweenCalls, cuda::dialect(context().device()).flags};
  Kernel between_calls = first_gpu().kernel(source, [&] { return cuda::nvrtc().compile(source).binary; });
  const MirroredMatrix identity =
      matrix(DType::bf16, kCols, kCols, [](auto row, auto col) { return float(row == col); });
  // For each rank: x, c, and the counts of calls and errors.
  const MirroredMatrix data(context(), DType::bf16, std::int64_t{2} * size * kMostRows, kCols);
  MirroredMatrix counts = matrix(DType::i32, size, 2, [](auto, auto) { return 0.0F; });

  const auto enqueue_round = [&](int rank) {
    const View x = data.device().block(std::int64_t{2} * rank * kMostRows, 0, kMostRows, kCols);
    const View c = x.block(kMostRows, 0, kMostRows, kCols);
    int last_rows = std::end(kRound)[-1].rows;
    for (const auto [rows, multiplies] : kRound) {
      const BetweenCalls params{x.data,
                                c.data,
                                counts.device().address(rank, 0),
                                counts.device().address(rank, 1),
                                std::exchange(last_rows, rows) * kCols,
                                rows * kCols,
                                rank,
                                size};
      const NoHooks none;
      cuda::CudaQueue(first_gpu(), ranks.stream(rank), Pdl::on)
          .enqueue(between_calls, {1, 1024}, &params, &none);
      const View terms = x.block(0, 0, rows, kCols);
      const View sums = c.block(0, 0, rows, kCols);
      if (multiplies) {
        matmul_all_reduce(sums, terms, identity.device().transposed(), ranks[rank],
                          {.stream = ranks.stream(rank)});
      } else {
        all_reduce(sums, terms, ranks[rank], {.stream = ranks.stream(rank)});
      }
    }
  };

  // The capture comes first, and so loads every kernel before any rank waits.
  const cuda::Driver& cu = cuda::driver();
  std::vector<CUgraphExec> graphs(size);
  ranks.run([&](int rank) {
    CUgraph graph = nullptr;
    cuda::check(cu.cuStreamBeginCapture(ranks.stream(rank), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "capture");
    enqueue_round(rank);
    cuda::check(cu.cuStreamEndCapture(ranks.stream(rank), &graph), "capture");
    cuda::check(cu.cuGraphInstantiateWithFlags(&graphs[rank], graph, 0), "instantiate a graph");
    cu.cuGraphDestroy(graph);
  });
  ranks.run([&](int rank) {
    for (int round = 0; round <= kRounds; ++round) {
      if ((round + rank) % 3 == 0) {
        enqueue_round(rank);
      } else {
        cuda::check(cu.cuGraphLaunch(graphs[rank], ranks.stream(rank)), "launch a graph");
      }
      // A thread that filled its queue would block inside the driver, which the others need.
      if (round % 8 != 0) continue;
      cuda::check(cu.cuStreamSynchronize(ranks.stream(rank)), "finish its work");
      ranks[rank].check();
    }
  });
  for (CUgraphExec graph : graphs) cu.cuGraphExecDestroy(graph);

  counts.download();
  for (int rank = 0; rank < size; ++rank) {
    EXPECT_GT(verify::element(counts.host(), rank, 0), 10000);
    EXPECT_EQ(verify::element(counts.host(), rank, 1), 0) << "wrong elements on rank " << rank;
  }
}

}  // namespace
}  // namespace matmux::test
