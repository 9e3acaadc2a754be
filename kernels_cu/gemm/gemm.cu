// out[r] = activation(a[r] @ w[e].T + bias[e]) for each row r of each expert e.
//
// Dense, batched and grouped products, and both GEMMs of the fused layer, are this one persistent
// kernel with different tile lists. Weights are read where they lie, as [experts, features, K].
// A tile is two halves of 128 weight rows (gate and up, if GATED) by up to ROWS rows. The width of
// the multiplication is fitted to each tile's real rows, so one kernel serves any routing.
//
//   warps 0-7      consumers    mainloop.cuh, split_k.cuh or team.cuh, epilogue.cuh
//   warp 8         scheduler    scheduler.cuh
//   warp 9         loader       load_weights.cuh
//   warps 10, 11   loaders      load_tokens.cuh
//
// Constants: see params.cuh and tile.cuh. Reference: cumoe.reference.matmul.
#include "gemm/epilogue.cuh"
#include "gemm/load_tokens.cuh"
#include "gemm/load_weights.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"

// Hopper moves registers from the producers to the consumers.
constexpr int CONSUMER_REGISTERS = PROMOTED || ROWS > 128 ? 224 : 216;
constexpr int PRODUCER_REGISTERS = 504 - 2 * CONSUMER_REGISTERS;

struct TensorMaps {
  ptx::TensorMap halves[2], tokens;
};

template <Side M>
DEVICE void compute_tile(Shared& s, Cursor& at, const GemmParams& p, const Tile& tile, int rows) {
  Sums<M> sums;
  fetch_factors(s, p, tile);
  const int steps = uniform(tile.steps);
  const bool halved = HALVING && uniform(tile.halved);
  if (!halved) multiply<(M == Side::tokens ? HALF_ROWS : 8), 2>(s, at, steps, rows, sums);
  else if constexpr (HALVING) multiply<HALVED_ROWS, 1>(s, at, steps, rows, sums);
  Tile finished = tile;
  finished.rows = rows;
  sums.forget_places();
  share_factors<M>();
  bool has_rows;
  if (TEAM > 1 && CLUSTER == 1) ptx::cluster_wait();
  if constexpr (TEAM > 1) has_rows = join_team(s, finished, sums);
  else if (halved) has_rows = join_halves(s, p.schedule, finished, sums);
  else has_rows = join_splits(s, p.schedule, finished, sums);
  if (has_rows) store_tile(s, p, finished, sums);
  share_factors<M>();
  __syncwarp();  // or ptxas takes the loop over tiles for divergent, and uses no uniform registers
}

template <Side FULL = TOKENS_AS_M ? Side::tokens : Side::weights>
DEVICE void consume(Shared& s, const GemmParams& p) {
  ptx::griddep_wait();
  Cursor at;
  for (TileReader reader; reader.next(s);) {
    const Tile& tile = *reader.tile;
    const int rows = uniform(tile.rows);
    if (TOKENS_AS_M && rows > WIDEST_N) compute_tile<FULL>(s, at, p, tile, rows);
    else compute_tile<Side::weights>(s, at, p, tile, rows);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1)
void gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ GemmParams p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  // A team knows its tile, so the memory can be at work during the microsecond of setting up.
  // Unlike a load, a prefetch need not wait for the last kernel.
  if constexpr (TEAM > 1)
    if (warp == 9 && ptx::elect()) {
      const Tile tile = team_tile(p);
      prefetch_weight_boxes(maps.halves, tile, tile.first_step);
    }
  if (warp == 0 && ptx::elect()) s.init_barriers();
  CLUSTER == 1 ? __syncthreads() : ptx::cluster_sync();
  if (TEAM > 1 && CLUSTER == 1) ptx::cluster_arrive();  // its barriers are ready

  if (warp < CONSUMERS / 32) {
    if constexpr (HOPPER) ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(s, p);
  } else {
    if constexpr (HOPPER) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 8) schedule(s, p);
    else if (warp == 9) load_weights(s, maps.halves, p);
    else load_tokens(s, maps.tokens, p);
    __syncwarp();
  }
  if (CLUSTER > 1) ptx::cluster_sync();  // the other block may still arrive at this one's barriers
}
