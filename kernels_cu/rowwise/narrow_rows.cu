// out[r] = x[r] / factor in FP16, for a power of two that puts the row's largest value at the top
// of FP16's range. A GEMM of these rows multiplies its sums by the factor again, so no value in
// between can overflow. One CTA owns a row, and reads it twice, the second time from a cache.
#include "common/quantizer.cuh"

struct NarrowParams {
  const float* x;
  f16* out;
  float* factors;    // one for each slot
  const int* slots;  // each row's, or null if a row is its own slot
  const int* live;   // how many rows are in use, or null for all
  int x_stride, out_stride, columns;
};

extern "C" __global__ void __launch_bounds__(1024) narrow_rows(const NarrowParams p) {
  __shared__ float found[32];
  const i64 row = blockIdx.x;
  ptx::griddep_launch_and_wait();
  if (p.live && row >= *p.live) return;

  const float* x = p.x + row * p.x_stride;
  float amax = 0;
  for (int i = threadIdx.x; i < p.columns; i += blockDim.x) amax = fmaxf(amax, fabsf(x[i]));
  amax = lanes_max<32>(amax);
  if (lane_id() == 0) found[threadIdx.x / 32] = amax;
  __syncthreads();
  amax = lanes_max<32>(lane_id() < blockDim.x / 32 ? found[lane_id()] : 0.f);

  const int exponent = max((__float_as_int(amax) >> 23) - 14, 1);  // biased
  const float inverse = __int_as_float((254 - exponent) << 23);
  f16* out = p.out + row * p.out_stride;
  for (int i = threadIdx.x; i < p.columns; i += blockDim.x) out[i] = f16(x[i] * inverse);
  if (threadIdx.x == 0) p.factors[p.slots ? p.slots[row] : row] = __int_as_float(exponent << 23);
}
