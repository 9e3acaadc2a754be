// The compile-time settings of gemm.cu, and the tile that they describe. The host chooses them in
// cumoe/gpu/gemm/config.py. docs/architecture.md has a picture.
#pragma once
#include "gemm/params.cuh"

// A tile's weights are two subtiles of so many rows. Each consumer warp takes 16 rows of both.
constexpr int SUBTILE_ROWS = 128;

// Shared memory holds tokens in slabs of so many bytes a row, the width of TMA's widest swizzle.
constexpr int SLAB_BYTES = 128;

// The threads of each role, and of the whole CTA.
constexpr int CONSUMERS = 256, TOKEN_LOADERS = 64, THREADS = 384;

struct GemmConfig : MatmulConfig {
  int rows;          // the most token rows in a tile
  bool unswapped;    // tiles that are nearly full run without swap-AB: see accumulators.cuh
  int ctas_per_sm;   // 1, or 2 for narrow tiles: see gemm.cu
  int multicast;     // 2 if pairs of CTAs in a cluster share each load of weights, or else 1
  int cluster_k;     // the CTAs of a cluster that share a tile's K, or 1: see cluster_split_k.cuh
  int stages;        // of the ring in shared memory. Each holds one k-block of both operands
  int box_rows;      // the token rows in one TMA load
  int staging_rows;  // the rows of the epilogue's buffer in shared memory
  int shared_bytes;  // the dynamic shared memory of the launch

  // The features of the output that a tile covers.
  int tile_features = gated ? SUBTILE_ROWS : 2 * SUBTILE_ROWS;

  // Weights that are narrower than the tokens are decoded in registers, to the tokens' type. Off
  // Hopper all weights pass through registers, since mma.sync cannot read shared memory.
  bool decoded = weight.bits < token.bits, in_registers = decoded || !hopper;

  // What the tensor core takes the weights as, and what it adds their products in.
  Element mma_weight = decoded ? token : weight, product = token.is_integer ? INT32 : FP32;

  // A k-block is `block_k` columns: `weight_bytes` of each row of weights, one or two slabs of
  // tokens, and `block_groups` groups of scales.
  int weight_bytes = decoded ? 64 : 128, block_k = weight_bytes * 8 / weight.bits;
  int slabs = block_k * token.bits / 8 / SLAB_BYTES;
  int block_groups = group < block_k ? block_k / group : 1;

  // A k-slice is 64 bytes of each row of tokens, which is two MMA instructions along K. Weights go
  // through registers one k-slice at a time.
  int k_slices = 2 * slabs, slice_k = 64 * 8 / token.bits;

  // The most token rows that run with swap-AB. Beyond them the unswapped loop is faster.
  int swapped_rows = !unswapped ? rows : promoted ? rows - 32 : rows - 16;

  // With cluster split-K, each CTA finishes so many of the tile's rows, a multiple of 8.
  int finished_rows = (rows / 8 + cluster_k - 1) / cluster_k * 8;

  // Batch invariance forbids splitting K. Two CTAs can then still share a tile that has at most 8
  // rows, by taking one subtile each, which changes no sum.
  bool may_split_subtiles = hopper && rows <= 32 && cluster_k == 1;

  // Whether it can be the first, or the second, of the two GEMMs in handoff.cuh.
  bool hands_off = hopper && multicast * cluster_k == 1 && gather;
  bool takes_over = hopper && multicast * cluster_k == 1 && !gather;

  // TMA loads weights and contiguous tokens on Hopper. The lanes of the loader warps copy all the
  // rest with cp.async: gathered tokens, scales, and everything off Hopper.
  bool byte_tokens = token.bits == 8, tokens_by_tma = hopper && !gather;
  bool token_lanes_copy = !tokens_by_tma || byte_tokens;
  bool weight_lanes_copy = !hopper || scaling != Scaling::none;
};

// One CTA's work: up to C.rows rows of one expert, by two subtiles of its weights, over a range of
// k-blocks. The scheduler warp sends these to the other warps.
template <GemmConfig C> struct alignas(16) Tile {
  int expert, row;
  int rows;  // negative when there is no more work
  int feature;
  int first_k_block, k_blocks;
  int split, splits;  // which of the CTAs that share the tile this one is, and how many there are
  int by_subtile;     // they take a subtile each, not a part of K, and hold it as their subtile 0
  int partial;        // where in Schedule::partials the first of them leaves its accumulators
  int multicast;      // the other CTA of the pair needs the same weights
  int evict_first;    // the weights are read only once, so L2 need not keep them
  int l2_group, l2_group_blocks;  // the first of its row blocks in the list, and their number

  DEVICE int first_feature(int subtile) const {
    return feature + (C.gated ? 0 : subtile * SUBTILE_ROWS);
  }

  // Which subtile's weights and scales belong in place 0 or 1 of a stage.
  DEVICE int subtile_in(int at) const { return C.may_split_subtiles && by_subtile ? split : at; }
};

// With multicast, the rank in its cluster of the first CTA of this one's pair.
template <GemmConfig C> DEVICE int pair_start() { return blockIdx.x / 2 % C.cluster_k * 2; }
