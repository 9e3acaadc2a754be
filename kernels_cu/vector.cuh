// Eight neighbours in a row, moved in one access where the address and the row's end allow it.
#pragma once

template <class T> struct alignas(sizeof(T) > 1 ? 16 : 8) Eight {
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
  UNROLL for (int i = 0; i < 8; ++i) wide.at[i] = float(v.at[i]);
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
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 pair = {v.at[2 * i], v.at[2 * i + 1]};
    if constexpr (is_same<T, e4m3>)
      reinterpret_cast<u16*>(&rounded)[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    else if constexpr (is_same<T, float>)
      reinterpret_cast<float2*>(&rounded)[i] = pair;
    else
      reinterpret_cast<u32*>(&rounded)[i] = pack<T>(pair.x, pair.y);
  }
  return rounded;
}
