// A warp's matrix multiplication. sm_80; FP8 needs sm_89.
//
// With g = lane / 4 and t = lane % 4, sum i is row g + 8 * (i / 2), column 2 * t + i % 2.
#pragma once
#include "ptx/mbarrier.cuh"

// A thread's share of 16 rows of 32 bytes. Word i is row g + 8 * (i % 2), from byte
// 16 * (i / 2) + 4 * t. wgmma takes the same.
using Fragment = u32[4];

namespace ptx {

// Loads four matrices of 8 rows by 16 bytes. Lanes 8i to 8i + 7 give the rows of matrix i.
DEVICE void ldmatrix(Fragment& m, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)));
}

#define TYPES(first, second, c, types)                                                        \
  if constexpr (is_same<A, first> && is_same<B, second>)                                      \
    asm volatile("mma.sync.aligned.m16n8" types                                               \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
        : c(d[0]), c(d[1]), c(d[2]), c(d[3])                                                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));

// d[16, 8] += a[16, 32 bytes] @ b[8, 32 bytes].T. Word i of `b` is row g, from byte 16 * i + 4 * t.
template <class A, class B, class D> DEVICE void mma(D* d, const Fragment& a, const u32* b) {
  TYPES(bf16, bf16, "+f", "k16.row.col.f32.bf16.bf16.f32")
  TYPES(f16, f16, "+f", "k16.row.col.f32.f16.f16.f32")
  TYPES(e4m3, e4m3, "+f", "k32.row.col.f32.e4m3.e4m3.f32")
  TYPES(e4m3, e5m2, "+f", "k32.row.col.f32.e4m3.e5m2.f32")
  TYPES(e5m2, e4m3, "+f", "k32.row.col.f32.e5m2.e4m3.f32")
  TYPES(e5m2, e5m2, "+f", "k32.row.col.f32.e5m2.e5m2.f32")
  TYPES(i8, i8, "+r", "k32.row.col.s32.s8.s8.s32")
}

#undef TYPES

}  // namespace ptx
