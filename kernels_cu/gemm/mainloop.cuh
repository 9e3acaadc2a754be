// The two consumer warpgroups' loops along K.
#pragma once
#include "gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

// A thread's sums for each half of a tile. Which of the tile's two sides is wgmma's M decides what
// they stand for. Each warpgroup takes 64 of that side's 128, and all of the other side.
enum class Side { tokens, weights };

template <Side M> struct Sums {
  static constexpr int SIZE = (M == Side::tokens ? HALF_ROWS : WIDEST_N) / 2;
  float at[2][SIZE] = {};

  static DEVICE int m(int i) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * (i / 2 % 2); }
  static DEVICE int n(int i) { return 8 * (i / 4) + 2 * (lane_id() % 4) + i % 2; }
  static DEVICE int row(int i) { return M == Side::tokens ? m(i) : n(i); }
  static DEVICE int feature(int i) { return M == Side::tokens ? n(i) : m(i); }

  // Whether sum i may belong to one of the tile's rows. It is the same in every thread.
  static DEVICE bool in_use(int i, int rows) { return M == Side::tokens || i / 8 * 16 < rows; }
};

template <int N, int SIZE> DEVICE void pin(float (&d)[SIZE]) {
  UNROLL for (int i = 0; i < N / 2; ++i) ptx::pin(d[i]);
}

DEVICE const Stage& wait_for_stage(Shared& s, const Cursor& at) {
  ptx::mbarrier_wait(s.full[at.stage], at.phase);
  if (GATHER) ptx::fence_proxy_async();
  return s.ring[at.stage];
}

template <int N, Side M, int SIZE>
DEVICE void multiply_half(float (&d)[SIZE], const Stage& stage, int half, int warpgroup, bool add) {
  const u64 tokens = ptx::descriptor(stage.tokens[M == Side::tokens ? 64 * warpgroup : 0]);
  const u64 weights = ptx::descriptor(stage.weights[half][M == Side::tokens ? 0 : 64 * warpgroup]);
  const u64 a = M == Side::tokens ? tokens : weights, b = M == Side::tokens ? weights : tokens;
  UNROLL for (int k = 0; k < 4; ++k) ptx::wgmma<Element, N>(d, a + 2 * k, b + 2 * k, add || k);
}

// 16-bit operands add up in the tensor core. One step stays in flight while the next is issued.
template <int N, Side M> DEVICE void accumulate(Shared& s, Cursor& at, int steps, Sums<M>& sums) {
  const int warpgroup = uniform(threadIdx.x / 128);
  int previous = 0;
  pin<N>(sums.at[0]), pin<N>(sums.at[1]);
  NO_UNROLL for (int i = 0; i < steps; ++i, at.advance()) {
    const Stage& stage = wait_for_stage(s, at);
    ptx::wgmma_fence();
    UNROLL for (int half = 0; half < 2; ++half)
      multiply_half<N, M>(sums.at[half], stage, half, warpgroup, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (i > 0) release(s, previous);
    previous = at.stage;
  }
  ptx::wgmma_wait<0>();
  pin<N>(sums.at[0]), pin<N>(sums.at[1]);
  release(s, previous);
}

// FP8 products leave the tensor core after every step, to be scaled and added in float32: its own
// accumulator keeps only about 14 bits. One warpgroup multiplies while the other adds.
template <int N, Side M> DEVICE void start_products(float (&d)[N / 2], const Stage& stage, int half, int warpgroup) {
  ptx::wgmma_fence();
  multiply_half<N, M>(d, stage, half, warpgroup, false);
  ptx::wgmma_commit();
}

template <int N> DEVICE void finish_products(float (&d)[N / 2]) {
  ptx::wgmma_wait<0>();
  pin<N>(d);
}

// Full tiles are bound by the tensor core, which idles if both warpgroups are between products. So
// all but the additions happens while a product is in flight, the wait for the next step included.
template <int N>
DEVICE void accumulate_scaled(Shared& s, Cursor& at, int steps, Sums<Side::tokens>& sums, const GemmParams&, const Tile&) {
  const int warpgroup = uniform(threadIdx.x / 128);
  const auto next_factors = [&]() -> float4 {
    wait_for_stage(s, at);
    const StepScales& scales = s.scales[at.slot];
    const float upper = scales.tokens[sums.row(0)], lower = scales.tokens[sums.row(2)];
    const float2 halves = reinterpret_cast<const float2&>(scales.halves);
    return {upper * halves.x, lower * halves.x, upper * halves.y, lower * halves.y};
  };
  float products[N / 2];
  const auto add = [&](int half, float upper, float lower) {
    UNROLL for (int i = 0; i < N / 2; ++i) sums.at[half][i] += (i & 2 ? lower : upper) * products[i];
  };

  float4 factors = next_factors();
  NO_UNROLL for (int left = steps; left > 0; --left) {
    const int stage = at.stage;
    const float4 now = factors;
    start_products<N, Side::tokens>(products, s.ring[stage], 0, warpgroup);
    finish_products<N>(products);
    add(0, now.x, now.y);
    start_products<N, Side::tokens>(products, s.ring[stage], 1, warpgroup);
    at.advance();
    if (left > 1) factors = next_factors();
    finish_products<N>(products);
    release(s, stage);
    add(1, now.z, now.w);
  }
}

// With weights as M, a thread's products span N / 4 tokens and two rows of weights.
template <int N>
DEVICE void accumulate_scaled(Shared& s, Cursor& at, int steps, Sums<Side::weights>& sums, const GemmParams& p, const Tile& tile) {
  const int warpgroup = uniform(threadIdx.x / 128);
  float products[N / 2];
  NO_UNROLL for (int step = 0; step < steps; ++step, at.advance()) {
    const Stage& stage = wait_for_stage(s, at);
    const StepScales& scales = s.scales[at.slot];
    UNROLL for (int half = 0; half < 2; ++half) {
      start_products<N, Side::weights>(products, stage, half, warpgroup);
      float by_row[2] = {1.f, 1.f}, by_token[N / 4];
      if (ROW_SCALES) UNROLL for (int j = 0; j < 2; ++j) {
        const int feature = tile.first_feature(half) + sums.feature(2 * j);
        const i64 column = i64(tile.first_step + step) * p.halves[half].scales.step_stride;
        by_row[j] = weight_scales(p, half, tile.expert, feature)[column];
      }
      UNROLL for (int j = 0; j < N / 8; ++j) {
        const float by_half = ROW_SCALES ? 1.f : scales.halves[half];
        const float2 pair = reinterpret_cast<const float2&>(scales.tokens[sums.row(4 * j)]);
        by_token[2 * j] = by_half * pair.x, by_token[2 * j + 1] = by_half * pair.y;
      }
      pin<N / 2>(by_token);
      finish_products<N>(products);
      if (half == 1) release(s, at.stage);
      UNROLL for (int i = 0; i < N / 2; ++i)
        sums.at[half][i] += by_token[i / 4 * 2 + i % 2] * by_row[i / 2 % 2] * products[i];
    }
  }
}

// Runs the narrowest loop, from N on, that covers the tile's rows.
template <int N, Side M>
DEVICE void multiply(Shared& s, Cursor& at, const GemmParams& p, const Tile& tile, int rows, Sums<M>& sums) {
  if constexpr (M == Side::weights && N < WIDEST_N)
    if (rows > N) return multiply<(N < 16 ? 16 : N + 16)>(s, at, p, tile, rows, sums);
  if constexpr (SCALED) accumulate_scaled<N>(s, at, uniform(tile.steps), sums, p, tile);
  else accumulate<N>(s, at, uniform(tile.steps), sums);
}
