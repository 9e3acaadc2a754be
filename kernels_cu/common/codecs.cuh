// Between float32 and each type of code or scale. A new element or scale type adds a struct here.
// Reference: cumoe.reference.quantize and dequantize, which these match bit for bit.
#pragma once
#include "ptx/exact.cuh"
#include "ptx/math.cuh"
#include "common/vector.cuh"

enum class CodeType { e4m3, e5m2, int8, int4, e2m1 };  // as cumoe.formats.ELEMENTS
enum class ScaleType { float32, e8m0, e4m3 };          // as cumoe.formats.SCALES

// `Codes` holds eight. `encode` rounds to nearest even and saturates, and gives zero for NaN where
// there is no code for it. `decode` is exact, and leaves the caller to subtract `ZERO`.
template <CodeType> struct CodeCodec;

template <class T> struct Fp8Codec {
  using Codes = Eight<T>;
  static constexpr float ZERO = 0;
  static DEVICE Codes encode(const Eight<float>& v) { return narrow<T>(v); }
  static DEVICE Eight<float> decode(const Codes& codes) { return widen(codes); }
};

// Two's complement, or offset by half the range.
template <int BITS, bool SIGNED> struct IntegerCodec {
  using Codes = Vector<u8, BITS>;
  static constexpr int HALF = 1 << (BITS - 1), PER_WORD = 32 / BITS;
  static constexpr u32 TOP_BITS = ~0u / (2 * HALF - 1) * HALF;
  static constexpr float ZERO = SIGNED ? 0 : HALF;

  static DEVICE Codes encode(const Eight<float>& v) {
    Codes codes;
    UNROLL for (int w = 0; w < BITS / 4; ++w) {
      u32 word = TOP_BITS;  // offsets each code, so that none borrows from the next
      UNROLL for (int i = 0; i < PER_WORD; ++i) {
        const int code = __float2int_rn(v.at[w * PER_WORD + i]);
        word += u32(max(min(code, HALF - 1), -HALF)) << BITS * i;
      }
      codes.words[w] = SIGNED ? word ^ TOP_BITS : word;
    }
    return codes;
  }

  static DEVICE Eight<float> decode(const Codes& codes) {
    Eight<float> v;
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 top = codes.words[i / PER_WORD] << (32 - BITS - i % PER_WORD * BITS);
      v.at[i] = SIGNED ? int(top) >> (32 - BITS) : int(top >> (32 - BITS));
    }
    return v;
  }
};

template <> struct CodeCodec<CodeType::e4m3> : Fp8Codec<__nv_fp8_e4m3> {};
template <> struct CodeCodec<CodeType::e5m2> : Fp8Codec<__nv_fp8_e5m2> {};
template <> struct CodeCodec<CodeType::int8> : IntegerCodec<8, true> {};
template <> struct CodeCodec<CodeType::int4> : IntegerCodec<4, false> {};

// An E2M1 magnitude, scaled down to the least exponents of a wider float, has its code as its bits.
template <> struct CodeCodec<CodeType::e2m1> {
  using Codes = Vector<u8, 4>;
  static constexpr float ZERO = 0;

  static DEVICE Codes encode(const Eight<float>& v) {
    u32 magnitudes = 0, signs = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const __half2 pair = __floats2half2_rn(rounded(v.at[i]), rounded(v.at[i + 4]));
      const __half2 tiny = __hmul2_sat(pair, __float2half2_rn(0x1p-14f));  // NaN becomes 0
      const u32 bits = reinterpret_cast<const u32&>(tiny);                 // 9 to 11, and 25 to 27
      magnitudes += i < 3 ? bits >> (9 - 4 * i) : bits << 3;
    }
    UNROLL for (int i = 7; i >= 0; --i) signs = __funnelshift_l(__float_as_uint(v.at[i]), signs, 4);
    return {{magnitudes | signs & 0x88888888}};
  }

  static DEVICE Eight<float> decode(const Codes& codes) {
    Eight<float> v;
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 bits = int(codes.words[0] << (28 - 4 * i)) >> 6 & 0x81c00000;
      v.at[i] = ptx::mul_rn(__uint_as_float(bits), 0x1p126f);
    }
    return v;
  }

 private:
  // The nearest magnitude. Beside 2^22 times itself, a float keeps one bit of its mantissa; the
  // floor of 1.5 keeps the steps from getting finer than 0.5.
  static DEVICE float rounded(float x) {
    const float magnitude = ptx::min_nan(ptx::abs(x), 6.f), size = fmaxf(magnitude, 1.5f);
    return fmaf(size, 0x1p22f, -fmaf(size, 0x1p22f, -magnitude));
  }
};

// `encode` never falls as a positive scale grows, and neither do the bits that it gives.
template <ScaleType> struct ScaleCodec;

template <> struct ScaleCodec<ScaleType::float32> {
  using Stored = float;
  static constexpr bool NEEDS_OUTER = false;
  static DEVICE float encode(float scale) { return scale; }
  template <class T> static DEVICE float decode(T stored) { return float(stored); }
};

template <> struct ScaleCodec<ScaleType::e8m0> {
  using Stored = u8;
  static constexpr bool NEEDS_OUTER = false;

  static DEVICE u8 encode(float scale) {  // any bit of the mantissa carries into the exponent
    return min(max(((__float_as_uint(scale) & 0x7fffffff) + 0x7fffff) >> 23, 1u), 254u);
  }

  static DEVICE float decode(u8 stored) {  // 0 is the subnormal 2^-127, and 255 is NaN
    return __uint_as_float(u32(stored) << 23 | (stored == 0 || stored == 255) << 22);
  }
};

template <> struct ScaleCodec<ScaleType::e4m3> {
  using Stored = u8;
  static constexpr bool NEEDS_OUTER = true;
  static DEVICE u8 encode(float scale) { return __nv_fp8_e4m3(fmaxf(scale, 0x1p-9f)).__x; }
  static DEVICE float decode(u8 stored) {
    return float(reinterpret_cast<const __nv_fp8_e4m3&>(stored));
  }
};
