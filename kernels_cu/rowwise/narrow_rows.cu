// out[r] = x[r] / factor in FP16, for a power of two that puts the row's largest value at the top
// of FP16's range. A GEMM of these rows multiplies its sums by the factor again, so no value in
// between can overflow. One CTA owns a row, and reads it twice, the second time from a cache.
#include "common/matrices.cuh"
#include "common/quantizer.cuh"

struct NarrowConfig {
  Element source;  // of x
};

constexpr NarrowConfig C = SETTINGS;

struct NarrowParams {
  Matrices x, out;
  float* factors;   // one for each row
  const int* live;  // how many rows are in use, or null for all
  int columns;
};

extern "C" __global__ void __launch_bounds__(1024) narrow_rows(const NarrowParams p) {
  const int row = blockIdx.x;
  ptx::griddep_launch_and_wait();
  if (p.live && row >= *p.live) return;

  const auto x = [&](int i) { return float(element<Type<C.source>>(p.x, 0, row, i)); };
  float amax = 0;
  for (int i = threadIdx.x; i < p.columns; i += blockDim.x) amax = fmaxf(amax, fabsf(x(i)));
  amax = cta_max(amax);

  const int exponent = max((__float_as_int(amax) >> 23) - 14, 1);  // biased
  const float inverse = __int_as_float((254 - exponent) << 23);
  f16* out = &element<f16>(p.out, 0, row, 0);
  for (int i = threadIdx.x; i < p.columns; i += blockDim.x) out[i] = f16(x(i) * inverse);
  if (threadIdx.x == 0) p.factors[row] = __int_as_float(exponent << 23);
}
