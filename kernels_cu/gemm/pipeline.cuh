// Shared memory, and how the warps of a cluster hand it to each other.
#pragma once
#include "gemm/tile.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"

// The scheduler is at most one tile ahead of the loaders, and they are STAGES ahead at most.
constexpr int QUEUE = 16;
static_assert(QUEUE >= STAGES + 2);

// The scales of tokens and of blocks load eight steps at a time, into rings of their own. That
// takes fewer of the issue slots that the consumers need, and a token's eight fill a sector.
constexpr int SCALE_RUN = 8, SCALE_SLOTS = 16;
static_assert(SCALE_SLOTS >= SCALE_RUN + STAGES);

constexpr bool TOKEN_SCALES = TOKEN_BITS == 8;

// What does not load by TMA is copied by the lanes of the loaders.
constexpr bool TOKENS_BY_TMA = HOPPER && !GATHER;
constexpr bool TOKEN_LANES_COPY = !TOKENS_BY_TMA || TOKEN_SCALES;
constexpr bool WEIGHT_LANES_COPY = !HOPPER || BLOCK_SCALES || TABLE;

// Rows are swizzled as TMA and wgmma do it, in chunks of 16 bytes. Tiled weights need no swizzle.
struct Stage {
  uint4 weights[2][HALF_ROWS][WEIGHT_BYTES / 16];
  uint4 tokens[SLABS][ROWS][SLAB_BYTES / 16];

  DEVICE uint4& weight_chunk(int half, u32 row, u32 chunk) {
    if (TILED) return *(&weights[half][0][0] + row / 8 * 32 + 8 * chunk + row % 8);
    return weights[half][row][chunk ^ (DECODED ? row / 2 % 4 : row % 8)];
  }
  DEVICE uint4& token_chunk(u32 row, u32 chunk) {
    return tokens[chunk / 8][row][chunk % 8 ^ row % 8];
  }
};

template <class T, bool TABLED> struct alignas(16) StageScales {
  T at[TABLED ? STEP_GROUPS : 1][2][TABLED ? HALF_ROWS : 1];
};

struct Shared {
  Stage ring[STAGES];
  uint4 staging[STAGING_ROWS][16];  // results on their way out: 128 16-bit features a row
  float4 inbox[TEAM > 1 ? TEAM - 1 : 1][TEAM > 1 ? SHARE_ROWS / 4 : 1][TEAM > 1 ? CONSUMERS : 1];
  StageScales<Scale, TABLE> scales[TABLE ? STAGES : SCALE_SLOTS];
  StageScales<Zero, ZEROS> zeros[STAGES];
  alignas(16) float token_scales[SCALE_SLOTS][TOKEN_SCALES ? ROWS + 4 : 1];
  float factors[2][HALF_ROWS], biases[2][HALF_ROWS];  // of the tile that is being multiplied
  Tile queue[QUEUE];
  ptx::Barrier full[STAGES], empty[STAGES], queued[QUEUE], wanted, delivered;
  int2 share;  // of the rows of a split tile

  DEVICE void init_barriers() {
    constexpr int LOADERS =
        HOPPER + TOKENS_BY_TMA + 32 * WEIGHT_LANES_COPY + TOKEN_LOADERS * TOKEN_LANES_COPY;
    UNROLL for (auto& barrier : full) ptx::mbarrier_init(barrier, LOADERS);
    UNROLL for (auto& barrier : empty) ptx::mbarrier_init(barrier, CLUSTER * CONSUMERS / 32);
    UNROLL for (auto& barrier : queued) ptx::mbarrier_init(barrier, 1);
    ptx::mbarrier_init(wanted, 1);
    if (TEAM > 1) ptx::mbarrier_init(delivered, 1);
    if (HOPPER) ptx::fence_mbarrier_init();
  }
};

static_assert(sizeof(Shared) <= SHARED_BYTES, "see shared_bytes in cumoe/gpu/gemm/config.py");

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

// CLUSTER neighbours, one or a pair, share each load of weights. A cluster has TEAM of those.
DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }
DEVICE int team_rank() { return blockIdx.x / CLUSTER % TEAM; }
DEVICE int pair_start() { return team_rank() * CLUSTER; }

DEVICE void sync_consumers() { ptx::bar_sync<1, CONSUMERS>(); }

// A consumer warp is done with a stage. Both blocks of a pair may write it, so both are told.
DEVICE void release(Shared& s, int stage, bool really = true) {
  __syncwarp();
  really &= lane_id() < CLUSTER;
  if (CLUSTER == 1) ptx::mbarrier_arrive(s.empty[stage], really);
  else ptx::mbarrier_arrive_in(s.empty[stage], pair_start() + lane_id() % CLUSTER, really);
}
