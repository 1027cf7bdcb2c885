// Decodes packed weights in registers. Highway includes this once for each instruction set.
//
// A unit's codes are in the order of a GPU's fragments (see device/common/packing.hpp), but these kernels
// want one row of the weight in each lane. So a decoder first transposes the codes, which takes an eighth of
// the shuffles that their values would. After that, every operation stays within a lane.
#if defined(MATMUX_CPU_DECODE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef MATMUX_CPU_DECODE_INL
#undef MATMUX_CPU_DECODE_INL
#else
#define MATMUX_CPU_DECODE_INL
#endif

#include "backend/cpu/multiply_add-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace matmux::cpu::HWY_NAMESPACE {

/// The steps of 16 along K in a half of a unit. A word of codes holds two neighbouring weights from each.
constexpr int kSteps = kHalfDepth / 16;

/// Calls `function` on each step, as a constant.
template <class Function>
HWY_INLINE void for_each_step(const Function& function) {
  function(std::integral_constant<int, 0>{});
  function(std::integral_constant<int, 1>{});
  function(std::integral_constant<int, 2>{});
  function(std::integral_constant<int, 3>{});
}

/// One word of each row, for each pair of a half.
struct WordsByPair {
  HWY_ALIGN u32 words[kPairs][kUnitRows];

  [[nodiscard]] HWY_INLINE Bits at(int pair, int first_row) const {
    return hn::Load(Words(), &words[pair][first_row]);
  }

  /// Stores vectors whose index is [slot, `kPerSlot` of the pairs from `first` on, row]. slot_offset() swaps
  /// the slots of some rows, which this undoes.
  template <int kPerSlot>
  HWY_INLINE void store(const Bits* vectors, int first) {
    constexpr int per_pair = kUnitRows / kLanes, per_slot = kPerSlot * per_pair;
#pragma GCC unroll 16
    for (int i = 0; i < 4 * per_slot; ++i) {
      const int row = i % per_pair * kLanes;
      const auto is_swapped = hn::TestBit(hn::Iota(Words(), row), bits(2));
      hn::Store(hn::IfThenElse(is_swapped, vectors[i ^ per_slot], vectors[i]), Words(),
                &words[first + i / per_slot + i % per_slot / per_pair * 4][row]);
    }
  }

  /// A plane's words are indexed by [row % 8, slot, pair / 4, row / 8].
  HWY_INLINE void read_codes(const u8* plane) {
    Bits vectors[kPlaneBytes / 4 / kLanes];
    load_plane(plane, vectors);
    unzip<4>(Words(), vectors);
    store<2>(vectors, 0);
  }

  template <int64_t kCount>
  static HWY_INLINE void load_plane(const u8* plane, Bits (&vectors)[kCount]) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kCount; ++i)
      vectors[i] = hn::LoadU(Words(), reinterpret_cast<const u32*>(plane) + i * kLanes);
  }
};

/// A header's scales or zero points, as FP32, for each group along K and each row.
struct GroupTable {
  HWY_ALIGN float values[kUnitDepth / 16][kUnitRows];

  /// `load(i)` gives the entries from `i` on. They are indexed by [row % 8, group, row / 8].
  template <int kGroups = 1, class Load>
  HWY_INLINE void read(int groups, const Load& load) {
    if constexpr (kGroups < kUnitDepth / 16) {
      if (groups > kGroups) return read<2 * kGroups>(groups, load);
    }
    // A round of unzipping needs two vectors, so a table of only one is padded with a copy.
    constexpr int count = int64_t{kGroups} * kUnitRows / kLanes;
    constexpr int padded = std::max(count, 2);
    Vector vectors[padded];
#pragma GCC unroll 8
    for (int i = 0; i < padded; ++i) vectors[i] = load(i % count * kLanes);
    if constexpr (count == 1) {
      unzip<1>(Floats(), vectors);
      vectors[0] = hn::IfThenElse(hn::FirstN(Floats(), kLanes / 2), vectors[0], vectors[1]);
    } else {
      unzip<1 + std::countr_zero(unsigned{kGroups})>(Floats(), vectors);
    }
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i)
      hn::Store(vectors[i], Floats(), &values[i * kLanes / kUnitRows][i * kLanes % kUnitRows]);
  }
};

/// The weights of kLanes rows at two neighbouring k.
struct WeightPair {
  Vector even, odd;
};

