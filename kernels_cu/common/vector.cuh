// A vector is eight neighbouring elements of a row. It moves in one access where its address and
// the row's end allow that, and otherwise one element at a time.
#pragma once

// `words` comes first so that copies move whole registers. If they moved narrow elements, each load
// would be unpacked at once, and so be waited for before the next is issued.
template <class T, int N> union alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  u32 words[N * sizeof(T) / 4];
  T at[N];
};

template <class T> using Eight = Vector<T, 8>;

template <int N, class T> DEVICE bool is_whole(const T* p, int valid) {
  return valid >= N && reinterpret_cast<u64>(p) % alignof(Vector<T, N>) == 0;
}

// `valid` counts the elements from `p` to the row's end, and may be negative. The rest read as 0.
// N is 4 for bytes that hold eight 4-bit codes.
template <class T, int N = 8> DEVICE Vector<T, N> load8(const T* p, int valid) {
  if (is_whole<N>(p, valid)) return *reinterpret_cast<const Vector<T, N>*>(p);
  Vector<T, N> v = {};
  UNROLL for (int i = 0; i < N; ++i)
    if (i < valid) v.at[i] = p[i];
  return v;
}

template <class T, int N> DEVICE void store8(T* p, int valid, const Vector<T, N>& v) {
  if (is_whole<N>(p, valid)) {
    *reinterpret_cast<Vector<T, N>*>(p) = v;
    return;
  }
  UNROLL for (int i = 0; i < N; ++i)
    if (i < valid) p[i] = v.at[i];
}

// Pair j of a word of FP8 codes, which takes one instruction.
template <class T> DEVICE __half2 fp16_pair(u32 word, int j) {
  return __nv_cvt_fp8x2_to_halfraw2(word >> 16 * j, is_same<T, Type<E4M3>> ? __NV_E4M3 : __NV_E5M2);
}

template <class T> DEVICE Eight<float> widen(const Eight<T>& v) {
  Eight<float> wide;
  UNROLL for (int i = 0; i < 8; ++i) {
    if constexpr (is_same<T, bf16>) {
      wide.at[i] = __uint_as_float(i % 2 ? v.words[i / 2] & 0xffff0000 : v.words[i / 2] << 16);
    } else if constexpr (is_same<T, Type<E4M3>> || is_same<T, Type<E5M2>>) {
      const __half2 pair = fp16_pair<T>(v.words[i / 4], i / 2 % 2);
      wide.at[i] = i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      wide.at[i] = float(v.at[i]);
    }
  }
  return wide;
}

// Two values rounded to a 16-bit type.
template <class T> DEVICE auto pair_of(float first, float second) {
  if constexpr (is_same<T, bf16>) return __floats2bfloat162_rn(first, second);
  else return __floats2half2_rn(first, second);
}

// The same as a word, with the first in its low bits.
template <class T> DEVICE u32 pack(float first, float second) {
  const auto pair = pair_of<T>(first, second);
  return reinterpret_cast<const u32&>(pair);
}

// Rounds to nearest even. FP8 saturates.
template <class T> DEVICE Eight<T> narrow(const Eight<float>& v) {
  Eight<T> rounded;
  UNROLL for (int i = 0; i < 2 * sizeof(T); ++i) {
    const float* x = v.at + i * 4 / sizeof(T);
    if constexpr (is_same<T, __nv_fp8_e4m3>)
      rounded.words[i] = __nv_fp8x4_e4m3(float4{x[0], x[1], x[2], x[3]}).__x;
    else if constexpr (is_same<T, __nv_fp8_e5m2>)
      rounded.words[i] = __nv_fp8x4_e5m2(float4{x[0], x[1], x[2], x[3]}).__x;
    else if constexpr (is_same<T, float>)
      rounded.at[i] = x[0];
    else
      rounded.words[i] = pack<T>(x[0], x[1]);
  }
  return rounded;
}
