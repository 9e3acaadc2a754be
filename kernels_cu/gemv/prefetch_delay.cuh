// Times the first loads of a planless layer's second GEMM, which starts beside the first GEMM.
//
// If the second filled its rings at once, it would only take bandwidth from the first, and the
// memory would then idle between the two (3 us on an H100). So each of its CTAs holds back until
// the first GEMM's CTA of the same number has read all its weights, and lowers a flag.
//
// A flag is only a hint. It orders no data, which griddep_wait does, and no CTA waits for it long.
#pragma once
#include "gemv/row_blocks.cuh"

template <GemvConfig C> class PrefetchDelay {
  static constexpr bool BESIDE = C.planless && __CUDA_ARCH__ >= 900;
  volatile int* const loading;
  const bool leads;  // this thread sets the flag, in the first GEMM
  bool follows;      // this CTA has yet to wait for it, in the second

 public:
  DEVICE PrefetchDelay(const Schedule& schedule, const GemvParams& v)
      : loading(v.loading + blockIdx.x),
        leads(BESIDE && !schedule.early && threadIdx.x == 0),
        follows(BESIDE && schedule.early) {}

  DEVICE void set(bool is_loading) const {
    if (leads) *loading = is_loading;
  }

  // The whole CTA calls it. Only the first call waits.
  DEVICE void wait() {
    constexpr int PATIENCE = 1024;  // in trips to L2
    if (!follows) return;
    NO_UNROLL for (int trips = 0; threadIdx.x == 0 && trips < PATIENCE && *loading; ++trips)
      __nanosleep(40);
    __syncthreads();
    follows = false;
  }
};
