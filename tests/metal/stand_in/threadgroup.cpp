// The threads that run a kernel, and the matrix unit that they share. Operands are read and results written
// by memcpy, which both sanitizers check even here, where nothing is instrumented.
#include <pthread.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "matmux/device/common/numeric.hpp"
#include "tests/metal/stand_in/controls.hpp"
#include "tests/metal/stand_in/shader.hpp"

namespace stand_in {
namespace {

constexpr int kThreads = 128;
constexpr int kSide = Fragment::kSide;
constexpr int kDeepestRun = 64;

thread_local int this_lane;
/// Calls that all threads of a threadgroup must make together.
thread_local long joint_calls;

/// A pthread barrier, which the thread sanitizer understands.
class Barrier {
 public:
  explicit Barrier(unsigned threads) { ::pthread_barrier_init(&barrier_, nullptr, threads); }
  void wait() { ::pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_{};
};

/// Starting so many threads takes longer than most kernels, so they stay.
struct Crew {
  Barrier start_or_end{kThreads + 1};
  Barrier threadgroup{kThreads};
  std::function<void()> job;

  Crew() {
    for (int lane = 0; lane < kThreads; ++lane) std::thread(&Crew::work, this, lane).detach();
  }

  [[noreturn]] void work(int lane) {
    for (this_lane = lane;; start_or_end.wait()) {
      start_or_end.wait();
      job();
    }
  }
};

Crew& crew() {
  static Crew& all = *new Crew;
  return all;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is arithmetic alone
const auto kHalves = []() noexcept {
  std::array<float, 1 << 16> values{};
  for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = matmux::to_float(matmux::F16{matmux::u16(bits)});
  return values;
}();

/// Elements [first, first + count) of one line, `apart` floats apart.
void load(float* to, int apart, const Tensor& from, long line, int first, int count, bool truncates) {
  const long offset = line * from.pitch + first;
  if (from.type == Number::f32) {
    unsigned words[kDeepestRun];
    std::memcpy(words, static_cast<const float*>(from.data) + offset, count * sizeof(float));
    for (long i = 0; i < count; ++i)
      to[i * apart] = std::bit_cast<float>(words[i] & (truncates ? ~0x1fffU : ~0U));
  } else {
    unsigned short codes[kDeepestRun];
    std::memcpy(codes, static_cast<const unsigned short*>(from.data) + offset, count * sizeof codes[0]);
    for (long i = 0; i < count; ++i) to[i * apart] = widen(from.type, codes[i]);
  }
}

}  // namespace

void reject(const char* why) { throw std::logic_error(std::string("the stand-in for Metal: ") + why); }

void barrier() { crew().threadgroup.wait(); }

float widen(Number type, unsigned short bits) {
  return type == Number::f16 ? kHalves[bits] : matmux::to_float(matmux::Bf16{bits});
}

unsigned short narrow(Number type, float value) {
  using namespace matmux;
  return type == Number::f16 ? from_float<F16>(value).bits : from_float<Bf16>(value).bits;
}

// The layout is deliberately one that no kernel would guess.
Fragment::Fragment(int rows, int cols, int simd_groups) {
  require(simd_groups * 32 == kThreads, "matmul2d's scope is not the whole threadgroup");
  const int index = (this_lane * 37 + 11) % kThreads;
  is_valid = index < rows / kSide * (cols / kSide);
  first_row = index % (rows / kSide) * kSide;
  first_col = index / (rows / kSide) * kSide;
  if (is_valid) std::fill(std::begin(elements), std::end(elements), NAN);
}

void Fragment::multiply(const Tensor& left, const Tensor& right, bool transposes_right, bool is_relaxed) {
  ++joint_calls;
  const int depth = left.length;
  require(depth == (transposes_right ? right.length : right.lines), "matmul2d's operands differ in K");
  require(std::max(left.pitch, right.pitch) < 65536,
          "matmul2d is not to be trusted from a stride of 65,536 on");
  require(depth <= kDeepestRun, "matmul2d is modelled only for a K of up to 64");
  const int rows = std::min(kSide, left.lines - first_row);
  const int cols = std::min(kSide, (transposes_right ? right.lines : right.length) - first_col);
  if (!is_valid || rows <= 0 || cols <= 0) return;

  const bool truncates = is_relaxed || metal_stand_in().machine.truncates_fp32;
  float b[kDeepestRun][kSide] = {};
  for (int col = 0; col < cols && transposes_right; ++col)
    load(&b[0][col], kSide, right, first_col + col, 0, depth, truncates);
  for (int k = 0; k < depth && !transposes_right; ++k) load(b[k], 1, right, k, first_col, cols, truncates);
  for (int row = 0; row < rows; ++row) {
    float a[kDeepestRun];
    load(a, 1, left, first_row + row, 0, depth, truncates);
    float sums[kSide] = {};
    for (int k = 0; k < depth; ++k) {
#pragma omp simd
      for (int col = 0; col < kSide; ++col) sums[col] += a[k] * b[k][col];
    }
    for (int col = 0; col < kSide; ++col) elements[row * kSide + col] += sums[col];
  }
}

void Fragment::store(const Tensor& to) const {
  ++joint_calls;
  const int cols = std::min(kSide, to.length - first_col);
  for (long row = 0; is_valid && cols > 0 && row < std::min(kSide, to.lines - first_row); ++row) {
    std::memcpy(static_cast<float*>(to.data) + (first_row + row) * to.pitch + first_col,
                &elements[row * kSide], cols * sizeof(float));
  }
}

void run(const Shader& shader, void* bytes, Grid groups, unsigned long threads,
         std::size_t threadgroup_bytes) {
  require(threads == kThreads, "only threadgroups of 128 threads are modelled");
  const unsigned long count = groups.width * groups.height * groups.depth;
  std::vector<std::vector<unsigned char>> memories(count,
                                                   std::vector<unsigned char>(threadgroup_bytes, 0xff));
  std::vector<long> calls(kThreads);
  crew().job = [&] {
    joint_calls = 0;
    for (unsigned long group = count; group-- > 0;) {
      const Position position{unsigned(group % groups.width), unsigned(group / groups.width % groups.height),
                              unsigned(group / groups.width / groups.height)};
      shader.kernel({bytes, memories[group].data(), position, static_cast<unsigned short>(this_lane)});
    }
    calls[this_lane] = joint_calls;
  };
  crew().start_or_end.wait();
  crew().start_or_end.wait();
  require(std::count(calls.begin(), calls.end(), calls[0]) == kThreads,
          "some threads missed a run() or store()");
}

}  // namespace stand_in
