// How ranks agree on a path, and share their memory.
#include "backend/cuda/nvrtc.hpp"
#include "comm/cuda/kernels.hpp"
#include "comm/cuda/mailbox.hpp"
#include "tests/comm/host_driver.hpp"
#include "tests/comm/ranks.hpp"

namespace matmux::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::StartsWith;

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

/// Each rank writes to the next one's memory, and reads its own.
void pass_round(const comm::Team& team, const comm::SharedMemory& memory) {
  const int next = (team.rank() + 1) % team.size();
  memory.of(next)[99] = next + 1;
  team.meet();
  EXPECT_EQ(memory.of(team.rank())[99], team.rank() + 1);
}

// Each of one rank's calls to the driver fails in turn, until none is left.
TEST(SetUp, NoMulticastOnOneRankSendsAllToPeerMemoryWithOneReason) {
  constexpr int size = 8;
  const comm::MemoryCalls calls = host_driver::calls();
  const std::ptrdiff_t descriptors = open_descriptors();
  for (const int unlucky : {0, 5}) {
    std::string all_reasons;
    for (int failing_call = 1;; ++failing_call) {
      Exchange exchange(size);
      std::vector<std::string> reasons(size);
      const auto errors = on_threads(size, [&](int rank) {
        const Engine engine = engine_over(exchange, rank);
        const comm::Team team(engine);
        model::calls_until_failure = rank == unlucky ? failing_call : 0;
        try {
          const comm::SharedMemory memory(team, calls, 0, 1000, true);
          EXPECT_EQ(*reinterpret_cast<const CUdeviceptr*>(memory.multicast()), size);
          pass_round(team, memory);
        } catch (const comm::Declined& declined) {
          reasons[rank] = declined.what();
          pass_round(team, comm::SharedMemory(team, calls, 0, 1000, false));
        }
      });
      ASSERT_THAT(errors, Each(""));
      ASSERT_THAT(reasons, Each(reasons[0]));
      ASSERT_EQ(host_driver::outstanding, 0) << reasons[0];
      ASSERT_EQ(open_descriptors(), descriptors) << reasons[0];
      if (reasons[0].empty()) break;
      ASSERT_THAT(reasons[0], StartsWith(fmt::format("on rank {}, CUDA could not", unlucky)));
      all_reasons += reasons[0];
    }
    EXPECT_THAT(all_reasons, AllOf(HasSubstr(unlucky == 0 ? "create a multicast" : "import rank 0"),
                                   HasSubstr("join a multicast"), HasSubstr("bind memory")));
  }
}

TEST(SetUp, AMailboxTakesHandlesOnlyFromThoseWhoKnowItsPassword) {
  const comm::Mailbox sender;
  const comm::Mailbox receiver;
  comm::Mailbox::Address wrong = receiver.address();
  ++wrong.password[0];
  sender.send(1, wrong, {7, STDERR_FILENO});
  sender.send(1, receiver.address(), {0, STDERR_FILENO});
  const comm::Mailbox::Letter letter = receiver.receive();
  const Descriptor received(letter.descriptor);
  EXPECT_EQ(letter.sender, 0);
  EXPECT_THAT(error_of([&] { std::ignore = receiver.receive(); }), HasSubstr("could not receive"));

  const comm::Mailbox::Address gone = comm::Mailbox().address();
  EXPECT_THAT(error_of([&] { sender.send(3, gone, {0, STDERR_FILENO}); }),
              HasSubstr("rank 3 is out of reach"));
}

