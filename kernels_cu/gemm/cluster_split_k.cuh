// Cluster split-K, for a product with too few tiles to fill the GPU, such as a router's GEMM.
//
// All tiles run at once, each in a cluster of C.cluster_k CTAs that take equal parts of its K. So
// there is no tile list and no counter, and the partial sums go straight from CTA to CTA through
// distributed shared memory, which is quicker than the trip through L2 of split_k.cuh.
//
// With multicast, a cluster has two tiles, which are a matrix's only two row blocks by the same
// weights. Each part of K then goes to a pair of neighbouring CTAs.
#pragma once
#include "gemm/accumulators.cuh"

// The one tile of this CTA, which follows from its index.
template <GemmConfig C> DEVICE Tile<C> only_tile(const GemmParams& p) {
  const u32 job = blockIdx.x / (C.multicast * C.cluster_k);
  const u32 rank = blockIdx.x / C.multicast % C.cluster_k;
  const u32 per_block = ceil_div(u32(p.features), C.tile_features);
  const u32 block = job / per_block * C.multicast + blockIdx.x % C.multicast;
  const u32 blocks = ceil_div(u32(p.schedule.rows), C.rows), expert = block / blocks;
  const u32 skipped = block % blocks * C.rows, k_blocks = ceil_div(u32(p.columns), C.block_k);
  Tile<C> tile = {int(expert), int(expert * p.schedule.rows + skipped)};
  tile.rows = min(p.schedule.rows - int(skipped), C.rows);
  tile.feature = job % per_block * C.tile_features;
  tile.first_k_block = k_blocks * rank / C.cluster_k;
  tile.k_blocks = k_blocks * (rank + 1) / C.cluster_k - tile.first_k_block;
  tile.multicast = tile.evict_first = C.multicast > 1;
  return tile;
}

// A reduce-scatter over the cluster. Each CTA is sent the others' accumulators for its own
// C.finished_rows rows, and adds them in the order of K, so the bits do not depend on timing. This
// narrows `tile` to those rows, and returns whether there are any.
template <GemmConfig C>
DEVICE bool join_cluster(Shared<C>& s, Tile<C>& tile, Accumulators<C, true>& acc) {
  constexpr int QUADS = C.finished_rows / 4;  // that a thread has of one CTA's rows
  if (C.multicast == 1) ptx::cluster_wait();  // until every CTA has set up its `delivered` barrier
  const int rank = blockIdx.x / C.multicast % C.cluster_k, in_pair = blockIdx.x % C.multicast;
  const int rows = min(tile.rows - rank * C.finished_rows, C.finished_rows);
  pin<C.rows>(acc.at);  // Without this, ptxas serializes the main loop's wgmma.
  const auto mail = [&](int from, int to, int q) -> float4& {
    return s.inbox[from - (from > to)][q][acc.thread];
  };
  float4 own[QUADS] = {};
  UNROLL for (int q = 0; q < C.rows / 4; ++q) {
    const float* v = acc.quad(q);
    const float4 part = {v[0], v[1], v[2], v[3]};
    if (const int to = q / QUADS; to == rank) own[q % QUADS] = part;
    else if (q / 2 * 8 < tile.rows)
      ptx::send(mail(rank, to, q % QUADS), part, s.delivered, to * C.multicast + in_pair);
  }
  if (rows <= 0) return false;
  const int bytes = (C.cluster_k - 1) * ceil_div(rows, 8) * 2 * sizeof(s.inbox[0][0]);
  if (acc.thread == 0) ptx::mbarrier_arrive_expect(s.delivered, bytes);
  ptx::mbarrier_wait(s.delivered, 0);

  UNROLL for (int q = 0; q < QUADS; ++q) {
    float4 total = {};
    UNROLL for (int from = 0; from < C.cluster_k; ++from) {
      float4 part = own[q];
      if (from != rank) part = mail(from, rank, q);
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    float* v = acc.quad(q);
    v[0] = total.x, v[1] = total.y, v[2] = total.z, v[3] = total.w;
  }
  tile.row += rank * C.finished_rows, tile.rows = rows;
  return true;
}
