#pragma once

#include <stdexcept>
#include <string>

namespace matmux {

enum class ErrorKind {
  argument,  ///< a shape, stride, pointer or option
  type,      ///< an element type
  file,      ///< a file that cannot be read, understood or written
  device,    ///< the driver, the compiler or the hardware
};

/// The message names the operation, the rule and the actual values. A refused call has written nothing.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace matmux
