// From packed codes to what the tensor cores multiply, in registers, for gemm.cu and gemv.cu.
//
// Conversion instructions are too slow for this. So a code's bits are only moved, to where they
// read as a tiny multiple of its value in the wider type, and one multiplication then restores the
// size and applies the scale. For example, an integer n in the low bits of a BF16 is the subnormal
// n * 2^-133.
#pragma once
#include "gemm/params.cuh"

// 2 to the power N.
template <int N> constexpr float POWER = __builtin_bit_cast(float, (127 + N) << 23);

// A Decoder gives 2^-SHRINK times each value, which the epilogue undoes. In BF16 that lets the
// scale and the restoring power of two fit one factor: scales may reach 2^42, and sums under 2^-78
// vanish. In FP16 nothing is shrunk, and scales must stay under 2^7.
template <Element TO> constexpr int SHRINK = TO == BF16 ? 48 : 0;

// Decodes codes of type CODE that share a scale and a zero point to pairs of the 16-bit type TO.
// Unless ANY_ZERO, the zero point is CODE.zero.
template <Element TO, Element CODE, bool ANY_ZERO = false> class Decoder {
  using Half = Type<TO>;
  static constexpr bool TO_BF16 = TO == BF16;

  // The bit pattern 1 reads as 2^-LEAST. Integers are multiplied by 2^FIRST first, which is the
  // largest power that is of use.
  static constexpr int LEAST = TO.bias - 1 + TO.mantissa;
  static constexpr int FIRST = TO_BF16 ? LEAST - SHRINK<TO> : TO.bias;

  // Signed codes are made unsigned by flipping their top bit, which adds so much to them.
  static constexpr int EXCESS = CODE.is_signed ? 128 : 0;

  // In FP16 the factor takes this power of two from the codes, or FP8's scales would be subnormal.
  static constexpr int LIFT = CODE.bits == 8 ? 8 : 0;

  // Where the zero point times the scale is exact, integers take one FMA instead of two.
  static constexpr bool FUSED = TO_BF16 && !ANY_ZERO;

  u32 factor, offset;  // each is one value twice
  u32 high_factor;     // if FUSED: for a high nibble, which reads as 16 times its code

  static DEVICE u32 both(float x) { return pack<Half>(x, x); }

 public:
  Decoder() = default;

  DEVICE Decoder(float scale, float zero = CODE.zero) {
    if constexpr (!CODE.is_integer) {
      factor = both(scale * POWER<TO_BF16 ? TO.bias - CODE.bias - SHRINK<TO> : LIFT>);
    } else if constexpr (FUSED) {
      factor = both(scale * POWER<FIRST>);
      high_factor = ptx::fma2<Half>(factor, both(POWER<-4>));
      offset = ptx::fma2<Half>(factor, 0x10001u * (0x8000 | CODE.zero + EXCESS));
    } else {
      factor = both(scale * POWER<LEAST - FIRST - SHRINK<TO>>);
      offset = both((zero + EXCESS) * -POWER<FIRST - LEAST>);
    }
  }

  // A scale that is a power of two goes straight into the exponent. Too large a one gives infinity.
  DEVICE Decoder(e8m0 scale) : Decoder(float(scale)) {
    if constexpr (TO_BF16 && !CODE.is_integer)
      factor = min(scale.exponent + TO.bias - CODE.bias - SHRINK<TO>, 255) * 0x00800080u;
  }

  // Returns pair j of a word of codes. Of 8-bit codes, that is bytes 2j and 2j + 1. Of 4-bit codes,
  // it is nibble j / 2 of bytes j % 2 and j % 2 + 2, so that one mask picks out both.
  DEVICE u32 operator()(u32 word, int j) const {
    if constexpr (CODE.is_integer) {
      const bool high = CODE.bits == 4 && j >= 2;
      const u32 bits = CODE.bits == 4 ? word >> j % 2 * 8 & (high ? 0x00f000f0 : 0x000f000f)
                                      : ptx::prmt(word ^ 0x80808080, 0, 0x4140 + 0x0202 * j);
      if (FUSED) return ptx::fma2<Half>(bits, high ? high_factor : factor, offset);
      const u32 power = both(high ? POWER<FIRST - 4> : POWER<FIRST>);
      return ptx::fma2<Half>(ptx::fma2<Half>(bits, power, offset), factor);
    } else {
      // The sign goes to bit 15, and the rest to where the two types' binary points line up. SHIFT
      // is that distance, for a code at the top of the low byte.
      constexpr int SHIFT = TO.mantissa - (CODE.mantissa + 8 - CODE.bits);
      constexpr u32 MASK = 0x10001u * (0x8000 | (CODE.bits == 4 ? 0x70 : 0x7f) << SHIFT);
      const int lift = j < 2 ? 4 : 0;
      const u32 top = j % 2 ? word : word << 8;
      u32 bits;
      if (CODE.bits == 8) bits = ptx::prmt(word, 0, 0x9180 + 0x2222 * j) << SHIFT;
      else if (TO_BF16) bits = ptx::blend(0x88008800, top, top >> 6) << lift;  // serves two pairs
      else bits = ptx::blend(0x80008000, top << lift, top << lift >> 3);
      bits &= MASK;
      constexpr int REST = TO_BF16 ? 0 : TO.bias - CODE.bias - LIFT;
      if constexpr (REST != 0) bits = ptx::fma2<Half>(bits, both(POWER<REST>));
      return ptx::fma2<Half>(bits, factor);
    }
  }
};