TEST(SetUp, AllRanksRefuseBadOptionsTogether) {
  const Context cpu({.device = "cpu"});
  const auto errors = [&](const CommunicatorOptions& first, const CommunicatorOptions& second) {
    Exchange exchange(2);
    return on_threads(2, [&](int rank) {
      const Communicator made(cpu, engine_over(exchange, rank), rank == 0 ? first : second);
    });
  };
  EXPECT_THAT(errors({}, {.buffer_bytes = 8192}),
              Each(AllOf(HasSubstr("the same options"), HasSubstr("buffer_bytes 8192"))));
  const std::pair<CommunicatorOptions, const char*> refusals[] = {
      {{.path = Path::peer}, "must be host on CPUs, but it is peer"},
      {{.timeout = {}}, "timeout must be from 1 ms"},
      {{.buffer_bytes = 1}, "buffer_bytes must be from 4096"}};
  for (const auto& [options, part] : refusals) EXPECT_THAT(errors(options, options), Each(HasSubstr(part)));
  EXPECT_THAT(error_of([&] { const Communicator made(cpu, Engine{.rank = 2, .size = 2}); }),
              HasSubstr("it is 2 of 2"));
  EXPECT_THAT(error_of([&] { const Communicator made(cpu, nullptr); }), HasSubstr("is null"));
}

TEST(SetUp, EveryKindOfKernelCompilesWithoutSpills) {
  const Device& hopper = target("h100");
  Device blackwell = hopper;
  blackwell.architecture = 100;
  for (const jit::Source& source :
       {comm::all_reduce_source(hopper, DType::bf16, 8, 1), comm::all_reduce_source(hopper, DType::f16, 8, 2),
        comm::all_reduce_source(hopper, DType::bf16, 8, 2, comm::kRealSwitch),
        comm::all_reduce_source(blackwell, DType::f32, 4, 2, comm::kRealSwitch),
        comm::all_reduce_source(target("a100"), DType::f32, 3, 2), comm::around_nccl_source(hopper, "Before"),
        comm::around_nccl_source(hopper, "After")})
    EXPECT_EQ(cuda::nvrtc().compile(source).slowdown, "") << source.entry;
}

class Fallback : public PathTest {
 protected:
  void SetUp() override { open_for(Path::multimem); }

  /// The path that all report, once it has summed, and then why the others were passed over.
  std::vector<std::string> outcome(int size, const std::function<void(int)>& before = [](int) {}) {
    Ranks ranks(context(), size, {.buffer_bytes = 4096}, before);
    std::vector<MirroredMatrix> x;
    x.reserve(size);
    for (int rank = 0; rank < size; ++rank)
      x.push_back(matrix(DType::f32, 1, 500, [](auto, auto) { return 1.0F; }));
    ranks.run([&](int rank) {
      all_reduce(x[rank].device(), x[rank].device(), ranks[rank], {.stream = ranks.stream(rank)});
    });
    for (int rank = 0; rank < size; ++rank) {
      x[rank].download();
      EXPECT_EQ(verify::element(x[rank].host(), 0, 499), size);
      EXPECT_EQ(ranks[rank].path(), ranks[0].path());
      EXPECT_EQ(ranks[rank].passed_over(), ranks[0].passed_over());
    }
    std::vector<std::string> told = ranks[0].passed_over();
    told.emplace(told.begin(), name_of(ranks[0].path()));
    return told;
  }
};

TEST_F(Fallback, TheBestPathComesFirst) { EXPECT_THAT(outcome(4), ElementsAre("multimem")); }

TEST_F(Fallback, NoMulticastOnOneRankSendsAllToPeerLoads) {
  const auto fourth_call_fails = [](int rank) { model::calls_until_failure = rank == 2 ? 4 : 0; };
  EXPECT_THAT(outcome(4, fourth_call_fails),
              ElementsAre("peer", StartsWith("multimem: on rank 2, CUDA could not bind memory")));
}

TEST_F(Fallback, ASwitchThatAddsWronglyIsPassedOver) {
  std::string& source = comm::switch_model()->source;
  source.replace(source.find("+= to_float"), 2, "-=");
  EXPECT_THAT(outcome(4), ElementsAre("peer", HasSubstr("a trial sum gave")));
}

TEST_F(Fallback, TooManyRanksTakeNccl) {
  EXPECT_THAT(outcome(9), ElementsAre("nccl", HasSubstr("at most 8 ranks"), HasSubstr("at most 8 ranks")));
}

TEST_F(Fallback, ADemandedPathThatDoesNotWorkIsAnError) {
  comm::switch_model().reset();
  EXPECT_THAT([&] { const Ranks ranks(context(), 2, {.path = Path::multimem}); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("multimem: some ranks share a GPU")));
}

}  // namespace
}  // namespace matmux::test
