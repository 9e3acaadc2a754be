// From values to scales and codes: scale = max(amax, 1e-10) / largest and code = x / scale, each by
// a reciprocal. Reference: cumoe.reference.quantize, which these match bit for bit.
#pragma once
#include "common/codecs.cuh"

constexpr float AMAX_FLOOR = 1e-10f;

// FP8 has a code for NaN, so there a NaN counts towards no amax, and spoils no other value. Other
// codes would turn it into a number, so it becomes their block's amax, and then its scale.
template <Element CODE> constexpr bool NAN_IN_SCALE = CODE.is_integer || CODE.bits == 4;

// The larger of two floats, or of two pairs, by that rule. Either way it is one instruction.
template <Element CODE, class T> DEVICE T larger(T a, T b) {
  if constexpr (is_same<T, float>) return NAN_IN_SCALE<CODE> ? ptx::max_nan(a, b) : fmaxf(a, b);
  else return NAN_IN_SCALE<CODE> ? __hmax2_nan(a, b) : __hmax2(a, b);
}

// The largest magnitude, and at least `amax`. 16-bit values are compared in pairs.
template <Element CODE = E4M3, class T>
DEVICE float amax_of(const Eight<T>& v, float amax = AMAX_FLOOR) {
  if constexpr (is_same<T, float>) {
    UNROLL for (int i = 0; i < 8; ++i) amax = larger<CODE>(amax, ptx::abs(v.at[i]));
    return amax;
  } else {
    const auto* pairs = reinterpret_cast<const decltype(pair_of<T>(0, 0))*>(v.words);
    auto pair = __habs2(pairs[0]);
    UNROLL for (int i = 1; i < 4; ++i) pair = larger<CODE>(pair, __habs2(pairs[i]));
    return larger<CODE>(amax, __low2float(larger<CODE>(pair, __lowhigh2highlow(pair))));
  }
}

// The largest of what LANES neighbouring lanes hold. The whole warp calls it.
template <int LANES, Element CODE = E4M3> DEVICE float lanes_max(float amax) {
  UNROLL for (int step = LANES / 2; step; step /= 2)
    amax = larger<CODE>(amax, __shfl_xor_sync(ALL_LANES, amax, step));
  return amax;
}

// The same for magnitudes, of all lanes or of each 16. Those order as their bits do, with NaN on
// top, and a reduction of bits takes one step.
DEVICE float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(magnitude)));
}

DEVICE float half_warp_max(float magnitude) {
  const bool is_low = lane_id() < 16;
  const float low = warp_max(is_low ? magnitude : 0.f), high = warp_max(is_low ? 0.f : magnitude);
  return is_low ? low : high;
}

// The largest of all threads' magnitudes, in every thread. A kernel may call it only once.
DEVICE float cta_max(float magnitude) {
  __shared__ float by_warp[32];
  by_warp[threadIdx.x / 32] = warp_max(magnitude);
  __syncthreads();
  return warp_max(lane_id() < blockDim.x / 32 ? by_warp[lane_id()] : 0.f);
}

// Quantizes to codes of type CODE, with scales that are stored as SCALE. With POWERS, a float32
// scale has the value of an E8M0 one: the GEMM then multiplies such codes as it does any others.
template <Element CODE, Element SCALE = FP32, bool POWERS = false> struct Quantizer {
  using Scale = ScaleCodec<SCALE>;
  using Stored = decltype(Scale::encode(0));
  static constexpr Element CODE_TYPE = CODE;

  // E4M3 has so narrow a range that such scales are stored relative to an outer scale.
  static constexpr bool NEEDS_OUTER = SCALE == E4M3;

  float unit;  // 1 over the value that an amax is mapped to
  float outer, outer_inverse;

  DEVICE explicit Quantizer(float unit = 1.f / CODE.largest, float outer = 1.f)
      : unit(unit), outer(outer), outer_inverse(NEEDS_OUTER ? ptx::rcp_rn(outer) : 1.f) {}

  DEVICE Stored scale_for(float amax) const {
    const float scale = amax * unit;
    if constexpr (NAN_IN_SCALE<CODE> && POWERS) if (isnan(scale)) return scale;
    if constexpr (NAN_IN_SCALE<CODE> && SCALE == E8M0) if (isnan(scale)) return 255;
    if constexpr (POWERS) return e8m0{ScaleCodec<E8M0>::encode(scale)};
    return Scale::encode(NEEDS_OUTER ? ptx::mul_rn(scale, outer_inverse) : scale);
  }

  DEVICE float inverse_of(Stored stored) const {
    const float scale = Scale::decode(stored);
    return ptx::rcp_rn(NEEDS_OUTER ? ptx::mul_rn(scale, outer) : scale);
  }

  template <class T> static DEVICE auto encode(const Eight<T>& values, float inverse) {
    Eight<float> v = widen(values);
    UNROLL for (int i = 0; i < 8; ++i) v.at[i] = ptx::mul_rn(v.at[i], inverse);
    return CodeCodec<CODE>::encode(v);
  }
};
