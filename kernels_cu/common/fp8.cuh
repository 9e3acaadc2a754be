// The quantizer of FP8_GROUP, for kernels that have no other.
#pragma once
#include "common/quantizer.cuh"

using Fp8Quantizer = Quantizer<CodeType::e4m3, ScaleType::float32>;

constexpr float FP8_UNIT = 1.f / 448.f;
