// Shared memory, and how the warps of a cluster hand it to each other.
#pragma once
#include "gemm/params.cuh"
#include "ptx/grid.cuh"

// The scheduler is at most one tile ahead of the loaders, and they are STAGES ahead at most.
constexpr int QUEUE = 8;
static_assert(QUEUE >= STAGES + 2);

// Scales load eight steps at a time, so that a row's fill one sector, into a ring of their own.
constexpr int SCALE_RUN = 8, SCALE_SLOTS = 16;
static_assert(SCALE_SLOTS >= SCALE_RUN + STAGES);

constexpr int STAGING_ROWS = ROWS < 64 ? ROWS : 64;

struct Stage {
  u8 weights[2][HALF_ROWS][STEP_BYTES];
  u8 tokens[ROWS][STEP_BYTES];
};

struct alignas(16) StepScales {
  float tokens[ROWS], halves[2];
};

struct Shared {
  Stage ring[STAGES];
  uint4 staging[STAGING_ROWS][16];  // results on their way out: 128 16-bit features a row
  StepScales scales[SCALED ? SCALE_SLOTS : 1];
  Tile queue[QUEUE];
  ptx::Barrier full[STAGES], empty[STAGES], queued[QUEUE], wanted;

  DEVICE void init_barriers() {
    constexpr int TMA_LOADERS = GATHER ? 1 : 2, COPIERS = GATHER || SCALED ? TOKEN_LOADERS : 0;
    UNROLL for (auto& barrier : full) ptx::mbarrier_init(barrier, TMA_LOADERS + COPIERS);
    UNROLL for (auto& barrier : empty) ptx::mbarrier_init(barrier, CLUSTER * CONSUMERS / 32);
    UNROLL for (auto& barrier : queued) ptx::mbarrier_init(barrier, 1);
    ptx::mbarrier_init(wanted, 1);
    ptx::fence_mbarrier_init();
  }
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "see Tile.shared_bytes in cumoe/tiles.py");

// A warp's place in the ring, which runs on from tile to tile.
struct Cursor {
  int stage = 0, phase = 0, slot = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
    slot = (slot + 1) & (SCALE_SLOTS - 1);
  }
};

// A warp's place in the queue. A tile stays valid until the warp asks for the next.
struct TileReader {
  u32 count = 0;
  const Tile* tile;

  // Waits for the next tile, and returns whether there is one. The whole warp calls it. Without
  // the vote ptxas takes the caller's loop for divergent, and uses no uniform registers in it.
  DEVICE bool next(Shared& s) {
    const u32 at = count++;
    ptx::mbarrier_wait(s.queued[at % QUEUE], at / QUEUE % 2);
    tile = &s.queue[at % QUEUE];
    return __all_sync(ALL_LANES, tile->rows >= 0);
  }
};

DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }
DEVICE void sync_consumers() { ptx::bar_sync<1, CONSUMERS>(); }

// A consumer warp is done with a stage. Both blocks of a cluster may write it, so both are told.
DEVICE void release(Shared& s, int stage) {
  __syncwarp();
  if (lane_id() >= CLUSTER) return;
  if (CLUSTER == 1) ptx::mbarrier_arrive(s.empty[stage]);
  else ptx::mbarrier_arrive(s.empty[stage], lane_id());
}
