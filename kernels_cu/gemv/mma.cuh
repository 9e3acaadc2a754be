// A warp's products of its k-blocks of weights and the tokens, by 16-bit mma.sync with swap-AB. A
// panel's 16 rows are the M side, and 8 tokens the N side.
//
// There are two arithmetics. The usual one decodes the weights unscaled where it can, starts each
// k-block's products from zero, and scales and adds those in float32. So a panel's k-blocks can go
// to several warps. The invariant one repeats gemm/mainloop.cuh: one warp scales the weights as it
// decodes them, and adds all of K in order, in the tensor core. Both are kept because the invariant
// one is slower where it matters most. At one token on an H100 it costs DeepSeek-V3 in FP8 5.9%,
// and Mixtral in INT4 4.1% with BF16 tokens and 7.4% with FP8.
//
// Where gemm.cu promotes FP16 products, both do as it does, after each C.span columns.
#pragma once
#include "gemm/decoders.cuh"
#include "gemv/load_tokens.cuh"
#include "gemv/load_weights.cuh"

// The chunk of a stage that this lane gives ldmatrix, to load the first two chunks of all 16 rows.
template <GemvConfig C> DEVICE u32 ldmatrix_place() {
  const u32 lane = lane_id();
  return kept(lane / 8 % 2 * 8 * C.chunks + chunk_place<C>(lane % 8, lane / 16));
}

// The scale of a row of weights, in one group of a stage.
template <class T = float, GemvConfig C>
DEVICE T scale_in(const Rings<C>& rings, int stage, int group, int subtile, int row) {
  if constexpr (C.scaling == Scaling::none) return T(1);
  return T(rings.scales[stage].at[C.table_scales ? group : 0][subtile][C.table_scales ? row : 0]);
}

