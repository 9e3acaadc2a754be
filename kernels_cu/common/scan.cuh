// Prefix sums over a warp or a CTA.
#pragma once

// The sum of this lane's value and those of the lanes before it.
DEVICE int warp_scan(int sum) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane_id() >= step) sum += below;
  }
  return sum;
}

// Running totals across rounds in which every thread of the CTA offers one value.
struct CtaScan {
  int total = 0;

  // The sum of all values offered before this thread's. Every thread of the CTA calls it.
  DEVICE int exclusive(int value) {
    __shared__ int warp_totals[32];
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const int sum = warp_scan(value);
    __syncthreads();
    if (lane_id() == 31) warp_totals[warp] = sum;
    __syncthreads();
    const int other = lane_id() < warps ? warp_totals[lane_id()] : 0;
    const int before = total + __reduce_add_sync(ALL_LANES, lane_id() < warp ? other : 0);
    total += __reduce_add_sync(ALL_LANES, other);
    return before + sum - value;
  }
};
