// Programmatic dependent launch, clusters, and the division of a CTA into roles. Before sm_90 a
// kernel starts only when the previous one has ended, so the griddep functions do nothing.
#pragma once

namespace ptx {

// Waits until the kernel before this one is complete and its writes are visible. Loads through
// `const __restrict__` or __ldg may be hoisted above it, so earlier kernels' output takes neither.
DEVICE void griddep_wait() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start once every CTA has called this or exited.
DEVICE void griddep_launch_dependents() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

// How most small kernels begin: the next kernel may set itself up while this one waits and runs.
DEVICE void griddep_launch_and_wait() { griddep_launch_dependents(), griddep_wait(); }

// The other way round: the next kernel then knows that all before this one are complete. Even so it
// is started early, while every SM still has its CTA of this one. Later, an SM that is already free
// could get two of its CTAs, and another none.
DEVICE void griddep_wait_and_launch() { griddep_wait(), griddep_launch_dependents(); }

// A barrier for the cluster's threads that have not exited. It orders no memory but the set-up of
// barriers that fence_mbarrier_init has published.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void cluster_sync() { cluster_arrive(), cluster_wait(); }

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// True in one lane of the warp. Unlike a test of the lane, it tells ptxas that only one runs.
DEVICE bool elect() {
  int elected = lane_id() == 0;
  if constexpr (__CUDA_ARCH__ >= 900)
    asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int ID, int THREADS> DEVICE void bar_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "n"(THREADS) : "memory");
}

// Adds one, ordered after the caller's earlier writes and before its later reads, GPU-wide.
DEVICE int atom_inc_acq_rel(int* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
               : "=r"(before) : "l"(counter) : "memory");
  return before;
}

// Adds to a counter, ordered after the caller's earlier writes and those that it has waited for.
DEVICE void red_add_release(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

DEVICE int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

template <int REGISTERS> DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Emits no instruction. The compiler must have `x` in a register here, and forgets what it knew of
// it. So work on `x` is neither moved across this point nor repeated after it.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(auto& x) { asm volatile("" : "+r"(x)::"memory"); }

// Emits no instruction. The compiler must have worked out `x` by here.
DEVICE void need(const void* x) { asm volatile("" ::"l"(x)); }

}  // namespace ptx
