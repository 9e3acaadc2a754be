// What the host tells gemm.cu and gemv.cu: at compile time a MatmulConfig, and at launch the
// GemmParams.
//
// Tokens are [rows, K] and weights are [experts, features, K], so K is contiguous in both. Both
// kernels take the weights as two subtiles at a time. If `gated`, these are the same features of
// the gate and of the up matrix. Otherwise they are neighbouring features of the only matrix.
#pragma once
#include "common/activation.cuh"
#include "gemm/tile_list.cuh"

// How the scales of the weights change along K, as cumoe.packing.scales.Scaling describes.
//   none    They do not change. A row's one scale, if it has any, is its factor.
//   block   One float32 scale covers 128 rows by 128 columns, or a multiple of that.
//   table   Each row has its own. Those of neighbouring rows lie together, aligned to 16 bytes.
enum class Scaling { none, block, table };

// What is computed, whichever kernel and tile compute it.
struct MatmulConfig {
  Element token;       // of the tokens in memory
  Element weight;      // of the weights in memory
  Element result;      // of the output. If E4M3, each 128 features of a row get a scale
  bool token_groups;   // 8-bit tokens have a scale for each 128 columns, not one for the whole row
  Scaling scaling;     // how the weights' scales change along K
  Element scale;       // of those scales
  int group;           // the columns that share one of them
  bool has_zeros;      // the weights have a zero point beside each scale
  Element zero;        // of those zero points
  bool has_factors;    // each row of weights has a float32 factor, which the epilogue applies
  bool promoted;       // products leave the tensor core to be scaled: see mainloop.cuh
  bool hopper;         // if not, no instruction is newer than sm_80, or than sm_89 for FP8
  Kind activation;     // what the epilogue applies last
  bool gated;          // the two subtiles are gate and up, and the activation joins them
  bool gather;         // a row's token is found through the row's slot
  bool planless;       // with no plan, each row is its own slot: see gemv/row_blocks.cuh
  bool weighted;       // each row is multiplied by its slot's routing weight
  bool biased;         // at least one of the matrices has a bias
  bool power_scales;   // the scales that it gives FP8 tokens or results are powers of two
  bool token_factors;  // each token has a float32 factor, which the epilogue applies

  bool block_scales = scaling == Scaling::block, table_scales = scaling == Scaling::table;

  // If FP16 products are promoted, that is after so many columns: a group, or a k-block of gemm.cu.
  int span = group < 512 / weight.bits ? group : 512 / weight.bits;

  // The result has so few bits that an approximate sigmoid will do.
  bool coarse = result.mantissa <= BF16.mantissa;

  // A chunk is 16 bytes of a row. 4-bit weights are interleaved, as cumoe/packing/nibbles.py
  // describes: the same chunk of eight rows lies together, so that ldmatrix reads 128 contiguous
  // bytes. Weights::stride then leads from one set of eight rows to the next.
  bool interleaved = weight.bits == 4;
  int chunk_stride = interleaved ? 128 : 16;
};

// Strides count bytes for tokens and weights, and elements for scales and for the output. An axis
// that one scale spans has a stride of 0.
struct Scales {
  const void* data;
  i64 expert_stride;
  int row_stride, group_stride;
  int block_rows;  // the rows that share a block scale
};

struct Tokens {
  const u8* data;
  int stride;
  Scales scales;
  const int* slots;           // if `gather`, row r is token slots[r] / slots_per_token
  const float* slot_weights;  // if `weighted`, a factor for each slot; with no slots, for each row
  int slots_per_token;
  const float* factors;  // if `token_factors`, one for each row of `data`
};

// The caller's own array, [experts, features], or null. Its strides count bytes.
struct Bias {
  const u8* data;
  i64 expert_stride, feature_stride;
  int type;  // a BiasType, which may differ between gate and up
};

enum BiasType { BF16_BIAS, FP16_BIAS, FP32_BIAS };

struct Weights {
  const u8* data;
  i64 expert_stride;
  int stride;
  Scales scales, zeros, factors;
  Bias bias;
};

struct Output {
  void* data;
  float* scales;  // of an E4M3 output
  int stride, scale_stride;
};

// What a GEMM needs of the kernel before it, which may still be running when it starts.
//
// Whatever it needs, it does not end before that kernel has, since the next one waits for it alone.
// And unless it is a batched product that needs less than all, it lets no later kernel start until
// all earlier ones are complete. The host relies on that wherever it asks for less than ON_ALL.
enum Dependency {
  ON_ALL,
  ON_TOKENS,   // and on the clearing of the counters
  ON_ROWS,     // those of each tile, from a layer's first GEMM: see handoff.cuh
  ON_NOTHING,
};

