// The shape of a tile, and what follows from it and the operands. See cumoe/gpu/gemm/config.py.
//
// Constants: ROWS, STAGES, CLUSTER, BOX_ROWS, STAGING_ROWS, SHARED_BYTES, TOKENS_AS_M, TEAM.
#pragma once
#include "gemm/params.cuh"

constexpr int HALF_ROWS = 128;
constexpr int TILE_FEATURES = GATED ? HALF_ROWS : 2 * HALF_ROWS;

// A step is the part of K in one stage. Its tokens are one or two slabs of 128 bytes a row.
constexpr int SLAB_BYTES = 128;
constexpr bool DECODED = WEIGHT_BITS < TOKEN_BITS;
constexpr int WEIGHT_BYTES = DECODED ? 64 : 128;
constexpr int STEP_COLUMNS = WEIGHT_BYTES * 8 / WEIGHT_BITS;
constexpr int SLABS = STEP_COLUMNS * TOKEN_BITS / 8 / SLAB_BYTES;
constexpr int STEP_GROUPS = GROUP < STEP_COLUMNS ? STEP_COLUMNS / GROUP : 1;

// With tokens as wgmma's M side, a thread needs two token scales instead of one for every four
// rows, and shared memory is read less. So tiles that are nearly full run that way, if they can.
constexpr int WIDEST_N = !TOKENS_AS_M ? ROWS : PROMOTED ? ROWS - 32 : ROWS - 16;

// The rows that each block of a team finishes.
constexpr int SHARE_ROWS = ceil_div(ROWS, 8 * TEAM) * 8;

// Where K may not be split, two blocks can take a half each of a tile with very few rows.
constexpr bool HALVING = HOPPER && ROWS <= 32 && TEAM == 1;
constexpr int HALVED_ROWS = 8;

constexpr int CONSUMERS = 256, TOKEN_LOADERS = 64, THREADS = 384;

// One block's work: up to ROWS rows by two halves of weights, over a range of K.
struct alignas(16) Tile {
  int expert, row;
  int rows;  // negative when there is no more work
  int feature;
  int first_step, steps;
  int split, splits;  // which of the blocks that share this tile, and how many do
  int halved;         // they share its halves, not its K. Each holds its own in the place of half 0
  int partial;        // where the first of them leaves its sums
  int multicast;      // the other block of the cluster has the same weights
  int streamed;       // L2 should give them up first: see Scheduler::tile

  // Half 1 is the same features of the second matrix, or the next features of the only one.
  DEVICE int first_feature(int half) const { return feature + (GATED ? 0 : half * HALF_ROWS); }

  // The half whose weights and scales belong in a place of a stage.
  DEVICE int half_in(int place) const { return HALVING && halved ? split : place; }
};
