#include "backend/hip/known_answer.hpp"

#include <cmath>

namespace matmux::hip {
namespace {

constexpr int kM = 19;
constexpr int kN = 68;
constexpr int kK = 272;

float value_of(int line, int k) { return static_cast<float>((line * (k + 1) + k * k) % 13 - 6); }

struct Matrices {
  E4m3 lines[kM + kN][kK];  ///< a's rows, and then b's columns
  float c[kM][kN];
};

}  // namespace

Problem known_answer_problem() {
  Problem problem = Problem::packed(kM, kN, kK, DType::e4m3, DType::f32);
  problem.config = parse_config("cdna_tiled-16x64x256-stages2");
  return problem;
}

void require_known_answer(Backend& backend, Gpu& gpu) {
  const auto host = std::make_unique<Matrices>();
  for (int i = 0; i < (kM + kN) * kK; ++i)
    host->lines[i / kK][i % kK] = from_float<E4m3>(value_of(i / kK, i % kK));
  for (auto& row : host->c) std::fill_n(row, kN, NAN);

  const CurrentDevice current(gpu.ordinal());
  const RelaxedCapture relaxed;
  const Handle stream = make_stream();
  const HipQueue queue(gpu, stream.get());
  const Buffer memory = queue.borrow(sizeof(Matrices));
  auto* on_gpu = static_cast<Matrices*>(memory.get());
  queue.copy(on_gpu, host.get(), sizeof(Matrices));
  const Problem problem = known_answer_problem();
  backend.prepare(problem, plan(problem, backend.device(), {}),
                  nullptr)({view(on_gpu->c[0], kM, kN),
                            view(on_gpu->lines[0], kM, kK),
                            view(on_gpu->lines[kM], kN, kK).transposed(),
                            {.stream = stream.get()},
                            nullptr});
  queue.copy(host->c, on_gpu->c, sizeof host->c);

  for (int i = 0; i < kM * kN; ++i) {
    const int row = i / kN;
    const int col = i % kN;
    float wanted = 0;
    for (int k = 0; k < kK; ++k) wanted += value_of(row, k) * value_of(kM + col, k);
    if (host->c[row][col] != wanted) {
      fail(ErrorKind::device, "{} got a known product wrong with {}: c[{},{}] is {}, but should be {}",
           backend.device().name, backend.compiler(), row, col, host->c[row][col], wanted);
    }
  }
}

}  // namespace matmux::hip
