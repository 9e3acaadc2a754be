// out[r] = activation(tokens[r] @ weights[e].T + bias[e]), for each row r of each expert e.
// Reference: cumoe.reference.matmul.
//
// Tokens are [rows, K], in 16 or 8 bits, and may be gathered through a plan's slots. Weights are
// [experts, features, K], in 16, 8 or 4 bits, and are decoded in registers if they are the
// narrower. Sums are float32, and are added in an order that does not depend on timing. Dense,
// batched and grouped products, and both GEMMs of a fused layer, are this one kernel.
//
// It is persistent and warp-specialized. Each CTA stays on its SM and works through tiles of up to
// C.rows token rows by 256 weight rows. Loader warps stream each tile's K, one k-block at a time,
// through a ring of stages in shared memory, and two warpgroups of consumers multiply them.
//
//   warps 0-7      consumers        mainloop.cuh, then split_k.cuh, then epilogue.cuh
//   warp 8         scheduler        scheduler.cuh
//   warp 9         weight loader    load_weights.cuh
//   warps 10, 11   token loaders    load_tokens.cuh
//
// In most tiles the weights are the M side of each MMA and the tokens the N side (swap-AB). N is
// fitted to the real rows, so no expert is padded to a tile, and one kernel serves any routing.
//
// Too few tiles would leave SMs idle, so several CTAs may share a tile's K: those of the last wave
// through global memory (split_k.cuh), or the C.cluster_k CTAs of a cluster through their shared
// memory (cluster_split_k.cuh). With C.multicast, two CTAs of a cluster share each load of weights.
//
// A narrow tile of decoded weights is bound by latency: that of each MMA, of the scheduler and of
// the epilogue. There two CTAs may share each SM, so that each fills the other's gaps.
//
// From Hopper on, a kernel may start while the one before it still runs (programmatic dependent
// launch). Consumers and token loaders wait for what they need of it: see Dependency in params.cuh.
// The weight loader waits only for its tile, which the scheduler holds back if it must. A layer's
// second GEMM may wait for the rows of each tile, and not for all of the first: see handoff.cuh.
//
// Read params.cuh and config.cuh for the settings, pipeline.cuh for shared memory and its barriers,
// and then any role. docs/architecture.md has a picture and a glossary.
#include "gemm/epilogue.cuh"
#include "gemm/load_tokens.cuh"
#include "gemm/load_weights.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/split_k.cuh"

constexpr int SCHEDULER_WARP = 8, WEIGHT_WARP = 9;

// The TMA descriptors. Only Hopper uses them, and it loads gathered tokens without one.
struct TensorMaps {
  ptx::TensorMap weights[2], tokens;
};

// What the consumers do with one tile, which has so many `rows`.
template <GemmConfig C, bool SWAP_AB>
DEVICE void compute_tile(Shared<C>& s, PipelineState<C>& pipe, const GemmParams& p,
                         const Tile<C>& tile, int rows) {
  // Multiply along K. Meanwhile the biases and the factors, a scale for each row of weights, load.
  // A tile's weights are two subtiles of 128 rows. If it is `by_subtile`, this CTA has only one.
  Accumulators<C, SWAP_AB> acc;
  fetch_factors(s, p, tile);
  const int k_blocks = uniform(tile.k_blocks);
  const bool by_subtile = C.may_split_subtiles && uniform(tile.by_subtile);
  if constexpr (!SWAP_AB) Mainloop<C, false, SUBTILE_ROWS>{s, acc}.run(pipe, k_blocks, rows);
  else if (!by_subtile) run_swapped(s, acc, pipe, k_blocks, rows);
  else if constexpr (C.may_split_subtiles) Mainloop<C, true, 8, 1>{s, acc}.run(pipe, k_blocks, 8);

  // Wait for the factors and biases.
  Tile<C> own = tile;
  own.rows = rows;
  acc.forget_indices();
  if (C.biased) widen_biases(s, p, tile);
  sync_factors<C, SWAP_AB>();

  // If several CTAs shared the tile, join their parts. That leaves this CTA some rows, or none.
  SplitTile<C, SWAP_AB> split = {s, p.schedule, own, acc};
  bool has_rows;
  if constexpr (C.cluster_k > 1) has_rows = join_cluster(s, own, acc);
  else has_rows = by_subtile ? split.join_subtiles() : split.join_k();

  // Activate and store those rows. The factors are then free for the next tile.
  if (has_rows) Epilogue<C, SWAP_AB>{s, p, own, acc}.run();
  sync_factors<C, SWAP_AB>();
  __syncwarp();  // Or ptxas takes the loop over tiles for divergent, and uses no uniform registers.
}

