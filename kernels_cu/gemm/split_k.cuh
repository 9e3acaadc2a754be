// Joins the sums of the blocks that shared a tile's K. The last to finish adds all of them, its own
// included, in the order of K, so the result does not depend on who that is. Nobody waits.
#pragma once
#include "gemm/mainloop.cuh"

// Returns whether this block now holds the whole tile's sums.
template <Side M> DEVICE bool join_splits(const Schedule& schedule, const Tile& tile, int rows, Sums<M>& sums) {
  const int splits = uniform(tile.splits);
  if (splits == 1) return true;
  constexpr int QUADS = Sums<M>::SIZE / 4, PARTIAL = CONSUMERS * ROWS / 4;
  float4* partials = reinterpret_cast<float4*>(schedule.partials) + tile.partial * PARTIAL + threadIdx.x;
  const auto for_each_quad = [&](auto visit) {
    UNROLL for (int q = 0; q < QUADS; ++q)
      UNROLL for (int half = 0; half < 2; ++half)
        visit(&sums.at[half][4 * q], (2 * q + half) * CONSUMERS, M == Side::tokens || 8 * q < rows);
  };

  float4* own = partials + tile.split * PARTIAL;
  for_each_quad([&](float* v, int offset, bool used) {
    if (used) __stcg(own + offset, float4{v[0], v[1], v[2], v[3]});
    v[0] = v[1] = v[2] = v[3] = 0.f;
  });
  sync_consumers();
  int* arrivals = schedule.counters + 1 + tile.partial;
  const bool last = threadIdx.x == 0 && ptx::atom_inc_acq_rel(arrivals) == splits - 1;
  if (!ptx::bar_any<1, CONSUMERS>(last)) return false;

  constexpr int AT_ONCE = QUADS <= 2 ? 4 : 1;
  NO_UNROLL for (int first = 0; first < splits; first += AT_ONCE)
    UNROLL for (int split = first; split < first + AT_ONCE; ++split)
      for_each_quad([&](float* v, int offset, bool used) {
        const float4 part = used && split < splits ? __ldcg(partials + split * PARTIAL + offset) : float4{};
        v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
      });
  return true;
}
