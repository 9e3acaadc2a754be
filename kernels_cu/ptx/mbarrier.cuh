// Barriers in shared memory. A phase ends when its arrivals and its expected bytes are all in.
// sm_80; bytes and clusters need sm_90.
#pragma once

namespace ptx {

struct Barrier {
  u64 state;
};

DEVICE u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

DEVICE void mbarrier_init(Barrier& b, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&b)), "r"(arrivals));
}

DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
DEVICE void mbarrier_wait(Barrier& b, int parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait"
#else
#define POLL "mbarrier.test_wait"
#endif
  asm volatile("{.reg .pred p; L: " POLL ".parity.shared::cta.b64 p, [%0], %1; @!p bra L;}"
               ::"r"(shared_address(&b)), "r"(parity) : "memory");
}

// `really` becomes a predicate, which keeps main loops free of branches.
DEVICE void mbarrier_arrive(Barrier& b, bool really = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
               ::"r"(shared_address(&b)), "r"(int(really)) : "memory");
}

// Arrives in CTA `rank` of the cluster. It does not publish the caller's writes there.
DEVICE void mbarrier_arrive_in(Barrier& b, int rank, bool really) {
  asm volatile("{.reg .pred p; .reg .b32 a; setp.ne.b32 p, %2, 0;"
               " mapa.shared::cluster.u32 a, %0, %1;"
               " @p mbarrier.arrive.shared::cluster.b64 _, [a];}"
               ::"r"(shared_address(&b)), "r"(rank), "r"(int(really)) : "memory");
}

DEVICE void mbarrier_arrive_expect(Barrier& b, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(&b)), "r"(bytes) : "memory");
}

// Arrives once the caller's earlier cp.async copies have landed.
DEVICE void cp_async_mbarrier_arrive(Barrier& b) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
               ::"r"(shared_address(&b)) : "memory");
}

// Where something of this CTA's lies in CTA `rank` of the cluster.
DEVICE u32 address_in(const void* own, int rank) {
  u32 theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(shared_address(own)), "r"(rank));
  return theirs;
}

// Arrives at `b` in CTA `rank`, which then waits for so many bytes to be sent.
DEVICE void mbarrier_arrive_expect_in(Barrier& b, int rank, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
               ::"r"(address_in(&b, rank)), "r"(bytes) : "memory");
}

// Writes `value` to `to` in CTA `rank`, and counts its bytes on `b` there.
template <class T> DEVICE void send(T& to, const T& value, Barrier& b, int rank) {
  const u32 data = address_in(&to, rank), barrier = address_in(&b, rank);
  const int* v = reinterpret_cast<const int*>(&value);
#define STORE "st.async.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (sizeof(T) == 8)
    asm volatile(STORE ".v2.b32 [%0], {%2, %3}, [%1];"
                 ::"r"(data), "r"(barrier), "r"(v[0]), "r"(v[1]) : "memory");
  else
    UNROLL for (int i = 0; i < sizeof(T) / 4; i += 4)
      asm volatile(STORE ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                   ::"r"(data + 4 * i), "r"(barrier), "r"(v[i]), "r"(v[i + 1]), "r"(v[i + 2]),
                     "r"(v[i + 3]) : "memory");
}

}  // namespace ptx
