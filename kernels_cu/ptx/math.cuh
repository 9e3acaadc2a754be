// Arithmetic that C++ has no name for. sm_80.
#pragma once

namespace ptx {

// The next four are exact to one rounding. They keep subnormals, which the compiler is told to
// flush in plain C++, and are never merged into a multiply-add.

// Unlike fabsf, which has to flush, this costs no instruction.
DEVICE float abs(float a) {
  asm("abs.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float add_rn(float a, float b) {
  asm("add.rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

DEVICE float mul_rn(float a, float b) {
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

DEVICE float rcp_rn(float a) {
  asm("rcp.rn.f32 %0, %1;" : "=f"(a) : "f"(a));
  return a;
}

// Unlike fminf and fmaxf, these pass a NaN on.
DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// With a relative error of at most 2^-11.
DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// base + index * stride in one instruction; ptxas makes three of mad.wide. It is volatile, or a
// loop's addresses would be hoisted into more registers than there are.
DEVICE const u8* mad_wide(u32 index, u32 stride, const void* base) {
  const u8* address;
  asm volatile("{.reg .b32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.u32 low, %1, %2, low;"
               " madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high};}"
               : "=l"(address) : "r"(index), "r"(stride), "l"(base));
  return address;
}

// Nibble i of `selector` picks byte i of the result from the eight of `low` and `high`. If the
// nibble's top bit is set, it picks eight copies of that byte's top bit instead.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selector));
  return low;
}

// The bits of `set` where `mask` has ones, and of `clear` elsewhere.
DEVICE u32 blend(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(set) : "r"(set), "r"(mask), "r"(clear));
  return set;
}

// a * b + c on pairs of a 16-bit type. Subnormals count.
template <class T> DEVICE u32 fma2(u32 a, u32 b, u32 c = 0x80008000) {
  if constexpr (is_same<T, bf16>)
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}

// All ones in each half of `a` whose magnitude, as an FP16, is at least that half of `least`.
DEVICE u32 at_least(u32 a, u32 least) {
  asm("abs.f16x2 %0, %0;" : "+r"(a));
  asm("set.ge.u32.f16x2 %0, %0, %1;" : "+r"(a) : "r"(least));
  return a;
}

}  // namespace ptx
