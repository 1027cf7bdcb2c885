// Times lambdas against the built-in epilogue that does the same, on the suite: a map that applies a gain to
// each column, against channel scales; and a sink that stores, against the kernel's own store.
#include <cmath>
#include <cstdio>
#include <map>
#include <matmux/fused.cuh>

#include "timing/suite.hpp"
#include "timing/workload.hpp"

namespace {

using namespace matmux;
using namespace matmux::timing;

void with_map(const Context& context, const Operands& o, Stream stream) {
  const auto* gain = static_cast<const float*>(o.ops.scale_b.tensor->data);
  matmul(o.c, o.a, o.b, context, {.scale_a = o.ops.scale_a, .stream = stream},
         map([=] __device__(Index at, auto v) { return v * gain[at.col]; }));
}

void with_sink(const Context& context, const Operands& o, Stream stream) {
  auto* out = static_cast<Bf16*>(o.c.data);
  const std::int64_t pitch = o.c.row_stride;
  matmul(o.c, o.a, o.b, context, {.scale_a = o.ops.scale_a, .scale_b = o.ops.scale_b, .stream = stream},
         sink([=] __device__(Index at, auto v) { store(out + at.row * pitch + at.col, v); }));
}

}  // namespace

int main() try {
  const Context context({.device = "cuda"});
  OperandPool pool(context, DType::e4m3);
  const std::vector<Product> products = {our_product(context, {}),
                                         [&](const Operands& o, Stream s) { with_map(context, o, s); },
                                         [&](const Operands& o, Stream s) { with_sink(context, o, s); }};
  std::map<std::string_view, std::vector<std::vector<double>>> times;
  std::puts("     M      N      K   built-in        map       sink");
  for (const auto [n, k] : kSuiteShapes) {
    for (const std::int64_t m : kSuiteM) {
      const Workload workload(pool,
                              Problem::packed(m, n, k, DType::e4m3, EpilogueOps{.channel_scale = true}));
      std::vector<RecordedCalls> contenders;
      for (const Product& product : products) {
        if (const auto fault = workload.check(product)) throw std::runtime_error(*fault);
        contenders.push_back(workload.record(product, Side::ours));
      }
      const std::vector<double>& us = times[range_of(m)].emplace_back(time_interleaved(contenders, 5, 0.02));
      std::printf("%6ld %6ld %6ld %10.2f %10.2f %10.2f\n", m, n, k, us[0], us[1], us[2]);
    }
  }
  for (const auto& [range, points] : times) {
    std::printf("%-8s time over the built-in's:", range.data());
    for (const int hook : {1, 2}) {
      double log_sum = 0, worst = 0;
      for (const std::vector<double>& us : points) {
        log_sum += std::log(us[hook] / us[0]);
        worst = std::max(worst, us[hook] / us[0]);
      }
      std::printf("  %s %.3f (worst %.2f)", hook == 1 ? "map" : "sink",
                  std::exp(log_sum / double(points.size())), worst);
    }
    std::puts("");
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
