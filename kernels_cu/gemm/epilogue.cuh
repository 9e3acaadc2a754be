// From a tile's accumulators to the output.
//
// The factors, the routing weight, the bias and the activation are applied in registers. A 16-bit
// or FP8 result then goes through a staging buffer in shared memory, which turns the MMA's layout
// into whole rows. These can be stored 16 bytes at a time, and are where FP8 finds its scales. An
// output whose rows are not whole, aligned vectors is stored from the registers, as float32 is.
//
// Nothing is multiplied meanwhile, which with a short K is a quarter of the time. A warp has few
// others to hide its latency, so it works out its place in the output only once for each tile.
#pragma once
#include "common/quantizer.cuh"
#include "gemm/accumulators.cuh"
#include "gemm/decoders.cuh"

// The feature of a tile whose factor and bias a thread fetches. A warp takes the features that it
// has with swap-AB.
template <GemmConfig C> struct OwnFeature {
  int subtile, local, feature;

  DEVICE OwnFeature(const Tile<C>& tile) {
    u32 thread = threadIdx.x;
    if (C.biased) ptx::pin(thread);  // for the reason that Accumulators::forget_indices gives
    subtile = thread % 32 / 16, local = thread / 32 * 16 + thread % 16;
    feature = tile.first_feature(subtile) + local;
  }
};

// Starts to copy a tile's factors and biases to shared memory, so that the main loop hides their
// latency. They are zeros past the last feature.
template <GemmConfig C>
DEVICE void fetch_factors(Shared<C>& s, const GemmParams& p, const Tile<C>& tile) {
  const OwnFeature<C> own(tile);
  const auto fetch = [&](auto& to, const float* from) {
    if (from && own.feature < p.features) ptx::cp_async_4(&to[own.subtile][own.local], from);
    else to[own.subtile][own.local] = 0.f;
  };
  if (C.has_factors) fetch(s.factors, factor_of(p, tile.expert, own.subtile, own.feature));
  if (C.biased) fetch(s.biases, word_around(bias_of(p, tile.expert, own.subtile, own.feature)));
  if (C.has_factors || C.biased) ptx::cp_async_commit(), __syncwarp();
}

// Replaces each word that was copied for a bias with the bias in it, as a float32.
template <GemmConfig C>
DEVICE void widen_biases(Shared<C>& s, const GemmParams& p, const Tile<C>& tile) {
  const auto [subtile, local, feature] = OwnFeature<C>(tile);
  float& word = s.biases[subtile][local];
  ptx::cp_async_wait<0>();
  word = bias_in(word, bias_of(p, tile.expert, subtile, feature), p.weights[subtile].bias.type);
}

// Waits for those copies, and for the threads that share them: with swap-AB one warp, and otherwise
// all consumers.
template <GemmConfig C, bool SWAP_AB> DEVICE void sync_factors() {
  if (!C.has_factors && !C.biased) return;
  ptx::cp_async_wait<0>();
  SWAP_AB ? __syncwarp() : sync_consumers();
}

