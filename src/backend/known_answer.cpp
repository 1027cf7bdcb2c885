#include "backend/known_answer.hpp"

#include <cmath>
#include <vector>

#include "support/fail.hpp"

namespace matmux {
namespace {

float value_of(std::int64_t line, std::int64_t k) { return float((line * (k + 1) + k * k) % 13 - 6); }

/// A question's matrices, one after another in one piece of memory.
class Sheet {
 public:
  static std::size_t bytes(const KnownAnswer& q) { return 4 * part_bytes(q); }

  Sheet(const KnownAnswer& q, void* memory)
      : question_(q),
        memory_(static_cast<std::byte*>(memory)),
        a_(part(0, q.type, q.m, q.k, q.a_is_k_by_m)),
        b_(part(1, q.type, q.k, q.n, q.b_is_n_by_k)),
        bias_(part(2, DType::bf16, 1, q.n, false)),
        c_(part(3, DType::f32, q.m, q.n, false)) {}

  [[nodiscard]] Options options(Stream stream) const {
    return {
        .bias = bias_, .tf32 = question_.tf32, .config = parse_config(question_.config), .stream = stream};
  }

  [[nodiscard]] Problem problem() const { return Problem::of(c_, a_, b_, options(nullptr)); }

  void multiply(const Launcher& launch, Stream stream) const {
    launch({c_, a_, b_, options(stream), nullptr});
  }

  void write_question() const {
    fill(a_, [&](auto row, auto k) { return of_a(row, k); });
    fill(b_, [&](auto k, auto col) { return of_b(k, col); });
    fill(bias_, [](auto, auto col) { return of_bias(col); });
    fill(c_, [](auto, auto) { return NAN; });
  }

  void check_answer() const {
    for (std::int64_t row = 0; row < c_.rows; ++row) {
      for (std::int64_t col = 0; col < c_.cols; ++col) {
        float wanted = of_bias(col);
        for (std::int64_t k = 0; k < a_.cols; ++k) wanted += of_a(row, k) * of_b(k, col);
        const float found = *static_cast<const float*>(c_.address(row, col));
        if (found != wanted)
          fail(ErrorKind::device, "c[{},{}] is {}, but should be {}", row, col, found, wanted);
      }
    }
  }

 private:
  static std::size_t part_bytes(const KnownAnswer& q) {
    return round_up(max(max(q.m, q.n) * q.k * size_of(q.type), q.m * q.n * 4), 256);
  }

  [[nodiscard]] View part(int index, DType type, std::int64_t rows, std::int64_t cols,
                          bool by_columns) const {
    std::byte* const first = memory_ + index * part_bytes(question_);
    return by_columns ? View{first, type, cols, rows}.transposed() : View{first, type, rows, cols};
  }

  template <class Value>
  static void fill(const View& matrix, const Value& value) {
    std::vector<float> values(matrix.rows * matrix.cols);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = value(i / matrix.cols, i % matrix.cols);
    convert(matrix, view(values.data(), matrix.rows, matrix.cols));
  }

  /// In exact FP32, a has bits that TF32 would lose. Up to K = 100, every partial sum is still exact.
  [[nodiscard]] float of_a(std::int64_t row, std::int64_t k) const {
    return value_of(row, k) * (question_.type == DType::f32 && !question_.tf32 ? 4097.0F : 1.0F);
  }
  [[nodiscard]] float of_b(std::int64_t k, std::int64_t col) const { return value_of(question_.m + col, k); }
  static float of_bias(std::int64_t col) { return float(col % 101); }

  KnownAnswer question_;
  std::byte* memory_;
  View a_, b_, bias_, c_;
};

void ask(Backend& backend, const ProbeStream& probe, const KnownAnswer& question) {
  std::vector<std::byte> host(Sheet::bytes(question));
  const Buffer device = probe.allocate(host.size());
  const Sheet on_host(question, host.data());
  const Sheet on_device(question, device.get());
  const Problem problem = on_device.problem();

  on_host.write_question();
  probe.copy(device.get(), host.data(), host.size());
  on_device.multiply(backend.prepare(problem, plan(problem, backend.device(), {}), nullptr), probe.stream);
  probe.copy(host.data(), device.get(), host.size());
  on_host.check_answer();
}

}  // namespace

Problem KnownAnswer::problem() const {
  std::vector<std::byte> memory(Sheet::bytes(*this));
  return Sheet(*this, memory.data()).problem();
}

void require_known_answers(Backend& backend, const ProbeStream& probe,
                           std::span<const KnownAnswer> questions) {
  for (const KnownAnswer& question : questions) {
    try {
      ask(backend, probe, question);
    } catch (const Error& error) {
      fail(ErrorKind::device, "{} failed a small {} product by {}, compiled with {}: {}",
           backend.device().name, name_of(question.type), question.config, backend.compiler(), error.what());
    }
  }
}

}  // namespace matmux
