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

// The factors that turn one half's products in one step into values. Those of sum i are at [i].
template <int N, Side M> struct Factors {
  float by_m[2], by_n[M == Side::tokens ? 1 : N / 4];

  DEVICE Factors(const StepScales& scales, const GemmParams& p, const Tile& tile, int half, int step) {
    const float shared = ROW_SCALES ? 1.f : scales.halves[half];
    UNROLL for (int j = 0; j < 2; ++j) {
      const int m = Sums<M>::m(2 * j);
      if (M == Side::tokens) by_m[j] = shared * scales.tokens[m];
      if (ROW_SCALES)
        by_m[j] = weight_scales(p, half, tile.expert, tile.first_feature(half) + m)
            [i64(tile.first_step + step) * p.halves[half].scales.step_stride];
    }
    if constexpr (M == Side::weights) UNROLL for (int j = 0; j < N / 8; ++j) {
      const float2 pair = reinterpret_cast<const float2&>(scales.tokens[Sums<M>::n(4 * j)]);
      by_n[2 * j] = shared * pair.x, by_n[2 * j + 1] = shared * pair.y;
      ptx::pin(by_n[2 * j]), ptx::pin(by_n[2 * j + 1]);
    }
  }

  DEVICE float operator[](int i) const {
    if constexpr (M == Side::tokens) return by_m[i / 2 % 2];
    else return by_n[i / 4 * 2 + i % 2] * (ROW_SCALES ? by_m[i / 2 % 2] : 1.f);
  }
};

// FP8 products leave the tensor core after every step, to be scaled and added in float32: its own
// accumulator keeps only about 14 bits. One warpgroup multiplies while the other adds.
template <int N, Side M>
DEVICE void accumulate_scaled(Shared& s, Cursor& at, int steps, Sums<M>& sums, const GemmParams& p, const Tile& tile) {
  const int warpgroup = uniform(threadIdx.x / 128);
  float products[N / 2];
  NO_UNROLL for (int i = 0; i < steps; ++i, at.advance()) {
    const Stage& stage = wait_for_stage(s, at);
    UNROLL for (int half = 0; half < 2; ++half) {
      ptx::wgmma_fence();
      multiply_half<N, M>(products, stage, half, warpgroup, false);
      ptx::wgmma_commit();
      const Factors<N, M> factors(s.scales[at.slot], p, tile, half, i);
      ptx::wgmma_wait<0>();
      pin<N>(products);
      if (half == 1) release(s, at.stage);
      UNROLL for (int j = 0; j < N / 2; ++j) sums.at[half][j] += factors[j] * products[j];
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
