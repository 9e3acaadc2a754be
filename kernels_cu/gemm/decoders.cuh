// From packed codes to what the tensor cores multiply, in registers. Nothing here converts: bits
// are moved to where they read as a tiny multiple of their value, and a product does the rest.
#pragma once
#include "gemm/params.cuh"
#include "ptx/math.cuh"
#include "common/vector.cuh"

// A type of code. Floats say where the point lies once a code is at the top of a byte.
template <class> struct Code;
template <> struct Code<u4> { static constexpr int ZERO = 8, EXCESS = 0; };
template <> struct Code<i8> { static constexpr int ZERO = 0, EXCESS = 128; };
template <> struct Code<e2m1> { static constexpr int ZERO = 0, MANTISSA = 5, BIAS = 1; };
template <> struct Code<e4m3> { static constexpr int ZERO = 0, MANTISSA = 3, BIAS = 7; };
template <> struct Code<e5m2> { static constexpr int ZERO = 0, MANTISSA = 2, BIAS = 15; };

template <class T> constexpr bool is_integer = is_same<T, u4> || is_same<T, i8>;

template <int N> constexpr float POWER = __builtin_bit_cast(float, (127 + N) << 23);  // of two

// A decoder gives 2^-SHRINK times each value, so that in BF16 the scale and the power of two fit
// one factor. Scales may reach 2^42, and sums under 2^-78 vanish. In FP16 scales stay under 2^7.
template <class Half> constexpr int SHRINK = is_same<Half, bf16> ? 48 : 0;

// Decodes codes of type T that share a scale and a zero point to pairs of a 16-bit type.
template <class Half, class T, bool ANY_ZERO = false> class Decoder {
  static constexpr bool BF16 = is_same<Half, bf16>;
  static constexpr int MANTISSA = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;
  static constexpr int LEAST = BIAS - 1 + MANTISSA;  // the bits 1 read as 2^-LEAST
  static constexpr int FIRST = BF16 ? LEAST - SHRINK<Half> : BIAS;  // the largest useful power

  // In FP16 the factor takes this power of two from the codes, or FP8's scales would be subnormal.
  static constexpr int LIFT = BITS_OF<T> == 8 ? 8 : 0;

  // Where the zero point times the scale is exact, integers take one operation instead of two.
  static constexpr bool FUSED = BF16 && !ANY_ZERO;

  u32 factor, offset;
  u32 high_factor;  // FUSED: for a high nibble, which reads as 16 times its code

  static DEVICE u32 both(float x) { return pack<Half>(x, x); }

 public:
  static constexpr int PAIRS = 16 / BITS_OF<T>;  // in a word

  Decoder() = default;

  DEVICE Decoder(float scale, float zero = Code<T>::ZERO) {
    if constexpr (!is_integer<T>) {
      factor = both(scale * POWER<BF16 ? BIAS - Code<T>::BIAS - SHRINK<Half> : LIFT>);
    } else if constexpr (FUSED) {
      factor = both(scale * POWER<FIRST>);
      high_factor = ptx::fma2<Half>(factor, both(POWER<-4>));
      offset = ptx::fma2<Half>(factor, 0x10001u * (0x8000 | Code<T>::ZERO + Code<T>::EXCESS));
    } else {
      factor = both(scale * POWER<LEAST - FIRST - SHRINK<Half>>);
      offset = both((zero + Code<T>::EXCESS) * -POWER<FIRST - LEAST>);
    }
  }

  // A power of two goes straight into the exponent. Too large a one gives infinity.
  DEVICE Decoder(e8m0 scale) : Decoder(float(scale)) {
    if constexpr (BF16 && !is_integer<T>)
      factor = min(scale.exponent + BIAS - Code<T>::BIAS - SHRINK<Half>, 255) * 0x00800080u;
  }

  // Pair j of a word of codes. Those of 4 bits are nibble j / 2 of byte j % 2 in each half of it.
  DEVICE u32 operator()(u32 word, int j) const {
    if constexpr (is_integer<T>) {
      const bool high = BITS_OF<T> == 4 && j >= 2;
      const u32 bits = BITS_OF<T> == 4 ? word >> j % 2 * 8 & (high ? 0x00f000f0 : 0x000f000f)
                                       : ptx::prmt(word ^ 0x80808080, 0, 0x4140 + 0x0202 * j);
      if (FUSED) return ptx::fma2<Half>(bits, high ? high_factor : factor, offset);
      const u32 power = both(high ? POWER<FIRST - 4> : POWER<FIRST>);
      return ptx::fma2<Half>(ptx::fma2<Half>(bits, power, offset), factor);
    } else {
      constexpr int SHIFT = MANTISSA - Code<T>::MANTISSA;
      constexpr u32 MASK = 0x10001u * (0x8000 | (BITS_OF<T> == 4 ? 0x70 : 0x7f) << SHIFT);
      const int lift = j < 2 ? 4 : 0;
      const u32 top = j % 2 ? word : word << 8;
      u32 bits;
      if (BITS_OF<T> == 8) bits = ptx::prmt(word, 0, 0x9180 + 0x2222 * j) << SHIFT;
      else if (BF16) bits = ptx::blend(0x88008800, top, top >> 6) << lift;  // one for both nibbles
      else bits = ptx::blend(0x80008000, top << lift, top << lift >> 3);
      bits &= MASK;
      constexpr int REST = BF16 ? 0 : BIAS - Code<T>::BIAS - LIFT;
      if constexpr (REST != 0) bits = ptx::fma2<Half>(bits, both(POWER<REST>));
      return ptx::fma2<Half>(bits, factor);
    }
  }
};

