// From a stage's weights to a thread's fragments. A run is the part of K that takes two fragments:
// 64 bytes of a row of tokens.
#pragma once
#include "gemm/decoders.cuh"
#include "gemm/sums.cuh"
#include "ptx/mma.cuh"

constexpr int RUNS = 2 * SLABS, RUN_COLUMNS = 64 * 8 / TOKEN_BITS;

using Run = Fragment[2];

// The scale of one of a thread's rows, in a group of the step.
template <class T = float>
DEVICE T weight_scale(const Shared& s, const Cursor& at, int half, int lower, int group = 0) {
  if constexpr (!TABLE && !BLOCK_SCALES) return T(1);
  return T(TABLE ? s.scales[at.stage].at[group][half][weight_row(lower)]
                 : s.scales[at.slot].at[0][half][0]);
}

// Two chunks of the warp's 16 rows. A thread gets a word of each for its upper and its lower row.
DEVICE void read_chunks(Fragment& to, Stage& stage, int half, int first) {
  const int row = threadIdx.x / 32 * 16 + lane_id() % 16;
  ptx::ldmatrix(to, &stage.weight_chunk(half, row, first + lane_id() / 16));
}

// Reads one half of a step, run by run. What it leaves of each row's scale is `remaining`.
template <bool = DECODED, int = TOKEN_BITS> struct WeightReader;

// Weights as wide as the tokens are multiplied as they are.
template <int BITS> struct WeightReader<false, BITS> {
  float remaining[2];

  DEVICE void start(const Shared& s, const Cursor& at, int half) {
    UNROLL for (int lower = 0; lower < 2; ++lower)
      remaining[lower] = weight_scale(s, at, half, lower);
  }

  DEVICE void read(Run& to, Shared& s, const Cursor& at, int half, int run) {
    UNROLL for (int i = 0; i < 2; ++i) read_chunks(to[i], s.ring[at.stage], half, 4 * run + 2 * i);
  }
};

// Narrower weights become 16-bit ones, scaled. A thread takes every fourth pair of a row.
template <bool D> struct WeightReader<D, D ? 16 : 0> {
  static constexpr int GROUPS = GROUP < RUN_COLUMNS ? RUN_COLUMNS / GROUP : 1;
  using Given = Choice<is_same<Scale, e8m0> && !ZEROS, e8m0, float>;
  float remaining[2] = {1.f, 1.f};
  Decoder<Token, Weight, ZEROS> decoders[2][GROUPS];
  Fragment tiled;  // the codes of two runs

  DEVICE void read(Run& to, Shared& s, const Cursor& at, int half, int run) {
    const int t = lane_id() % 4;
    if (TILED && run % 2 == 0) read_chunks(tiled, s.ring[at.stage], half, run);
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const int row = weight_row(lower);
      if (run * RUN_COLUMNS % GROUP == 0)
        UNROLL for (int i = 0; i < GROUPS; ++i) {
          const int group = run * RUN_COLUMNS / GROUP + i;
          const auto scale = weight_scale<Given>(s, at, half, lower, group);
          const Zero& zero = s.zeros[at.stage].at[ZEROS ? group : 0][half][ZEROS ? row : 0];
          if constexpr (ZEROS) decoders[lower][i] = {scale, float(zero)};
          else decoders[lower][i] = {scale};
        }
      u32 words[2];
      if constexpr (TILED) {
        words[0] = tiled[run % 2 * 2 + lower];
      } else {
        UNROLL for (int i = 0; i < 2; ++i)
          words[i] = codes_for_pairs(s.ring[at.stage].weight_chunk(half, row, 2 * run + i), t);
      }
      constexpr int PAIRS = 16 / WEIGHT_BITS;
      UNROLL for (int j = 0; j < 4; ++j)
        to[j / 2][j % 2 * 2 + lower] = decoders[lower][j / 2 % GROUPS](words[j / PAIRS], j % PAIRS);
    }
  }
};

// 4-bit weights become E4M3, which is exact. The scales of packed MXFP4 are at most 1, and go into
// the codes.
template <bool D> struct WeightReader<D, D ? 8 : -1> {
  using Code = Choice<D, Weight, u4>;
  static constexpr bool MX = is_same<Weight, e2m1>;
  float remaining[2] = {};

  DEVICE void start(const Shared& s, const Cursor& at, int half) {
    UNROLL for (int lower = 0; lower < 2; ++lower)
      remaining[lower] = byte_unit<Code>(MX ? 1.f : weight_scale(s, at, half, lower));
  }

  DEVICE void read(Run& to, Shared& s, const Cursor& at, int half, int run) {
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const uint4& chunk = s.ring[at.stage].weight_chunk(half, weight_row(lower), 2 * run + i);
        const u32 codes = codes_for_bytes(chunk, lane_id());
        const auto& scales = s.scales[at.stage].at[MX ? 2 * run + i : 0][half];
        const uint2 decoded = ByteDecoder<Code>(scales[MX ? weight_row(lower) : 0])(codes);
        to[i][lower] = decoded.x, to[i][2 + lower] = decoded.y;
      }
  }
};
