// Times quantize() from BF16 to e4m3, on rows that rotate through more memory than any cache holds.
#include <fmt/format.h>

#include "timing/workload.hpp"

int main() try {
  using namespace matmux;
  constexpr std::int64_t rotated = 256 << 20;
  const Context context;
  timing::OperandPool pool(context, DType::bf16);
  pool.reserve(rotated);
  const Buffer q = context.allocate(rotated);
  const Buffer scales = context.allocate(rotated / kScaleBlock * sizeof(float));
  const float one = 1;
  context.upload(scales.get(), &one, sizeof one);

  const std::pair<const char*, QuantizeOptions> forms[] = {
      {"static", {.granularity = Granularity::tensor, .static_scale = true}},
      {"tensor", {.granularity = Granularity::tensor}},
      {"token", {}},
      {"group", {.granularity = Granularity::group}},
      {"token+norm", {.norm_weight = ConstView{}}},
  };
  fmt::print("{}; microseconds a call, and GB/s for one reading of x and one writing of q\n",
             context.device().name);
  for (const std::int64_t k : {4096, 14336}) {
    for (const std::int64_t m : {1, 64, 8192}) {
      fmt::print("{:>5} x {:<5}", m, k);
      const std::int64_t calls = std::min<std::int64_t>(rotated / (m * k), 200);
      for (const auto& form : forms) {
        const Replay replay = context.record([&](Stream stream) {
          QuantizeOptions options = form.second;
          options.stream = stream;
          if (options.norm_weight) options.norm_weight = pool.cut(0, 1, k);
          const View scale{scales.get(), DType::f32, options.granularity == Granularity::tensor ? 1 : m,
                           options.granularity == Granularity::group ? k / kScaleBlock : 1};
          for (std::int64_t call = 0; call < calls; ++call) {
            quantize(view(static_cast<E4m3*>(q.get()) + call * m * k, m, k), scale,
                     pool.cut(call * m * k, m, k), context, options);
          }
        });
        const double us = timing::time_interleaved({{replay, calls}}, 7).front();
        fmt::print("  {} {:.1f} ({:.0f})", form.first, us, 3e-3 * double(m * k) / us);
      }
      fmt::print("\n");
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
