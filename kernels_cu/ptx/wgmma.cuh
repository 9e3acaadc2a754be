// Warpgroup matrix multiplication. sm_90a.
//
// Warp w of the four holds rows 16w to 16w + 15 of the result. With g = lane / 4 and t = lane % 4,
// accumulator i is row g + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * t + i % 2.
#pragma once

namespace ptx {

// A place in the CTA's shared memory, in units of 16 bytes.
DEVICE u32 place_of(const void* p) { return (shared_address(p) & 0x3FFFF) >> 4; }

// Describes rows of 128 bytes with the 128-byte swizzle, which start on a multiple of 1024 bytes.
// Adding 2, to it or to the place, moves it 32 bytes along the rows.
DEVICE u64 descriptor(u32 place) { return place | 0x40000040ull << 32; }

// Describes eight rows with no swizzle. Their first 16 bytes lie together, and their next 16 are
// `stride` places further on.
DEVICE u64 descriptor(u32 place, u32 stride) { return place | stride << 16; }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups but the newest PENDING.
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Inline assembly has no loops, so each width N lists its accumulators. REST_N applies F to the
// number of each but the first, to give either its name in the text or its operand.
#define NAME(c, i) ", %" #i
#define OPERAND(c, i) , c(d[i])
#define FOUR(F, c, i, j, k, l) F(c, i) F(c, j) F(c, k) F(c, l)
#define REST_8(F, c) F(c, 1) F(c, 2) F(c, 3)
#define REST_16(F, c) REST_8(F, c) FOUR(F, c, 4, 5, 6, 7)
#define REST_32(F, c) REST_16(F, c) FOUR(F, c, 8, 9, 10, 11) FOUR(F, c, 12, 13, 14, 15)
#define REST_48(F, c) REST_32(F, c) FOUR(F, c, 16, 17, 18, 19) FOUR(F, c, 20, 21, 22, 23)
#define REST_64(F, c) REST_48(F, c) FOUR(F, c, 24, 25, 26, 27) FOUR(F, c, 28, 29, 30, 31)
#define REST_80(F, c) REST_64(F, c) FOUR(F, c, 32, 33, 34, 35) FOUR(F, c, 36, 37, 38, 39)
#define REST_96(F, c) REST_80(F, c) FOUR(F, c, 40, 41, 42, 43) FOUR(F, c, 44, 45, 46, 47)
#define REST_112(F, c) REST_96(F, c) FOUR(F, c, 48, 49, 50, 51) FOUR(F, c, 52, 53, 54, 55)
#define REST_128(F, c) REST_112(F, c) FOUR(F, c, 56, 57, 58, 59) FOUR(F, c, 60, 61, 62, 63)
#define REST_144(F, c) REST_128(F, c) FOUR(F, c, 64, 65, 66, 67) FOUR(F, c, 68, 69, 70, 71)
#define REST_256(F, c) REST_144(F, c) FOUR(F, c, 72, 73, 74, 75) FOUR(F, c, 76, 77, 78, 79)       \
  FOUR(F, c, 80, 81, 82, 83) FOUR(F, c, 84, 85, 86, 87)                                           \
  FOUR(F, c, 88, 89, 90, 91) FOUR(F, c, 92, 93, 94, 95) FOUR(F, c, 96, 97, 98, 99)                \
  FOUR(F, c, 100, 101, 102, 103) FOUR(F, c, 104, 105, 106, 107) FOUR(F, c, 108, 109, 110, 111)    \
  FOUR(F, c, 112, 113, 114, 115) FOUR(F, c, 116, 117, 118, 119)                                   \
  FOUR(F, c, 120, 121, 122, 123) FOUR(F, c, 124, 125, 126, 127)

// The inputs are numbered after the accumulators: `add` is i, `b` is j, and `a` is one descriptor
// or four registers.
#define IN_SHARED(a0, a1, a2, a3) "%" #a0
#define IN_REGISTERS(a0, a1, a2, a3) "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}"
#define WIDTH(n, i, j, a0, a1, a2, a3, c, types, from, flags, ...)                             \
  if constexpr (N == n)                                                                        \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #i ", 0; wgmma.mma_async.sync.aligned.m64n" \
                 #n types " {%0" REST_##n(NAME, c) "}, " from(a0, a1, a2, a3) ", %" #j ", p"   \
                 flags ";}" : c(d[0]) REST_##n(OPERAND, c) : "r"(add), "l"(b), __VA_ARGS__);

#define WIDTHS(first, second, ...)                        \
  if constexpr (A == first && B == second) {              \
    WIDTH(8, 4, 5, 6, 7, 8, 9, __VA_ARGS__)               \
    WIDTH(16, 8, 9, 10, 11, 12, 13, __VA_ARGS__)          \
    WIDTH(32, 16, 17, 18, 19, 20, 21, __VA_ARGS__)        \
    WIDTH(48, 24, 25, 26, 27, 28, 29, __VA_ARGS__)        \
    WIDTH(64, 32, 33, 34, 35, 36, 37, __VA_ARGS__)        \
    WIDTH(80, 40, 41, 42, 43, 44, 45, __VA_ARGS__)        \
    WIDTH(96, 48, 49, 50, 51, 52, 53, __VA_ARGS__)        \
    WIDTH(112, 56, 57, 58, 59, 60, 61, __VA_ARGS__)       \
    WIDTH(128, 64, 65, 66, 67, 68, 69, __VA_ARGS__)       \
    WIDTH(144, 72, 73, 74, 75, 76, 77, __VA_ARGS__)       \
    WIDTH(256, 128, 129, 130, 131, 132, 133, __VA_ARGS__) \
  }

#define WGMMA_SS(first, second, c, k, sum, operands, signs, transposed) \
  WIDTHS(first, second, c, k sum operands, IN_SHARED, signs transposed transposed, "l"(a))
#define WGMMA_RS(first, second, c, k, sum, operands, signs, transposed)    \
  WIDTHS(first, second, c, k sum operands, IN_REGISTERS, signs transposed, \
         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

// d[64, N] = a[64, 32 bytes] @ b[N, 32 bytes].T + (add ? d : 0), in the first N / 2 of `d`. Both
// operands are descriptors.
template <Element A, Element B, int N> DEVICE void wgmma(auto& d, u64 a, u64 b, int add) {
  static_assert((N == 8 || N % 16 == 0 && N <= 144 || N == 256) && 2 * N <= sizeof(d));
  FOR_EACH_PAIR(WGMMA_SS)
}

// The same with `a` in registers, which must not change until the MMA is complete.
template <Element A, Element B, int N>
DEVICE void wgmma(auto& d, const Fragment& a, u64 b, int add) {
  FOR_EACH_PAIR(WGMMA_RS)
}

}  // namespace ptx
