// From the weights in a stage to a thread's fragments of operand A, for swap-AB.
//
// A WeightReader reads one subtile. Its `read` gives one k-slice, decoded and, where that is exact
// or cheap, scaled. For 8-bit tokens, `start` must come first in each k-block. It sets `remaining`,
// the part of the upper and the lower row's scale that the main loop still has to apply.
#pragma once
#include "gemm/accumulators.cuh"
#include "gemm/decoders.cuh"

// A thread's share of a k-slice of its warp's 16 rows of weights.
using Slice = Fragment[2];

// The scale of the thread's upper or lower row, in one group of the k-block.
template <class T = float, GemmConfig C>
DEVICE T weight_scale(const Shared<C>& s, const PipelineState<C>& pipe, int subtile, int lower,
                      int group = 0) {
  if constexpr (C.scaling == Scaling::none) return T(1);
  return T(C.table_scales ? s.scales[pipe.stage].at[group][subtile][weight_row(lower)]
                          : s.scales[pipe.scale_stage].at[0][subtile][0]);
}

// The scales of the thread's tokens in a k-block, times `factor`.
template <int COUNT, GemmConfig C>
DEVICE void read_token_scales(float (&to)[COUNT], const Shared<C>& s, const PipelineState<C>& pipe,
                              float factor) {
  const float* scales = s.token_scales[pipe.scale_stage];
  UNROLL for (int j = 0; j < COUNT / 2; ++j) {
    const float2 pair = reinterpret_cast<const float2&>(scales[8 * j + 2 * (lane_id() % 4)]);
    to[2 * j] = factor * pair.x, to[2 * j + 1] = factor * pair.y;
  }
}

// Loads two chunks of the warp's 16 rows. A thread gets one word of each chunk for its upper row,
// and one for its lower row.
template <GemmConfig C>
DEVICE void read_chunks(Fragment& to, Stage<C>& stage, int subtile, int first) {
  const int row = threadIdx.x / 32 * 16 + lane_id() % 16;
  ptx::ldmatrix(to, &stage.weight_chunk(subtile, row, first + lane_id() / 16));
}

// Weights that are as wide as the tokens are multiplied as they are. By FP8 tokens, 4-bit weights
// are decoded to E4M3, which is exact. The scales of packed MXFP4 are powers of two up to 1, and go
// into those codes. All other scales remain.
template <GemmConfig C> struct WeightReader {
  static constexpr bool MX = C.weight == E2M1;
  float remaining[2] = {};

  DEVICE void start(const Shared<C>& s, const PipelineState<C>& pipe, int subtile) {
    UNROLL for (int lower = 0; lower < 2; ++lower)
      remaining[lower] = byte_unit<C.weight>(MX ? 1.f : weight_scale(s, pipe, subtile, lower));
  }

  DEVICE void read(Slice& to, Shared<C>& s, const PipelineState<C>& pipe, int subtile, int slice) {
    UNROLL for (int i = 0; i < 2; ++i)
      if constexpr (!C.decoded) read_chunks(to[i], s.ring[pipe.stage], subtile, 4 * slice + 2 * i);
      else
        UNROLL for (int lower = 0; lower < 2; ++lower) {
          const int row = weight_row(lower), k = 2 * slice + i;
          // That row's chunk, in a form that takes little arithmetic. A warp's rows are 64 chunks.
          const uint4* first = &s.ring[pipe.stage].weight_chunk(subtile, 8 * lower, k);
          const uint4& chunk = first[threadIdx.x / 32 * 64 + lane_id() / 4];
          const u32 codes = codes_for_bytes(chunk, lane_id());
          const auto& scales = s.scales[pipe.stage].at[MX ? k : 0][subtile];
          const uint2 decoded = ByteDecoder<C.weight>(scales[MX ? row : 0])(codes);
          to[i][lower] = decoded.x, to[i][2 + lower] = decoded.y;
        }
  }
};

// By 16-bit tokens, narrower weights are decoded to the tokens' type, and scaled unless they are
// promoted. The four threads that share a row each take every fourth pair of its columns.
template <GemmConfig C> requires(C.decoded && C.token.bits == 16) struct WeightReader<C> {
  static constexpr int GROUPS = C.group < C.slice_k ? C.slice_k / C.group : 1;  // in a k-slice
  using Scale = Type<C.scale == E8M0 && !C.promoted && !C.has_zeros ? E8M0 : FP32>;
  Decoder<C.token, C> decoders[2][GROUPS];
  Fragment words;  // Of 4-bit codes, one ldmatrix brings two k-slices.
  Scale scales[2][GROUPS];
  Type<C.zero> zeros[2][GROUPS];

  // Whether a group begins with this k-slice, or the k-block does.
  static DEVICE bool has_new_scales(int slice) { return slice * C.slice_k % C.group == 0; }

  DEVICE void read(Slice& to, Shared<C>& s, const PipelineState<C>& pipe, int subtile, int slice) {
    fetch(s, pipe, subtile, slice), decode(to, slice);
  }

  // The two halves of that, for a loop that has other work to put between them.
  DEVICE void fetch(Shared<C>& s, const PipelineState<C>& pipe, int subtile, int slice) {
    Stage<C>& stage = s.ring[pipe.stage];
    if (C.interleaved && slice % 2 == 0) read_chunks(words, stage, subtile, slice);
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const int row = weight_row(lower);
      UNROLL for (int i = 0; i < 2 && !C.interleaved; ++i)
        words[2 * i + lower] =
            codes_for_pairs(stage.weight_chunk(subtile, row, 2 * slice + i), lane_id() % 4);
      UNROLL for (int i = 0; i < GROUPS && has_new_scales(slice); ++i) {
        const int group = slice * C.slice_k / C.group + i;
        if constexpr (C.promoted) scales[lower][i] = {1};
        else scales[lower][i] = weight_scale<Scale>(s, pipe, subtile, lower, group);
        if constexpr (C.has_zeros) zeros[lower][i] = s.zeros[pipe.stage].at[group][subtile][row];
      }
    }
  }

  DEVICE void decode(Slice& to, int slice) {
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      UNROLL for (int i = 0; i < GROUPS && has_new_scales(slice); ++i)
        if constexpr (!C.has_zeros) decoders[lower][i] = {scales[lower][i]};
        else decoders[lower][i] = {scales[lower][i], float(zeros[lower][i])};
      constexpr int PAIRS = 16 / C.weight.bits;  // in a word
      UNROLL for (int j = 0; j < 4; ++j) {
        const u32 word = words[2 * (C.interleaved ? slice % 2 : j / PAIRS) + lower];
        to[j / 2][j % 2 * 2 + lower] = decoders[lower][j / 2 % GROUPS](word, j % PAIRS);
      }
    }
  }
};
