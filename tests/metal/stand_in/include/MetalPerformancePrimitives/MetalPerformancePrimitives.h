// matmul2d into a float cooperative tensor. What is known to go wrong on M5 does not compile here.
#pragma once

#include <metal_tensor>

namespace stand_in {

template <class Left, class Right>
class Cooperative {
 public:
  Cooperative(int rows, int cols, int simd_groups) : fragment(rows, cols, simd_groups) {}

  ushort get_capacity() const { return Fragment::kSide * Fragment::kSide; }
  bool is_valid_element(ushort) const { return fragment.is_valid; }

  float& operator[](ushort index) {
    require(fragment.is_valid, "an invalid element of a cooperative tensor was used");
    return fragment.elements[index];
  }

  void store(metal::tensor<float, metal::dextents<int, 2>, metal::tensor_inline>& to) const {
    fragment.store(to.view);
  }

  Fragment fragment;
};

}  // namespace stand_in

namespace mpp::tensor_ops {

/// Apple's compiler takes this as a template argument, even in C++17. Here it becomes a number.
struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left, bool transpose_right,
                                bool relaxed_precision, mode matmul_mode)
      : code(k == static_cast<int>(metal::dynamic_extent) && m % 16 == 0 && n % 16 == 0 && !transpose_left &&
                     matmul_mode == mode::multiply_accumulate
                 ? m << 16 | n << 2 | transpose_right << 1 | relaxed_precision
                 : 0) {}
  constexpr operator int() const { return code; }

  int code;
};

template <int kCode, class Scope>
struct matmul2d {
  static_assert(kCode != 0, "keep to a dynamic K, multiples of 16, a plain left operand, and accumulation");

  template <class Left, class Right, class Element>
  stand_in::Cooperative<Left, Right> get_destination_cooperative_tensor() const {
    static_assert(__is_same(Element, float));
    return {kCode >> 16, (kCode & 0xffff) >> 2, Scope::groups};
  }

  /// The operands are named variables, of the types that the destination was made for, in that order.
  template <class Left, class Right>
  void run(Left& left, Right& right, stand_in::Cooperative<Left, Right>& destination) const {
    destination.fragment.multiply(left.view, right.view, (kCode & 2) != 0, (kCode & 1) != 0);
  }
};

}  // namespace mpp::tensor_ops