template <GemmConfig C> DEVICE void consume(Shared<C>& s, const GemmParams& p) {
  wait_for_tokens(p.schedule);
  PipelineState<C> pipe;
  for (TileReader<C> reader; reader.next(s);) {
    const Tile<C>& tile = *reader.tile;
    const int rows = uniform(tile.rows);
    // A nearly full tile is faster without swap-AB, in a kernel that has such a loop.
    if (!C.unswapped || rows <= C.swapped_rows) compute_tile<C, true>(s, pipe, p, tile, rows);
    else if constexpr (C.unswapped) compute_tile<C, false>(s, pipe, p, tile, rows);
    note_stored(s, reader.count - 1);  // for handoff.cuh
  }
}

template <GemmConfig C> DEVICE void run_gemm(const TensorMaps& maps, const GemmParams& p) {
  static_assert(C.rows % 16 == 0 && C.rows >= 32 && C.rows <= 144 && C.rows % C.box_rows == 0);
  static_assert(C.weight.bits <= C.token.bits, "only the weights are decoded");
  static_assert(!C.promoted || C.token != BF16, "BF16 has room for the scales");
  static_assert(!C.unswapped || C.rows == 128 && !C.in_registers && !C.table_scales);
  static_assert(C.multicast * C.cluster_k == 1 || C.hopper, "clusters need Hopper");
  static_assert(C.multicast <= 2 && C.multicast * C.cluster_k <= 8);
  static_assert(C.stages >= 2 && C.stages + 2 <= QUEUE && C.stages + SCALE_BURST <= SCALE_STAGES);
  static_assert(sizeof(Shared<C>) <= C.shared_bytes, "see pipeline in cumoe/gpu/gemm/config.py");

  extern __shared__ __align__(1024) u8 memory[];
  Shared<C>& s = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = uniform(threadIdx.x / 32);

  // With cluster split-K a CTA knows its tile from the start, so the memory can be at work during
  // the microsecond of setting up. Unlike a load, a prefetch need not wait for the previous kernel.
  if constexpr (C.cluster_k > 1)
    if (warp == WEIGHT_WARP && ptx::elect())
      WeightLoader<C>{maps.weights, only_tile<C>(p)}.prefetch(0);

  // No CTA may signal another's barriers before they are set up. With multicast that begins at
  // once. Otherwise it begins after the main loop, so the wait is left to join_cluster.
  if (warp == 0 && ptx::elect()) s.init_barriers();
  if (C.multicast == 1) __syncthreads();
  else ptx::cluster_sync();
  if (C.cluster_k > 1 && C.multicast == 1) ptx::cluster_arrive();

  // On Hopper the warpgroup of the scheduler and the loaders gives most of its registers to the two
  // warpgroups of consumers. Each thread starts with its share of the SM's 65,536, in eights. Wide
  // tiles have more accumulators, and promoted ones hold a k-block's products too.
  constexpr int REGISTERS = 65536 / (THREADS * C.ctas_per_sm) / 8 * 8;
  constexpr int CONSUMER_REGISTERS = C.ctas_per_sm > 1 ? (C.rows > 32 ? 104 : 96)
                                     : C.promoted || C.rows > 128 ? 224 : 216;
  if (warp < CONSUMERS / 32) {
    if constexpr (C.hopper) ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(s, p);
  } else {
    if constexpr (C.hopper) ptx::setmaxnreg_dec<3 * REGISTERS - 2 * CONSUMER_REGISTERS>();
    if (warp == SCHEDULER_WARP) schedule(s, p);
    else if (warp == WEIGHT_WARP) load_weights(s, maps.weights, p);
    else load_tokens(s, maps.tokens, p);
    __syncwarp();
    if (blockIdx.x == 0) ptx::griddep_wait();  // or the kernel might end before the previous one
  }
  if (C.multicast > 1) ptx::cluster_sync();  // The other CTA may still signal this one's barriers.
}

constexpr GemmConfig CONFIG = SETTINGS;

extern "C" __global__ __launch_bounds__(THREADS, CONFIG.ctas_per_sm)
void gemm(const __grid_constant__ TensorMaps maps, const __grid_constant__ GemmParams p) {
  run_gemm<CONFIG>(maps, p);
}