/// Reads one unit at a time. The weights that it gives are exact, times PackedMatrix::factor.
template <Format kFormat>
class Decoder {
 public:
  explicit Decoder(const Lines& b)
      : packing_(b.values.packed.packing), matrix_(b.packed), first_n_(b.first_line), first_k_(b.first_k) {}

  /// Opens each half of each unit in the first `width` columns and `depth` of K, in the order in which they
  /// lie. On each it calls `visit(col, k, row)`, for every kLanes of its rows.
  template <class Visit>
  HWY_INLINE void for_each_half(int64_t width, int64_t depth, const Visit& visit) {
    for (int64_t k = 0; k < depth; k += kUnitDepth) {
      for (int64_t col = 0; col < width; col += kUnitRows) {
        open(first_n_ + col, first_k_ + k);
        for (int half = 0; half < 2 && k + half * int64_t{kHalfDepth} < depth; ++half) {
          open_half(half);
          for (int row = 0; row < kUnitRows; row += kLanes) visit(col, k + half * int64_t{kHalfDepth}, row);
        }
      }
    }
  }

  /// Calls `use(k, step, weights)` on every pair of the open half, for the rows from `row` on. `k` counts
  /// from the start of the half, and `step` is k / 16.
  template <class Use>
  HWY_INLINE void for_each_pair(int row, const Use& use) const {
    Vector scales[kSteps], zeros[kSteps];
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step) {
      scales[step] = scale(step, row);
      zeros[step] = hn::Add(as_floats(bits(int4_base(step))),
                            packing_.has_zeros ? hn::Load(Floats(), &zeros_.values[group_of(step)][row])
                                               : hn::Set(Floats(), 8));
    }
#pragma GCC unroll 1
    for (int pair = 0; pair < kPairs; ++pair) {
      for_each_step([&](auto step) MATMUX_INLINED_LAMBDA {
        use(k_in_unit(pair, 0, 2 * step), step, decode<step>(pair, row, scales[step], zeros[step]));
      });
    }
  }

  [[nodiscard]] HWY_INLINE Vector scale(int step, int row) const {
    return hn::Load(Floats(), &scales_.values[group_of(step)][row]);
  }

#if MATMUX_HAS_NARROW_DOTS
  /// As for_each_pair(), for a 4-bit format. Each pair comes as one word of two BF16, without its scale.
  template <class Use>
  HWY_INLINE void for_each_unscaled_pair(const Use& use) const {
    if (kFormat == Format::int4 && packing_.has_zeros) return unscaled_pairs<true>(use);
    unscaled_pairs<false>(use);
  }
