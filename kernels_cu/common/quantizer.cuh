// From values to scales and codes: scale = max(amax, 1e-10) / largest and code = x / scale, each by
// a reciprocal. Reference: cumoe.reference.quantize, which these match bit for bit.
#pragma once
#include "common/codecs.cuh"

constexpr float AMAX_FLOOR = 1e-10f;

DEVICE __nv_bfloat162 pair_of(const Eight<bf16>& v, int i) {
  return reinterpret_cast<const __nv_bfloat162&>(v.words[i]);
}

DEVICE __half2 pair_of(const Eight<f16>& v, int i) {
  return reinterpret_cast<const __half2&>(v.words[i]);
}

// The largest magnitude, and at least `amax`. Ignores NaN. 16-bit values are compared in pairs.
template <class T> DEVICE float amax_of(const Eight<T>& v, float amax = AMAX_FLOOR) {
  if constexpr (is_same<T, float>) {
    UNROLL for (int i = 0; i < 8; ++i) amax = fmaxf(amax, fabsf(v.at[i]));
    return amax;
  } else {
    auto pair = __habs2(pair_of(v, 0));
    UNROLL for (int i = 1; i < 4; ++i) pair = __hmax2(pair, __habs2(pair_of(v, i)));
    return fmaxf(amax, __low2float(__hmax2(pair, __lowhigh2highlow(pair))));
  }
}

// The largest of what LANES neighbouring lanes hold. The whole warp calls it.
template <int LANES> DEVICE float lanes_max(float amax) {
  UNROLL for (int step = LANES / 2; step; step /= 2)
    amax = fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, step));
  return amax;
}

template <CodeType CODE, ScaleType SCALE> struct Quantizer {
  using Code = CodeCodec<CODE>;
  using Scale = ScaleCodec<SCALE>;
  using Stored = typename Scale::Stored;

  float unit;  // 1 over the largest code
  float outer, outer_inverse;

  DEVICE explicit Quantizer(float unit, float outer = 1.f)
      : unit(unit), outer(outer), outer_inverse(Scale::NEEDS_OUTER ? ptx::rcp_rn(outer) : 1.f) {}

  DEVICE Stored scale_for(float amax) const {
    const float scale = amax * unit;
    return Scale::encode(Scale::NEEDS_OUTER ? ptx::mul_rn(scale, outer_inverse) : scale);
  }

  DEVICE float inverse_of(Stored stored) const {
    const float scale = Scale::decode(stored);
    return ptx::rcp_rn(Scale::NEEDS_OUTER ? ptx::mul_rn(scale, outer) : scale);
  }

  template <class T> static DEVICE auto encode(const Eight<T>& values, float inverse) {
    Eight<float> v = widen(values);
    UNROLL for (int i = 0; i < 8; ++i) v.at[i] = ptx::mul_rn(v.at[i], inverse);
    return Code::encode(v);
  }
};
