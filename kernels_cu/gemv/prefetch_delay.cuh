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
  static constexpr bool BESIDE = __CUDA_ARCH__ >= 900;
  volatile int* const loading;         // the flag of each CTA
  bool must_wait = C.follows;

  DEVICE void set(bool is_loading) const {
    if (BESIDE && C.leads && threadIdx.x == 0) loading[blockIdx.x] = is_loading;
  }

  DEVICE void wait_for(int cta) const {
    constexpr int PATIENCE = 1024;  // in trips to L2
    NO_UNROLL for (int trips = 0; BESIDE && threadIdx.x == 0 && trips < PATIENCE; ++trips) {
      if (!loading[cta]) break;
      __nanosleep(40);
    }
    __syncthreads();
  }

 public:
  DEVICE PrefetchDelay(const GemvParams& source) : loading(source.loading) {}

  // For the first GEMM, as it starts to load and when it is through.
  DEVICE void raise_flag() const { set(true); }
  DEVICE void lower_flag() const { set(false); }

  // The whole CTA calls it. Only the first call waits.
  DEVICE void wait() {
    if (must_wait) wait_for(blockIdx.x);
    must_wait = false;
  }

  // Keeps a CTA of the first GEMM that has no work on its SM, for as long as CTA 0 is loading. If
  // it left before the second GEMM had started, its SM could get two CTAs of that, which would then
  // take twice as long.
  DEVICE void linger() const {
    if (BESIDE) __nanosleep(1000), wait_for(0);  // by when CTA 0 has raised its flag
  }
};
