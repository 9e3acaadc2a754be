// A warp's matrix multiplication. sm_80; FP8 needs sm_89.
//
// With g = lane / 4 and t = lane % 4, accumulator i is row g + 8 * (i / 2), column 2 * t + i % 2.
#pragma once
#include "ptx/mbarrier.cuh"

// A thread's share of operand A, 16 rows of 32 bytes. Word i is row g + 8 * (i % 2), from byte
// 16 * (i / 2) + 4 * t. wgmma takes the same.
using Fragment = u32[4];

namespace ptx {

// Loads four matrices of 8 rows by 16 bytes. Lanes 8i to 8i + 7 give the rows of matrix i.
DEVICE void ldmatrix(Fragment& m, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)));
}

// The pairs of types that tensor cores multiply: A, B, the asm constraint of the accumulators, the
// instruction's K, and its types. Then come the immediates of wgmma that exist for the pair: the
// signs of both operands, and whether an operand in shared memory is transposed.
#define FOR_EACH_PAIR(X)                                            \
  X(BF16, BF16, "+f", "k16", ".f32", ".bf16.bf16", ", 1, 1", ", 0") \
  X(FP16, FP16, "+f", "k16", ".f32", ".f16.f16", ", 1, 1", ", 0")   \
  X(E4M3, E4M3, "+f", "k32", ".f32", ".e4m3.e4m3", ", 1, 1", "")    \
  X(E4M3, E5M2, "+f", "k32", ".f32", ".e4m3.e5m2", ", 1, 1", "")    \
  X(E5M2, E4M3, "+f", "k32", ".f32", ".e5m2.e4m3", ", 1, 1", "")    \
  X(E5M2, E5M2, "+f", "k32", ".f32", ".e5m2.e5m2", ", 1, 1", "")    \
  X(INT8, INT8, "+r", "k32", ".s32", ".s8.s8", "", "")

#define MMA(first, second, c, k, sum, operands, signs, transposed)          \
  if constexpr (A == first && B == second)                                  \
    asm volatile("mma.sync.aligned.m16n8" k ".row.col" sum operands sum     \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
        : c(d[0]), c(d[1]), c(d[2]), c(d[3])                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));

// d[16, 8] += a[16, 32 bytes] @ b[8, 32 bytes].T. Word i of `b` is row g, from byte 16 * i + 4 * t.
template <Element A, Element B> DEVICE void mma(auto* d, const Fragment& a, const u32* b) {
  FOR_EACH_PAIR(MMA)
}

}  // namespace ptx
