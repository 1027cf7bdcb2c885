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

  /// Whether the storage holds all of the tensor's elements. FSDP and offloading libraries free a storage by
  /// resizing it, which leaves its views pointing at nothing. A subclass that wraps others has no memory.
  [[nodiscard]] bool is_backed(nb::handle tensor, const nb::dlpack::dltensor& described) const;

  /// Whether torch.jit.trace or make_fx is building a graph, which holds only registered operators.
  [[nodiscard]] bool is_tracing() const;

  /// Whether a call on `first` may skip the dispatcher, which costs microseconds. It may if that is a plain
  /// tensor with memory, and no tracer or dispatch mode wants to see each operator.
  [[nodiscard]] bool may_skip_dispatcher(nb::handle first) const;

  /// PyTorch may note a negation and leave the memory as it is.
  [[nodiscard]] bool is_lazily_negated(nb::handle tensor) const;

  /// `like` is a tensor on `device`.
  [[nodiscard]] nb::object empty(nb::handle like, nb::dlpack::device device,
                                 std::span<const std::int64_t> shape, DType type, Order order) const;

  /// Lets autograd notice that a tensor it saved was overwritten.
  void note_write(nb::handle tensor) const;

 private:
  struct Exchange;

  /// Functions of libtorch, which answer in nanoseconds. A tensor is passed as the
  /// address of its TensorImpl pointer.
  struct Libtorch {
    int (*storage_bytes)(void** tensor, std::int64_t* bytes) = nullptr;
    int (*storage_offset)(void** tensor, std::int64_t* elements) = nullptr;
    bool (*is_grad_enabled)() = nullptr;
    bool (*is_neg)(void** tensor) =
        nullptr;  ///< alone in not being part of the stable C interface, so optional
  };

  explicit PyTorch(nb::handle module);
  [[nodiscard]] void* implementation_of(nb::handle tensor) const;
  [[nodiscard]] bool is_jit_tracing() const;
  [[nodiscard]] bool has_dispatch_mode() const;

  // These are never released, since they must outlast the interpreter's shutdown.
  nb::handle tensor_type_, new_empty_strided_, empty_strided_cuda_, current_gpu_, is_neg_, increment_version_,
      is_jit_tracing_, count_dispatch_modes_, has_function_mode_, has_dispatch_key_, pre_dispatch_,
      requires_grad_, is_meta_, cdata_;
  std::array<nb::handle, std::size(kKnownTypes)> dtypes_;
  const Exchange* exchange_ = nullptr;
  Libtorch libtorch_;
  mutable bool implementation_follows_header_ = false;
};

}  // namespace matmux::python
