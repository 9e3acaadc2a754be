// Where a tile's accumulators lie in the consumers' registers.
//
// An MMA's M is fixed, at 64 for a warpgroup, but its N may be any multiple of 8. So most tiles run
// with swap-AB: the weights are operand A, on the M side, and the tokens are operand B, with an N
// that just covers the tile's real rows. Only A can come from registers, so this is also how
// decoded weights go straight to the tensor core.
//
// A tile that is nearly full may run unswapped, with the tokens on the M side. Shared memory is
// then read less, and a thread needs the scales of two tokens, not of one token in every four.
#pragma once
#include "gemm/pipeline.cuh"

// Each of the eight consumer warps has 16 of the M side's 128, and all of the N side.
template <GemmConfig C, bool SWAP_AB> struct Accumulators {
  static constexpr int SIZE = (SWAP_AB ? C.swapped_rows : SUBTILE_ROWS) / 2;
  float at[2][SIZE] = {};  // for each subtile
  u32 thread = threadIdx.x;

  // Makes the compiler work out anew all that follows from `thread`. Otherwise it hoists the
  // epilogue's indices out of the loop over tiles, and has too few registers for the main loop.
  DEVICE void forget_indices() {
    ptx::pin(thread);
    __builtin_assume(thread < CONSUMERS);
  }

  // Where accumulator i lies in the MMA's result (see ptx/wgmma.cuh), and so in the subtile.
  DEVICE int warp() const { return thread / 32; }
  DEVICE int lane() const { return thread % 32; }
  DEVICE int m(int i) const { return warp() * 16 + lane() / 4 + 8 * (i / 2 % 2); }
  DEVICE int n(int i) const { return 8 * (i / 4) + 2 * (lane() % 4) + i % 2; }
  DEVICE int row(int i) const { return SWAP_AB ? n(i) : m(i); }
  DEVICE int feature(int i) const { return SWAP_AB ? m(i) : n(i); }

  // Whether accumulator i may belong to one of a tile's `rows`. It is the same in every thread.
  static DEVICE bool in_use(int i, int rows) { return !SWAP_AB || i / 8 * 16 < rows; }

  // Accumulators travel between CTAs in quads of four, which alternate between the subtiles. With
  // swap-AB, quads 2j and 2j + 1 are all that a thread has of token rows 8j to 8j + 7.
  DEVICE float* quad(int q) { return &at[q % 2][q / 2 * 4]; }
};

// With swap-AB a thread has two weight rows of each subtile: an upper one, and one eight below it.
DEVICE int weight_row(int lower) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * lower; }

// Pins the accumulators of MMAs that are N wide. That keeps the compiler from moving their reads
// and writes across the start of an asynchronous MMA, or across the wait for one.
template <int N, class D, int PARTS, int SIZE> DEVICE void pin(D (&d)[PARTS][SIZE]) {
  UNROLL for (auto& part : d)
    UNROLL for (int i = 0; i < N / 2; ++i) ptx::pin(part[i]);
}
