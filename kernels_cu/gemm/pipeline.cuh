// Shared memory, and how the warps hand it to each other.
//
// The ring. Each stage has two mbarriers. The loaders wait on `empty`, fill the stage with one
// k-block, and signal `full`. The consumers wait on `full`, multiply, and signal `empty`. The ring
// runs on from tile to tile, so the next tile loads during the epilogue of this one.
//
// The queue. The scheduler writes each Tile into `queue` and signals `queued`. Every other warp
// reads all of them in order. The weight loader signals `wanted` when it is ready for one more.
#pragma once
#include "gemm/config.cuh"

// The queue needs no `empty` barriers, since it cannot overflow: the scheduler is at most one tile
// ahead of the loaders, and they are at most one tile for each stage ahead of the consumers.
constexpr int QUEUE = 16;

// Token scales and block scales load for a burst of eight k-blocks at a time, into longer rings of
// their own. That takes fewer of the issue cycles that the consumers need, and a token's eight
// scales fill one 32-byte sector.
constexpr int SCALE_BURST = 8, SCALE_STAGES = 16;

// One k-block of both operands. The 16-byte chunks of a row are swizzled as TMA writes them and
// wgmma reads them. Interleaved weights are free of bank conflicts as they are.
template <GemmConfig C> struct Stage {
  uint4 weights[2][SUBTILE_ROWS][C.weight_bytes / 16];
  uint4 tokens[C.slabs][C.rows][SLAB_BYTES / 16];

  DEVICE uint4& weight_chunk(int subtile, u32 row, u32 chunk) {
    if (C.interleaved) return *(&weights[subtile][0][0] + row / 8 * 32 + 8 * chunk + row % 8);
    return weights[subtile][row][chunk ^ (C.decoded ? row / 2 % 4 : row % 8)];
  }
  DEVICE uint4& token_chunk(u32 row, u32 chunk) {
    return tokens[chunk / 8][row][chunk % 8 ^ row % 8];
  }
};

// `pipeline` in cumoe/gpu/gemm/config.py adds up the same sizes, to choose the number of stages.
// C++ has no empty arrays, so one that is not needed keeps a single element.
template <GemmConfig C> struct Shared {
  static constexpr int PEERS = C.cluster_k - 1;
  Stage<C> ring[C.stages];
  uint4 staging[C.staging_rows][16];  // results on their way out: 128 16-bit features a row
  float4 inbox[PEERS ? PEERS : 1][PEERS ? C.finished_rows / 4 : 1][PEERS ? CONSUMERS : 1];
  StageScales<C.scale, C.table_scales, C.block_groups, SUBTILE_ROWS>
      scales[C.table_scales ? C.stages : SCALE_STAGES];
  StageScales<C.zero, C.has_zeros, C.block_groups, SUBTILE_ROWS> zeros[C.stages];
  // The padding of 4 starts each stage's scales in another bank.
  alignas(16) float token_scales[SCALE_STAGES][C.byte_tokens ? C.rows + 4 : 1];
  // Those of the tile that is being multiplied.
  float factors[2][C.has_factors ? SUBTILE_ROWS : 2], biases[2][SUBTILE_ROWS];
  Tile<C> queue[QUEUE];
  ptx::Barrier full[C.stages], empty[C.stages], queued[QUEUE], wanted;
  ptx::Barrier stored[2];  // the consumers have stored a tile: see handoff.cuh
  ptx::Barrier delivered;  // the peers of a cluster split-K have filled `inbox`
  int2 own_rows;           // the rows of a split tile that this CTA finishes

  // `full` counts one arrival for each operand that TMA loads, and one from each lane that copies.
  // `empty` counts the consumer warps of every CTA that a load writes to.
  DEVICE void init_barriers() {
    constexpr int LOADERS =
        C.hopper + C.tokens_by_tma + 32 * C.weight_lanes_copy + TOKEN_LOADERS * C.token_lanes_copy;
    UNROLL for (auto& barrier : full) ptx::mbarrier_init(barrier, LOADERS);
    UNROLL for (auto& barrier : empty) ptx::mbarrier_init(barrier, C.multicast * CONSUMERS / 32);
    UNROLL for (auto& barrier : queued) ptx::mbarrier_init(barrier, 1);
    ptx::mbarrier_init(wanted, 1);
    UNROLL for (auto& barrier : stored) ptx::mbarrier_init(barrier, CONSUMERS / 32);
    if (PEERS) ptx::mbarrier_init(delivered, 1);
    if (C.hopper) ptx::fence_mbarrier_init();
  }

  // A consumer warp is done with a stage. With multicast, lane r tells CTA r of the pair, since
  // both CTAs write to the stage. `really` is a predicate, which keeps main loops free of branches.
  DEVICE void release(int stage, bool really = true) {
    __syncwarp();
    really &= lane_id() < C.multicast;
    if (C.multicast == 1) ptx::mbarrier_arrive(empty[stage], really);
    else ptx::mbarrier_arrive_in(empty[stage], pair_start<C>() + lane_id() % C.multicast, really);
  }
};

// A warp's place in the ring, and in the rings of scales. `phase` flips each time round, and is the
// parity that the stage's barriers are waited on with.
template <GemmConfig C> struct PipelineState {
  int stage = 0, phase = 0, scale_stage = 0;

  DEVICE void advance() {
    if (++stage == C.stages) stage = 0, phase ^= 1;
    scale_stage = (scale_stage + 1) & (SCALE_STAGES - 1);
  }
};

// A consumer waits until its stage is full. Gathered tokens are written by cp.async, and wgmma may
// only read such writes after a fence.
template <GemmConfig C> DEVICE void wait_for_stage(Shared<C>& s, const PipelineState<C>& pipe) {
  ptx::mbarrier_wait(s.full[pipe.stage], pipe.phase);
  if (C.hopper && C.gather) ptx::fence_proxy_async();
}

// A warp's place in the queue. A tile stays valid until the warp asks for the next.
template <GemmConfig C> struct TileReader {
  u32 count = 0;
  const Tile<C>* tile;

  // Waits for the next tile, and returns whether there is one. The whole warp calls it. Without the
  // vote, ptxas takes the caller's loop for divergent, and uses no uniform registers in it.
  DEVICE bool next(Shared<C>& s) {
    const u32 at = count++;
    ptx::mbarrier_wait(s.queued[at % QUEUE], at / QUEUE % 2);
    tile = &s.queue[at % QUEUE];
    return __all_sync(ALL_LANES, tile->rows >= 0);
  }
};

DEVICE void sync_consumers() { ptx::bar_sync<1, CONSUMERS>(); }
