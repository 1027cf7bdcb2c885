// A QKV projection whose sink scatters keys and values straight into a paged KV cache, in FP8, and queries
// into their own buffer. There is no intermediate tensor, and no second kernel.
#include <cstdio>
#include <matmux/fused.cuh>
#include <vector>

namespace {

using matmux::Bf16;
using matmux::E4m3;

constexpr int kTokens = 48;
constexpr int kHidden = 4096;
constexpr int kQueries = 4096;  // 32 heads of 128
constexpr int kKeys = 1024;     // 8 heads of 128, and as many values
constexpr int kSlots = 256;

struct Cache {
  E4m3* keys;
  E4m3* values;
  const int* slot_of_token;
  float inverse_scale;
};

void project(const matmux::Context& context, matmux::ConstView x, matmux::ConstView weight, Bf16* queries,
             Cache cache) {
  // The sink does the storing, so c is only a shape.
  const matmux::View shape{nullptr, matmux::DType::bf16, x.rows, weight.rows};
  matmux::matmul(shape, x, weight.transposed(), context, {.scale_b = 1.0 / 64},
                 matmux::sink([=] __device__(matmux::Index at, auto v) {
                   if (at.col < kQueries) return matmux::store(queries + at.row * kQueries + at.col, v);
                   E4m3* page = at.col < kQueries + kKeys ? cache.keys : cache.values;
                   for (int i = 0; i < v.size(); ++i) v[i] *= cache.inverse_scale;
                   matmux::store(page + cache.slot_of_token[at.row] * kKeys + at.col % kKeys, v);
                 }));
}

template <class T>
struct Array {
  Array(const matmux::Context& context, int count, float (*value)(int))
      : host(count), memory(context.allocate(count * sizeof(T))) {
    for (int i = 0; i < count; ++i) host[i] = matmux::from_float<T>(value(i));
    context.upload(device(), host.data(), count * sizeof(T));
  }

  [[nodiscard]] T* device() const { return static_cast<T*>(memory.get()); }
  void fetch(const matmux::Context& context) {
    context.download(host.data(), device(), host.size() * sizeof(T));
  }

  std::vector<T> host;
  matmux::Buffer memory;
};

}  // namespace

int main() try {
  const matmux::Context context;
  if (context.device().platform != matmux::Platform::cuda) {
    std::puts("skipped: this example needs an NVIDIA GPU");
    return 0;
  }
  const auto zero = [](int) { return 0.0F; };
  const Array<E4m3> x(context, kTokens * kHidden, [](int i) { return float(i % 7 - 3); });
  const Array<E4m3> w(context, (kQueries + 2 * kKeys) * kHidden,
                      [](int i) { return float(i % 7 - i % 5 - 1); });
  const Array<int> slots(context, kTokens, [](int token) { return float(token * 37 % kSlots); });
  Array<Bf16> queries(context, kTokens * kQueries, zero);
  Array<E4m3> keys(context, kSlots * kKeys, zero);
  Array<E4m3> values(context, kSlots * kKeys, zero);

  project(context, matmux::view(x.device(), kTokens, kHidden),
          matmux::view(w.device(), kQueries + 2 * kKeys, kHidden), queries.device(),
          {keys.device(), values.device(), slots.device(), 0.5F});
  queries.fetch(context);
  keys.fetch(context);
  values.fetch(context);

  int wrong = 0;
  for (int token = 0; token < kTokens; ++token) {
    for (int n = token; n < kQueries + 2 * kKeys; n += 61) {
      float sum = 0;
      for (int k = 0; k < kHidden; ++k)
        sum += to_float(x.host[token * kHidden + k]) * to_float(w.host[n * kHidden + k]) / 64;
      const E4m3 cached = (n < kQueries + kKeys ? keys : values).host[slots.host[token] * kKeys + n % kKeys];
      wrong += n < kQueries ? queries.host[token * kQueries + n].bits != matmux::from_float<Bf16>(sum).bits
                            : to_float(cached) != to_float(matmux::from_float<E4m3>(sum / 2));
    }
  }
  std::printf("scattered %d tokens into the cache; %d sampled values are wrong\n", kTokens, wrong);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
