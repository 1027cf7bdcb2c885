// What a call costs on the host: the first one with an empty kernel cache, and each later one beside a bare
// launch.
#include <cuda.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "support/shared_library.hpp"
#include "timing/workload.hpp"

namespace {

using namespace matmux;

template <class Action>
double seconds(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// A kernel that does nothing, launched straight through the driver.
class EmptyKernel {
 public:
  explicit EmptyKernel(std::size_t parameter_bytes) : parameters_(parameter_bytes) {
    const std::string text = fmt::format(
        ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry empty(.param .align 8 .b8 p[{}]) {{ "
        "ret; }}",
        parameter_bytes);
    CUcontext context = nullptr;
    CUmodule module = nullptr;
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    check(cuModuleLoadData(&module, text.c_str()));
    check(cuModuleGetFunction(&function_, module, "empty"));
  }

  void operator()() {
    void* arguments[] = {parameters_.data()};
    check(cuLaunchKernel(function_, 128, 1, 1, 256, 1, 1, 0, nullptr, arguments, nullptr));
  }

 private:
  static void check(CUresult result) {
    if (result != CUDA_SUCCESS)
      fail(ErrorKind::device, "the bare launch failed with error {}", static_cast<int>(result));
  }

  SharedLibrary library{"the NVIDIA driver", {"libcuda.so.1"}};
  MATMUX_IMPORT(cuDevicePrimaryCtxRetain);
  MATMUX_IMPORT(cuCtxSetCurrent);
  MATMUX_IMPORT(cuModuleLoadData);
  MATMUX_IMPORT(cuModuleGetFunction);
  MATMUX_IMPORT(cuLaunchKernel);
  std::vector<std::byte> parameters_;
  CUfunction function_ = nullptr;
};

struct Timed {
  std::string_view name;
  std::function<void()> call;
  std::vector<double> times{};
};

void print_medians(const Context& context, std::vector<Timed> contenders) {
  // Batches stay short of the launch queue's depth, so that the host never waits for the device.
  constexpr int batch = 50;
  for (int round = 0; round < 201; ++round) {
    for (Timed& contender : contenders) {
      contender.times.push_back(seconds([&] {
        for (int i = 0; i < batch; ++i) contender.call();
      }));
      context.synchronize();
    }
  }
  for (Timed& contender : contenders) {
    std::sort(contender.times.begin(), contender.times.end());
    fmt::print("{:<40}{:6.2f} us\n", contender.name,
               contender.times[contender.times.size() / 2] / batch * 1e6);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const auto empty_cache =
      std::filesystem::temp_directory_path() / fmt::format("matmux-latency-{}", ::getpid());
  const Context context({.device = "cuda:0", .cache_directory = empty_cache});
  const std::int64_t m = argc > 1 ? std::stoll(argv[1]) : 16;
  timing::OperandPool pool(context, DType::e4m3);
  const timing::Workload workload(pool, Problem::packed(m, 4096, 4096, DType::e4m3, DType::bf16));
  const timing::Operands o = workload.operands(timing::Side::ours, 0);
  const auto call = [&] { matmul(o.c, o.a, o.b, context, o.ops); };

  const double first = seconds([&] {
    call();
    context.synchronize();
  });
  std::filesystem::remove_all(empty_cache);
  fmt::print("{} on {}\nthe first call takes {:.3f} s\n", describe(workload.problem()), context.device().name,
             first);
  print_medians(context, {{"a later call", call},
                          {"a bare launch", EmptyKernel(8)},
                          {"a bare launch with 1 KiB of parameters", EmptyKernel(1024)}});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
