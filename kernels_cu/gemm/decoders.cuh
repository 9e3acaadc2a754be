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
// scale and the restoring power of two fit one factor. A scale of 2^42 or more may then give
// infinity, and what is under 2^-78 vanishes.
template <Element TO> constexpr int SHRINK = TO == BF16 ? 48 : 0;

// Decodes weights that share a scale and a zero point to pairs of the 16-bit type TO. FP16 holds
// every code exactly, but few scaled ones, so most weights get a scale of 1 and are promoted.
template <Element TO, MatmulConfig C> class Decoder {
  using Half = Type<TO>;
  static constexpr Element CODE = C.weight;
  static constexpr bool TO_BF16 = TO == BF16;

  // What turns an integer in the low bits of a BF16 into its shrunk value.
  static constexpr float RESTORE = POWER<133 - SHRINK<BF16>>;

  // FP16 cannot hold such a factor. There the integer n gets these bits, and reads as 1024 + n.
  static constexpr u32 EXPONENTS = TO_BF16 ? 0 : 0x64006400;

  // Signed codes are made unsigned by flipping their top bit, which adds so much to them.
  static constexpr int EXCESS = CODE.is_signed ? 128 : 0;

  // Where the zero point times the scale is exact, integers take one FMA instead of two.
  static constexpr bool FUSED = TO_BF16 && !C.has_zeros;

  // A float code reads as 2^-GAP times its value. FP16 restores E2M1 before it applies the scale,
  // since their product would overflow.
  static constexpr int GAP = TO.bias - CODE.bias;
  static constexpr bool RESTORES_FIRST = !TO_BF16 && CODE == E2M1;

  // Each is one value twice. A high nibble reads as 16 times its code, so it has a factor of its
  // own if FUSED, and otherwise an offset. `fraction` is for what a zero point has beside a whole.
  u32 factor, offset, for_high, fraction = 0x80008000;

  static DEVICE u32 both(float x) { return pack<Half>(x, x); }

 public:
  Decoder() = default;

  DEVICE Decoder(float scale, float zero = CODE.zero) {
    if constexpr (!CODE.is_integer) {
      factor = both(scale * POWER<RESTORES_FIRST ? 0 : GAP - SHRINK<TO>>);
    } else if constexpr (FUSED) {
      factor = both(scale * RESTORE);
      for_high = ptx::fma2<Half>(factor, both(POWER<-4>));
      offset = ptx::fma2<Half>(factor, 0x10001u * (0x8000 | CODE.zero + EXCESS));
    } else {
      float whole = zero + EXCESS;
      if (!C.zero.is_integer) whole = fminf(fmaxf(rintf(whole), 0), 255);
      factor = both(scale);
      offset = both(TO_BF16 ? whole * -POWER<-SHRINK<TO>> : -1024 - whole);
      for_high = TO_BF16 ? offset : both(-64 - whole);
      if (C.zero.is_integer) return;
      fraction = both((whole - EXCESS - zero) * float(Half(scale)) * POWER<-SHRINK<TO>>);
    }
  }

  // A scale that is a power of two goes straight into the exponent. Too large a one gives infinity,
  // but those of packed MXFP4 are at most 1.
  DEVICE Decoder(e8m0 scale) : Decoder(float(scale)) {
    const int exponent = scale.exponent + GAP - SHRINK<TO>;
    if constexpr (TO_BF16 && !CODE.is_integer)
      factor = (CODE == E2M1 ? exponent : min(exponent, 255)) * 0x00800080u;
  }

  // Returns pair j of a word of codes. Of 8-bit codes, that is bytes 2j and 2j + 1. Of 4-bit codes,
  // it is nibble j / 2 of bytes j % 2 and j % 2 + 2, so that one mask picks out both.
  DEVICE u32 operator()(u32 word, int j) const {
    if constexpr (CODE.is_integer) {
      const bool high = CODE.bits == 4 && j >= 2;
      const u32 mask = high ? 0x00f000f0 : 0x000f000f, nibbles = word >> j % 2 * 8;
      u32 bits;
      if (CODE.bits == 8) bits = ptx::prmt(word ^ 0x80808080, EXPONENTS >> 8, 0x4140 + 0x0202 * j);
      else bits = TO_BF16 ? nibbles & mask : ptx::blend(mask, nibbles, EXPONENTS);
      if (FUSED) return ptx::fma2<Half>(bits, high ? for_high : factor, offset);
      const u32 power = both((TO_BF16 ? RESTORE : 1) / (high ? 16 : 1));
      bits = ptx::fma2<Half>(bits, power, high ? for_high : offset);
      return ptx::fma2<Half>(bits, factor, fraction);
    } else {
      // The sign goes to bit 15, and the rest to where the two types' binary points line up. SHIFT
      // is that distance, for a code at the top of the low byte.
      constexpr int SHIFT = TO.mantissa - (CODE.mantissa + 8 - CODE.bits);
      constexpr u32 MASK = 0x10001u * (0x8000 | (CODE.bits == 4 ? 0x70 : 0x7f) << SHIFT);
      const int to_top = j < 2 ? 4 : 0;
      const u32 top = j % 2 ? word : word << 8, sizes = j % 2 ? word >> 6 : word << 2;
      u32 bits;
      if (CODE.bits == 8) bits = ptx::prmt(word, 0, 0x9180 + 0x2222 * j) << SHIFT;
      else if (TO_BF16) bits = ptx::blend(0x88008800, top, sizes) << to_top;  // for two pairs
      else bits = ptx::blend(0x80008000, top << to_top, top << to_top >> 3);
      bits &= MASK;
      if constexpr (RESTORES_FIRST) bits = ptx::fma2<Half>(bits, both(POWER<GAP>));
      if constexpr (CODE.bits == 4 || GAP == 0) return ptx::fma2<Half>(bits, factor);
      // FP8's infinities and NaNs read as numbers now. They get all ones added, which is a NaN.
      constexpr u32 NOT_FINITE = 0x10001u * ((CODE == E4M3 ? 0x7f : 0x7c) << SHIFT);
      return ptx::fma2<Half>(bits, factor, ptx::at_least(bits, NOT_FINITE));
    }
  }
};

