// Passes the memory from the first GEMM of a layer with no plan to the second, which starts beside
// it. If the second filled its rings at once, the memory would idle between the two. So each of
// its blocks holds back until the first's block of the same number is through its weights.
//
// A flag orders no data: griddep_wait does. A stale one only moves the start, and each ends as 0.
#pragma once
#include "gemv/pieces.cuh"

class Relay {
  volatile int* const loading;
  const bool leads, follows;

 public:
  DEVICE Relay(const Schedule& schedule, const GemvParams& v)
      : loading(v.loading + blockIdx.x),
        leads(ROUTED && !schedule.early && threadIdx.x == 0),
        follows(ROUTED && schedule.early) {}

  DEVICE void set(bool is_loading) const {
    if (leads) *loading = is_loading;
  }

  // The whole block calls it.
  DEVICE void wait() const {
    if (!follows) return;
    while (threadIdx.x == 0 && *loading) __nanosleep(40);
    __syncthreads();
  }
};
