// One FP8 linear layer, y = x @ w^T, on the best device present.
#include <cmath>
#include <cstdio>
#include <matmux/matmux.hpp>
#include <vector>

namespace {

constexpr int kTokens = 16;
constexpr int kOutputs = 4096;
constexpr int kInputs = 4096;

std::vector<matmux::E4m3> wave(int count, float frequency) {
  std::vector<matmux::E4m3> values(count);
  for (int i = 0; i < count; ++i)
    values[i] = matmux::from_float<matmux::E4m3>(448 * std::sin(frequency * float(i)));
  return values;
}

template <class T>
matmux::Buffer to_device(const matmux::Context& context, const std::vector<T>& values) {
  matmux::Buffer buffer = context.allocate(values.size() * sizeof(T));
  context.upload(buffer.get(), values.data(), values.size() * sizeof(T));
  return buffer;
}

}  // namespace

int main() try {
  const auto host_x = wave(kTokens * kInputs, 0.01F);
  const auto host_w = wave(kOutputs * kInputs, 0.011F);
  std::vector<matmux::Bf16> host_y(std::size_t{kTokens} * kOutputs);
  const float scale = 1.0F / 448;

  // A program with its own GPU runtime passes its own pointers, and its stream.
  const matmux::Context context;
  const matmux::Buffer x = to_device(context, host_x);
  const matmux::Buffer w = to_device(context, host_w);
  const matmux::Buffer y = to_device(context, host_y);
  const matmux::ConstView a{x.get(), matmux::DType::e4m3, kTokens, kInputs};
  const matmux::ConstView weight{w.get(), matmux::DType::e4m3, kOutputs, kInputs};
  const matmux::View c{y.get(), matmux::DType::bf16, kTokens, kOutputs};

  matmux::matmul(c, a, weight.transposed(), context,
                 {.scale_a = scale, .scale_b = scale, .constant_b = true});
  context.download(host_y.data(), y.get(), host_y.size() * sizeof(matmux::Bf16));

  double expected = 0;
  for (int k = 0; k < kInputs; ++k)
    expected += double{scale} * scale * to_float(host_x[k]) * to_float(host_w[k]);
  const double found = to_float(host_y[0]);
  const matmux::Plan plan = matmux::plan(matmux::Problem::of(c, a, weight.transposed()), context.device());
  std::printf("%s on %s: y[0,0] = %g, against %g in float64\n", name_of(plan.config).c_str(),
              context.device().name.c_str(), found, expected);
  return std::abs(found - expected) <= 0.01 * std::abs(expected) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