// For each k-block a warp calls `start_k_block`, after which the stage is free again, and then
// `end_k_block`. After its last k-block of a panel it calls `end_panel`, and `acc` then holds the
// warp's sums. It is float[C.mma_tiles][4]. Accumulator i of MMA tile j is for token
// 8j + 2 (lane % 4) + i % 2, and for row lane / 4 of subtile i / 2.
template <GemvConfig C> class PanelMma {
  using Half = Type<C.multiplied>;

  // What a decoded 1 is worth.
  static constexpr float WEIGHT_UNIT = POWER<C.weight.bits < 16 ? SHRINK<C.multiplied> : 0>;

  // ldmatrix gives a lane four neighbouring 8-bit codes, where an MMA expects two pairs that lie
  // eight columns apart. That is cheapest to accept, and to read the tokens in the same order.
  // Hopper adds the 16 products of an MMA at once, so there the order changes no bit. Older GPUs
  // may add eight at a time, so on them an invariant kernel keeps the order of gemm.cu.
  static constexpr bool BY_FOURS = C.weight.bits == 8 && (C.hopper || !C.invariant);

  const StagedTokens<C>& staged;
  const u32 lane = lane_id(), codes = ldmatrix_place<C>();
  const u32 row = kept(lane / 4), first_token = kept(lane % (C.rows < 8 ? 2 : 4) * 2);
  u32 places[C.mma_tiles];  // where this lane reads tokens, from their start

  // Reads chunks 2i and 2i + 1 of a stage. Word j is of subtile j % 2.
  DEVICE void read_codes(Fragment& words, const uint4 (&stage)[2][8 * C.chunks], int i) const {
    if constexpr (C.weight.bits != 8 || BY_FOURS)
      ptx::ldmatrix(words, stage[0] + (C.interleaved ? codes + 16 * i : codes ^ 2 * i));
    else
      UNROLL for (int j = 0; j < 4; ++j)
        words[j] = codes_for_pairs(stage[j % 2][chunk_place<C>(row, 2 * i + j / 2)], lane % 4);
  }

  // Reads a lane's four pairs of a token, in a k-slice of 32 columns.
  static DEVICE void read_tokens(Fragment& pairs, const Half* own) {
    if constexpr (!BY_FOURS) ptx::ldmatrix(pairs, own);
    else
      UNROLL for (int i = 0; i < 2; ++i) {
        const uint2 four = reinterpret_cast<const uint2*>(own)[4 * i];
        pairs[2 * i] = four.x, pairs[2 * i + 1] = four.y;
      }
  }

  // Pair j of a word of codes, as the tensor core takes it.
  DEVICE u32 decode(u32 word, int j, const Rings<C>& rings, int stage, int group, int subtile) {
    if constexpr (C.weight.bits == 16) {
      return word;
    } else if constexpr (C.converted) {
      const __half2 pair = fp16_pair<Type<C.weight>>(word, j);
      return reinterpret_cast<const u32&>(pair);
    } else {
      using Decode = Decoder<C.multiplied, C>;
      using Scale = Type<C.scale == E8M0 && C.prescaled && !C.has_zeros ? E8M0 : FP32>;
      Scale scale = {1};
      if constexpr (C.prescaled) scale = scale_in<Scale>(rings, stage, group, subtile, row);
      if constexpr (!C.has_zeros) return Decode(scale)(word, j);
      else return Decode(scale, float(rings.zeros[stage].at[group][subtile][int(row)]))(word, j);
    }
  }

 public:
  // Past the last token of the row block, that token repeats.
  DEVICE PanelMma(const StagedTokens<C>& staged) : staged(staged) {
    UNROLL for (int i = 0; i < C.mma_tiles; ++i) {
      const int token = min(8 * i + int(BY_FOURS ? lane / 4 : lane % 8), staged.rows - 1);
      const int column = BY_FOURS ? lane % 4 * 4 : lane / 8 * 8;
      places[i] = kept(staged.at(token) - staged.at(0) + column);
    }
  }

  DEVICE void start_k_block(auto& acc, const Rings<C>& rings, int stage, int column) {
    constexpr int PAIRS = 16 / C.weight.bits;  // in a word
    Fragment words[C.chunks / 2];
    UNROLL for (int i = 0; i < C.chunks / 2; ++i) read_codes(words[i], rings.codes[stage], i);

    // The MMAs form two chains, so that each hides the other's latency: one for each MMA tile, or
    // with only one of those, one for each half of a k-slice.
    float products[2][4] = {};
    UNROLL for (int slice = 0; slice < C.block_k / 32; ++slice) {
      Fragment tokens[C.mma_tiles], weights[2];
      UNROLL for (int tile = 0; tile < C.mma_tiles; ++tile)
        read_tokens(tokens[tile], staged.at(0) + places[tile] + column + 32 * slice);
      UNROLL for (int j = 0; j < 4; ++j)
        UNROLL for (int subtile = 0; subtile < 2; ++subtile) {
          const int pair = 4 * slice + j, chunk = pair / PAIRS;
          const int group = C.block_groups > 1 ? 8 * pair / C.group : 0;
          const u32 word = words[chunk / 2][chunk % 2 * 2 + subtile];
          weights[j / 2][j % 2 * 2 + subtile] =
              decode(word, pair % PAIRS, rings, stage, group, subtile);
        }
      UNROLL for (int k = 0; k < 2; ++k)
        UNROLL for (int tile = 0; tile < C.mma_tiles; ++tile) {
          float* chain = C.invariant ? acc[tile] : products[C.mma_tiles > 1 ? tile : k];
          if (C.promotes_spans) chain = products[tile];
          ptx::mma<C.multiplied, C.multiplied>(chain, weights[k], tokens[tile] + 2 * k);
          const int at = 32 * slice + 16 * k;
          if (C.promotes_spans && (at + 16) % C.span == 0)
            UNROLL for (int i = 0; i < 4; ++i) {
              acc[tile][i] += scale_in(rings, stage, at / C.group, i / 2, row) * chain[i];
              chain[i] = 0;
            }
        }
    }

    if constexpr (!C.invariant && !C.promotes_spans)
      UNROLL for (int tile = 0; tile < C.mma_tiles; ++tile)
        UNROLL for (int i = 0; i < 4; ++i) {
          float factor = WEIGHT_UNIT;
          if (!C.prescaled) factor *= scale_in(rings, stage, 0, i / 2, row);
          if (C.byte_tokens) factor *= staged.scales_at(column)[8 * tile + first_token + i % 2];
          const float sum = C.mma_tiles > 1 ? products[tile][i] : products[0][i] + products[1][i];
          acc[tile][i] += factor * sum;
        }
  }

  DEVICE void end_k_block(auto& acc) const {}

  DEVICE void end_panel(auto& acc) const {
    if constexpr (C.invariant)
      UNROLL for (auto& tile : acc)
        UNROLL for (float& sum : tile) sum *= WEIGHT_UNIT;
  }
};