// From a chunk of 8-bit codes, the word for a Decoder: the two pairs that thread t of four needs.
DEVICE u32 codes_for_pairs(const uint4& chunk, int t) {
  const u16* all = reinterpret_cast<const u16*>(&chunk);
  return ptx::prmt(all[t], all[4 + t], 0x5410);
}

// Decodes a word of 4-bit codes to two words of E4M3, at 2^LIFT times their values. The first has
// the low nibbles, and the second the high ones.
template <Element CODE> struct ByteDecoder;

// The least codes of E4M3 count up from 0 in steps of 2^-9, so a small integer's magnitude is
// already its own code. The scale is left to the caller.
template <> struct ByteDecoder<UINT4> {
  static constexpr int LIFT = -9;

  DEVICE ByteDecoder(auto) {}

  DEVICE uint2 operator()(u32 word) const {
    const auto size = [](u32 codes) { return __vabsdiffu4(codes & 0x0f0f0f0f, 0x08080808); };
    return {size(word) | ~(word << 4) & 0x80808080, size(word >> 4) | ~word & 0x80808080};
  }
};

// The magnitudes are the selector of `prmt`, which looks them up in a table of eight bytes. The
// table includes the scale, a power of two from 2^-11 to 1. Any less counts as 2^-11.
template <> struct ByteDecoder<E2M1> {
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

// From a chunk of 4-bit codes, a thread's word for a ByteDecoder. The codes are packed for 16-bit
// MMAs. An 8-bit MMA gives a thread the columns that two threads would have there.
DEVICE u32 codes_for_bytes(const uint4& chunk, int lane) {
  const uint2 words = reinterpret_cast<const uint2*>(&chunk)[lane % 2];
  return ptx::prmt(words.x, words.y, lane & 2 ? 0x7531 : 0x6420);
}

// What a weight of 1 is worth to an 8-bit MMA, with this scale. Accumulators of decoded weights
// that are not promoted are kept in this unit, which means dividing by it, so for them it is never
// tiny.
template <MatmulConfig C> DEVICE float byte_unit(float scale) {
  if constexpr (C.weight.bits == 4) scale *= POWER<-ByteDecoder<C.weight>::LIFT>;
  return C.weight.bits == 4 && !C.promoted && fabsf(scale) < POWER<-80> ? POWER<-80> : scale;
}

// Whether that unit changes from one k-block to the next.
template <MatmulConfig C> constexpr bool UNIT_CHANGES = C.weight == UINT4 && C.table_scales;
