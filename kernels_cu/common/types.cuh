// Short names for C++ types, the traits of each element type, and a few helpers.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = __nv_bfloat16;
using f16 = __half;

// A power of two, stored as a biased exponent.
struct e8m0 {
  u8 exponent;
  __device__ operator float() const { return __uint_as_float(u32(exponent) << 23); }
};

// The traits of an element type. They are a value, so that a config struct can hold one.
struct Element {
  int bits;
  int mantissa, bias;  // of a float: the bits after its point, and the bias of its exponent
  int largest;         // of a code: the value that a quantizer maps the largest magnitude to
  bool is_integer, is_signed;
  int zero;  // of an integer code: the code that means 0, unless there are zero points
  bool operator==(const Element&) const = default;
};

// Type<E> is the C++ type in which an element is stored. A byte holds two 4-bit codes.
template <Element> struct Storage;
template <Element E> using Type = typename Storage<E>::Type;

#define ELEMENT(name, type, ...)          \
  constexpr Element name = {__VA_ARGS__}; \
  template <> struct Storage<name> { using Type = type; };

// The names are those of cumoe/base/dtypes.py.
ELEMENT(FP32, float, .bits = 32, .mantissa = 23, .bias = 127)
ELEMENT(BF16, bf16, .bits = 16, .mantissa = 7, .bias = 127)
ELEMENT(FP16, f16, .bits = 16, .mantissa = 10, .bias = 15)
ELEMENT(E8M0, e8m0, .bits = 8, .mantissa = 0, .bias = 127)
ELEMENT(E5M2, __nv_fp8_e5m2, .bits = 8, .mantissa = 2, .bias = 15, .largest = 57344)
ELEMENT(E4M3, __nv_fp8_e4m3, .bits = 8, .mantissa = 3, .bias = 7, .largest = 448)
ELEMENT(E2M1, u8, .bits = 4, .mantissa = 1, .bias = 1, .largest = 6)
ELEMENT(INT64, i64, .bits = 64, .is_integer = true, .is_signed = true)
ELEMENT(INT32, int, .bits = 32, .is_integer = true, .is_signed = true)
ELEMENT(INT8, signed char, .bits = 8, .largest = 127, .is_integer = true, .is_signed = true)
ELEMENT(UINT8, u8, .bits = 8, .is_integer = true)
ELEMENT(UINT4, u8, .bits = 4, .largest = 7, .is_integer = true, .zero = 8)

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

constexpr u32 ALL_LANES = ~0u;

template <class T> DEVICE constexpr T ceil_div(T n, int step) { return (n + step - 1) / step; }
DEVICE int lane_id() { return threadIdx.x % 32; }

// Tells the compiler that all lanes hold the same value, so that it may use a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
