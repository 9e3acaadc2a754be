// Passes the memory from the first GEMM of a layer with no plan to the second, which starts beside
// it. If the second filled its rings at once, the memory would idle between the two. So each of
// its blocks holds back until the first's block of the same number is through its weights.
//
// A flag is only a hint. It orders no data, as griddep_wait does, and no block waits for it long.
#pragma once
#include "gemv/pieces.cuh"

class Relay {
  static constexpr bool BESIDE = ROUTED && __CUDA_ARCH__ >= 900;
  static_assert(!ROUTED || TEAM == 1);

  volatile int* const loading;
  const bool leads;
  bool follows;

 public:
  DEVICE Relay(const Schedule& schedule, const GemvParams& v)
      : loading(v.loading + blockIdx.x),
        leads(BESIDE && !schedule.early && threadIdx.x == 0),
        follows(BESIDE && schedule.early) {}

  DEVICE void set(bool is_loading) const {
    if (leads) *loading = is_loading;
  }

  // The whole block calls it. Only the first call waits.
  DEVICE void wait() {
    constexpr int PATIENCE = 1024;  // trips to L2
    if (!follows) return;
    NO_UNROLL for (int trips = 0; threadIdx.x == 0 && trips < PATIENCE && *loading; ++trips)
      __nanosleep(40);
    __syncthreads();
    follows = false;
  }
};
