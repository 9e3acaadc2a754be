// Warpgroup matrix multiplication from shared memory. sm_90a.
//
// Warp w of the four holds rows 16w to 16w + 15 of the result. With g = lane / 4 and t = lane % 4,
// register i is row g + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * t + i % 2.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

// Describes rows of 128 bytes with the 128-byte swizzle, which start on a multiple of 1024 bytes.
// Adding 2 moves it 32 bytes along the rows.
DEVICE u64 descriptor(const void* rows) {
  return (shared_address(rows) & 0x3FFFF) >> 4 | 0x40000040ull << 32;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups but the newest PENDING.
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define REGISTERS_8 "%3, %4, %5, %6"
#define REGISTERS_16 REGISTERS_8 ", %7, %8, %9, %10"
#define REGISTERS_32 REGISTERS_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define REGISTERS_48 REGISTERS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define REGISTERS_64 REGISTERS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define REGISTERS_80 REGISTERS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define REGISTERS_96 REGISTERS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define REGISTERS_112 REGISTERS_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define REGISTERS_128 REGISTERS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define REGISTERS_144 REGISTERS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define REGISTERS_160 REGISTERS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"

#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define OPERANDS_8 FOUR(0)
#define OPERANDS_16 OPERANDS_8, FOUR(4)
#define OPERANDS_32 OPERANDS_16, FOUR(8), FOUR(12)
#define OPERANDS_48 OPERANDS_32, FOUR(16), FOUR(20)
#define OPERANDS_64 OPERANDS_48, FOUR(24), FOUR(28)
#define OPERANDS_80 OPERANDS_64, FOUR(32), FOUR(36)
#define OPERANDS_96 OPERANDS_80, FOUR(40), FOUR(44)
#define OPERANDS_112 OPERANDS_96, FOUR(48), FOUR(52)
#define OPERANDS_128 OPERANDS_112, FOUR(56), FOUR(60)
#define OPERANDS_144 OPERANDS_128, FOUR(64), FOUR(68)
#define OPERANDS_160 OPERANDS_144, FOUR(72), FOUR(76)

// The inputs are listed as outputs so that they come first, and keep their numbers for every N.
#define INSTRUCTION(n, types, transposes)                                                    \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n   \
               types " {" REGISTERS_##n "}, %0, %1, p, 1, 1" transposes ";}"                 \
               : "+l"(a), "+l"(b), "+r"(add), OPERANDS_##n)

#define WIDTH(n)                                                                             \
  if constexpr (N == n && is_same<T, e4m3>) INSTRUCTION(n, "k32.f32.e4m3.e4m3", "");         \
  if constexpr (N == n && is_same<T, bf16>) INSTRUCTION(n, "k16.f32.bf16.bf16", ", 0, 0");   \
  if constexpr (N == n && is_same<T, f16>) INSTRUCTION(n, "k16.f32.f16.f16", ", 0, 0");

// d[64, N] = a[64, 32 bytes] @ b[N, 32 bytes].T + (add ? d : 0), in the first N / 2 registers.
template <class T, int N, int SIZE> DEVICE void wgmma(float (&d)[SIZE], u64 a, u64 b, int add) {
  static_assert((N == 8 || N % 16 == 0) && N <= 160 && N <= 2 * SIZE);
  WIDTH(8) WIDTH(16) WIDTH(32) WIDTH(48) WIDTH(64) WIDTH(80)
  WIDTH(96) WIDTH(112) WIDTH(128) WIDTH(144) WIDTH(160)
}

}  // namespace ptx
