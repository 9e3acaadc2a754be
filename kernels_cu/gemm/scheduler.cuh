// The scheduler warp. One in each cluster draws tickets from a counter in global memory, turns them
// into tiles, and queues those for the other warps, until no ticket is left.
//
// A job is one tile for each CTA of a cluster. Jobs run L2 group by L2 group, with the row blocks
// innermost, so that the clusters which need the same weights ask L2 for them at the same time.
//
// A ticket is a job, except in the last wave, which would leave SMs idle. Its jobs are split along
// K, if K is long, into as many tickets as fill the GPU: see split_k.cuh. Under batch invariance
// they are split by subtile instead, if at all, so that each sum stays in one CTA.
//
// A batched product's jobs are all alike, so without counters they are dealt out in turn.
#pragma once
#include "gemm/cluster_split_k.cuh"
#include "gemm/handoff.cuh"

template <GemmConfig C> struct Scheduler {
  // Joining a split tile costs a round trip of its accumulators through L2. That takes about as
  // long as so many k-blocks, and longer with more rows, so no part may be shorter.
  static constexpr int LEAST_SPLIT_K = C.rows <= 32 ? 9 : 12, LEAST_BY_SUBTILE = 12;

  const Schedule& schedule;
  // `block_jobs` are those of one row block. `whole_jobs` come before the last wave, and each of
  // the others is so many `splits`.
  int clusters, features, k_blocks, block_jobs, whole_jobs, splits, tickets;
  bool by_subtile;

  DEVICE Scheduler(const GemmParams& p) : schedule(p.schedule), clusters(gridDim.x / C.multicast) {
    features = p.features, k_blocks = ceil_div(p.columns, C.block_k);
    block_jobs = ceil_div(p.features, C.multicast * C.tile_features);
    const int jobs = row_block_count(schedule, C.rows) * block_jobs, last_wave = jobs % clusters;
    by_subtile = C.may_split_subtiles && schedule.max_splits == 1 && k_blocks >= LEAST_BY_SUBTILE;
    const int useful = by_subtile ? 2 : min(k_blocks / LEAST_SPLIT_K, schedule.max_splits);
    splits = schedule.counters ? max(min(clusters / max(last_wave, 1), useful), 1) : 1;
    whole_jobs = jobs - last_wave;
    tickets = whole_jobs + last_wave * splits;
  }

  // How many of an L2 group's row blocks run in pairs, which share their weights by multicast and
  // so run in lockstep. In FP8, a tile of over SHORT_ROWS takes as long as a full one. So the last
  // pair is broken up if its rows fit one full tile and one short one. An only pair is kept, since
  // its weights are then read just once.
  static DEVICE int paired_blocks(const L2Group& group, int blocks) {
    constexpr int SHORT_ROWS = 80;
    const bool broken = C.promoted && C.unswapped && C.multicast == 2 && blocks > 2 &&
                        blocks % 2 == 0 && group.rows <= (blocks - 1) * C.rows + SHORT_ROWS;
    return (blocks / C.multicast - broken) * C.multicast;
  }

  // Gives `tile` the rows of one row block of an L2 group. The blocks share the rows equally, in
  // units of 16, so that neither CTA of a pair waits for the other. But where full tiles have a
  // faster loop, all blocks are full except the last, or the last pair.
  static DEVICE void cut(Tile<C>& tile, const L2Group& group, int block, int blocks, int paired) {
    const int full = C.unswapped ? blocks - (paired == blocks ? C.multicast : 1) : 0;
    if (block < full) {
      tile.row = group.row + block * C.rows;
      tile.rows = C.rows;
      return;
    }
    const int units = ceil_div(group.rows - full * C.rows, 16);
    const int each = units / (blocks - full), extra = units % (blocks - full);
    const int place = block - full, begin = full * C.rows + 16 * (place * each + min(place, extra));
    tile.row = group.row + begin;
    tile.rows = min(16 * (each + (place < extra)), group.rows - begin);
  }

  // The tile of a ticket, for CTA `rank` of the cluster. Its features may lie past the last.
  DEVICE Tile<C> tile(int ticket, int rank) const {
    Tile<C> tile = {.k_blocks = k_blocks, .splits = 1};
    int job = ticket;
    if (const int late = ticket - whole_jobs; late >= 0) {
      job = whole_jobs + late / splits;
      tile.split = late % splits;
      tile.splits = splits;
      tile.partial = (late - tile.split) * C.multicast + rank * splits;
      if (!by_subtile) {
        tile.first_k_block = k_blocks * tile.split / splits;
        tile.k_blocks = k_blocks * (tile.split + 1) / splits - tile.first_k_block;
      }
    }

    const L2Group group = l2_group_of(schedule, job / block_jobs, C.rows);
    const int blocks = ceil_div(group.rows, C.rows), local = job - group.first_block * block_jobs;

    // Each `blocks` consecutive jobs cover all rows of the L2 group by C.multicast weight tiles.
    // The two CTAs of a cluster take a pair of row blocks and share one weight tile. A row block
    // that has no partner is taken by both CTAs, each with a weight tile of its own.
    const int index = local % blocks, paired = paired_blocks(group, blocks);
    const int pairs = paired / C.multicast;
    const bool in_pair = index < paired;
    const int weight_tile = local / blocks * C.multicast + (in_pair ? index / pairs : rank);
    cut(tile, group, in_pair ? index % pairs * C.multicast + rank : index, blocks, paired);
    tile.expert = group.expert;
    tile.l2_group = group.first_block, tile.l2_group_blocks = blocks;
    tile.feature = weight_tile * C.tile_features;
    tile.by_subtile = by_subtile && tile.splits > 1 && tile.rows <= 8;
    if (by_subtile && !tile.by_subtile) {  // With too many rows, the first CTA takes it all.
      if (tile.split > 0) tile.feature = features;
      tile.splits = 1;
    }
    tile.multicast = C.multicast > 1 && in_pair;
    // Weights that are read once should not push a layer's tokens out of L2. But what L2 fetches
    // ahead may then be evicted before its use. That costs more than it saves where a load takes
    // only 64 bytes of each row, and in a dense or batched product.
    const bool may_evict = C.interleaved || !C.decoded && !is_batched(schedule);
    tile.evict_first = blocks <= C.multicast && may_evict;
    return tile;
  }
};

