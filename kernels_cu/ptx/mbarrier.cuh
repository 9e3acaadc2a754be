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

// Arrives in block `rank` of the cluster. It does not publish the caller's writes there.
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

// Writes `value` to `to` in block `rank` of the cluster, and then arrives at `b` there.
template <class T> DEVICE void send(T& to, const T& value, Barrier& b, int rank) {
  static_assert(alignof(T) == 16);
  u32 data, barrier;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(data) : "r"(shared_address(&to)), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(barrier) : "r"(shared_address(&b)), "r"(rank));
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
               ::"r"(barrier), "n"(sizeof(T)) : "memory");
  UNROLL for (int i = 0; i < sizeof(T) / 16; ++i) {
    const int4 v = reinterpret_cast<const int4*>(&value)[i];
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
        ::"r"(data + 16 * i), "r"(barrier), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
  }
}

}  // namespace ptx