#endif

 private:
  static constexpr int kHalfBytes = (kFormat == Format::lossless ? 3 : 1) * kPlaneBytes;

  [[nodiscard]] int group_of(int step) const { return (half_ * kSteps + step) * groups_ / (2 * kSteps); }

  HWY_INLINE void open(int64_t n, int64_t k) {
    unit_ = matrix_.data + matrix_.unit_offset(packing_, n, k);
    scales_.read(groups_, [&](int first) MATMUX_INLINED_LAMBDA { return load_scales(first); });
    if (kFormat != Format::int4 || !packing_.has_zeros) return;
    zeros_.read(groups_, [&](int first) MATMUX_INLINED_LAMBDA {
      return load_widened(reinterpret_cast<const Int8*>(unit_ + extras_offset_) + first);
    });
  }

  HWY_INLINE void open_half(int half) {
    const u8* planes = unit_ + header_bytes_ + half * int64_t{kHalfBytes};
    // The next unit along K is too far away for the hardware to foresee.
    for (int line = -kCacheLine; line < kHalfBytes; line += kCacheLine)
      prefetch(planes, matrix_.depth_stride + line);
    half_ = half;
    codes_.read_codes(planes);
    if constexpr (kFormat == Format::lossless) read_lossless(planes);
  }

  /// For a lossless weight, the "scale" is the base of the row's exponents, as bits in each byte.
  [[nodiscard]] HWY_INLINE Vector load_scales(int first) const {
    if constexpr (kFormat == Format::lossless || kFormat == Format::mxfp4) {
      const Bits bytes = hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), unit_ + first));
      if constexpr (kFormat == Format::lossless) return as_floats(hn::Mul(bytes, bits(0x01010101)));
      // The least E8M0 is subnormal in FP32.
      return with_factor(as_floats(hn::Max(hn::ShiftLeft<23>(bytes), bits(1U << 22))));
    } else if constexpr (kFormat == Format::nvfp4) {
      return load_scales_of<E4m3>(first);
    } else {
      return packing_.scale_type == DType::bf16  ? load_scales_of<Bf16>(first)
             : packing_.scale_type == DType::f16 ? load_scales_of<F16>(first)
                                                 : load_scales_of<float>(first);
    }
  }

  template <class Scale>
  [[nodiscard]] HWY_INLINE Vector load_scales_of(int first) const {
    const Scale* stored = reinterpret_cast<const Scale*>(unit_) + first;
    if constexpr (kHasVectorLoad<Scale>) return with_factor(load_widened(stored));
    HWY_ALIGN float wide[kLanes];
    for (int i = 0; i < kLanes; ++i) wide[i] = to_float(stored[i]);
    return with_factor(load_widened(wide));
  }

  [[nodiscard]] HWY_INLINE Vector with_factor(Vector scales) const {
    return hn::Mul(scales, hn::Set(Floats(), matrix_.factor));
  }

  /// Rebuilds the high and the low bytes of the open half, four weights to a word.
  HWY_INLINE void read_lossless(const u8* planes) {
    constexpr int count = kPlaneBytes / 4 / kLanes;
    for (int plane = 0; plane < 2; ++plane) {
      // These words are indexed by [row % 8, slot, row / 8, four].
      Bits both[count], one[count / 2];
      WordsByPair::load_plane(planes + (1 + plane) * int64_t{kPlaneBytes}, both);
      unzip<1>(Words(), both);
#pragma GCC unroll 2
      for (int four = 0; four < 2; ++four) {
#pragma GCC unroll 8
        for (int i = 0; i < count / 2; ++i) one[i] = both[four * count / 2 + i];
        unzip<3>(Words(), one);
        low_[four].store<1>(one, 4 * plane);
      }
    }
    for (int row = 0; row < kUnitRows; row += kLanes) {
      const Bits base = hn::BitCast(Words(), hn::Load(Floats(), &scales_.values[0][row]));
      for (int pair = 0; pair < kPairs; ++pair) {
        const Bits word = codes_.at(pair, row), mask = bits(lossless::kBits);
        hn::Store(hn::Add(hn::And(word, mask), base), Words(), &high_[0].words[pair][row]);
        hn::Store(hn::Add(hn::And(hn::RotateRight<28>(word), mask), base), Words(),
                  &high_[1].words[pair][row]);
      }
    }
    lossless::for_each_exception(reinterpret_cast<const u32*>(unit_ + extras_offset_), matrix_.tail(),
                                 [&](u32 place, u32 difference) {
                                   // This undoes lossless::place_of().
                                   const u32 four = place % 2, row = place / 64 + place / 2 % 2 * 8,
                                             pair = place / 16 % 4 + place / 4 % 2 * 4;
                                   if (int(place / 8 % 2) == half_)
                                     high_[four].words[pair][row] ^= difference;
                                 });
  }

  /// The power of two in whose mantissa the nibble of that step counts in ones.
  static constexpr u32 int4_base(int step) { return u32(127 + 23 - 4 * step) << 23; }

  template <int kStep>
  static HWY_INLINE Vector int4_at(Bits word, Vector scale, Vector base_and_zero) {
    const Vector base_and_code = as_floats(hn::OrAnd(bits(int4_base(kStep)), word, bits(15U << 4 * kStep)));
    return hn::Mul(hn::Sub(base_and_code, base_and_zero), scale);
  }

  /// fp4::pair_from(), rotated right by kMore, and with other codes' bits left in the gaps.
  template <int kStep, int kMore>
  static HWY_INLINE Bits fp4_bits(Bits word) {
    const Bits moved = hn::RotateRight<fp4::rotation(kStep) + kMore>(word);
    if constexpr (kStep < 3) return moved;
    return select_bits(bits(rotate_right(fp4::kUpperExponent, kMore)),
                       hn::RotateRight<fp4::kUpperExponentRotation + kMore>(word), moved);
  }

  /// With a bias added to its exponent, a code reads as its value, but for 0 and 0.5, which read as 0.5 and
  /// 0.75. Those are the two for which 2x - 1 is less than x. Reading them as subnormals would be slow on
  /// some processors.
  template <int kStep, int kOdd>
  static HWY_INLINE Vector fp4_at(Bits word, Vector scale) {
    const Bits code = fp4_bits<kStep, kOdd != 0 ? 0 : 16>(word);
    const Vector read = as_floats(hn::Add(hn::And(code, bits(7U << 22)), bits(126U << 23)));
    const Vector size = hn::Min(read, hn::MulSub(read, hn::Set(Floats(), 2), hn::Set(Floats(), 1)));
    return hn::Mul(hn::OrAnd(size, as_floats(code), hn::SignBit(Floats())), scale);
  }

  template <int kStep>
  [[nodiscard]] HWY_INLINE WeightPair decode(int pair, int row, Vector scale, Vector zero) const {
    if constexpr (kFormat == Format::int4) {
      const Bits word = codes_.at(pair, row);
      return {int4_at<kStep>(word, scale, zero), int4_at<kStep>(hn::ShiftRight<16>(word), scale, zero)};
    } else if constexpr (kFormat == Format::lossless) {
      // Bytes 0 and 2 of a word are the even weights of two steps, and bytes 1 and 3 their odd ones.
      const Bits high = high_[kStep / 2].at(pair, row), low = low_[kStep / 2].at(pair, row);
      const Bits upper_bytes = bits(0xff00ff00);
      const auto own = [](Bits two) HWY_ATTR {
        return as_floats(kStep % 2 == 0 ? hn::ShiftLeft<16>(two) : hn::And(two, bits(0xffff0000)));
      };
      return {own(select_bits(upper_bytes, hn::ShiftLeft<8>(high), low)),
              own(select_bits(upper_bytes, high, hn::ShiftRight<8>(low)))};
    } else {
      const Bits word = codes_.at(pair, row);
      return {fp4_at<kStep, 0>(word, scale), fp4_at<kStep, 1>(word, scale)};
    }
  }