// Lane r of the cluster's first CTA works for CTA r. A cluster's first ticket is its own number. It
// draws another only when its weight loader wants one, so work goes to the clusters that are free.
// But drawing takes two trips to L2, which is longer than a short K lasts, so there it draws ahead.
template <GemmConfig C> DEVICE void schedule(Shared<C>& s, const GemmParams& p) {
  constexpr int SERVED = C.cluster_k > 1 ? 1 : C.multicast;  // With split-K each serves itself.
  constexpr u32 LANES = (1 << SERVED) - 1;
  constexpr int SHORT_K_BLOCKS = 4;
  const int rank = lane_id();
  if (blockIdx.x % SERVED != 0) return ptx::griddep_launch_dependents();
  if (rank >= SERVED) return;
  u32 sent = 0;
  const auto send = [&](const Tile<C>& tile) {
    const u32 at = sent++ % QUEUE;
    if constexpr (SERVED > 1) {
      ptx::mbarrier_arrive_expect_in(s.queued[at], rank, sizeof(tile));
      ptx::send(s.queue[at], tile, s.queued[at], rank);
    } else {
      s.queue[at] = tile;
      ptx::mbarrier_arrive(s.queued[at]);
    }
  };
  if constexpr (C.cluster_k > 1) {
    const Tile<C> tile = only_tile<C>(p);
    wait_for_tokens(p.schedule);
    ptx::griddep_launch_dependents();
    return send(tile), send({.rows = -1});
  }
  if (p.schedule.dependency == ON_ALL) ptx::griddep_wait();

  const Scheduler<C> scheduler(p);
  const bool draws_ahead = scheduler.k_blocks <= SHORT_K_BLOCKS;
  const auto wait_until_wanted = [&] {
    if (sent > 0) ptx::mbarrier_wait(s.wanted, (sent - 1) % 2);
  };
  // The next kernel's CTAs then start as soon as there is room. See Dependency in params.cuh.
  const auto let_next_start = [&] {
    if (blockIdx.x == 0 && !is_batched(p.schedule)) ptx::griddep_wait();
    ptx::griddep_launch_dependents();
  };
  for (int ticket = blockIdx.x / C.multicast; ticket < scheduler.tickets;) {
    const Tile<C> tile = scheduler.tile(ticket, rank);
    if (__any_sync(LANES, tile.feature < p.features)) {
      wait_until_wanted(), send(tile);
      sent == 1 ? let_next_start() : count_finished(s, p.schedule, sent - 2);
    }
    if (scheduler.tickets <= scheduler.clusters || tile.splits > 1) break;
    if (!p.schedule.counters) {
      ticket += scheduler.clusters;
      continue;
    }
    if (!draws_ahead) wait_until_wanted();
    wait_for_tokens(p.schedule);  // The previous kernel may be the one that clears the counters.
    if (rank == 0) ticket = scheduler.clusters + atomicAdd(p.schedule.counters, 1);
    ticket = __shfl_sync(LANES, ticket, 0);
  }
  wait_until_wanted(), send({.rows = -1});
  sent == 1 ? let_next_start() : count_finished(s, p.schedule, sent - 2);
}
