// out[r] = activation(a[r] @ w[e].T + bias[e]) for each row r of each expert e.
//
// Dense, batched and grouped products, and both GEMMs of the fused layer, are this one persistent
// kernel with different tile lists. Weights are read where they lie, as [experts, features, K].
// A tile is two halves of 128 weight rows (gate and up, if GATED) by up to ROWS rows. The width of
// the multiplication is fitted to each tile's real rows, so one kernel serves any routing.
//
//   warps 0-7    consumers    mainloop.cuh, split_k.cuh, epilogue.cuh
//   warp 8       scheduler    scheduler.cuh
//   warps 9-11   loaders      loaders.cuh
//
// Specialised by (cumoe/gpu/gemm.py):
//   Element, Result      the operands' type and the output's. An e4m3 Result is scaled by 1x128
//   ROWS, STAGES, CLUSTER, RESIDENT, BOX_ROWS, SHARED_BYTES     see cumoe/tiles.py
//   GATED, ACTIVATION    the halves are gate and up; a Kind
//   GATHER, WEIGHTED     rows are found through, and multiplied by the weights of, their slots
//   BIASED, ROW_SCALES   a half has a bias; the weights' scales differ within 128 rows
//
// Reference: cumoe.reference.matmul.
#include "gemm/epilogue.cuh"
#include "gemm/loaders.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"

// A block that has its SM to itself moves registers from the producers to the consumers.
constexpr int CONSUMER_REGISTERS = SCALED ? 224 : 216;
constexpr int PRODUCER_REGISTERS = 504 - 2 * CONSUMER_REGISTERS;

template <Side M> DEVICE void compute_tile(Shared& s, Cursor& at, const GemmParams& p, const Tile& tile, int rows) {
  Sums<M> sums;
  multiply<(M == Side::tokens ? HALF_ROWS : 8)>(s, at, p, tile, rows, sums);
  if (join_splits(p.schedule, tile, rows, sums)) store_tile(s, p, tile, rows, sums);
}

DEVICE void consume(Shared& s, const GemmParams& p) {
  ptx::griddep_wait();
  Cursor at;
  for (TileReader reader; reader.next(s);) {
    const Tile& tile = *reader.tile;
    const int rows = uniform(tile.rows);
    if (rows <= WIDEST_N) compute_tile<Side::weights>(s, at, p, tile, rows);
    else if constexpr (TOKENS_AS_M) compute_tile<Side::tokens>(s, at, p, tile, rows);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) __cluster_dims__(CLUSTER)
void gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ GemmParams p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 0 && ptx::elect()) s.init_barriers();
  CLUSTER == 1 ? __syncthreads() : ptx::cluster_sync();

  if (warp < CONSUMERS / 32) {
    if constexpr (RESIDENT == 1) ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(s, p);
  } else {
    if constexpr (RESIDENT == 1) ptx::setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 8) schedule(s, p);
    else if (warp == 9) load_weights(s, maps);
    else load_tokens(s, maps, p);
    __syncwarp();
  }
  if (CLUSTER > 1) ptx::cluster_sync();  // the other block may still arrive at this one's barriers
}
