// NCCL for any number of threads on one GPU, which the real one refuses. Its collectives block the host, pass
// through host memory, and add only FP32. Nothing is ever freed, so an abort may come at any time.
#include "tests/comm/nccl_stand_in.hpp"

#include <atomic>
#include <list>
#include <map>
#include <utility>

#include "backend/cuda/driver.hpp"
#include "tests/comm/exchange.hpp"

struct ncclComm {
  matmux::test::Exchange& exchange;
  int rank;
  int polls_in_progress = 0;
};

std::atomic<NcclResult> matmux::test::nccl_async_error = NcclResult::success;

namespace {

constexpr NcclResult kFailure = NcclResult::system_error;

/// As on a non-blocking communicator, the caller must poll for the outcome before it makes another call.
NcclResult in_progress(ncclComm* comm) {
  return std::exchange(comm->polls_in_progress, 2) > 0 ? kFailure : NcclResult::in_progress;
}

void copy(void* to, const void* from, std::size_t bytes, CUstream stream) {
  const auto& cu = matmux::cuda::driver();
  matmux::cuda::check(cu.cuStreamSynchronize(stream), "finish its work");
  matmux::cuda::check(cu.cuMemcpy(CUdeviceptr(to), CUdeviceptr(from), bytes), "copy");
  matmux::cuda::check(cu.cuStreamSynchronize(nullptr), "copy");
}

template <class Value>
NcclResult tell(Value* to, Value value) {
  *to = value;
  return NcclResult::success;
}

}  // namespace

const char* ncclGetErrorString(NcclResult /*result*/) { return "the stand-in failed"; }

NcclResult ncclGetUniqueId(NcclId* id) {
  static std::atomic<int> count;
  *id = {};
  fmt::format_to(id->bytes.data(), "{}", ++count);
  return NcclResult::success;
}

NcclResult ncclCommInitRank(ncclComm** comm, int size, NcclId id, int rank) {
  static std::mutex mutex;
  static std::map<std::string, matmux::test::Exchange> exchanges;
  static std::list<ncclComm> comms;
  const std::lock_guard lock(mutex);
  comms.push_back({exchanges.try_emplace(id.bytes.data(), size).first->second, rank});
  *comm = &comms.back();
  return in_progress(*comm);
}

NcclResult ncclCommAbort(ncclComm* comm) {
  comm->exchange.abort(comm->rank);
  return NcclResult::success;
}

NcclResult ncclCommGetAsyncError(ncclComm* comm, NcclResult* state) {
  if (comm->polls_in_progress > 0) --comm->polls_in_progress;
  return tell(state,
              comm->polls_in_progress > 0 ? NcclResult::in_progress : matmux::test::nccl_async_error.load());
}

NcclResult ncclCommDestroy(ncclComm* comm) { return ncclCommAbort(comm); }
NcclResult ncclCommCount(ncclComm* comm, int* size) { return tell(size, comm->exchange.size()); }
NcclResult ncclCommUserRank(ncclComm* comm, int* rank) { return tell(rank, comm->rank); }
NcclResult ncclCommCuDevice(ncclComm* /*comm*/, int* device) { return tell(device, 0); }

NcclResult ncclAllGather(const void* own, void* all, std::size_t count, NcclType type, ncclComm* comm,
                         CUstream stream) try {
  if (type != NcclType::uint8) return kFailure;
  std::vector<std::byte> sent(count);
  std::vector<std::byte> received(count * comm->exchange.size());
  copy(sent.data(), own, count, stream);
  comm->exchange.all_gather(comm->rank, sent, received);
  copy(all, received.data(), received.size(), stream);
  return in_progress(comm);
} catch (const std::exception&) {
  return kFailure;
}

NcclResult ncclAllReduce(const void* terms, void* sums, std::size_t count, NcclType type, NcclOp op,
                         ncclComm* comm, CUstream stream) try {
  if (type != NcclType::float32 || op != NcclOp::sum) return kFailure;
  std::vector<float> values(count);
  copy(values.data(), terms, 4 * count, stream);
  comm->exchange.all_reduce(comm->rank, values);
  copy(sums, values.data(), 4 * count, stream);
  return in_progress(comm);
} catch (const std::exception&) {
  return kFailure;
}
