// What the host tells a GEMM. Strides count bytes for codes, and elements for scales and for the
// output. An axis that one scale spans has stride 0.
//
// Constants of the operands (cumoe/gpu/gemm/config.py):
//   Token, Weight    the types of their codes
//   TOKEN_GROUPS     8-bit tokens have a scale for each 128 columns, instead of each row
//   SCALING          how the weights are scaled along K
//   Scale, GROUP     the type of those scales, and the columns that share one
//   Zero, ZEROS      the type of the zero points, if there are any
//   FACTORS          each row of weights also has a float32 factor
//   PROMOTED         products leave the tensor core after each step, to be scaled and added
//   HOPPER           without it no instruction is newer than sm_80, or than sm_89 for FP8
// and of the output (cumoe/gpu/gemm/launch.py):
//   Result           its type. An e4m3 Result is scaled by 1x128
//   GATED            the two halves of the weights are gate and up
//   ACTIVATION       a Kind
//   GATHER           rows are found through their slots
//   ROUTED           a row is its own slot: see gemv/pieces.cuh
//   WEIGHTED         rows are multiplied by their slots' weights
//   BIASED           a half has a bias
#pragma once
#include "common/activation.cuh"
#include "gemm/tile_list.cuh"

// A `block` scale spans 128 rows or a multiple. In a `table` each row has its own, and those of
// neighbouring rows lie together, aligned to 16 bytes.
enum class Scaling { none, block, table };  // as cumoe.scaling.Scaling

constexpr bool BLOCK_SCALES = Scaling(SCALING) == Scaling::block;
constexpr bool TABLE = Scaling(SCALING) == Scaling::table;

template <class T> constexpr int BITS_OF = 8 * sizeof(T);
template <> constexpr int BITS_OF<u4> = 4;
template <> constexpr int BITS_OF<e2m1> = 4;

constexpr int TOKEN_BITS = BITS_OF<Token>, WEIGHT_BITS = BITS_OF<Weight>;

// Whether the result has so few bits that a rough activation will do.
constexpr bool COARSE = is_same<Result, bf16> || is_same<Result, e4m3>;

// A chunk is 16 bytes of a row. 4-bit weights are tiled, as cumoe/packing/nibbles.py describes: the same
// chunk of eight rows lies together, and `stride` leads from one such slab of rows to the next.
constexpr bool TILED = WEIGHT_BITS == 4;
constexpr int CHUNK_STRIDE = TILED ? 128 : 16;

struct Scales {
  const void* data;
  i64 expert_stride;
  int row_stride, group_stride;
  int block_rows;
};

struct Tokens {
  const u8* data;
  int stride;
  Scales scales;
  const int* slots;           // GATHER: row r is token slots[r] / slots_per_token
  const float* slot_weights;  // WEIGHTED: row r is multiplied by slot_weights[slots[r]]
  int slots_per_token;
};

struct Weights {
  const u8* data;
  i64 expert_stride;
  int stride;
  Scales scales, zeros, factors;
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
  int* counters;   // zero at the start: tickets drawn, then arrivals at each split tile
  void* partials;  // room for one tile for each block
  int max_splits;
  int early;          // the list and the weights are older than the previous kernel
  int capacity;       // of `bands`
  int experts, rows;  // a batch needs no list: so many experts have so many rows each
};

struct GemmParams {
  Tokens tokens;
  Weights halves[2];
  int features, columns;
  ActivationParams activation;
  Output out;
  Schedule schedule;
};

DEVICE i64 chunk_offset(const Weights& w, u32 row, u32 chunk) {
  return i64(TILED ? row / 8 : row) * w.stride + chunk * CHUNK_STRIDE + (TILED ? row % 8 * 16 : 0);
}

DEVICE int piece_count(const Schedule& schedule, int piece_rows) {
  if (schedule.experts) return schedule.experts * ceil_div(schedule.rows, piece_rows);
  return __ldcg(schedule.pieces);
}

// Past the last piece the result means nothing, but may be asked for.
DEVICE Band band_of(const Schedule& schedule, int piece, int piece_rows) {
  if (schedule.experts) {
    const u32 each = ceil_div(schedule.rows, piece_rows), expert = piece / each;
    const int2 rows = {int(expert * schedule.rows), schedule.rows};
    return band_around(expert, rows, expert * each, piece % each, piece_rows);
  }
  const Band* entry = schedule.bands + min(piece, schedule.capacity - 1);
  const int4 band = __ldcg(reinterpret_cast<const int4*>(entry));
  return {band.x, band.y, band.z, band.w};
}

// The first of a row's scales.
template <class T> DEVICE const T* row_of(const Scales& scales, int expert, int row) {
  return static_cast<const T*>(scales.data) + expert * scales.expert_stride +
         i64(row) * scales.row_stride;
}

DEVICE u32 slot_of(const Tokens& tokens, int row) {
  return ROUTED ? row : __ldcg(tokens.slots + row);
}

// The token that a row of the GEMM stands for.
DEVICE u32 token_of(const Tokens& tokens, int row) {
  return GATHER ? slot_of(tokens, row) / u32(tokens.slots_per_token) : row;
}

DEVICE const float* factor_of(const GemmParams& p, int expert, int half, int feature) {
  return row_of<float>(p.halves[half].factors, expert, feature);
}

// Or null.
DEVICE const float* bias_of(const GemmParams& p, int expert, int half, int feature) {
  const float* bias = p.halves[half].bias;
  return bias ? bias + i64(expert) * p.features + feature : nullptr;
}

// From a sum along K to the activation's input.
DEVICE float finish_sum(const GemmParams& p, int row, float sum, float factor, float bias) {
  if (FACTORS) sum *= factor;
  if (WEIGHTED) sum *= p.tokens.slot_weights[slot_of(p.tokens, row)];
  return BIASED ? sum + bias : sum;
}
