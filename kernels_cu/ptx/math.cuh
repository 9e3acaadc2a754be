// Arithmetic that C++ has no name for. sm_80.
#pragma once

namespace ptx {

// Unlike fminf and fmaxf, these pass a NaN on.
DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace ptx
