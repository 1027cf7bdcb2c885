#pragma once

#include <array>

#include "python/native/array.hpp"
#include "python/native/contexts.hpp"

namespace matmux::python {

/// The arrays of one call from Python, and what follows from them: the device that they share, and the
/// caller's current stream and allocator. It keeps the arrays alive until the call returns.
class CallFrame final : private Allocator {
 public:
  /// The first array decides the device, and the library of the results.
  CallFrame(std::string_view operation, std::string_view name, nb::handle first);
  CallFrame(const CallFrame&) = delete;
  CallFrame& operator=(const CallFrame&) = delete;
  ~CallFrame() = default;

  [[nodiscard]] std::string_view operation() const { return operation_; }
  [[nodiscard]] Array& first() { return *arrays_[0]; }

  [[nodiscard]] bool is_like_first(nb::handle object) { return object.type().is(first().object().type()); }

  /// Whether an input was replaced by a copy, which the previous kernel in the stream may still be writing.
  [[nodiscard]] bool has_copies() const;

  Array& input(std::string_view name, nb::handle object);
  Array& indices(std::string_view name, nb::handle object);
  Array& output(std::string_view name, nb::handle object);
  Array& new_output(std::string_view name, Shape shape, DType type, Order order = Order::packed);

  /// Calls `work(context, stream, allocator)` without the GIL.
  template <class Work>
  void run(const Work& work) {
    const Context context = context_for(first().device());
    Stream stream = current_stream();
    Allocator* allocator = is_on_gpu() && first().library() == Array::Library::pytorch ? this : nullptr;
    const nb::gil_scoped_release unlocked;
    if (has_unknown_stream_) context.synchronize();
    work(context, stream, allocator);
    if (has_unknown_stream_) context.synchronize();
  }

 private:
  /// The operands, the results, and the buffers of a hook.
  static constexpr std::size_t kMostArrays = 20;

  Array& admit(Array array);
  [[nodiscard]] bool is_on_gpu() { return first().device().device_type != nb::device::cpu::value; }
  [[nodiscard]] Stream current_stream();
  Buffer borrow(std::size_t bytes, Stream stream) override;

  std::string_view operation_;
  std::array<std::optional<Array>, kMostArrays> arrays_;
  std::size_t count_ = 0;
  bool has_unknown_stream_ = false;  ///< only PyTorch tells which of a GPU's streams is current
  nb::object scratch_;
};

}  // namespace matmux::python
