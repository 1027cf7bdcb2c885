#include <algorithm>
#include <vector>

#include "backend/cpu/kernels.hpp"
#include "support/parallel.hpp"

namespace matmux::cpu {
namespace {

using std::int64_t;

/// A row as FP32, after any residual add and norm. The sums may overwrite their terms, so only the last
/// reading of a row stores them.
std::vector<float> read_row(const Quantization& form, const QuantizeParams& p, int64_t row,
                            bool is_last_reading) {
  std::vector<float> values(p.k);
  with_element_type(form.in, [&, x = p.x](auto zero) {
    for (int64_t k = 0; k < std::ssize(values); ++k)
      values[k] = to_float(*x.at<const decltype(zero)>(row, k));
  });
  if (form.adds_residual) {
    with_element_type(form.residual, [&, residual = p.residual, sums = p.sum](auto zero) {
      using Stored = decltype(zero);
      for (int64_t k = 0; k < std::ssize(values); ++k) {
        const auto sum = from_float<Stored>(values[k] + to_float(*residual.at<const Stored>(row, k)));
        if (is_last_reading) *sums.at<Stored>(row, k) = sum;
        values[k] = to_float(sum);
      }
    });
  }
  if (!form.normalizes) return values;
  double squares = 0;
  for (const float value : values) squares += double{value} * value;
  const float factor = inverse_rms(static_cast<float>(squares), p.k, p.epsilon);
  for (int64_t k = 0; k < p.k; ++k)
    values[k] = values[k] * p.norm_weight.read(form.norm_weight, 0, k) * factor;
  return values;
}

float peak_of(std::span<const float> values, DType out) {
  float peak = 0;
  for (const float value : values) peak = raise_peak(peak, value, out);
  return peak;
}

}  // namespace

void quantize(const Quantization& form, const QuantizeParams& p) {
  const bool worth_threads = p.m * p.k > 1 << 15;
  const bool is_whole = form.granularity == Granularity::tensor;
  if (is_whole && !form.is_static) {
    std::vector<float> peaks(p.m);
    parallel_for(
        p.m, [&](int64_t row) { peaks[row] = peak_of(read_row(form, p, row, false), form.out); },
        worth_threads);
    *p.scale.at<float>(0, 0) = scale_for(peak_of(peaks, form.out), form.out);
  }

  const int64_t group = form.granularity == Granularity::group ? kScaleBlock : std::max<int64_t>(p.k, 1);
  const auto write_row = [&](int64_t item) {
    const int64_t row = form.scatters ? p.places[item] : item;
    if (row < 0) return;
    const std::vector<float> values = read_row(form, p, item / p.top_k, true);
    for (int64_t first = 0; first < std::max<int64_t>(p.k, 1); first += group) {
      const auto run = std::span(values).subspan(first, std::min<int64_t>(group, p.k - first));
      float one = 1;
      float& scale = form.has_scales() ? *p.scale.at<float>(is_whole ? 0 : row, first / group) : one;
      if (form.has_scales() && !is_whole) scale = scale_for(peak_of(run, form.out), form.out);
      with_element_type(form.out, [&, q = p.q, inverse = 1 / scale](auto zero) {
        for (int64_t i = 0; i < std::ssize(run); ++i)
          *q.at<decltype(zero)>(row, first + i) = from_float<decltype(zero)>(run[i] * inverse);
      });
    }
  };
  parallel_for(p.m, write_row, worth_threads);
}

}  // namespace matmux::cpu
