// Where a tile's sums lie in the consumers' registers.
#pragma once
#include "gemm/pipeline.cuh"

// A thread's sums for each half of a tile. Which of the tile's two sides is the product's M decides
// what they stand for. Each warp takes 16 of that side's 128, and all of the other side.
enum class Side { tokens, weights };

template <Side M> struct Sums {
  static constexpr int SIZE = (M == Side::tokens ? HALF_ROWS : WIDEST_N) / 2;
  float at[2][SIZE] = {};

  static DEVICE int m(int i) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * (i / 2 % 2); }
  static DEVICE int n(int i) { return 8 * (i / 4) + 2 * (lane_id() % 4) + i % 2; }
  static DEVICE int row(int i) { return M == Side::tokens ? m(i) : n(i); }
  static DEVICE int feature(int i) { return M == Side::tokens ? n(i) : m(i); }

  // Whether sum i may belong to one of the tile's rows. It is the same in every thread.
  static DEVICE bool in_use(int i, int rows) { return M == Side::tokens || i / 8 * 16 < rows; }
};

// With weights as M a thread has two rows of each half: the `upper` one, and one eight below.
DEVICE int weight_row(int lower) { return Sums<Side::weights>::feature(2 * lower); }
