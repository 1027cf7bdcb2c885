// The instructions that multiply two vectors of 32-bit words and add to a third. Highway includes this once
// for each instruction set.
//
// Each has an `Element`, of which a word holds one, two or four neighbours along K; `add`, the instruction
// itself; and `start`, the sum that a row of a begins with.
#if defined(MATMUX_CPU_MULTIPLY_ADD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef MATMUX_CPU_MULTIPLY_ADD_INL
#undef MATMUX_CPU_MULTIPLY_ADD_INL
#else
#define MATMUX_CPU_MULTIPLY_ADD_INL
#endif

#include "backend/cpu/widen-inl.hpp"

#undef MATMUX_HAS_NARROW_DOTS
#define MATMUX_HAS_NARROW_DOTS (HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3)

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {

template <class Element>
constexpr int64_t kPerWord = 4 / sizeof(Element);

struct Fma {
  using Element = float;

  /// Loads one vector of words from a type that the instruction's own holds.
  template <class In>
  static HWY_INLINE Vector load(const In* from) {
    return load_widened(from);
  }

  static HWY_INLINE Vector start(const float* /*row*/, int64_t /*words*/) { return hn::Zero(Floats()); }
  static HWY_INLINE Vector add(Vector sums, Vector a, Vector b) { return hn::MulAdd(a, b, sums); }
};

// Highway 1.0, which distributions ship, has no operation for the next two instructions. As assembly they
// need no further compiler target, so they can stand in the AVX-512 kernels behind a check at run time.
#if MATMUX_HAS_NARROW_DOTS

constexpr u16 bf16_bits(float exact) { return detail::bits_of(exact) >> 16; }

/// AVX512-BF16. It reads and writes subnormals as zero.
struct Bf16Dot : Fma {
  using Element = Bf16;

  /// AMD's cores issue it as often as an FMA, so it doubles their rate. It is not known to gain on Intel's.
  static bool is_fast() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

  /// BF16 holds every FP8 and INT8 value. A packed weight may be rounded to BF16 only if that is its type.
  static bool holds(const Operand& operand) {
    return operand.type == DType::bf16 || (size_of(operand.type) == 1 && !operand.packing.is_packed());
  }

  /// Looks up each half of each word, by its lowest five bits.
  static HWY_INLINE Bits look_up(const std::array<u16, 32>& table, Bits indices) {
    return {_mm512_permutexvar_epi16(indices.raw, _mm512_loadu_si512(table.data()))};
  }

  /// Looks up the magnitudes in two tables of 64, which takes a third of the instructions of going through
  /// FP32.
  static HWY_INLINE Vector load(const E4m3* from) {
    alignas(64) static constexpr auto magnitudes = [] {
      std::array<u16, 128> table{};
      for (int code = 0; code < 127; ++code)
        table[code] = code < 8 ? bf16_bits(float(code) * 0x1p-9F) : (code << 4) + (120 << 7);
      table[127] = Bf16::nan;
      return table;
    }();
    const auto* quarters = reinterpret_cast<const __m512i*>(magnitudes.data());
    const __m512i codes = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
    const __mmask32 is_upper = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
    const __m512i found = _mm512_mask2_permutex2var_epi16(
        quarters[2], _mm512_mask2_permutex2var_epi16(quarters[0], codes, ~is_upper, quarters[1]), is_upper,
        quarters[3]);
    return as_floats(hn::OrAnd(Bits{found}, Bits{codes}, bits(0x80008000)));
  }

  static HWY_INLINE Vector add(Vector sums, Vector a, Vector b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }

  /// Whether these rows hold a nonzero value below 2^-56. If neither operand does, no product or sum is
  /// subnormal, since the last bit of any product is then worth at least 2^-126.
  static bool could_underflow(const Panel panel, int64_t rows, int64_t words) {
    // Doubling drops the sign, and subtracting one makes zero the greatest.
    return any_below(panel, rows, words, 1, ((127 - 56) << 8) - 1);
  }

  /// Whether these rows hold a value from 2^100 on, whose products with codes could overflow before their
  /// scale is applied.
  static bool could_overflow(const Panel panel, int64_t rows, int64_t words) {
    return any_below(panel, rows, words, (127 + 100) << 8, 0x10000 - ((127 + 100) << 8));
  }

 private:
  /// Whether twice any value's bits, less `offset`, is below `limit`, all modulo 2^16.
  static HWY_INLINE bool any_below(const Panel panel, int64_t rows, int64_t words, u16 offset, u16 limit) {
    const hn::Repartition<std::uint16_t, Floats> d;
    auto least = hn::Set(d, 0xffff);
    for (int64_t row = 0; row < rows; ++row) {
      auto in_row = hn::Set(d, 0xffff);
      for (int64_t word = 0; word < words; word += kLanes) {
        const auto pairs = hn::BitCast(d, hn::Load(Floats(), panel.row(row) + word));
        in_row = hn::Min(in_row, hn::Sub(hn::Add(pairs, pairs), hn::Set(d, offset)));
      }
      least = hn::Min(least, in_row);
    }
    return !hn::AllFalse(d, hn::Lt(least, hn::Set(d, limit)));
  }
};

/// Gives the bits that Bf16Dot does, at half its speed, and keeps subnormals.
struct Bf16Fma : Fma {
  using Element = Bf16;

  static HWY_INLINE Vector load(const Bf16* from) {
    return load_widened(reinterpret_cast<const float*>(from));
  }

  static HWY_INLINE Vector add(Vector sums, Vector a, Vector b) {
    const auto odd = [](Vector pair) HWY_ATTR {
      return as_floats(hn::And(hn::BitCast(Words(), pair), bits(0xffff0000)));
    };
    const auto even = [](Vector pair)
                          HWY_ATTR { return as_floats(hn::ShiftLeft<16>(hn::BitCast(Words(), pair))); };
    return hn::MulAdd(even(a), even(b), hn::MulAdd(odd(a), odd(b), sums));
  }
};

/// AVX512-VNNI. It takes b as unsigned, so b's panel holds b + 128, and a row starts at -128 times its sum.
struct Int8Dot {
  using Element = Int8;
  using Sums = hn::Vec<Integers>;

  static bool is_fast() { return __builtin_cpu_supports("avx512vnni"); }

  static HWY_INLINE Sums add(Sums sums, Vector a, Vector b) {
    asm("vpdpbusd %1, %2, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }

  static HWY_INLINE Sums start(const float* row, int64_t words) {
    Sums excess = hn::Zero(Integers());
    for (int64_t word = 0; word < words; word += kLanes)
      excess = add(excess, hn::Load(Floats(), row + word), offset());
    return hn::Neg(hn::SumOfLanes(Integers(), excess));
  }

  static HWY_INLINE Vector offset() { return as_floats(bits(0x80808080)); }
};

#endif

/// Copies lines into rows of words, with zeros up to a whole vector.
template <class Element>
void fill_lines(const ConstView& lines, const Panel to) {
  constexpr int64_t per_vector = kLanes * kPerWord<Element>;
  int64_t done = 0;
#if MATMUX_HAS_NARROW_DOTS
  if (std::is_same_v<Element, Bf16> && lines.type == DType::e4m3 && lines.col_stride == 1) {
    done = lines.cols / per_vector * per_vector;
    for (int64_t row = 0; row < lines.rows; ++row) {
      const auto* codes = static_cast<const E4m3*>(lines.address(row, 0));
      for (int64_t k = 0; k < done; k += per_vector) store_as(to.row(row) + k / 2, Bf16Dot::load(codes + k));
    }
  }
#endif
  if (done < lines.cols)
    fill_panel<Element>(lines.block(0, done, lines.rows, lines.cols - done),
                        to.from(0, done / kPerWord<Element>));
  const int64_t padding = round_up(lines.cols, per_vector) - lines.cols;
  for (int64_t row = 0; padding > 0 && row < lines.rows; ++row)
    std::fill_n(to.row<Element>(row) + lines.cols, padding, Element{});
}

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
