#include "backend/metal/known_answer.hpp"

#include <vector>

#include "support/fail.hpp"

namespace matmux::metal {
namespace {

constexpr std::int64_t kM = 19;
constexpr std::int64_t kN = 72;
constexpr std::int64_t kK = 75;

struct Question {
  DType type;
  const char* config;
  bool a_is_k_by_m;
  bool b_is_n_by_k;
};

/// Between them: each type, tile and way of reading, and the reducer.
constexpr Question kQuestions[] = {{DType::f16, "metal_matmul2d-64x64x128", false, true},
                                   {DType::bf16, "metal_matmul2d-16x64x128-planes2", false, false},
                                   {DType::f32, "metal_matmul2d-64x64x128", true, true}};

/// In FP32, a has bits that TF32 would lose. Every partial sum is still exact.
float element_of_a(DType type, std::int64_t row, std::int64_t k) {
  return float((row * 5 + k * 3) % 7 - 3) * (type == DType::f32 ? 4097.0F : 1.0F);
}

float element_of_b(std::int64_t k, std::int64_t col) { return float((k * k + col * 3) % 5 - 2); }

struct Uploaded {
  Buffer memory;
  View view;
};

template <class Value>
Uploaded upload(Backend& backend, DType type, std::int64_t rows, std::int64_t cols, bool by_columns,
                const Value& value) {
  std::vector<float> values(rows * cols);
  for (std::int64_t i = 0; i < rows * cols; ++i) values[i] = value(i / cols, i % cols);
  const Buffer memory = backend.allocate(values.size() * size_of(type));
  const View matrix =
      by_columns ? View{memory.get(), type, cols, rows}.transposed() : View{memory.get(), type, rows, cols};
  convert(matrix, view(values.data(), rows, cols));
  return {memory, matrix};
}

void ask(Backend& backend, const Question& question) {
  const auto of_a = [&](std::int64_t row, std::int64_t k) { return element_of_a(question.type, row, k); };
  const Uploaded a = upload(backend, question.type, kM, kK, question.a_is_k_by_m, of_a);
  const Uploaded b = upload(backend, question.type, kK, kN, question.b_is_n_by_k, element_of_b);
  const Uploaded bias = upload(backend, DType::bf16, 1, kN, false, [](auto, auto col) { return float(col); });
  const Uploaded c = upload(backend, DType::f32, kM, kN, false, [](auto, auto) { return 0.5F; });
  const Options options{.bias = bias.view, .config = parse_config(question.config)};
  const Problem problem = Problem::of(c.view, a.view, b.view, options);
  backend.prepare(problem, plan(problem, backend.device(), {}),
                  nullptr)({c.view, a.view, b.view, options, nullptr});
  backend.synchronize();

  for (std::int64_t row = 0; row < kM; ++row) {
    for (std::int64_t col = 0; col < kN; ++col) {
      auto wanted = float(col);
      for (std::int64_t k = 0; k < kK; ++k) wanted += of_a(row, k) * element_of_b(k, col);
      const float found = *static_cast<const float*>(c.view.address(row, col));
      if (found != wanted)
        fail(ErrorKind::device, "c[{},{}] is {}, but should be {}", row, col, found, wanted);
    }
  }
}

}  // namespace

void require_known_answers(Backend& backend) {
  for (const Question& question : kQuestions) {
    try {
      ask(backend, question);
    } catch (const Error& error) {
      fail(ErrorKind::device, "{} failed a small {} product by {} (the kernels need macOS 26.2 or later): {}",
           backend.device().name, name_of(question.type), question.config, error.what());
    }
  }
}

}  // namespace matmux::metal
