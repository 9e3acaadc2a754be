// Conversions between float32 and each type of code or scale, for the quantizers.
// Reference: cumoe.reference.quantize and dequantize, which these match bit for bit.
#pragma once

// `Codes` holds eight codes. `encode` rounds to nearest even and saturates, and gives zero for NaN
// where there is no code for it. `decode` is exact, and leaves the caller to subtract the zero.
// This is the codec of the floats that CUDA converts itself.
template <Element E> struct CodeCodec {
  using Codes = Eight<Type<E>>;
  static DEVICE Codes encode(const Eight<float>& v) { return narrow<Type<E>>(v); }
  static DEVICE Eight<float> decode(const Codes& codes) { return widen(codes); }
};

// Integers are in two's complement if signed, and otherwise offset by the middle of their range.
template <Element E> requires(E.is_integer) struct CodeCodec<E> {
  static constexpr int BITS = E.bits, MIDDLE = 1 << (BITS - 1), PER_WORD = 32 / BITS;
  static constexpr u32 TOP_BITS = ~0u / (2 * MIDDLE - 1) * MIDDLE;
  using Codes = Vector<u8, BITS>;

  static DEVICE Codes encode(const Eight<float>& v) {
    Codes codes;
    UNROLL for (int w = 0; w < BITS / 4; ++w) {
      u32 word = TOP_BITS;  // offsets each code, so that none borrows from the next
      UNROLL for (int i = 0; i < PER_WORD; ++i) {
        const int code = __float2int_rn(v.at[w * PER_WORD + i]);
        word += u32(max(min(code, MIDDLE - 1), -MIDDLE)) << BITS * i;
      }
      codes.words[w] = E.is_signed ? word ^ TOP_BITS : word;
    }
    return codes;
  }

  static DEVICE Eight<float> decode(const Codes& codes) {
    Eight<float> v;
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 top = codes.words[i / PER_WORD] << (32 - BITS - i % PER_WORD * BITS);
      v.at[i] = E.is_signed ? int(top) >> (32 - BITS) : int(top >> (32 - BITS));
    }
    return v;
  }
};

// The nearest magnitude that a float code has. Taken from a large multiple of itself, a float keeps
// only the first bits of its mantissa. The floor keeps the steps from getting finer than those of
// the code's subnormals.
template <Element E> DEVICE float nearest_magnitude(float x) {
  constexpr float LARGE = 1 << (23 - E.mantissa), FLOOR = 1.5f / (1 << (E.bias - 1));
  const float magnitude = ptx::min_nan(ptx::abs(x), E.largest), size = fmaxf(magnitude, FLOOR);
  return fmaf(size, LARGE, -fmaf(size, LARGE, -magnitude));
}

// These GPUs have no conversion for E2M1. But once its magnitude is scaled down to the least
// exponents of a wider float, that float's bits are the code.
template <> struct CodeCodec<E2M1> {
  using Codes = Vector<u8, 4>;

  static DEVICE Codes encode(const Eight<float>& v) {
    u32 magnitudes = 0, signs = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const __half2 pair = __floats2half2_rn(nearest_magnitude<E2M1>(v.at[i]),
                                             nearest_magnitude<E2M1>(v.at[i + 4]));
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
};

// `encode` gives a scale as it is stored: a float32 as itself, and any other as a byte. Neither its
// value nor its bits ever fall as a positive scale grows, so stored scales can be compared.
template <Element> struct ScaleCodec {
  static DEVICE float encode(float scale) { return scale; }
  static DEVICE float decode(auto stored) { return float(stored); }
};

template <> struct ScaleCodec<E8M0> {
  static DEVICE u8 encode(float scale) {  // any bit of the mantissa carries into the exponent
    return min(max(((__float_as_uint(scale) & 0x7fffffff) + 0x7fffff) >> 23, 1u), 254u);
  }

  static DEVICE float decode(u8 stored) {  // 0 is the subnormal 2^-127, and 255 is NaN
    return __uint_as_float(u32(stored) << 23 | (stored == 0 || stored == 255) << 22);
  }
};

template <> struct ScaleCodec<E4M3> {
  static DEVICE u8 encode(float scale) { return Type<E4M3>(ptx::max_nan(scale, 0x1p-9f)).__x; }
  static DEVICE float decode(u8 stored) { return float(reinterpret_cast<Type<E4M3>&>(stored)); }
};
