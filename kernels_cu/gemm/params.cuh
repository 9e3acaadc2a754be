// What the host tells the GEMM, and what follows from its constants. Strides of scales and of the
// output count elements; an axis that one scale spans has stride 0.
#pragma once
#include "activation.cuh"
#include "gemm/tile_list.cuh"
#include "ptx/copy.cuh"

struct Scales {
  const float* data;
  i64 expert_stride;
  int row_stride, step_stride;
  int block_rows;
};

struct Tokens {
  const u8* data;
  int stride, row_bytes;
  Scales scales;
  const int* slots;           // GATHER: row r is token slots[r] / slots_per_token
  const float* slot_weights;  // WEIGHTED: row r is multiplied by slot_weights[slots[r]]
  int slots_per_token;
};

struct Weights {
  Scales scales;
  const float* bias;  // [experts, features], or null
};

struct Output {
  void* data;
  float* scales;  // for FP8: one for each 128 features of a row
  int stride, scale_stride;
};

struct Schedule {
  const Band* bands;
  const int* pieces;
  int* counters;    // zero at the start: tickets drawn, then arrivals at each split tile
  void* partials;   // room for one tile for each block
  int max_splits;
  int early;  // the list and the weights are older than the previous kernel
};

struct GemmParams {
  Tokens tokens;
  Weights halves[2];
  int features;
  ActivationParams activation;
  Output out;
  Schedule schedule;
};

struct TensorMaps {
  ptx::TensorMap halves[2], tokens;
};

constexpr bool SCALED = is_same<Element, e4m3>;
constexpr int STEP_BYTES = 128;  // of K in one stage, which is also what one FP8 scale covers
constexpr int HALF_ROWS = 128;
constexpr int TILE_FEATURES = GATED ? HALF_ROWS : 2 * HALF_ROWS;

// With tokens as wgmma's M side a thread needs two token scales, instead of one for every four
// rows. So FP8 tiles that are nearly full run that way, and all others with tokens as N.
constexpr bool TOKENS_AS_M = SCALED && ROWS == 128 && !ROW_SCALES;
constexpr int WIDEST_N = TOKENS_AS_M ? ROWS - 32 : ROWS;

constexpr int CONSUMERS = 256, TOKEN_LOADERS = 64, THREADS = 384;

// One block's work: up to ROWS rows by two halves of weights, over a range of K.
struct alignas(16) Tile {
  int expert, row;
  int rows;  // negative when there is no more work
  int feature;
  int first_step, steps;
  int split, splits;  // which of the blocks that share this tile's K, and how many do
  int partial;        // where the first of them leaves its sums
  int multicast;      // the other block of the cluster has the same weights
  int streamed;       // no other cluster will read them

  // Half 1 is the same features of the second matrix, or the next features of the only one.
  DEVICE int first_feature(int half) const { return feature + (GATED ? 0 : half * HALF_ROWS); }
};

// The scale of the first step of one row of weights. Rows past the end get the last row's.
DEVICE const float* weight_scales(const GemmParams& p, int half, int expert, int feature) {
  const Scales& scales = p.halves[half].scales;
  const int block = min(feature, p.features - 1) / scales.block_rows;
  return scales.data + expert * scales.expert_stride + i64(block) * scales.row_stride;
}
