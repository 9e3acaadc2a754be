// From a tile's sums to the output: router weight, bias and activation in registers, then through
// shared memory into whole rows, which is where FP8 results find their scale.
#pragma once
#include "fp8.cuh"
#include "gemm/decoders.cuh"
#include "gemm/sums.cuh"

constexpr bool REQUANTIZED = is_same<Result, e4m3>;
constexpr int RESULT_HALVES = GATED ? 1 : 2;

template <class T> struct StagedAs { using Type = bf16; };
template <> struct StagedAs<f16> { using Type = f16; };
using Staged = StagedAs<Result>::Type;

template <Side M> DEVICE void finish_sums(const GemmParams& p, const Tile& tile, int rows, Sums<M>& sums) {
  const Activation<Kind(ACTIVATION)> activation(p.activation, tile.expert);
  UNROLL for (int base = 0; base < Sums<M>::SIZE; base += 8) {
    if (!sums.in_use(base, rows)) break;
    UNROLL for (int i = base; i < base + 8; ++i) {
      UNROLL for (int half = 0; half < 2; ++half) {
        float& sum = sums.at[half][i];
        if (DECODED && TOKEN_BITS == 16) sum *= POWER<SHRINK<Token>>;
        const int row = tile.row + min(sums.row(i), rows - 1);
        sum = finish_sum(p, tile.expert, half, tile.first_feature(half) + sums.feature(i), row, sum);
        if (!GATED) sum = activation(sum);
      }
      if (GATED) sums.at[0][i] = activation(sums.at[0][i], sums.at[1][i]);
    }
  }
}

template <Side M> DEVICE void store_float32(const GemmParams& p, const Tile& tile, int rows, const Sums<M>& sums) {
  UNROLL for (int half = 0; half < RESULT_HALVES; ++half)
    UNROLL for (int i = 0; i < Sums<M>::SIZE; ++i) {
      const int row = sums.row(i), feature = tile.first_feature(half) + sums.feature(i);
      if (row < rows && feature < p.features)
        static_cast<float*>(p.out.data)[i64(tile.row + row) * p.out.stride + feature] = sums.at[half][i];
    }
}

// Eight features of a staged row. The swizzle spreads a column of rows over all banks.
DEVICE uint4& staged(Shared& s, int row, int chunk) { return s.staging[row][chunk ^ row % 8]; }

// Each warp writes out eight staged rows, which are the tile's from `first` on. Half a warp has a row.
DEVICE void store_rows(Shared& s, const GemmParams& p, int tile_row, int first, int rows, int first_feature) {
  if (first >= rows || threadIdx.x / 32 * 8 >= STAGING_ROWS) return;
  const int chunk = lane_id() % 16, feature = first_feature + 8 * chunk, valid = p.features - feature;
  uint4 loaded[4];
  UNROLL for (int pass = 0; pass < 4; ++pass)
    loaded[pass] = staged(s, threadIdx.x / 32 * 8 + 2 * pass + lane_id() / 16, chunk);
  UNROLL for (int pass = 0; pass < 4; ++pass) {
    const int local = first + 2 * pass + lane_id() / 16;
    const i64 row = tile_row + local;
    const auto& values = reinterpret_cast<const Eight<Staged>&>(loaded[pass]);
    if constexpr (REQUANTIZED) {  // into padded rows, so all eight fit
      const Eight<float> wide = widen(values);
      const float scale = group_scale(wide);
      if (local >= rows || valid <= 0) continue;
      *reinterpret_cast<Eight<e4m3>*>(static_cast<u8*>(p.out.data) + row * p.out.stride + feature) = encode(wide, scale);
      if (chunk == 0) p.out.scales[row * p.out.scale_stride + first_feature / 128] = scale;
    } else if (local < rows) {
      store8(static_cast<Staged*>(p.out.data) + row * p.out.stride + feature, valid, values);
    }
  }
}

// With tokens as M a warp holds 16 whole rows, and needs nobody else to turn them.
DEVICE void store_half(Shared& s, const GemmParams& p, int tile_row, int rows, int first_feature,
                       const Sums<Side::tokens>& sums, int half) {
  const int warp = threadIdx.x / 32;
  UNROLL for (int round = 0; round < 2; ++round) {
    __syncwarp();
    UNROLL for (int chunk = 0; chunk < 16; chunk += 4) {
      const float* v = &sums.at[half][4 * chunk + 2 * round];
      ptx::stmatrix<false>(&staged(s, 8 * warp + lane_id() % 8, chunk + lane_id() / 8),
                           {pack<Staged>(v[0], v[1]), pack<Staged>(v[4], v[5]),
                            pack<Staged>(v[8], v[9]), pack<Staged>(v[12], v[13])});
    }
    __syncwarp();
    store_rows(s, p, tile_row, 16 * warp + 8 * round, rows, first_feature);
  }
}

// With weights as M a warp holds 16 features of every row, so all warps fill each staged row.
DEVICE void store_half(Shared& s, const GemmParams& p, int tile_row, int rows, int first_feature,
                       const Sums<Side::weights>& sums, int half) {
  const int warp = threadIdx.x / 32, matrix = lane_id() / 8;
  UNROLL for (int first = 0; first < WIDEST_N; first += STAGING_ROWS) {
    if (first >= rows) break;
    sync_consumers();
    UNROLL for (int row = 0; row < STAGING_ROWS && first + row < WIDEST_N; row += 16) {
      const float* v = &sums.at[half][(first + row) / 2];
      if constexpr (HOPPER)
        ptx::stmatrix<true>(&staged(s, row + matrix / 2 * 8 + lane_id() % 8, 2 * warp + matrix % 2),
                            {pack<Staged>(v[0], v[1]), pack<Staged>(v[2], v[3]),
                             pack<Staged>(v[4], v[5]), pack<Staged>(v[6], v[7])});
      else
        UNROLL for (int i = 0; i < 8; ++i) {
          uint4& chunk = staged(s, row + sums.row(i), sums.feature(i) / 8);
          reinterpret_cast<Staged*>(&chunk)[sums.feature(i) % 8] = Staged(v[i]);
        }
    }
    sync_consumers();
    store_rows(s, p, tile_row, first + 8 * warp, rows, first_feature);
  }
}

template <Side M> DEVICE void store_tile(Shared& s, const GemmParams& p, const Tile& queued, int rows, Sums<M>& sums) {
  const Tile tile = queued;
  finish_sums(p, tile, rows, sums);
  if constexpr (is_same<Result, float>) store_float32(p, tile, rows, sums);
  else UNROLL for (int half = 0; half < RESULT_HALVES; ++half)
    store_half(s, p, tile.row, rows, tile.first_feature(half), sums, half);
}
