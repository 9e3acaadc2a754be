// Joins the sums of the blocks that shared a tile's K.
//
// Each block leaves its sums in L2. Once all have, they are added in the order of K, so the result
// does not depend on who does it. One SM would take long to read a wide tile's, so the blocks
// linger for each other and then share the rows. If one tires of waiting, the last takes them all.
#pragma once
#include "gemm/sums.cuh"

// The first row and the number of rows that this block is to finish. One warp calls it.
DEVICE int2 share_of_rows(int* arrivals, const Tile& tile, bool linger) {
  constexpr int PATIENCE = 24, TIRED = 256;  // trips to L2; a flag beside the count
  const bool leads = lane_id() == 0;
  int seen = uniform(leads ? ptx::atom_inc_acq_rel(arrivals) + 1 : 0);
  const bool alone = seen == tile.splits + (linger ? TIRED : 0);
  NO_UNROLL for (int trips = 0; __all_sync(ALL_LANES, linger && seen < tile.splits); ++trips) {
    if (leads && trips >= PATIENCE) atomicCAS(arrivals, seen, seen + TIRED);
    seen = uniform(ptx::load_acquire(arrivals));
  }
  const int each = ceil_div(tile.rows, 16 * tile.splits) * 16, first = tile.split * each;
  if (alone) return {0, tile.rows};
  return {first, seen == tile.splits ? min(each, tile.rows - first) : 0};
}

// Narrows `tile` to the rows whose whole sums this block now holds, and returns whether it has any.
template <Side M>
DEVICE bool join_splits(Shared& s, const Schedule& schedule, Tile& tile, Sums<M>& sums) {
  const int splits = uniform(tile.splits);
  if (splits == 1) return true;

  // A thread's sums travel in quads, which alternate between the halves. A quad takes four
  // registers in a row, as products do. So for full FP8 tiles its pairs are swapped, or each sum
  // would share a register bank with its product, and take twice as long to add to.
  constexpr int X = PROMOTED && TOKENS_AS_M, Y = 1 - X, Z = 2 + X, W = 3 - X;
  constexpr int QUADS = Sums<M>::SIZE / 2, PARTIAL = CONSUMERS * ROWS / 4;
  const auto quad = [&](int q) { return &sums.at[q % 2][q / 2 * 4]; };
  const auto in_use = [&](int q) { return M == Side::tokens || q / 2 * 8 < tile.rows; };
  float4* partials = static_cast<float4*>(schedule.partials) + tile.partial * PARTIAL + sums.thread;

  float4* own = partials + tile.split * PARTIAL;
  UNROLL for (int q = 0; q < QUADS; ++q) {
    float* v = quad(q);
    if (in_use(q)) __stcg(own + q * CONSUMERS, float4{v[X], v[Y], v[Z], v[W]});
    v[0] = v[1] = v[2] = v[3] = 0.f;
  }
  sync_consumers();
  const bool linger = M == Side::weights && tile.rows > 32;
  if (uniform(sums.warp()) == 0)
    s.share = share_of_rows(schedule.counters + 1 + tile.partial, tile, linger);
  sync_consumers();
  const int first = uniform(s.share.x);
  tile.row += first, tile.rows = uniform(s.share.y);
  if (tile.rows <= 0) return false;

  // Each round is one trip to L2, so it loads as much as the free registers hold.
  constexpr int ROUND_QUADS = HOPPER ? 4 : 2, ROUND_SPLITS = ROWS <= 32 ? 8 : 4;
  partials += first / 4 * CONSUMERS;
  UNROLL for (int q = 0; q < QUADS; q += ROUND_QUADS) {
    if (!in_use(q)) break;
    NO_UNROLL for (int split = 0; split < splits; split += ROUND_SPLITS) {
      float4 parts[ROUND_SPLITS][ROUND_QUADS] = {};
      UNROLL for (int i = 0; i < ROUND_SPLITS; ++i)
        UNROLL for (int j = 0; j < ROUND_QUADS; ++j)
          if (split + i < splits)
            parts[i][j] = __ldcg(partials + (split + i) * PARTIAL + (q + j) * CONSUMERS);
      UNROLL for (const auto& part : parts)
        UNROLL for (int j = 0; j < ROUND_QUADS; ++j) {
          float* v = quad(q + j);
          v[X] += part[j].x, v[Y] += part[j].y, v[Z] += part[j].z, v[W] += part[j].w;
        }
    }
  }
  return true;
}
