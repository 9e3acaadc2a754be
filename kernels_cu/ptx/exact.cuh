// Float32 operations with one rounding each. They keep subnormals, which the compiler is told to
// flush in plain C++, and are never merged into a multiply-add. sm_80.
#pragma once

namespace ptx {

// Unlike fabsf, which has to flush, it costs no instruction.
DEVICE float abs(float a) {
  asm("abs.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float mul_rn(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

DEVICE float rcp_rn(float a) {
  float inverse;
  asm("rcp.rn.f32 %0, %1;" : "=f"(inverse) : "f"(a));
  return inverse;
}

}  // namespace ptx
