// Packing and unpacking, as passes over independent items, so that the CPU and a GPU run the same code.
#pragma once

#include "matmux/device/common/packing.hpp"
#include "matmux/device/common/strided.hpp"

namespace matmux {

enum class PackPass : u8 {
  find_peak,         ///< The largest magnitude of a wide weight, for NVFP4's global scale. An item is a row.
  quantize,          ///< From a wide weight to a checkpoint's form. An item is a group.
  lay_out,           ///< From a checkpoint's form to units. An item is a row of a unit.
  restore,           ///< The reverse of lay_out.
  count_exceptions,  ///< How much tail a lossless weight needs. An item is a unit.
  compress,          ///< From BF16 to lossless units. An item is a unit.
  copy,              ///< From `wide` to `codes`, for BF16 that does not compress. An item is a row of a unit.
  unpack,            ///< From units to wide values. An item is a row of a unit.
};

/// What the passes find out about one matrix. All start at zero, and only grow.
struct PackSummary {
  u32 peak;       ///< the bits of the largest magnitude: of the wide weight, and after lay_out of a scale
  u32 not_least;  ///< the complement of the bits of the least scale that a non-zero weight has
  u32 has_negative_scale;
  u32 largest_zero;
  u32 tail_words;
  u32 long_lists;  ///< the units whose exceptions continue in the tail
};

/// A stack of matrices.
struct Stack {
  Strided<void> first;
  i64 matrix_stride;
  DType type;

  [[nodiscard]] MATMUX_FN void* at(i64 matrix, i64 row, i64 col) const {
    return static_cast<char*>(first.at(type, row, col)) + matrix * matrix_stride * size_of(type);
  }
  [[nodiscard]] MATMUX_FN u8& byte(i64 matrix, i64 row, i64 col) const {
    return *static_cast<u8*>(at(matrix, row, col));
  }
  [[nodiscard]] MATMUX_FN float read(i64 matrix, i64 row, i64 col) const {
    return scale_at(at(matrix, row, col), type);
  }
};

struct PackParams {
  Packing packing;
  i64 matrices, n, k, group;
  Stack wide{}, codes{}, scale{}, zero{}, global_scale{};  ///< Each pass uses some of them.
  u8* units;
  i64 matrix_bytes;
  PackSummary* summaries = nullptr;  ///< one for each matrix

  [[nodiscard]] MATMUX_FN i64 items_per_matrix(PackPass pass) const {
    if (pass == PackPass::find_peak) return n;
    if (pass == PackPass::quantize) return n * ceil_div(k, group);
    const i64 unit_count = ceil_div(n, kUnitRows) * ceil_div(k, kUnitDepth);
    return pass == PackPass::count_exceptions || pass == PackPass::compress ? unit_count
                                                                            : unit_count * kUnitRows;
  }
};

/// Runs the items of one matrix.
class Packer {
 public:
  MATMUX_FN Packer(const PackParams& params, i64 matrix)
      : p_(params),
        e_(matrix),
        data_(params.units + matrix * params.matrix_bytes),
        packed_(PackedMatrix::at(data_, params.packing, params.n, params.k)) {}

  template <PackPass kPass>
  MATMUX_FN void run(i64 item) const {
    if constexpr (kPass == PackPass::find_peak) {
      raise(summary().peak, peak_bits(item, 0, p_.k));
    } else if constexpr (kPass == PackPass::quantize) {
      const i64 groups = ceil_div(p_.k, p_.group);
      quantize(item / groups, item % groups);
    } else if constexpr (kPass == PackPass::count_exceptions || kPass == PackPass::compress) {
      compress<kPass == PackPass::compress>(item / packed_.depth * kUnitRows,
                                            item % packed_.depth * kUnitDepth);
    } else {
      const i64 row = item / kUnitRows / packed_.depth * kUnitRows + item % kUnitRows;
      const i64 k = item / kUnitRows % packed_.depth * kUnitDepth;
      if (kPass == PackPass::lay_out) lay_out(row, k);
      if (kPass == PackPass::restore && row < p_.n) restore(row, k);
      if (kPass == PackPass::copy && row < p_.n) copy_plain(row, k);
      if (kPass == PackPass::unpack && row < p_.n) unpack(row, k);
    }
  }

 private:
  static constexpr u32 kMagnitude = ~(1U << 31);

