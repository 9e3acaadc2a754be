// From a tile's sums to the output: router weight, bias and activation in registers, then through
// shared memory into whole rows, which is where FP8 results find their scale.
#pragma once
#include "common/fp8.cuh"
#include "gemm/decoders.cuh"
#include "gemm/sums.cuh"

constexpr bool REQUANTIZED = is_same<Result, e4m3>;
constexpr int RESULT_HALVES = GATED ? 1 : 2;

using Staged = Choice<is_same<Result, f16>, f16, bf16>;

// Starts to copy a tile's factors and biases, which are zeros past the last feature. A warp takes
// the features that it holds with weights as M.
DEVICE void fetch_factors(Shared& s, const GemmParams& p, const Tile& tile) {
  u32 thread = threadIdx.x;
  if (BIASED) ptx::pin(thread);  // as Sums::forget_places
  const int half = thread % 32 / 16, local = thread / 32 * 16 + thread % 16;
  const int feature = tile.first_feature(half) + local;
  const auto fetch = [&](float& to, const float* from) {
    if (from && feature < p.features) ptx::cp_async_4(&to, from);
    else to = 0.f;
  };
  if (FACTORS) fetch(s.factors[half][local], factor_of(p, tile.expert, half, feature));
  if (BIASED) fetch(s.biases[half][local], bias_of(p, tile.expert, half, feature));
  if (FACTORS || BIASED) ptx::cp_async_commit(), __syncwarp();
}

// Waits for those who share the factors and biases that a thread uses.
template <Side M> DEVICE void share_factors() {
  if (!FACTORS && !BIASED) return;
  ptx::cp_async_wait<0>();
  M == Side::tokens ? sync_consumers() : __syncwarp();
}

template <Side M>
DEVICE void finish_sums(const Shared& s, const GemmParams& p, const Tile& tile, Sums<M>& sums) {
  const Activation<Kind(ACTIVATION), COARSE> activation(p.activation, tile.expert);
  UNROLL for (int base = 0; base < Sums<M>::SIZE; base += 8) {
    if (!sums.in_use(base, tile.rows)) break;
    UNROLL for (int i = base; i < base + 8; ++i) {
      const int row = tile.row + min(sums.row(i), tile.rows - 1), feature = sums.feature(i);
      UNROLL for (int half = 0; half < 2; ++half) {
        float& sum = sums.at[half][i];
        if (DECODED && TOKEN_BITS == 16) sum *= POWER<SHRINK<Token>>;
        sum = finish_sum(p, row, sum, s.factors[half][feature], s.biases[half][feature]);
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
  constexpr int PASSES = WARP_ROWS / 2;
  if (first >= tile.rows) return;
  const int chunk = lane % 16, first_feature = tile.first_feature(half);
  const int valid = p.features - first_feature - 8 * chunk, rows = tile.rows - first - lane / 16;
  const i64 row = tile.row + first + lane / 16;
  Result* out = static_cast<Result*>(p.out.data) + row * p.out.stride + first_feature + 8 * chunk;
  const auto of_pass = [&](int pass) -> const uint4& {
    return staged(s, warp * WARP_ROWS + 2 * pass + lane / 16, chunk);
  };
  Eight<Staged> values[PASSES];
  UNROLL for (int i = 0; i < PASSES; ++i) reinterpret_cast<uint4&>(values[i]) = of_pass(i);

  if constexpr (REQUANTIZED) {  // into padded rows, so all eight fit
    // The lanes of a row share out the work on the passes' scales.
    const int own = lane % PASSES;
    float amax = 0;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const float found = lanes_max<16>(amax_of(values[pass]));
      if (pass == 0 || pass == own) amax = found;
    }
    const float scale = Fp8Quantizer(FP8_UNIT).scale_for(amax), inverse = ptx::rcp_rn(scale);
    if (chunk < PASSES && 2 * own < rows && first_feature < p.features)
      p.out.scales[(row + 2 * own) * p.out.scale_stride + first_feature / 128] = scale;
    Eight<e4m3> codes[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      codes[pass] = Fp8Quantizer::encode(values[pass], __shfl_sync(ALL_LANES, inverse, pass, 16));
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      if (2 * pass < rows && valid > 0)
        *reinterpret_cast<Eight<e4m3>*>(out + i64(2 * pass) * p.out.stride) = codes[pass];
  } else if (is_whole<8>(out, valid) && p.out.stride % 4 == 0) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      if (2 * pass < rows)  // the compiler would split an assignment into narrower stores
        __stwb(reinterpret_cast<uint4*>(out + i64(2 * pass) * p.out.stride),
               reinterpret_cast<const uint4&>(values[pass]));
  } else {
    NO_UNROLL for (int pass = 0; pass < PASSES && 2 * pass < rows; ++pass)
      NO_UNROLL for (int i = 0; i < min(valid, 8); ++i)
        out[i64(2 * pass) * p.out.stride + i] = reinterpret_cast<const Result*>(&of_pass(pass))[i];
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
  finish_sums(s, p, tile, sums);
  UNROLL for (int half = 0; half < RESULT_HALVES; ++half) {
    if constexpr (is_same<Result, float>) store_float32(p, tile, sums, half);
    else store_half(s, p, tile, sums, half);
  }
}
