#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "tests/cdna/model/model.hpp"

namespace model {
namespace {

constexpr int kDeepest = 128;

enum class Specials { ieee, only_nan, fnuz };

std::vector<float> values_of(int exponent_bits, int mantissa_bits, Specials specials) {
  const int sign = 1 << (exponent_bits + mantissa_bits);
  const int bias = (1 << (exponent_bits - 1)) - (specials == Specials::fnuz ? 0 : 1);
  std::vector<float> values(std::size_t{2} * sign);
  for (int code = 0; code < sign; ++code) {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code % (1 << mantissa_bits);
    float value = std::ldexp(float(exponent == 0 ? 2 * mantissa : mantissa + (1 << mantissa_bits)),
                             exponent - bias - mantissa_bits);
    if (specials == Specials::ieee && exponent == (1 << exponent_bits) - 1)
      value = mantissa == 0 ? INFINITY : NAN;
    if (specials == Specials::only_nan && code == sign - 1) value = NAN;
    values[code] = value;
    values[sign + code] = specials == Specials::fnuz && code == 0 ? NAN : -value;
  }
  return values;
}

/// By their codes.
const float* values_of(Format format, bool is_fnuz) {
  static const std::array tables{values_of(5, 10, Specials::ieee),    values_of(8, 7, Specials::ieee),
                                 values_of(4, 3, Specials::only_nan), values_of(5, 2, Specials::ieee),
                                 values_of(4, 3, Specials::fnuz),     values_of(5, 2, Specials::fnuz)};
  const bool is_8_bit = format == Format::fp8 || format == Format::bf8;
  return tables.at(int(format) - int(Format::f16) + (is_8_bit && is_fnuz ? 2 : 0)).data();
}

/// Rows of A, or columns of B, by k and then by line. The sixteen blocks of a 4x4x4 make 64 lines.
struct alignas(64) Lines {
  float at[kDeepest][kLanes + 16];  // padded, for the cache
};

/// Two of each four are held, and their places take two bits each.
template <class Element>
float sparse_element(const Operands& lane, int i, const Element& element) {
  for (const int held : {i / 4 * 2, i / 4 * 2 + 1}) {
    if ((lane.a_extra >> 2 * held & 3) == i % 4) return element(lane.a, held);
  }
  return 0;
}

/// `element(registers, i)` is a lane's i-th, counted from the low bits of its first register.
template <class Element>
void gather(Lines& to, const Instruction& op, const Operands* lanes, bool is_a, const Element& element) {
  const int lines = op.side == 4 ? kLanes : op.side;
  const int groups = kLanes / lines;
  const int elements = op.depth / groups;
  const auto registers = is_a ? &Operands::a : &Operands::b;
  const int run = op.variant == Variant::scaled ? 16 : elements;
  for (int group = 0; group < groups; ++group) {
    const Operands* own = &lanes[long{group} * lines];
    for (int i = 0; i < elements; ++i) {
      const int k = (i / run * groups + group) * run + i % run;
      if (op.variant == Variant::sparse && is_a) {
        for (int line = 0; line < lines; ++line) to.at[k][line] = sparse_element(own[line], i, element);
      } else {
        for (int line = 0; line < lines; ++line) to.at[k][line] = element(own[line].*registers, i);
      }
    }
  }
}

void gather(Lines& to, const Instruction& op, const Operands* lanes, bool is_a) {
  const Format format = is_a ? op.a : op.b;
  const auto as = [&]<class Code>(Code, const auto& decode) {
    gather(to, op, lanes, is_a,
           [&](const void* from, int i) { return decode(static_cast<const Code*>(from)[i]); });
  };
  if (format == Format::f32) return as(float{}, [](float value) { return value; });
  if (format == Format::i8) return as(std::int8_t{}, [](float value) { return value; });
  const auto look_up = [values = values_of(format, op.is_fnuz)](int code) { return values[code]; };
  if (format == Format::f16 || format == Format::bf16) return as(std::uint16_t{}, look_up);
  as(std::uint8_t{}, look_up);

  for (int lane = 0; lane < kLanes && op.variant == Variant::scaled; ++lane) {
    const int exponent = ((is_a ? lanes[lane].a_extra : lanes[lane].b_scale) & 0xff) - 127;
    for (int k = 0; k < 32 && exponent != 0; ++k)
      to.at[lane / op.side * 32 + k][lane % op.side] *= std::ldexp(1.0F, exponent);
  }
}

using Sixteen = float __attribute__((vector_size(64)));

void multiply_lines(float (*product)[kLanes], const Lines& a, const Lines& b, int lines, int depth) {
  for (int row = 0; row < lines; row += 16) {
    for (int col = 0; col < lines; col += 4) {
      Sixteen dots[4] = {};
      for (int k = 0; k < depth; ++k) {
        for (int i = 0; i < 4; ++i)
          dots[i] += reinterpret_cast<const Sixteen&>(a.at[k][row]) * b.at[k][col + i];
      }
      for (int i = 0; i < 4; ++i) reinterpret_cast<Sixteen&>(product[col + i][row]) = dots[i];
    }
  }
}

}  // namespace

/// Floats hold the integer instructions' dot products exactly.
void execute(const Instruction& op, const Operands* lanes) {
  Lines a, b;
  gather(a, op, lanes, true);
  gather(b, op, lanes, false);

  const int lines = op.side == 4 ? kLanes : op.side;
  alignas(64) float product[kLanes][kLanes];  // by column
  multiply_lines(product, a, b, lines, op.depth);

  // A lane has runs of four rows in one column.
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int run = 0; run < (op.side == 32 ? 4 : 1); ++run) {
      const int row = 4 * (2 * run + (lane >> std::countr_zero(unsigned(op.side))));
      const float* found = &product[lane & (lines - 1)][row];
      if (op.a == Format::i8) {
        for (int i = 0; i < 4; ++i) static_cast<int*>(lanes[lane].sums)[4 * run + i] += int(found[i]);
      } else {
        for (int i = 0; i < 4; ++i) static_cast<float*>(lanes[lane].sums)[4 * run + i] += found[i];
      }
    }
  }
}

}  // namespace model
