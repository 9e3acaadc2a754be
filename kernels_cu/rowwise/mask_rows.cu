// out[t] = x[t] if token t has a local expert, and otherwise zeros. Both hold 16-bit values.
//
// A batch's padding may hold anything. This keeps it out of a scale that all tokens share.
#include "common/ids.cuh"
#include "rowwise/strip.cuh"

struct MaskConfig {
  IdConfig ids;  // how to read the ids
  bool aligned;  // the vectors are aligned, as strip.cuh describes
};

constexpr MaskConfig C = SETTINGS;

struct MaskParams {
  Extent extent;
  Matrices x, out;
  Ids ids;
};

extern "C" __global__ void mask_rows(const MaskParams p) {
  const Strip<C.aligned> s(p.extent, blockIdx.x);
  ptx::griddep_launch_and_wait();
  if (!s.exists) return;
  bool is_taken = false;
  for (int j = lane_id(); j < p.ids.k; j += 32)
    is_taken |= expert_at<C.ids>(p.ids, s.row * p.ids.k + j) < p.ids.experts;
  LaneVectors<bf16> values = {};
  if (__any_sync(ALL_LANES, is_taken)) s.load(p.x, values);
  UNROLL for (int i = 0; i < VECTORS; ++i) s.store(p.out, i, values[i]);
}
