// Rounding to FP8: scale = max(amax, 1e-10) / 448 and code = x / scale, each by a reciprocal.
// Reference: cumoe.reference.quantize, which these match bit for bit.
#pragma once
#include "vector.cuh"

constexpr float AMAX_FLOOR = 1e-10f;

// Ignores NaN.
DEVICE float amax_of(const Eight<float>& v) {
  float amax = AMAX_FLOOR;
  UNROLL for (int i = 0; i < 8; ++i) amax = fmaxf(amax, fabsf(v.at[i]));
  return amax;
}

DEVICE float scale_for(float amax) { return amax * (1.f / 448.f); }

DEVICE Eight<e4m3> encode(Eight<float> v, float scale) {
  const float inverse = __frcp_rn(scale);
  UNROLL for (int i = 0; i < 8; ++i) v.at[i] *= inverse;
  return narrow<e4m3>(v);
}

// The scale of the 128 values that half a warp holds. The whole warp calls it.
DEVICE float group_scale(const Eight<float>& v) {
  float amax = amax_of(v);
  UNROLL for (int step = 8; step; step /= 2)
    amax = fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, step));
  return scale_for(amax);
}
