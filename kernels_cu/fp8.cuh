// FP8_GROUP, for a kernel that holds 128 values in half a warp.
#pragma once
#include "quantizer.cuh"

using Fp8Quantizer = Quantizer<CodeType::e4m3, ScaleType::float32>;

constexpr float FP8_UNIT = 1.f / 448.f;

// The whole warp calls it.
DEVICE float group_scale(const Eight<float>& v) {
  return Fp8Quantizer(FP8_UNIT).scale_for(lanes_max<16>(amax_of(v)));
}

DEVICE Eight<e4m3> encode(const Eight<float>& v, float scale) {
  return Fp8Quantizer::encode(v, ptx::rcp_rn(scale));
}
