// Eight neighbours in a row, moved in one access where the address and the row's end allow it.
#pragma once

// `words` comes first so that copies move whole registers. Copied as narrow elements, a load would
// be unpacked, and so awaited, before the next is issued.
template <class T> union alignas(sizeof(T) > 1 ? 16 : 8) Eight {
  u32 words[2 * sizeof(T)];
  T at[8];
};

template <class T> DEVICE bool is_whole(const T* p, int valid) {
  return valid >= 8 && reinterpret_cast<u64>(p) % alignof(Eight<T>) == 0;
}

// `valid` counts the elements from `p` to the row's end, and may be negative. The rest read as 0.
template <class T> DEVICE Eight<T> load8(const T* p, int valid) {
  if (is_whole(p, valid)) return *reinterpret_cast<const Eight<T>*>(p);
  Eight<T> v = {};
  UNROLL for (int i = 0; i < 8; ++i)
    if (i < valid) v.at[i] = p[i];
  return v;
}

template <class T> DEVICE void store8(T* p, int valid, const Eight<T>& v) {
  if (is_whole(p, valid)) {
    *reinterpret_cast<Eight<T>*>(p) = v;
    return;
  }
  UNROLL for (int i = 0; i < 8; ++i)
    if (i < valid) p[i] = v.at[i];
}

template <class T> DEVICE Eight<float> widen(const Eight<T>& v) {
  Eight<float> wide;
  UNROLL for (int i = 0; i < 8; ++i) {
    if constexpr (is_same<T, bf16>)
      wide.at[i] = __uint_as_float(i % 2 ? v.words[i / 2] & 0xffff0000 : v.words[i / 2] << 16);
    else
      wide.at[i] = float(v.at[i]);
  }
  return wide;
}

// Two values rounded to a 16-bit type, the first in the low half.
template <class T> DEVICE u32 pack(float low, float high) {
  if constexpr (is_same<T, bf16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const u32&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const u32&>(pair);
  }
}

// Rounds to nearest even. FP8 saturates.
template <class T> DEVICE Eight<T> narrow(const Eight<float>& v) {
  Eight<T> rounded;
  UNROLL for (int i = 0; i < 2 * sizeof(T); ++i) {
    const float* x = v.at + i * 4 / sizeof(T);
    if constexpr (is_same<T, e4m3>)
      rounded.words[i] = __nv_fp8x4_e4m3(float4{x[0], x[1], x[2], x[3]}).__x;
    else if constexpr (is_same<T, float>)
      rounded.at[i] = x[0];
    else
      rounded.words[i] = pack<T>(x[0], x[1]);
  }
  return rounded;
}
