// Joins the sums of the blocks that shared a tile's K.
//
// Each block leaves its sums in L2. Once all have, they are added in the order of K, so the result
// does not depend on who does it. One SM would take long to read a wide tile's, so the blocks
// linger for each other and then share the rows. If one tires of waiting, the last takes them all.
#pragma once
#include "gemm/sums.cuh"

constexpr int PARTIAL = CONSUMERS * ROWS / 4;  // the quads that a block has room for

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

// That share, for all consumers, once they have stored their sums.
DEVICE int2 meet(Shared& s, const Schedule& schedule, const Tile& tile, bool linger) {
  sync_consumers();
  if (uniform(threadIdx.x / 32) == 0)
    s.share = share_of_rows(schedule.counters + 1 + tile.partial, tile, linger);
  sync_consumers();
  return {uniform(s.share.x), uniform(s.share.y)};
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
  constexpr int QUADS = Sums<M>::SIZE / 2;
  const auto quad = [&](int q) { return &sums.at[q % 2][q / 2 * 4]; };
  const auto in_use = [&](int q) { return M == Side::tokens || q / 2 * 8 < tile.rows; };
  float4* partials = static_cast<float4*>(schedule.partials) + tile.partial * PARTIAL + sums.thread;

  float4* own = partials + tile.split * PARTIAL;
  UNROLL for (int q = 0; q < QUADS; ++q) {
    float* v = quad(q);
    if (in_use(q)) __stcg(own + q * CONSUMERS, float4{v[X], v[Y], v[Z], v[W]});
    v[0] = v[1] = v[2] = v[3] = 0.f;
  }
  const auto [first, rows] = meet(s, schedule, tile, M == Side::weights && tile.rows > 32);
  tile.row += first, tile.rows = rows;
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

// The same for the two blocks of a halved tile. The later one finishes it.
template <Side M>
DEVICE bool join_halves(Shared& s, const Schedule& schedule, const Tile& tile, Sums<M>& sums) {
  static_assert(HALVED_ROWS == 8, "a thread has one quad of each half");
  float4* partials = static_cast<float4*>(schedule.partials) + tile.partial * PARTIAL + sums.thread;
  const float* own = sums.at[0];
  __stcg(partials + tile.split * PARTIAL, float4{own[0], own[1], own[2], own[3]});
  if (meet(s, schedule, tile, false).y <= 0) return false;
  UNROLL for (int half = 0; half < 2; ++half) {
    const float4 quad = __ldcg(partials + half * PARTIAL);
    float* v = sums.at[half];
    v[0] = quad.x, v[1] = quad.y, v[2] = quad.z, v[3] = quad.w;
  }
  return true;
}