#if MATMUX_HAS_NARROW_DOTS
  template <bool kHasZeros, class Use>
  HWY_INLINE void unscaled_pairs(const Use& use) const {
    Bits offsets[kSteps];  // 16 less the zero point, in both halves of a word
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step) {
      const Vector zeros = kHasZeros ? hn::Load(Floats(), zeros_.values[group_of(step)]) : hn::Zero(Floats());
      offsets[step] =
          hn::Mul(hn::Sub(bits(16), hn::BitCast(Words(), hn::ConvertTo(Integers(), zeros))), bits(0x10001));
    }
#pragma GCC unroll 8
    for (int pair = 0; pair < kPairs; ++pair) {
      for_each_step([&](auto step) MATMUX_INLINED_LAMBDA {
        use(k_in_unit(pair, 0, 2 * step), step,
            as_floats(unscaled<step, kHasZeros>(codes_.at(pair, 0), offsets[step])));
      });
    }
  }

  /// A table repeats where the upper bits of its index belong to other codes.
  template <int kStep, bool kHasZeros>
  static HWY_INLINE Bits unscaled(Bits word, Bits offset) {
    static constexpr auto table = [] {
      std::array<u16, 32> values{};
      for (int i = 0; i < 32; ++i)
        values[i] = bf16_bits(kFormat != Format::int4 ? fp4::value_of(i % 8)
                                                      : float(kHasZeros ? i - 16 : i % 16 - 8));
      return values;
    }();
    if constexpr (kFormat == Format::int4) {
      const Bits codes = hn::ShiftRight<int4_shift(2 * kStep)>(word);
      return Bf16Dot::look_up(table, kHasZeros ? hn::Add(hn::And(codes, bits(0x000f000f)), offset) : codes);
    } else {
      const Bits sizes = Bf16Dot::look_up(table, fp4_bits<kStep, 6>(word));
      return hn::OrAnd(sizes, hn::RotateRight<fp4::rotation(kStep)>(word), bits(0x80008000));
    }
  }
#endif

  const Packing packing_;
  const PackedMatrix matrix_;
  const int64_t first_n_, first_k_;
  const int groups_ = packing_.scales_per_row(), extras_offset_ = packing_.extras_offset(),
            header_bytes_ = packing_.header_bytes();
  const u8* unit_ = nullptr;
  int half_ = 0;
  GroupTable scales_, zeros_;
  WordsByPair codes_, high_[2], low_[2];
};

/// Calls `function` with a Decoder for b.
template <class Function>
void with_decoder(const Lines& b, const Function& function) {
  switch (b.values.packed.packing.format) {
    case Format::int4: return function(Decoder<Format::int4>(b));
    case Format::mxfp4: return function(Decoder<Format::mxfp4>(b));
    case Format::nvfp4: return function(Decoder<Format::nvfp4>(b));
    case Format::lossless: return function(Decoder<Format::lossless>(b));
    case Format::plain: break;
  }
}

}  // namespace matmux::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
