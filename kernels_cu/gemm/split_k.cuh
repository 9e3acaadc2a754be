// Joins the accumulators of the CTAs that shared a tile of the last wave.
//
// Each CTA stores its accumulators to Schedule::partials, where they stay in L2, and counts itself
// in. Once all have, the parts are added in the order of K, so the bits do not depend on which CTA
// adds them. The last to arrive does that for a narrow tile. One SM would take long to read all
// parts of a wide tile, so there the CTAs linger for each other, and then share out the rows. A CTA
// may not wait without end, since the others need not be resident. If one gives up, it leaves a
// flag, and the last to arrive takes all the rows.
#pragma once
#include "gemm/accumulators.cuh"

template <GemmConfig C, bool SWAP_AB> struct SplitTile {
  static constexpr int PARTIAL = CONSUMERS * C.rows / 4;  // the quads that each CTA has room for
  Shared<C>& s;
  const Schedule& schedule;
  Tile<C>& tile;
  Accumulators<C, SWAP_AB>& acc;

  // Counts this CTA in, and returns the first row and the number of rows that it is to finish. One
  // warp calls it.
  DEVICE int2 arrive(int* arrivals, bool linger) const {
    constexpr int PATIENCE = 24, GAVE_UP = 256;  // in trips to L2; the flag beside the count
    const bool leads = lane_id() == 0;
    int seen = uniform(leads ? ptx::atom_inc_acq_rel(arrivals) + 1 : 0);
    const bool alone = seen == tile.splits + (linger ? GAVE_UP : 0);
    NO_UNROLL for (int trips = 0; __all_sync(ALL_LANES, linger && seen < tile.splits); ++trips) {
      if (leads && trips >= PATIENCE) atomicCAS(arrivals, seen, seen + GAVE_UP);
      seen = uniform(ptx::load_acquire(arrivals));
    }
    const int each = ceil_div(tile.rows, 16 * tile.splits) * 16, first = tile.split * each;
    if (alone) return {0, tile.rows};
    return {first, seen == tile.splits ? min(each, tile.rows - first) : 0};
  }

  // The same for all consumers, once each has stored its accumulators.
  DEVICE int2 meet(bool linger) const {
    sync_consumers();
    if (uniform(threadIdx.x / 32) == 0)
      s.own_rows = arrive(schedule.counters + 1 + tile.partial, linger);
    sync_consumers();
    return {uniform(s.own_rows.x), uniform(s.own_rows.y)};
  }

  // For a tile that is split along K, or not at all. Narrows `tile` to the rows whose whole sums
  // this CTA now holds, and returns whether there are any.
  DEVICE bool join_k() {
    const int splits = uniform(tile.splits);
    if (splits == 1) return true;

    // A 16-byte access needs four registers in a row, which fixes each accumulator's register bank.
    // An MMA's products lie in a row too. So for full FP8 tiles the pairs of a quad are swapped.
    // Otherwise each accumulator would share a bank with its product, and the main loop's FFMAs
    // would take twice as long.
    constexpr int X = C.promoted && C.unswapped, Y = 1 - X, Z = 2 + X, W = 3 - X;
    constexpr int QUADS = Accumulators<C, SWAP_AB>::SIZE / 2;
    const auto in_use = [&](int q) { return !SWAP_AB || q / 2 * 8 < tile.rows; };
    auto* partials = static_cast<float4*>(schedule.partials) + tile.partial * PARTIAL + acc.thread;

    float4* own = partials + tile.split * PARTIAL;
    UNROLL for (int q = 0; q < QUADS; ++q) {
      float* v = acc.quad(q);
      if (in_use(q)) __stcg(own + q * CONSUMERS, float4{v[X], v[Y], v[Z], v[W]});
      v[0] = v[1] = v[2] = v[3] = 0.f;
    }
    const auto [first, rows] = meet(SWAP_AB && tile.rows > 32);
    tile.row += first, tile.rows = rows;
    if (tile.rows <= 0) return false;

    // Each round waits for one trip to L2, so it loads as much as the free registers hold.
    constexpr int ROUND_QUADS = C.hopper && C.ctas_per_sm == 1 ? 4 : 2;
    constexpr int ROUND_SPLITS = C.ctas_per_sm == 2 ? 2 : C.rows <= 32 ? 8 : 4;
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
            float* v = acc.quad(q + j);
            v[X] += part[j].x, v[Y] += part[j].y, v[Z] += part[j].z, v[W] += part[j].w;
          }
      }
    }
    return true;
  }

  // For a tile that is split by subtile. With 8 rows, a thread has one quad of each. The later of
  // its two CTAs gathers both subtiles, since the activation may need gate and up together, and
  // is the one for which this returns true.
  DEVICE bool join_subtiles() {
    auto* partials = static_cast<float4*>(schedule.partials) + tile.partial * PARTIAL + acc.thread;
    const float* own = acc.at[0];
    __stcg(partials + tile.split * PARTIAL, float4{own[0], own[1], own[2], own[3]});
    if (meet(false).y <= 0) return false;
    UNROLL for (int subtile = 0; subtile < 2; ++subtile) {
      const float4 quad = __ldcg(partials + subtile * PARTIAL);
      float* v = acc.at[subtile];
      v[0] = quad.x, v[1] = quad.y, v[2] = quad.z, v[3] = quad.w;
    }
    return true;
  }
};
