#pragma once

#include "verify/trial.hpp"

namespace matmux::verify {

/// A matrix cut into `count` of equal height.
template <class AnyView>
AnyView as_batch(AnyView view, std::int64_t count) {
  view.rows /= count;
  view.batch = count;
  view.batch_stride = view.rows * view.row_stride;
  return view;
}

/// Integers on the device.
class MirroredIndices {
 public:
  MirroredIndices(const Context& context, std::int64_t rows, std::int64_t cols, bool is_64_bit);

  void assign(const std::vector<std::int64_t>& values);
  [[nodiscard]] std::int64_t at(std::int64_t row, std::int64_t col) const {
    return values_[row * shape_.cols + col];
  }
  [[nodiscard]] const Indices& device() const { return shape_; }

 private:
  Context context_;
  Buffer buffer_;
  Indices shape_;
  std::vector<std::int64_t> values_;
};

/// A batch of random b's, each with the scale and the bias that a Case gives its one. Their values are about
/// `size`.
class RandomExperts {
 public:
  RandomExperts(const Context& context, const Case& spec, std::int64_t count, float size,
                std::mt19937& random);

  [[nodiscard]] Experts on_device() const;

  /// A row of an expert's (N,K), with its scales applied.
  [[nodiscard]] const std::vector<double>& line(std::int64_t expert, std::int64_t n) const {
    return lines_[expert * n_ + n];
  }
  [[nodiscard]] double bias(std::int64_t expert, std::int64_t n) const { return biases_[expert * n_ + n]; }

 private:
  void draw_codes(const Context& context, const Case& spec, std::mt19937& random);
  void draw_plain(const Context& context, const Case& spec, float size, std::mt19937& random);

  std::int64_t count_, n_;
  std::optional<MirroredMatrix> weight_, scale_, bias_;
  std::optional<PackedWeight> packed_;
  float number_ = 1;
  std::vector<std::vector<double>> lines_;
  std::vector<double> biases_;
};

}  // namespace matmux::verify
