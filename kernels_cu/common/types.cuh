// The names that every kernel uses. The compiler reads this file first, then the types and
// constants of one specialisation (cumoe/runtime/compile.py), then the kernel's own file.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = __nv_bfloat16;
using f16 = __half;
using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;
struct e2m1;  // these two are only ever packed
struct u4;

struct e8m0 {
  u8 exponent;
  __device__ operator float() const { return __uint_as_float(u32(exponent) << 23); }
};

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool, class A, class B> struct Chosen { using Type = A; };
template <class A, class B> struct Chosen<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Choice = typename Chosen<FIRST, A, B>::Type;

constexpr u32 ALL_LANES = ~0u;

template <class T> DEVICE constexpr T ceil_div(T n, int step) { return (n + step - 1) / step; }
DEVICE int lane_id() { return threadIdx.x % 32; }

// Tells the compiler that all lanes hold one value, so that it may use uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
