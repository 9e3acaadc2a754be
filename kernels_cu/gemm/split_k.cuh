// Joins the sums of the blocks that shared a tile's K. The last to finish adds all of them, its own
// included, in the order of K, so the result does not depend on who that is. Nobody waits.
#pragma once
#include "gemm/sums.cuh"

// Returns whether this block now holds the whole tile's sums.
template <Side M>
DEVICE bool join_splits(const Schedule& schedule, const Tile& tile, int rows, Sums<M>& sums) {
  const int splits = uniform(tile.splits);
  if (splits == 1) return true;

  // A thread's sums travel in quads, which alternate between the halves.
  constexpr int QUADS = Sums<M>::SIZE / 2, PARTIAL = CONSUMERS * ROWS / 4;
  const auto quad = [&](int q) { return &sums.at[q % 2][q / 2 * 4]; };
  const auto in_use = [&](int q) { return M == Side::tokens || q / 2 * 8 < rows; };
  float4* partials = static_cast<float4*>(schedule.partials) + tile.partial * PARTIAL + threadIdx.x;

  float4* own = partials + tile.split * PARTIAL;
  UNROLL for (int q = 0; q < QUADS; ++q) {
    float* v = quad(q);
    if (in_use(q)) __stcg(own + q * CONSUMERS, float4{v[0], v[1], v[2], v[3]});
    v[0] = v[1] = v[2] = v[3] = 0.f;
  }
  sync_consumers();
  int* arrivals = schedule.counters + 1 + tile.partial;
  const bool last = threadIdx.x == 0 && ptx::atom_inc_acq_rel(arrivals) == splits - 1;
  if (!ptx::bar_any<1, CONSUMERS>(last)) return false;

  // Each round is one trip to L2, so it loads as much as the free registers hold.
  constexpr int ROUND_QUADS = HOPPER ? 4 : 2, ROUND_SPLITS = ROWS <= 32 ? 8 : 4;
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
          v[0] += part[j].x, v[1] += part[j].y, v[2] += part[j].z, v[3] += part[j].w;
        }
    }
  }
  return true;
}
