// What follows the K sum, written once for every back end.
#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux {

struct ScaleParam {
  const float* address;  ///< read when the kernel runs; null for a plain number
  float number;

  [[nodiscard]] MATMUX_FN float read() const { return address != nullptr ? *address : number; }
};

struct EpilogueParams {
  ScaleParam scale_a;
  ScaleParam scale_b;
};

/// Construction reads global memory, so under PDL it comes after the wait.
class Epilogue {
 public:
  MATMUX_FN explicit Epilogue(const EpilogueParams& params)
      : scale_(params.scale_a.read() * params.scale_b.read()) {}

  MATMUX_FN float operator()(float sum) const { return scale_ * sum; }

 private:
  float scale_;
};

}  // namespace matmux
