// For a batch with few tiles. The GPU runs all of them at once, each in a cluster of TEAM blocks
// that share its K. So there is no list and no counter, and sums go straight from block to block.
// With pairs, a cluster has two tiles of the same weights, and a matrix an even number of pieces.
#pragma once
#include "gemm/products.cuh"

// The block's only tile.
DEVICE Tile team_tile(const GemmParams& p) {
  const u32 job = blockIdx.x / (CLUSTER * TEAM), rank = team_rank();
  const u32 per_piece = ceil_div(u32(p.features), TILE_FEATURES);
  const u32 piece = job / per_piece * CLUSTER + cluster_rank();
  const u32 pieces = ceil_div(u32(p.schedule.rows), ROWS), expert = piece / pieces;
  const u32 skipped = piece % pieces * ROWS, steps = ceil_div(u32(p.columns), STEP_COLUMNS);
  Tile tile = {int(expert), int(expert * p.schedule.rows + skipped)};
  tile.rows = min(p.schedule.rows - int(skipped), ROWS);
  tile.feature = job % per_piece * TILE_FEATURES;
  tile.first_step = steps * rank / TEAM;
  tile.steps = steps * (rank + 1) / TEAM - tile.first_step;
  tile.multicast = CLUSTER > 1;
  tile.streamed = CLUSTER > 1 && pieces == CLUSTER;  // it slows a block that loads alone
  return tile;
}

// Each block is sent the others' sums for its own SHARE_ROWS, and adds them in the order of K. It
// narrows `tile` to those rows, and returns whether there are any.
template <Side M> DEVICE bool join_team(Shared& s, Tile& tile, Sums<M>& sums) {
  constexpr int QUADS = SHARE_ROWS / 4;  // for 8 rows, a thread has four sums in each half
  const auto quad = [&](int q) { return &sums.at[q % 2][q / 2 * 4]; };
  const int rank = team_rank(), rows = min(tile.rows - rank * SHARE_ROWS, SHARE_ROWS);
  pin<ROWS>(sums.at);  // or ptxas runs the main loop's products one at a time
  const auto mail = [&](int from, int to, int q) -> float4& {
    return s.inbox[from - (from > to)][q][sums.thread];
  };
  float4 own[QUADS] = {};
  UNROLL for (int q = 0; q < ROWS / 4; ++q) {
    const float* v = quad(q);
    const float4 part = {v[0], v[1], v[2], v[3]};
    if (const int to = q / QUADS; to == rank) own[q % QUADS] = part;
    else if (q / 2 * 8 < tile.rows)
      ptx::send(mail(rank, to, q % QUADS), part, s.delivered, to * CLUSTER + cluster_rank());
  }
  if (rows <= 0) return false;
  const int bytes = (TEAM - 1) * ceil_div(rows, 8) * 2 * sizeof(s.inbox[0][0]);
  if (sums.thread == 0) ptx::mbarrier_arrive_expect(s.delivered, bytes);
  ptx::mbarrier_wait(s.delivered, 0);

  UNROLL for (int q = 0; q < QUADS; ++q) {
    float4 total = {};
    UNROLL for (int from = 0; from < TEAM; ++from) {
      float4 part = own[q];
      if (from != rank) part = mail(from, rank, q);
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    float* v = quad(q);
    v[0] = total.x, v[1] = total.y, v[2] = total.z, v[3] = total.w;
  }
  tile.row += rank * SHARE_ROWS, tile.rows = rows;
  return true;
}
