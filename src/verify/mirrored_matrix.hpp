#pragma once

#include <functional>
#include <vector>

#include "matmux/matmux.hpp"
#include "verify/oracle.hpp"

namespace matmux::verify {

/// How a matrix lies in its allocation. By default it is row-major, with rows padded to 16 bytes.
struct Placement {
  bool transposed = false;
  bool packed = false;       ///< no padding to 16 bytes
  bool reversed = false;     ///< the outer stride is negative
  std::int64_t padding = 0;  ///< further elements after each line
  std::int64_t offset = 0;   ///< elements before the first
  std::int64_t step = 1;     ///< the inner stride
};

/// A matrix on the host and its twin on the device. Every byte around and between its elements is poison.
class MirroredMatrix {
 public:
  MirroredMatrix(const Context& context, DType type, std::int64_t rows, std::int64_t cols,
                 const Placement& placement = {}, std::int64_t guard_bytes = 0);

  [[nodiscard]] View host() { return at(bytes_.data()); }
  [[nodiscard]] View device() const { return at(buffer_.get()); }

  /// The whole allocation, on the host.
  [[nodiscard]] const std::vector<unsigned char>& bytes() const { return bytes_; }
  [[nodiscard]] void* device_allocation() const { return buffer_.get(); }

  void fill(const std::function<float(std::int64_t, std::int64_t)>& value);
  void poison();
  void download();

  /// Whether the host's bytes outside the elements are still poison.
  [[nodiscard]] bool surroundings_intact() const;

 private:
  [[nodiscard]] View at(void* allocation) const;

  Context context_;
  View shape_;
  std::int64_t origin_ = 0;
  std::vector<unsigned char> bytes_;
  Buffer buffer_;
};

}  // namespace matmux::verify
