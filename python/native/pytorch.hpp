#pragma once

#include <array>
#include <span>

#include "matmux/options.hpp"
#include "python/native/types.hpp"

namespace matmux::python {

/// The PyTorch that the program has imported. It is not linked against: tensors and streams come through
/// DLPack's table of C functions, which costs a small part of a capsule's time. All of this needs the GIL.
class PyTorch {
 public:
  /// Null until the program imports it.
  static const PyTorch* imported();

  [[nodiscard]] bool owns(nb::handle object) const;
  [[nodiscard]] nb::handle dtype(DType type) const { return dtypes_[index_of(type)]; }

  /// Valid while the tensor lives. Throws nb::python_error for one that has no plain memory.
  [[nodiscard]] nb::dlpack::dltensor describe(nb::handle tensor) const;
  [[nodiscard]] Stream current_stream(nb::dlpack::device device) const;
  [[nodiscard]] bool needs_gradient(nb::handle tensor) const;

  /// PyTorch may note a negation and leave the memory as it is.
  [[nodiscard]] bool is_lazily_negated(nb::handle tensor) const;

  /// `like` is a tensor on `device`.
  [[nodiscard]] nb::object empty(nb::handle like, nb::dlpack::device device,
                                 std::span<const std::int64_t> shape, DType type, Order order) const;

  /// Lets autograd notice that a tensor it saved was overwritten.
  void note_write(nb::handle tensor) const;

 private:
  struct Exchange;

  explicit PyTorch(nb::handle module);

  // These are never released, since they must outlast the interpreter's shutdown.
  nb::handle tensor_type_, new_empty_strided_, empty_strided_cuda_, current_gpu_, is_neg_, is_grad_enabled_,
      increment_version_, requires_grad_;
  std::array<nb::handle, std::size(kKnownTypes)> dtypes_;
  const Exchange* exchange_ = nullptr;
};

}  // namespace matmux::python
