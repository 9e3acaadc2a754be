// From a tile's sums to the output: router weight, bias and activation in registers, then through
// shared memory into whole rows, which is where FP8 results find their scale.
#pragma once
#include "fp8.cuh"
#include "gemm/decoders.cuh"
#include "gemm/sums.cuh"

constexpr bool REQUANTIZED = is_same<Result, e4m3>;
constexpr int RESULT_HALVES = GATED ? 1 : 2;

using Staged = Choice<is_same<Result, f16>, f16, bf16>;

template <Side M> DEVICE void finish_sums(const GemmParams& p, const Tile& tile, Sums<M>& sums) {
  const Activation<Kind(ACTIVATION)> activation(p.activation, tile.expert);
  UNROLL for (int base = 0; base < Sums<M>::SIZE; base += 8) {
    if (!sums.in_use(base, tile.rows)) break;
    UNROLL for (int i = base; i < base + 8; ++i) {
      const int row = tile.row + min(sums.row(i), tile.rows - 1);
      UNROLL for (int half = 0; half < 2; ++half) {
        float& sum = sums.at[half][i];
        if (DECODED && TOKEN_BITS == 16) sum *= POWER<SHRINK<Token>>;
        const int feature = tile.first_feature(half) + sums.feature(i);
        sum = finish_sum(p, tile.expert, half, feature, row, sum);
        if (!GATED) sum = activation(sum);
      }
      if (GATED) sums.at[0][i] = activation(sums.at[0][i], sums.at[1][i]);
    }
  }
}

template <Side M>
DEVICE void store_float32(const GemmParams& p, const Tile& tile, const Sums<M>& sums, int half) {
  float* out = static_cast<float*>(p.out.data);
  UNROLL for (int i = 0; i < Sums<M>::SIZE; ++i) {
    const int row = sums.row(i), feature = tile.first_feature(half) + sums.feature(i);
    if (row < tile.rows && feature < p.features)
      out[i64(tile.row + row) * p.out.stride + feature] = sums.at[half][i];
  }
}

// Eight features of a staged row. The swizzle spreads a column of rows over all banks.
DEVICE uint4& staged(Shared& s, int row, int chunk) { return s.staging[row][chunk ^ row % 8]; }

// A warp writes out its share of the staged rows, which are the tile's from `first` on. Half a warp
// has a row.
constexpr int WARP_ROWS = STAGING_ROWS / 8;

DEVICE void store_rows(Shared& s, const GemmParams& p, const Tile& tile, int half, int first,
                       int warp, int lane) {
  if (first >= tile.rows) return;
  const int chunk = lane % 16, first_feature = tile.first_feature(half);
  const int feature = first_feature + 8 * chunk, valid = p.features - feature;
  uint4 loaded[WARP_ROWS / 2];
  UNROLL for (int pass = 0; pass < WARP_ROWS / 2; ++pass)
    loaded[pass] = staged(s, warp * WARP_ROWS + 2 * pass + lane / 16, chunk);
  UNROLL for (int pass = 0; pass < WARP_ROWS / 2; ++pass) {
    const int local = first + 2 * pass + lane / 16;
    const i64 row = tile.row + local, at = row * p.out.stride + feature;
    const auto& values = reinterpret_cast<const Eight<Staged>&>(loaded[pass]);
    if constexpr (REQUANTIZED) {  // into padded rows, so all eight fit
      const Eight<float> wide = widen(values);
      const float scale = group_scale(wide);
      if (local >= tile.rows || valid <= 0) continue;
      *reinterpret_cast<Eight<e4m3>*>(static_cast<u8*>(p.out.data) + at) = encode(wide, scale);
      if (chunk == 0) p.out.scales[row * p.out.scale_stride + first_feature / 128] = scale;
    } else if (local < tile.rows) {
      store8(static_cast<Staged*>(p.out.data) + at, valid, values);
    }
  }
}

// With tokens as M a warp holds 16 whole rows, and needs nobody else to turn them.
DEVICE void store_half(Shared& s, const GemmParams& p, const Tile& tile,
                       const Sums<Side::tokens>& sums, int half) {
  const int warp = sums.warp(), lane = sums.lane();
  UNROLL for (int round = 0; round < 2; ++round) {
    __syncwarp();
    UNROLL for (int chunk = 0; chunk < 16; chunk += 4) {
      const float* v = &sums.at[half][4 * chunk + 2 * round];
      ptx::stmatrix<false>(&staged(s, 8 * warp + lane % 8, chunk + lane / 8),
                           {pack<Staged>(v[0], v[1]), pack<Staged>(v[4], v[5]),
                            pack<Staged>(v[8], v[9]), pack<Staged>(v[12], v[13])});
    }
    __syncwarp();
    store_rows(s, p, tile, half, 16 * warp + 8 * round, warp, lane);
  }
}

// With weights as M a warp holds 16 features of every row, so all warps fill each staged row.
DEVICE void store_half(Shared& s, const GemmParams& p, const Tile& tile,
                       const Sums<Side::weights>& sums, int half) {
  const int warp = sums.warp(), lane = sums.lane(), matrix = lane / 8;
  UNROLL for (int first = 0; first < WIDEST_N; first += STAGING_ROWS) {
    if (first >= tile.rows) break;
    sync_consumers();
    UNROLL for (int row = 0; row < STAGING_ROWS && first + row < WIDEST_N; row += 16) {
      const float* v = &sums.at[half][(first + row) / 2];
      if constexpr (HOPPER)
        ptx::stmatrix<true>(&staged(s, row + matrix / 2 * 8 + lane % 8, 2 * warp + matrix % 2),
                            {pack<Staged>(v[0], v[1]), pack<Staged>(v[2], v[3]),
                             pack<Staged>(v[4], v[5]), pack<Staged>(v[6], v[7])});
      else
        UNROLL for (int i = 0; i < 8; ++i) {
          uint4& chunk = staged(s, row + sums.row(i), sums.feature(i) / 8);
          reinterpret_cast<Staged*>(&chunk)[sums.feature(i) % 8] = Staged(v[i]);
        }
    }
    sync_consumers();
    store_rows(s, p, tile, half, first + WARP_ROWS * warp, warp, lane);
  }
}

template <Side M>
DEVICE void store_tile(Shared& s, const GemmParams& p, const Tile& tile, Sums<M>& sums) {
  finish_sums(p, tile, sums);
  UNROLL for (int half = 0; half < RESULT_HALVES; ++half) {
    if constexpr (is_same<Result, float>) store_float32(p, tile, sums, half);
    else store_half(s, p, tile, sums, half);
  }
}