template <GemmConfig C, bool SWAP_AB> struct Epilogue {
  using Result = Type<C.result>;
  using Staged = Type<C.result == FP16 ? FP16 : BF16>;
  static constexpr int SUBTILES = C.gated ? 1 : 2;      // of the result
  static constexpr int WARP_ROWS = C.staging_rows / 8;  // of the staging buffer, for each warp
  Shared<C>& s;
  const GemmParams& p;
  const Tile<C>& tile;
  Accumulators<C, SWAP_AB>& acc;

  // A gated activation leaves its result in subtile 0.
  DEVICE void run() {
    activate();
    if constexpr (C.result == E4M3) store_staged();  // Its rows are always padded and aligned.
    else if (C.result != FP32 && is_aligned(8) && p.features % 8 == 0) store_staged();
    else UNROLL for (int subtile = 0; subtile < SUBTILES; ++subtile) store_directly(subtile);
  }

  // Whether each row of the output starts on a multiple of so many elements.
  DEVICE bool is_aligned(u32 elements) const {
    return (reinterpret_cast<u64>(p.out.data) / sizeof(Result) | p.out.stride) % elements == 0;
  }

  DEVICE void activate() {
    const Activation<C.activation, C.coarse> activation(p.activation, tile.expert);
    UNROLL for (int base = 0; base < Accumulators<C, SWAP_AB>::SIZE; base += 8) {
      if (!acc.in_use(base, tile.rows)) break;
      UNROLL for (int i = base; i < base + 8; ++i) {
        const int row = tile.row + min(acc.row(i), tile.rows - 1), feature = acc.feature(i);
        UNROLL for (int j = 0; j < 2; ++j) {
          float& sum = acc.at[j][i];
          if (C.decoded && C.token.bits == 16) sum *= POWER<SHRINK<C.token>>;
          const float factor = C.has_factors ? s.factors[j][feature] : 1.f;
          sum = scale_and_bias<C>(p, row, sum, factor, s.biases[j][feature]);
          if (!C.gated) sum = activation(sum);
        }
        if (C.gated) acc.at[0][i] = activation(acc.at[0][i], acc.at[1][i]);
      }
    }
  }

  DEVICE void store_directly(int subtile) const {
    Result* out = static_cast<Result*>(p.out.data);
    // Unswapped, a thread has pairs of neighbouring features, and four lanes then fill a sector.
    const bool is_whole = tile.first_feature(subtile) + SUBTILE_ROWS <= p.features;
    if (C.result == FP32 && !SWAP_AB && is_whole && is_aligned(2)) {
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int row = acc.row(2 * lower), feature = tile.first_feature(subtile) + acc.feature(0);
        auto* pairs = reinterpret_cast<float2*>(out + i64(tile.row + row) * p.out.stride + feature);
        UNROLL for (int i = 2 * lower; i < Accumulators<C, SWAP_AB>::SIZE; i += 4)
          if (row < tile.rows) pairs[i - 2 * lower] = {acc.at[subtile][i], acc.at[subtile][i + 1]};
      }
      return;
    }
    UNROLL for (int i = 0; i < Accumulators<C, SWAP_AB>::SIZE; ++i) {
      const int row = acc.row(i), feature = tile.first_feature(subtile) + acc.feature(i);
      if (row < tile.rows && feature < p.features)
        out[i64(tile.row + row) * p.out.stride + feature] = Result(acc.at[subtile][i]);
    }
  }

  // The first vector that a thread writes out. Sixteen lanes have a staged row of a subtile, so a
  // warp covers two rows in a pass.
  struct Place {
    int row, feature;  // in the whole output
    int rows;          // of the tile, from that one on
    Result* out;
  };

  DEVICE void store_staged() const {
    const int row = (SWAP_AB ? WARP_ROWS : 16) * acc.warp() + acc.lane() / 16;
    Place to = {tile.row + row, tile.feature + 8 * (acc.lane() % 16), tile.rows - row};
    to.out = static_cast<Result*>(p.out.data) + i64(to.row) * p.out.stride + to.feature;
    UNROLL for (int subtile = 0; subtile < SUBTILES; ++subtile) {
      if constexpr (SWAP_AB) store_swapped(subtile, to);
      else store_unswapped(subtile, to);
      to.feature += SUBTILE_ROWS, to.out += SUBTILE_ROWS;
    }
  }

  // Chunk i of a staged row: eight features. The swizzle spreads a column of chunks over all banks.
  DEVICE uint4& staged(u32 row, u32 i) const { return s.staging[row][i ^ row % 8]; }

  // With swap-AB a warp has 16 features of every row, so all warps fill each staged row together.
  // stmatrix transposes as it stores.
  DEVICE void store_swapped(int subtile, const Place& to) const {
    const int warp = acc.warp(), lane = acc.lane(), matrix = lane / 8;
    UNROLL for (int first = 0; first < C.swapped_rows; first += C.staging_rows) {
      if (first > 0 && first >= tile.rows) break;
      sync_consumers();
      UNROLL for (int row = 0; row < C.staging_rows && first + row < C.swapped_rows; row += 16) {
        const float* v = &acc.at[subtile][(first + row) / 2];
        if constexpr (C.hopper)
          ptx::stmatrix<true>(&staged(row + matrix / 2 * 8 + lane % 8, 2 * warp + matrix % 2),
                              {pack<Staged>(v[0], v[1]), pack<Staged>(v[2], v[3]),
                               pack<Staged>(v[4], v[5]), pack<Staged>(v[6], v[7])});
        else
          UNROLL for (int i = 0; i < 8; ++i) {
            uint4& chunk = staged(row + acc.row(i), acc.feature(i) / 8);
            reinterpret_cast<Staged*>(&chunk)[acc.feature(i) % 8] = Staged(v[i]);
          }
      }
      sync_consumers();
      store_rows(to, first);
    }
  }

  // Unswapped, a warp has 16 whole rows. It stages eight at a time, and waits for no other warp.
  DEVICE void store_unswapped(int subtile, const Place& to) const {
    const int warp = acc.warp(), lane = acc.lane();
    UNROLL for (int round = 0; round < 2; ++round) {
      __syncwarp();
      UNROLL for (int chunk = 0; chunk < 16; chunk += 4) {
        const float* v = &acc.at[subtile][4 * chunk + 2 * round];
        ptx::stmatrix<false>(&staged(8 * warp + lane % 8, chunk + lane / 8),
                             {pack<Staged>(v[0], v[1]), pack<Staged>(v[4], v[5]),
                              pack<Staged>(v[8], v[9]), pack<Staged>(v[12], v[13])});
      }
      __syncwarp();
      store_rows(to, 8 * round);
    }
  }

  // A warp writes out its staged rows, which belong so many rows after `to`.
  DEVICE void store_rows(const Place& to, int skipped) const {
    constexpr int PASSES = WARP_ROWS / 2;
    const int chunk = acc.lane() % 16, rows = to.rows - skipped;
    const auto is_real = [&](int pass) { return 2 * pass < rows && to.feature < p.features; };
    const auto out = [&](int pass) { return to.out + i64(skipped + 2 * pass) * p.out.stride; };
    if (!__any_sync(ALL_LANES, is_real(0))) return;
    Eight<Staged> values[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      reinterpret_cast<uint4&>(values[pass]) =
          staged(acc.warp() * WARP_ROWS + 2 * pass + acc.lane() / 16, chunk);

    if constexpr (C.result == E4M3) {
      // A staged row is one group of the output. All its lanes learn the amax of every pass, and
      // then each works out the scale of one pass only.
      const int own = acc.lane() % PASSES;
      float amax = 0;
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const float found = lanes_max<16>(amax_of(values[pass]));
        if (pass == 0 || pass == own) amax = found;
      }
      const Quantizer<E4M3, FP32, C.power_scales> quantizer;
      const float scale = quantizer.scale_for(amax), inverse = ptx::rcp_rn(scale);
      const i64 row = to.row + skipped + 2 * own;
      if (chunk < PASSES && 2 * own < rows)
        p.out.scales[row * p.out.scale_stride + to.feature / 128] = scale;
      Eight<Result> codes[PASSES];
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        codes[pass] = quantizer.encode(values[pass], __shfl_sync(ALL_LANES, inverse, pass, 16));
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        if (is_real(pass)) *reinterpret_cast<Eight<Result>*>(out(pass)) = codes[pass];
    } else {
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        ptx::store_16(out(pass), reinterpret_cast<const uint4&>(values[pass]), is_real(pass));
    }
  }
};
