// Where a tile's sums lie in the consumers' registers.
#pragma once
#include "gemm/pipeline.cuh"

// A thread's sums for each half of a tile. Which of the tile's two sides is the product's M decides
// what they stand for. Each warp takes 16 of that side's 128, and all of the other side.
enum class Side { tokens, weights };

template <Side M> struct Sums {
  static constexpr int SIZE = (M == Side::tokens ? HALF_ROWS : WIDEST_N) / 2;
  float at[2][SIZE] = {};
  u32 thread = threadIdx.x;

  // Makes the compiler work out anew what follows from `thread`. It would otherwise do so once,
  // and have too few registers to keep all of it through the main loop.
  DEVICE void forget_places() {
    ptx::pin(thread);
    __builtin_assume(thread < CONSUMERS);
  }

  DEVICE int warp() const { return thread / 32; }
  DEVICE int lane() const { return thread % 32; }
  DEVICE int m(int i) const { return warp() * 16 + lane() / 4 + 8 * (i / 2 % 2); }
  DEVICE int n(int i) const { return 8 * (i / 4) + 2 * (lane() % 4) + i % 2; }
  DEVICE int row(int i) const { return M == Side::tokens ? m(i) : n(i); }
  DEVICE int feature(int i) const { return M == Side::tokens ? n(i) : m(i); }

  // Whether sum i may belong to one of the tile's rows. It is the same in every thread.
  static DEVICE bool in_use(int i, int rows) { return M == Side::tokens || i / 8 * 16 < rows; }
};

// With weights as M a thread has two rows of each half: an upper one, and one eight below.
DEVICE int weight_row(int lower) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * lower; }