// Where the work comes from: a TileList, or the shape of a dense or batched product.
struct Schedule {
  const L2Group* l2_groups;  // the list's entry for each row block
  const int* row_blocks;     // how many entries it has
  int* counters;             // zero at launch: the tickets drawn, then arrivals at each split tile
  void* partials;            // for split-K: room for one tile's accumulators from each CTA
  int* finished;             // for handoff.cuh, or null: a count for each entry, zero at launch
  int first_tiles;           // for the same: the tiles that a row block has in the first GEMM
  int max_splits;            // the most CTAs that may share a tile's K
  int dependency;            // a Dependency
  int capacity;              // of `l2_groups`
  int experts, rows;         // a batched product has no list: so many experts have so many rows
};

// Whether it is a dense or batched product, which has no tile list.
DEVICE bool is_batched(const Schedule& schedule) { return schedule.experts != 0; }

// Waits for the previous kernel, if the tokens may not be read before it is complete.
DEVICE void wait_for_tokens(const Schedule& schedule) {
  if (schedule.dependency <= ON_TOKENS) ptx::griddep_wait();
}

struct GemmParams {
  Tokens tokens;
  Weights weights[2];  // for each subtile: gate and up, or the only matrix twice
  int features, columns;
  ActivationParams activation;
  Output out;
  Schedule schedule;
};

// The bytes from the start of an expert's weights to a chunk of one of its rows.
template <MatmulConfig C> DEVICE i64 chunk_offset(const Weights& w, u32 row, u32 chunk) {
  return i64(C.interleaved ? row / 8 : row) * w.stride + chunk * C.chunk_stride +
         (C.interleaved ? row % 8 * 16 : 0);
}

DEVICE int row_block_count(const Schedule& schedule, int tile_rows) {
  if (is_batched(schedule)) return schedule.experts * ceil_div(schedule.rows, tile_rows);
  return __ldcg(schedule.row_blocks);
}

// The L2 group that a row block is part of. It is safe to ask for one past the end of the list,
// though the result then means nothing.
DEVICE L2Group l2_group_of(const Schedule& schedule, int row_block, int tile_rows) {
  if (is_batched(schedule)) {
    const u32 each = ceil_div(schedule.rows, tile_rows), expert = row_block / each;
    const int2 rows = {int(expert * schedule.rows), schedule.rows};
    return l2_group_around(expert, rows, expert * each, row_block % each, tile_rows);
  }
  const L2Group* entry = schedule.l2_groups + min(row_block, schedule.capacity - 1);
  const int4 words = __ldcg(reinterpret_cast<const int4*>(entry));
  return {words.x, words.y, words.z, words.w};
}

// The first of a row's scales.
template <class T> DEVICE const T* row_of(const Scales& scales, int expert, int row) {
  return static_cast<const T*>(scales.data) + expert * scales.expert_stride +
         i64(row) * scales.row_stride;
}

template <MatmulConfig C> DEVICE u32 slot_of(const Tokens& tokens, int row) {
  return C.planless ? row : __ldcg(tokens.slots + row);
}

// The token that a row of the GEMM stands for.
template <MatmulConfig C> DEVICE u32 token_of(const Tokens& tokens, int row) {
  return C.gather ? slot_of<C>(tokens, row) / u32(tokens.slots_per_token) : row;
}

DEVICE const float* factor_of(const GemmParams& p, int expert, int subtile, int feature) {
  return row_of<float>(p.weights[subtile].factors, expert, feature);
}

// Returns null if that matrix has no bias.
DEVICE const u8* bias_of(const GemmParams& p, int expert, int subtile, int feature) {
  const Bias& bias = p.weights[subtile].bias;
  const i64 offset = expert * bias.expert_stride + feature * bias.feature_stride;
  return bias.data ? bias.data + offset : nullptr;
}

// Biases are loaded as the aligned word that holds them, the least that cp.async can copy.
DEVICE const float* word_around(const u8* bias) {
  return reinterpret_cast<const float*>(reinterpret_cast<u64>(bias) & ~3ull);
}

// The value of the bias at an address, given that word.
DEVICE float bias_in(float word, const u8* bias, int type) {
  const u16 bits = __float_as_uint(word) >> 8 * (reinterpret_cast<u64>(bias) & 2);
  if (type == FP32_BIAS) return word;
  return type == BF16_BIAS ? float(__ushort_as_bfloat16(bits)) : float(__ushort_as_half(bits));
}

// Turns a complete sum along K into the activation's input.
template <MatmulConfig C>
DEVICE float scale_and_bias(const GemmParams& p, int row, float sum, float factor, float bias) {
  if (C.has_factors) sum *= factor;
  if (C.token_factors) sum *= p.tokens.factors[token_of<C>(p.tokens, row)];
  if (C.weighted) sum *= p.tokens.slot_weights[p.tokens.slots ? slot_of<C>(p.tokens, row) : row];
  return C.biased ? sum + bias : sum;
}

// The scales, or the zero points, of one stage of a ring in shared memory. A table has one for each
// of the k-block's GROUPS, each subtile and each of its ROWS. A block scale is one for each
// subtile.
template <Element E, bool TABLE, int GROUPS, int ROWS> struct alignas(16) StageScales {
  Type<E> at[TABLE ? GROUPS : 1][2][TABLE ? ROWS : 1];
};
