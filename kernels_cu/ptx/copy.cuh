// Copies into shared memory and into L2. TMA and stmatrix need sm_90.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// L2 policies, as `createpolicy` encodes them.
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Loads the box at `corner` (innermost axis first), and counts its bytes on `b`.
DEVICE void tma_load(void* to, const TensorMap& map, int3 corner, Barrier& b, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      ::"r"(shared_address(to)), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
        "r"(shared_address(&b)), "l"(policy) : "memory");
}

// The same, into the cluster's CTAs `first` and `first + 1`. Each counts the bytes on its own `b`.
DEVICE void tma_multicast(void* to, const TensorMap& map, int3 corner, Barrier& b, u64 policy,
                          int first) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %7, %6;"
      ::"r"(shared_address(to)), "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z),
        "r"(shared_address(&b)), "l"(policy), "h"(u16(0b11 << first)) : "memory");
}

// Asks L2 for such a box.
DEVICE void tma_prefetch(const TensorMap& map, int3 corner, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
               ::"l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "l"(policy));
}

DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Asks L2 for a range whose start and size are multiples of 16 bytes, if the GPU can.
DEVICE void bulk_prefetch(const void* from, int bytes) {
  if constexpr (__CUDA_ARCH__ >= 900)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Fills 16 bytes: `bytes` of them from memory, and the rest with zeros.
DEVICE void cp_async_16(void* to, const void* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// If `really`, copies 16 bytes if they exist, or else zeros. L2 fetches all 256 bytes around them.
DEVICE void cp_async_ahead(void* to, const void* from, bool exists, bool really) {
  asm volatile("{.reg .pred p, q; setp.eq.b32 p, %2, 0; setp.ne.b32 q, %3, 0;"
               " @q cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}"
               ::"r"(shared_address(to)), "l"(from), "r"(int(exists)), "r"(int(really)) : "memory");
}

DEVICE void cp_async_4(void* to, const void* from, bool really = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}"
               ::"r"(shared_address(to)), "l"(from), "r"(int(really)) : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the newest PENDING.
template <int PENDING> DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Orders ordinary writes to shared memory, cp.async's included, before reads by wgmma.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for writes to global memory, before loads by TMA. sm_90.
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Stores 16 bytes to global memory, if `really`. An assignment would be split into narrower stores,
// and an `if` would become a branch that holds back the load which feeds it.
DEVICE void store_16(void* to, const uint4& v, bool really) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}"
               ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int(really)) : "memory");
}

// Stores four 8x8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the rows of matrix i.
template <bool TRANSPOSE> DEVICE void stmatrix(void* row, const u32 (&m)[4]) {
  if (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
}

}  // namespace ptx
