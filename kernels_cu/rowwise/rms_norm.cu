// out[r] = x[r] * w / sqrt(mean(v^2) + eps) in float32, where w = offset + weights[expert of r],
// and v is x[r] or, if the weight comes first, x[r] * w. `out` may be x.
// Reference: cumoe.reference.norm.
//
// One CTA owns a row, and reads it twice, the second time from a cache. The size of a CTA depends
// only on the row's length, so its sum runs in the same order in any batch.
#include "common/ids.cuh"
#include "common/matrices.cuh"

struct NormConfig {
  IdConfig ids;            // how to read the ids
  Element x, out, weight;  // the types of those arrays
  bool has_weight;         // if not, w is 1
  bool weight_first;
};

constexpr NormConfig C = SETTINGS;

// There is a CTA for each slot of `ids`. Outside the experts, each token has one slot, of expert 0.
struct NormParams {
  Matrices x, out, weights;  // with contiguous rows. `weights` has one for each expert
  const int* rows;           // each slot's row, or -1; or null, if that is the slot's own number
  Ids ids;
  int columns;
  float eps, offset;
};

DEVICE float warp_sum(float x) {
  UNROLL for (int step = 16; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// The sum over all threads, in every thread.
DEVICE float cta_sum(float x) {
  __shared__ float by_warp[32];
  x = warp_sum(x);
  if (lane_id() == 0) by_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_sum(lane_id() < blockDim.x / 32 ? by_warp[lane_id()] : 0.f);
}

// The vector of a row that starts at `column`, with zeros past the row's end.
template <Element E> DEVICE Eight<float> read(const Matrices& x, int row, int column, int columns) {
  return widen(load8(&element<Type<E>>(x, 0, row, column), columns - column));
}

extern "C" __global__ void __launch_bounds__(1024) rms_norm(const NormParams p) {
  ptx::griddep_launch_and_wait();
  const int row = p.rows ? p.rows[blockIdx.x] : int(blockIdx.x);
  if (row < 0) return;
  const int expert = expert_at<C.ids>(p.ids, blockIdx.x);

  const auto values = [&](int column, bool is_weighted) {
    Eight<float> x = read<C.x>(p.x, row, column, p.columns);
    if (C.has_weight && is_weighted) {
      const Eight<float> weight = read<C.weight>(p.weights, expert, column, p.columns);
      UNROLL for (int i = 0; i < 8; ++i) x.at[i] *= weight.at[i] + p.offset;
    }
    return x;
  };

  float squares = 0;
  for (int column = 8 * threadIdx.x; column < p.columns; column += 8 * blockDim.x) {
    const Eight<float> v = values(column, C.weight_first);
    UNROLL for (int i = 0; i < 8; ++i) squares = fmaf(v.at[i], v.at[i], squares);
  }
  const float factor = rsqrtf(__fdividef(cta_sum(squares), p.columns) + p.eps);

  using Out = Type<C.out>;
  for (int column = 8 * threadIdx.x; column < p.columns; column += 8 * blockDim.x) {
    Eight<float> y = values(column, true);
    UNROLL for (int i = 0; i < 8; ++i) y.at[i] *= factor;
    store8(&element<Out>(p.out, 0, row, column), p.columns - column, narrow<Out>(y));
  }
}
