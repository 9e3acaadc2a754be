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

// base + index * stride in one instruction. It is volatile, or a loop's addresses would be hoisted
// into more registers than there are.
DEVICE const void* mad_wide(u32 index, u32 stride, const void* base) {
  const void* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(base));
  return address;
}

}  // namespace ptx
