// Turns tickets into tiles. One warp of each cluster draws tickets until there are none left.
//
// A job is one tile for each block of a cluster. Jobs run expert by expert, with a band's rows
// innermost, so that the clusters that need the same weights ask for them at the same time.
// The jobs of the last, partial wave are split along K, if it is long, until they fill the GPU. If
// the bits may not depend on the batch, they are at most halved, so each sum stays in one block.
#pragma once
#include "gemm/team.cuh"

// A split costs a round trip of the tile's sums through L2, which takes longer for more rows.
constexpr int LEAST_SPLIT_STEPS = ROWS <= 32 ? 9 : 12, LEAST_HALVED_STEPS = 12;

// How many of a band's pieces share weights with a neighbour, and so run in lockstep with it.
// In FP8, a tile of over SHORT_ROWS takes as long as a full one. So the last pair is parted, if its
// rows fit a full tile and a short one. An only pair is not, since its weights may be `streamed`.
DEVICE int paired_pieces(const Band& band, int pieces) {
  constexpr int SHORT_ROWS = 80;
  const bool parted = PROMOTED && TOKENS_AS_M && CLUSTER == 2 && pieces > 2 && pieces % 2 == 0 &&
                      band.rows <= (pieces - 1) * ROWS + SHORT_ROWS;
  return (pieces / CLUSTER - parted) * CLUSTER;
}

// Cuts `piece` out of a band, in units of 16 rows. Those in lockstep get equal shares. Where full
// tiles have a faster loop, only a last pair shares; otherwise all do.
DEVICE void cut_piece(Tile& tile, const Band& band, int piece, int pieces, int paired) {
  const int full = TOKENS_AS_M ? pieces - (paired == pieces ? CLUSTER : 1) : 0;
  if (piece < full) {
    tile.row = band.row + piece * ROWS;
    tile.rows = ROWS;
    return;
  }
  const int units = ceil_div(band.rows - full * ROWS, 16);
  const int each = units / (pieces - full), extra = units % (pieces - full);
  const int place = piece - full, begin = full * ROWS + 16 * (place * each + min(place, extra));
  tile.row = band.row + begin;
  tile.rows = min(16 * (each + (place < extra)), band.rows - begin);
}

struct Scheduler {
  const Schedule& schedule;
  int clusters, features, steps, jobs_per_piece, whole_jobs, splits, tickets;
  bool halving;

  DEVICE Scheduler(const GemmParams& p) : schedule(p.schedule), clusters(gridDim.x / CLUSTER) {
    features = p.features, steps = ceil_div(p.columns, STEP_COLUMNS);
    jobs_per_piece = ceil_div(p.features, CLUSTER * TILE_FEATURES);
    const int jobs = piece_count(schedule, ROWS) * jobs_per_piece, last_wave = jobs % clusters;
    halving = HALVING && schedule.max_splits == 1 && steps >= LEAST_HALVED_STEPS;
    const int useful = halving ? 2 : min(steps / LEAST_SPLIT_STEPS, schedule.max_splits);
    splits = max(min(clusters / max(last_wave, 1), useful), 1);
    whole_jobs = jobs - last_wave;
    tickets = whole_jobs + last_wave * splits;
  }

  DEVICE Tile tile(int ticket, int rank) const {
    Tile tile = {.steps = steps, .splits = 1};
    int job = ticket;
    if (const int late = ticket - whole_jobs; late >= 0) {
      job = whole_jobs + late / splits;
      tile.split = late % splits;
      tile.splits = splits;
      tile.partial = (late - tile.split) * CLUSTER + rank * splits;
      if (!halving) {
        tile.first_step = steps * tile.split / splits;
        tile.steps = steps * (tile.split + 1) / splits - tile.first_step;
      }
    }

    const Band band = band_of(schedule, job / jobs_per_piece, ROWS);
    const int pieces = ceil_div(band.rows, ROWS), local = job - band.first_piece * jobs_per_piece;

    // Each run of `pieces` jobs covers CLUSTER weight tiles. The blocks of a cluster take adjacent
    // pieces and share the weights; a lone piece is taken by both, each with weights of its own.
    const int turn = local % pieces, paired = paired_pieces(band, pieces), pairs = paired / CLUSTER;
    const bool in_pair = turn < paired;
    const int weight_tile = local / pieces * CLUSTER + (in_pair ? turn / pairs : rank);
    cut_piece(tile, band, in_pair ? turn % pairs * CLUSTER + rank : turn, pieces, paired);
    tile.expert = band.expert;
    tile.feature = weight_tile * TILE_FEATURES;
    tile.halved = halving && tile.splits > 1 && tile.rows <= HALVED_ROWS;
    if (halving && !tile.halved) {  // the first block takes all of it
      if (tile.split > 0) tile.feature = features;  // past the end, so it is never sent
      tile.splits = 1;
    }
    tile.multicast = CLUSTER > 1 && in_pair;
    // Weights that are read once should not push a layer's tokens out of L2. But what L2 fetches
    // ahead may then go before its use, which costs more with narrow loads or in a lone product.
    tile.streamed = pieces <= CLUSTER && (TILED || !DECODED && !schedule.experts);
    return tile;
  }
};

// Lane r works for block r. A ticket is drawn only when `wanted`, so idle clusters get them first.
DEVICE void schedule(Shared& s, const GemmParams& p) {
  constexpr int SERVED = TEAM > 1 ? 1 : CLUSTER;  // each block of a team knows its own tile
  constexpr u32 LANES = (1 << SERVED) - 1;
  const int rank = lane_id();
  if (blockIdx.x % SERVED != 0 || rank >= SERVED) return;
  u32 sent = 0;
  const auto send = [&](const Tile& tile) {
    const u32 at = sent++ % QUEUE;
    if constexpr (SERVED > 1) {
      ptx::mbarrier_arrive_expect_in(s.queued[at], rank, sizeof(Tile));
      ptx::send(s.queue[at], tile, s.queued[at], rank);
    } else {
      s.queue[at] = tile;
      ptx::mbarrier_arrive(s.queued[at]);
    }
  };
  if constexpr (TEAM > 1) {
    const Tile tile = team_tile(p);
    ptx::griddep_wait();
    return send(tile), send({.rows = -1});
  }
  if (!p.schedule.early) ptx::griddep_wait();

  const Scheduler scheduler(p);
  for (int ticket = blockIdx.x / CLUSTER; ticket < scheduler.tickets;) {
    const Tile tile = scheduler.tile(ticket, rank);
    if (__any_sync(LANES, tile.feature < p.features)) {
      send(tile);
      ptx::mbarrier_wait(s.wanted, (sent - 1) % 2);
    }
    if (scheduler.tickets <= scheduler.clusters || tile.splits > 1) break;
    ptx::griddep_wait();  // the last kernel may be the one that clears the counters
    if (rank == 0) ticket = scheduler.clusters + atomicAdd(p.schedule.counters, 1);
    ticket = __shfl_sync(LANES, ticket, 0);
  }
  send({.rows = -1});
  ptx::griddep_launch_dependents();  // the next GEMM can set up while this one's last steps load
}