// From a chunk of 8-bit codes, the word for a Decoder: the two pairs that thread t of four needs.
DEVICE u32 codes_for_pairs(const uint4& chunk, int t) {
  const u16* all = reinterpret_cast<const u16*>(&chunk);
  return ptx::prmt(all[t], all[4 + t], 0x5410);
}

// Decodes a word of 4-bit codes to two words of E4M3, at 2^EXPONENT times their values. The first
// has the low nibbles, and the second the high ones.
template <Element CODE> struct ByteDecoder;

// The least codes of E4M3 count up from 0 in steps of 2^-9, so a small integer's magnitude is
// already its own code. The scale is left to the caller.
template <> struct ByteDecoder<UINT4> {
  static constexpr int EXPONENT = -9;

  DEVICE ByteDecoder(auto) {}

  DEVICE uint2 operator()(u32 word) const {
    const auto size = [](u32 codes) { return __vabsdiffu4(codes & 0x0f0f0f0f, 0x08080808); };
    return {size(word) | ~(word << 4) & 0x80808080, size(word >> 4) | ~word & 0x80808080};
  }
};

// The magnitudes are the selector of `prmt`, which looks them up in a table of eight bytes. The
// table includes the scale, a power of two from 2^-11 to 1. Any less gives nonsense, which
// small_groups.cuh puts right.
template <> struct ByteDecoder<E2M1> {
  static constexpr int EXPONENT = 6, LEAST = 127 - 11;
  uint2 table;

  DEVICE ByteDecoder(e8m0 scale) {
    constexpr u32 LOW = 0x08080800, HIGH = 0x08080808;  // what a doubling adds to the table
    table = {0x14100800 - LEAST * LOW + scale.exponent * LOW,
             0x24201c18 - LEAST * HIGH + scale.exponent * HIGH};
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

// The factor that turns an 8-bit MMA's result into its true value, for weights of this scale.
template <Element CODE> DEVICE float byte_unit(float scale) {
  if constexpr (CODE.bits == 4) scale *= POWER<-ByteDecoder<CODE>::EXPONENT>;
  return scale;
}
