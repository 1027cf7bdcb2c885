// The qualifiers of a multimem instruction, and its text, which is put together when the kernel is compiled.
#pragma once

#include "matmux/device/common/numeric.hpp"

namespace matmux::multimem {

enum class Op { add, min, max, bit_and, bit_or, bit_xor };
enum class Scope { none, cta, cluster, gpu, sys };
enum class Consistency { weak, relaxed, acquire, release };

namespace detail {

enum class Instruction { ld_reduce, st, red };

template <class T, class... Any>
constexpr bool kOneOf = (is_same_v<T, Any> || ...);
template <class T>
constexpr bool kIsFp8 = kOneOf<T, E4m3, E5m2>;
template <class T>
constexpr bool kIsHalf = kOneOf<T, F16, Bf16>;
template <class T>
constexpr bool kIsSigned = kOneOf<T, int, long, long long>;
template <class T>
constexpr bool kIsInteger = kIsSigned<T> || kOneOf<T, unsigned, unsigned long, unsigned long long>;

MATMUX_FN constexpr bool is_bitwise(Op op) { return op >= Op::bit_and; }

constexpr int kLongestText = 256;

struct Text {
  char letters[kLongestText]{};
  int size = 0;

  MATMUX_FN constexpr Text& operator<<(const char* more) {
    while (*more != 0) letters[size++] = *more++;
    return *this;
  }

  MATMUX_FN constexpr Text& operator<<(int number) {
    if (number >= 10) letters[size++] = char('0' + number / 10);
    letters[size++] = char('0' + number % 10);
    return *this;
  }

  /// Such as "e2", or "{e2,e3}".
  MATMUX_FN constexpr Text& registers(const char* name, int first, int count) {
    for (int i = 0; i < count; ++i) *this << (i > 0 ? "," : count > 1 ? "{" : "") << name << first + i;
    return *this << (count > 1 ? "}" : "");
  }
};

template <class T>
MATMUX_FN constexpr const char* type_letters(Op op) {
  if (kIsInteger<T>) return is_bitwise(op) ? "b" : kIsSigned<T> ? "s" : "u";
  return is_same_v<T, E4m3> ? "e4m3" : is_same_v<T, E5m2> ? "e5m2" : is_same_v<T, Bf16> ? "bf" : "f";
}

/// Moves between the instruction's `count` registers e0, e1... and the 32-bit words w0, w1...
MATMUX_FN constexpr void append_moves(Text& text, int count, int bits, bool into_words) {
  const int wider = max(bits, 32);
  for (int i = 0; i < count * bits / wider; ++i) {
    Text own, words;
    own.registers("e", i * wider / bits, wider / bits);
    words.registers("w", i * wider / 32, wider / 32);
    text << "mov.b" << wider << " " << (into_words ? words : own).letters << ", "
         << (into_words ? own : words).letters << "; ";
  }
}

/// Takes the address from the register `at`, and its values from w0 to w3 or to them.
template <class T, class Sum>
MATMUX_FN constexpr Text text_of(Instruction instruction, int count, int width, Op op, Scope scope,
                                 Consistency consistency) {
  const char* const instructions[] = {"ld_reduce", "st", "red"};
  const char* const consistencies[] = {".weak", ".relaxed", ".acquire", ".release"};
  const char* const scopes[] = {"", ".cta", ".cluster", ".gpu", ".sys"};
  const char* const ops[] = {".add", ".min", ".max", ".and", ".or", ".xor"};
  const bool loads = instruction == Instruction::ld_reduce;
  const int type_bits = 8 * int(sizeof(T));

  Text text;
  text << ".reg .b" << width * type_bits << " e<" << count << ">; ";
  if (!loads) append_moves(text, count, width * type_bits, false);
  text << "multimem." << instructions[int(instruction)] << consistencies[int(consistency)]
       << scopes[int(scope)] << ".global" << (instruction == Instruction::st ? "" : ops[int(op)]);
  if (!is_same_v<Sum, T>) text << ".acc::f" << 8 * int(sizeof(Sum));
  if (count > 1) text << ".v" << count;
  text << "." << type_letters<T>(op);
  if (!kIsFp8<T>) text << type_bits;
  if (width > 1) text << "x" << width;
  (text << (loads ? " " : " [at], ")).registers("e", 0, count) << (loads ? ", [at]; " : "; ");
  if (loads) append_moves(text, count, width * type_bits, true);
  return text;
}

/// An asm statement takes computed text only from a named array. This builds one, letter by letter, from a
/// pack of indices that starts as {0} and doubles until it is long enough.
template <class Form, int... kIndex>
struct Spelled : Spelled<Form, kIndex..., (kIndex + int(sizeof...(kIndex)))...> {};

template <class Form, int... kIndex>
  requires(sizeof...(kIndex) == kLongestText)
struct Spelled<Form, kIndex...> {
  static constexpr char letters[] = {(kIndex < Form::text.size ? Form::text.letters[kIndex] : ' ')..., 0};
};

}  // namespace detail
}  // namespace matmux::multimem
