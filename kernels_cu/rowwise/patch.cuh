// A thread block's share of a matrix, where more values share a scale than a warp holds.
// Its segments are dealt out to the threads in rounds, row by row.
#pragma once
#include "rowwise/segment.cuh"

// How each matrix is cut up. The last patch on either axis may be short.
struct Patches {
  int matrix_rows, rows, columns;
  Divisor down, across;  // the patches of a matrix
  Divisor segments;      // in a row of a patch
  int rounds;
  int split;            // several patches lie in one block
  int rows_own_scales;  // a patch is a block of one row, so a dead one has no scale
};

struct Patch {
  int matrix, top, bottom, left, right;

  DEVICE Patch(const Patches& patches, int matrix_columns, u32 number) {
    left = pop_digit(number, patches.across) * patches.columns;
    top = pop_digit(number, patches.down) * patches.rows;
    matrix = number;
    right = left + min(patches.columns, matrix_columns - left);
    bottom = top + min(patches.rows, patches.matrix_rows - top);
  }

  // The calling thread's segment. It may lie below the patch, and then does not exist.
  template <int LANES> DEVICE Segment segment(const Patches& patches, int round) const {
    u32 number = round * (blockDim.x / LANES) + threadIdx.x / LANES;
    const int index = pop_digit(number, patches.segments);
    Segment s(matrix, top + number, left, right, index, LANES);
    s.exists = s.row < bottom;
    return s;
  }
};

// The largest of the threads' magnitudes, in every thread. A kernel may call it once.
DEVICE float block_max(float magnitude) {
  __shared__ u32 by_warp[32];  // positive floats order as their bits do
  by_warp[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, __float_as_uint(magnitude));
  __syncthreads();
  const u32 own = lane_id() < blockDim.x / 32 ? by_warp[lane_id()] : 0;
  return __uint_as_float(__reduce_max_sync(ALL_LANES, own));
}
