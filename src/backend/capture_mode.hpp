#pragma once

namespace matmux {

/// Sets this thread's mode of graph capture for a scope, through CUDA's or HIP's call that exchanges it.
template <class Result, class Mode>
class ScopedCaptureMode {
 public:
  ScopedCaptureMode(Result (*exchange)(Mode*), Mode mode) : exchange_(exchange), other_(mode) {
    exchange_(&other_);
  }
  ScopedCaptureMode(const ScopedCaptureMode&) = delete;
  ScopedCaptureMode& operator=(const ScopedCaptureMode&) = delete;
  ~ScopedCaptureMode() { exchange_(&other_); }

 private:
  Result (*exchange_)(Mode*);
  Mode other_;
};

}  // namespace matmux