// A word of a chunk of 8-bit codes, for a Decoder: the two pairs that thread t of four multiplies.
DEVICE u32 codes_for_pairs(const uint4& chunk, int t) {
  const u16* all = reinterpret_cast<const u16*>(&chunk);
  return ptx::prmt(all[t], all[4 + t], 0x5410);
}

// Decodes a word of 4-bit codes to E4M3, at 2^LIFT times their values: first its low nibbles, then
// its high ones.
template <class T> struct ByteDecoder;

// The least codes of E4M3 count up from 0 in steps of 2^-9.
template <> struct ByteDecoder<u4> {
  static constexpr int LIFT = -9;

  DEVICE ByteDecoder(Scale) {}

  DEVICE uint2 operator()(u32 word) const {
    const auto size = [](u32 codes) { return __vabsdiffu4(codes & 0x0f0f0f0f, 0x08080808); };
    return {size(word) | ~(word << 4) & 0x80808080, size(word >> 4) | ~word & 0x80808080};
  }
};

// Magnitudes are the selector of `prmt`, which reads a table of eight bytes. The table holds the
// scale, a power of two from 2^-11 to 1; any less counts as 2^-11.
template <> struct ByteDecoder<e2m1> {
  static constexpr int LIFT = 6;
  uint2 table;

  DEVICE ByteDecoder(e8m0 scale) {
    const u32 power = max(scale.exponent, 127 - 11) - 127;
    table = {0x6c686000 + power * 0x08080800, 0x7c787470 + power * 0x08080808};
  }

  DEVICE uint2 operator()(u32 word) const {
    const u32 sizes = word & 0x77777777;
    const u32 first = ptx::prmt(table.x, table.y, sizes);
    const u32 second = ptx::prmt(table.x, table.y, sizes >> 16);
    return {ptx::blend(0x80808080, word << 4, ptx::prmt(first, second, 0x6420)),
            ptx::blend(0x80808080, word, ptx::prmt(first, second, 0x7531))};
  }
};

// A thread's word of a chunk, for a ByteDecoder. Its columns lie in the words that two threads
// would take for 16-bit tokens.
DEVICE u32 codes_for_bytes(const uint4& chunk, int lane) {
  const uint2 words = reinterpret_cast<const uint2*>(&chunk)[lane % 2];
  return ptx::prmt(words.x, words.y, lane & 2 ? 0x7531 : 0x6420);
}

// What a decoded 1 is worth. Sums that are not PROMOTED are kept in this unit, so it is never tiny.
template <class T> DEVICE float byte_unit(float scale) {
  const float unit = scale * POWER<-ByteDecoder<T>::LIFT>;
  return !PROMOTED && fabsf(unit) < POWER<-80> ? POWER<-80> : unit;
}

// Whether that unit changes from step to step, with tokens of type T.
template <class T> constexpr bool RESCALED = sizeof(T) == 1 && is_same<Weight, u4> && TABLE;