  /// An atomic maximum. Most values are not the greatest so far, and cost only the read.
  static MATMUX_FN void raise(u32& greatest, u32 value) {
#ifdef __CUDA_ARCH__
    if (value > *static_cast<volatile u32*>(&greatest)) atomicMax(&greatest, value);
#else
    u32 seen = __atomic_load_n(&greatest, __ATOMIC_RELAXED);
    while (seen < value &&
           !__atomic_compare_exchange_n(&greatest, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
  }

  static MATMUX_FN u32 fetch_add(u32& sum, u32 term) {
#ifdef __CUDA_ARCH__
    return atomicAdd(&sum, term);
#else
    return __atomic_fetch_add(&sum, term, __ATOMIC_RELAXED);
#endif
  }

  static MATMUX_FN void copy(void* to, const void* from, int bytes) {
    for (int i = 0; i < bytes; ++i) static_cast<u8*>(to)[i] = static_cast<const u8*>(from)[i];
  }

  [[nodiscard]] MATMUX_FN PackSummary& summary() const { return p_.summaries[e_]; }
  [[nodiscard]] MATMUX_FN u8* unit_at(i64 row, i64 k) const {
    return data_ + packed_.unit_offset(p_.packing, row, k);
  }
  [[nodiscard]] MATMUX_FN u32* tail() const { return reinterpret_cast<u32*>(data_ + packed_.tail_offset); }
  /// The words that a row has in the unit at `first_k`.
  [[nodiscard]] MATMUX_FN int words_from(i64 first_k) const {
    return first_k + kHalfDepth < p_.k ? 2 * kPairs : kPairs;
  }
  [[nodiscard]] MATMUX_FN bool is_int4() const { return p_.packing.format == Format::int4; }
  [[nodiscard]] MATMUX_FN bool is_nvfp4() const { return p_.packing.format == Format::nvfp4; }

  /// Magnitudes order as their bits do, with NaN above all.
  [[nodiscard]] MATMUX_FN u32 peak_bits(i64 row, i64 begin, i64 end) const {
    u32 peak = 0;
    for (i64 k = begin; k < end; ++k)
      peak = max(peak, detail::bits_of(p_.wide.read(e_, row, k)) & kMagnitude);
    return peak;
  }

  /// Stores the least value of a 16-bit type that is not below `wanted`, so that no weight is clipped.
  template <class T>
  static MATMUX_FN void store_rounded_up(void* to, float wanted) {
    T rounded = from_float<T>(wanted);
    if (to_float(rounded) < wanted) ++rounded.bits;
    *static_cast<T*>(to) = rounded;
  }

  /// Chooses and stores a group's scale, and returns what a code's value is multiplied by. A peak that is not
  /// finite gives a scale that is not, which lay_out then reports.
  [[nodiscard]] MATMUX_FN float choose_scale(i64 row, i64 group, float peak) const {
    void* const stored = p_.scale.at(e_, row, group);
    float global = 1;
    if (is_int4()) {
      const float wanted = peak / 7.5F;
      if (p_.scale.type == DType::f32) *static_cast<float*>(stored) = wanted;
      if (p_.scale.type == DType::bf16) store_rounded_up<Bf16>(stored, wanted);
      if (p_.scale.type == DType::f16) store_rounded_up<F16>(stored, wanted);
    } else if (is_nvfp4()) {
      const float largest = detail::float_of(summary().peak);
      global = largest == 0 ? 1 : max(largest / (6 * 448), detail::power_of_two(-126));
      *static_cast<E4m3*>(stored) = from_float<E4m3>(peak / 6 / global);
      if (group == 0) *static_cast<float*>(p_.global_scale.at(e_, 0, row)) = global;
    } else {  // The least power of two under which the peak is at most 6.
      const u32 bits = detail::bits_of(peak);
      const int exponent = int(bits >> 23) - ((bits & 0x7fffff) > 0x400000 ? 1 : 2);
      *static_cast<u8*>(stored) = bits >= detail::kFloatInfinity ? 255 : u8(max(exponent, 0));
    }
    return p_.scale.read(e_, row, group) * global;
  }

  /// Rounds to the nearest code, ties to even.
  [[nodiscard]] MATMUX_FN u32 code_for(float value) const {
    if (is_int4()) return u32(min(max(int(from_float<Int8>(value)), -8), 7) + 8);
    const float size = value < 0 ? -value : value;
    // E2M1's values are half a unit apart up to 2, one apart up to 4, and two apart beyond.
    const int code = size < 2   ? from_float<Int8>(2 * size)
                     : size < 4 ? from_float<Int8>(size) + 2
                                : from_float<Int8>(size / 2) + 4;
    return u32(min(code, 7)) | (value < 0 ? 8 : 0);
  }

  MATMUX_FN void quantize(i64 row, i64 group) const {
    const i64 begin = group * p_.group, end = min(begin + p_.group, p_.k);
    const float scale = choose_scale(row, group, detail::float_of(peak_bits(row, begin, end)));
    const auto code_at = [&](i64 k) { return code_for(scale > 0 ? p_.wide.read(e_, row, k) / scale : 0); };
    for (i64 k = begin; k < end; k += 2) p_.codes.byte(e_, row, k / 2) = u8(code_at(k) | code_at(k + 1) << 4);
  }

  /// The `i`th code of a word, in its place there.
  [[nodiscard]] MATMUX_FN u32 placed(u32 code, int i) const {
    return is_int4() ? code << int4_shift(i) : fp4::placed(code, i);
  }

  /// Rows and columns beyond the matrix get weights of zero.
  MATMUX_FN void lay_out(i64 n, i64 first_k) const {
    const Packing& packing = p_.packing;
    u8* const unit = unit_at(n, first_k);
    const int row = int(n % kUnitRows), scale_bytes = size_of(packing.scale_type);
    const auto exists = [&](int k) { return n < p_.n && first_k + k < p_.k; };
    const auto zero_at = [&](int k) -> u32 {
      return !is_int4()                       ? 0
             : packing.has_zeros && exists(k) ? p_.zero.byte(e_, n, (first_k + k) / p_.group)
                                              : 8;
    };

    u32 steps_with_weights = 0;
    for (int word = 0; word < words_from(first_k); ++word) {
      u32 bits = 0;
      for (int i = 0; i < 8; ++i) {
        const int k = k_in_unit(word % kPairs, word / kPairs, i);
        const u32 zero = zero_at(k / packing.scale_depth * packing.scale_depth) & 15;
        const u32 code = exists(k) ? p_.codes.byte(e_, n, (first_k + k) / 2) >> k % 2 * 4 & 15 : zero;
        bits |= placed(code, i);
        if (is_int4() ? code != zero : code % 8 != 0) steps_with_weights |= 1U << k / packing.scale_depth;
      }
      *reinterpret_cast<u32*>(unit + packing.half_offset(word / kPairs) + word_offset(row, word % kPairs)) =
          bits;
    }

    for (int k = 0; k < kUnitDepth; k += packing.scale_depth) {
      const int index = packing.scale_index(row, k);
      u8* const stored = unit + i64{index} * scale_bytes;
      const u32 none = 0;
      copy(stored, exists(k) ? p_.scale.at(e_, n, (first_k + k) / p_.group) : &none, scale_bytes);
      if (packing.has_zeros) unit[packing.extras_offset() + index] = u8(zero_at(k));
      const u32 bits = detail::bits_of(scale_at(stored, packing.scale_type));
      raise(summary().peak, bits & kMagnitude);
      raise(summary().has_negative_scale, bits >> 31);
      raise(summary().largest_zero, zero_at(k));
      const bool matters =
          (steps_with_weights >> k / packing.scale_depth & 1) != 0 && (bits & kMagnitude) != 0;
      if (matters) raise(summary().not_least, ~(bits & kMagnitude));
    }

    if (is_nvfp4() && first_k == 0) lay_out_global_scale(n);
  }

  MATMUX_FN void lay_out_global_scale(i64 n) const {
    const u32 global = n < p_.n ? detail::bits_of(p_.global_scale.read(e_, 0, n)) : 0;
    tail()[n] = global;
    if ((global & kMagnitude) >= detail::kFloatInfinity) raise(summary().peak, global & kMagnitude);
  }

  MATMUX_FN void restore(i64 n, i64 first_k) const {
    const Packing& packing = p_.packing;
    const u8* const unit = unit_at(n, first_k);
    const int row = int(n % kUnitRows), scale_bytes = size_of(packing.scale_type);
    for (int k = 0; k < kUnitDepth && first_k + k < p_.k; k += 2) {
      const u32 word = *reinterpret_cast<const u32*>(unit + packing.half_offset(k / kHalfDepth) +
                                                     word_offset(row, k / 2 % kPairs));
      const auto code = [&](int i) {
        return is_int4() ? word >> int4_shift(i) & 15 : fp4::code_from(word, i);
      };
      const int first = k % kHalfDepth / 16 * 2;
      p_.codes.byte(e_, n, (first_k + k) / 2) = u8(code(first) | code(first + 1) << 4);
      if ((first_k + k) % p_.group != 0) continue;
      const int index = packing.scale_index(row, k);
      copy(p_.scale.at(e_, n, (first_k + k) / p_.group), unit + i64{index} * scale_bytes, scale_bytes);
      if (packing.has_zeros)
        p_.zero.byte(e_, n, (first_k + k) / p_.group) = unit[packing.extras_offset() + index];
    }
    if (is_nvfp4() && first_k == 0) *static_cast<u32*>(p_.global_scale.at(e_, 0, n)) = tail()[n];
  }

  MATMUX_FN void unpack(i64 n, i64 first_k) const {
    const float global = is_nvfp4() ? detail::float_of(tail()[n]) : 1;
    for (int word = 0; word < words_from(first_k); ++word) {
      float weights[8];
      packed_.decode(p_.packing, n, first_k + i64{word / kPairs} * kHalfDepth, word % kPairs, weights);
      for (int i = 0; i < 8; ++i) {
        const i64 k = first_k + k_in_unit(word % kPairs, word / kPairs, i);
        if (k >= p_.k) continue;
        void* const to = p_.wide.at(e_, n, k);
        if (p_.packing.format == Format::lossless) {  // by its bits, so that every NaN comes back as it was
          *static_cast<u16*>(to) = u16(detail::bits_of(weights[i]) >> 16);
        } else if (p_.wide.type == DType::f32) {
          *static_cast<float*>(to) = weights[i] * global;
        } else {
          *static_cast<u16*>(to) = p_.wide.type == DType::bf16 ? from_float<Bf16>(weights[i] * global).bits
                                                               : from_float<F16>(weights[i] * global).bits;
        }
      }
    }
  }

  [[nodiscard]] MATMUX_FN u32 bf16_bits(i64 n, i64 k) const {
    return *static_cast<const u16*>(p_.wide.at(e_, n, k));
  }

  MATMUX_FN void copy_plain(i64 n, i64 first_k) const {
    for (i64 k = first_k; k < min(first_k + kUnitDepth, p_.k); ++k)
      *static_cast<u16*>(p_.codes.at(e_, n, k)) = u16(bf16_bits(n, k));
  }

  /// The window ends at the row's largest weight. It never reaches the exponent of Inf and NaN, so that
  /// whatever a kernel multiplies by the zeros beyond K is finite.
  [[nodiscard]] MATMUX_FN u32 base_for(i64 n, i64 first_k) const {
    u32 highest = 7;
    for (i64 k = first_k; k < min(first_k + kUnitDepth, p_.k) && n < p_.n; ++k) {
      const u32 high = bf16_bits(n, k) >> 8 & 0x7f;
      if (high != 0x7f) highest = max(highest, high);
    }
    return highest - 7;
  }

  /// Encodes one row of a unit, which it stores if `unit` is not null, and gives each exception to `take`.
  template <class Take>
  MATMUX_FN void encode_row(u8* unit, i64 n, i64 first_k, const Take& take) const {
    const int row = int(n % kUnitRows);
    const u32 base = base_for(n, first_k);
    if (unit != nullptr) unit[p_.packing.scale_index(row, 0)] = u8(base);
    for (int word = 0; word < words_from(first_k); ++word) {
      const int pair = word % kPairs, half = word / kPairs;
      u32 codes = 0;
      u64 low = 0;
      for (int i = 0; i < 8; ++i) {
        const i64 k = first_k + k_in_unit(pair, half, i);
        if (n >= p_.n || k >= p_.k) continue;
        const u32 bits = bf16_bits(n, k), high = bits >> 8;
        const u32 offset = (high & 0x7f) - base;
        const u32 code = (high & 0x80) | (offset < 8 ? offset : 0);
        codes |= rotate_right(code << i % 4 * 8, i / 4 * 4);
        low |= u64{bits & 0xff} << i * 8;
        if (offset >= 8)
          take(lossless::exception(lossless::place_of(row, pair, half, i / 4), i % 4, high ^ (code + base)));
      }
      if (unit == nullptr) continue;
      *reinterpret_cast<u32*>(unit + p_.packing.half_offset(half) + word_offset(row, pair)) = codes;
      *reinterpret_cast<u64*>(unit + p_.packing.half_offset(half) + low_bytes_offset(row, pair)) = low;
    }
  }

  template <bool kWrites>
  MATMUX_FN void compress(i64 first_row, i64 first_k) const {
    u8* const unit = kWrites ? unit_at(first_row, first_k) : nullptr;
    u32* const list = kWrites ? reinterpret_cast<u32*>(unit + p_.packing.extras_offset()) : nullptr;
    for (int i = 0; kWrites && i <= kInlineExceptions; ++i) list[i] = 0;
    int count = 0;
    for (int row = 0; row < kUnitRows; ++row) {
      encode_row(unit, first_row + row, first_k, [&](u32 exception) {
        if (kWrites && count < kInlineExceptions) list[count] = exception;
        ++count;
      });
    }
    if (count <= kInlineExceptions) return;

    fetch_add(summary().long_lists, 1);
    const u32 start = fetch_add(summary().tail_words, count - kInlineExceptions + 1);
    if constexpr (kWrites) {
      list[kInlineExceptions] = lossless::kLink | start;
      int next = -kInlineExceptions;
      for (int row = 0; row < kUnitRows; ++row) {
        encode_row(nullptr, first_row + row, first_k, [&](u32 exception) {
          if (next >= 0) tail()[start + next] = exception;
          ++next;
        });
      }
      tail()[start + next] = 0;
    }
  }

  const PackParams& p_;
  i64 e_;
  u8* data_;
  PackedMatrix packed_;
};

}  // namespace matmux
