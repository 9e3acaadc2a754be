// The consumers' loops along K. Operands.promoted in cumoe/gpu/gemm/config.py says which sums are PROMOTED.
//
//   add_from_shared      16-bit and INT8 pairs on Hopper
//   add_from_registers   decoded weights; 16-bit pairs elsewhere
//   add_promoted         8-bit tokens whose products are scaled, or widened, after every step
//   add_promoted_at_once the same in a team, for weights that need no decoding
//
// N is the width of a product, and HALVES is 1 in a block that has half a tile. An INVARIANT
// gemv.cu must give the same bits, so it repeats these loops' arithmetic.
#pragma once
#include "gemm/products.cuh"

// Both operands in shared memory. One step stays in flight while the next is issued. With tokens as
// M, both halves are one product, which reads the tokens once.
template <int N, int HALVES, Side M>
DEVICE void add_from_shared(Shared& s, Cursor& at, int steps, Sums<M>& sums) {
  constexpr int PARTS = M == Side::tokens ? 1 : HALVES, WIDTH = HALVES * N / PARTS;
  const int warpgroup = uniform(threadIdx.x / 128);
  Product totals[PARTS][WIDTH / 2] = {};
  int previous = 0;
  pin<WIDTH>(totals);
  NO_UNROLL for (int i = 0; i < steps; ++i, at.advance()) {
    wait_for_stage(s, at);
    begin_products();
    const Sides sides = sides_of<M>(s.ring[at.stage], warpgroup);
    UNROLL for (int part = 0; part < PARTS; ++part)
      multiply_half<WIDTH, M>(totals[part], sides, part, true);
    commit_products();
    await_products<1>();
    release(s, previous, i > 0);
    previous = at.stage;
  }
  await_products<0>();
  pin<WIDTH>(totals);
  release(s, previous);
  UNROLL for (int i = 0; i < HALVES * N / 2; ++i)
    sums.at[2 * i / N][i % (N / 2)] = totals[2 * i / WIDTH][i % (WIDTH / 2)];
}

template <int N> DEVICE void scale_half(float* sums, const float (&by_row)[2]) {
  UNROLL for (int i = 0; i < N / 2; ++i) sums[i] *= by_row[i / 2 % 2];
}

// The sums of 8-bit tokens are in units of what their reader leaves of each row's scale.
template <int N, class Reader>
DEVICE void follow_scales(float* sums, Reader& reader, const Shared& s, const Cursor& at,
                          int half) {
  if constexpr (TOKEN_BITS == 8) {
    const float upper = reader.remaining[0], lower = reader.remaining[1];
    reader.start(s, at, half);
    if (RESCALED<Token>)
      scale_half<N>(sums, {__fdividef(upper, reader.remaining[0]),
                           __fdividef(lower, reader.remaining[1])});
  }
}

// Weights through registers. Each turn's are decoded while the last turn's are multiplied, but no
// product outlasts its step, or ptxas would run out of registers. The sums of 16-bit tokens stay as
// the decoder shrank them.
template <int N, int HALVES>
DEVICE void add_from_registers(Shared& s, Cursor& at, int steps, Sums<Side::weights>& sums) {
  constexpr int EACH = HOPPER && N > 64 ? 1 : HALVES;  // in a turn: two share each load of tokens
  constexpr int TURNS = HALVES * RUNS / EACH;
  // Decoding may run ahead into the next step, in vain after the last.
  constexpr bool AHEAD = HOPPER && !RESCALED<Token>;
  constexpr bool CROWDED = !HOPPER && N > (DECODED ? 32 : 64);
  WeightReader<> readers[2];
  Run weights[2][EACH];
  const auto enter_step = [&] {
    wait_for_stage(s, at);
    UNROLL for (int half = 0; half < HALVES; ++half)
      follow_scales<N>(sums.at[half], readers[half], s, at, half);
  };
  const auto read = [&](int turn) {
    UNROLL for (int i = 0, half = turn * EACH % HALVES; i < EACH; ++i, ++half)
      readers[half].read(weights[turn % 2][i], s, at, half, turn * EACH / HALVES);
  };

  if (AHEAD) enter_step(), read(0);
  NO_UNROLL for (int left = steps; left > 0; --left) {
    const int stage = at.stage;
    if (!AHEAD) enter_step(), read(0);
    pin<N>(sums.at);
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const int half = turn * EACH % HALVES, run = turn * EACH / HALVES;
      multiply_run<N, EACH>(sums.at + half, weights[turn % 2], s.ring[stage], run, true);
      commit_products();
      const bool last = turn == TURNS - 1;
      if (CROWDED && !last) __syncwarp();  // or ptxas loads two turns' tokens at once, and spills
      if (last) at.advance();
      if (last && AHEAD && left > 1) enter_step();
      if (turn > 0) await_products<1>();
      if (!last || AHEAD) read((turn + 1) % TURNS);
    }
    await_products<0>();
    pin<N>(sums.at);
    release(s, stage);
  }
  if (TOKEN_BITS == 8)
    UNROLL for (int half = 0; half < HALVES; ++half)
      scale_half<N>(sums.at[half], readers[half].remaining);
}

// Full FP8 tiles are bound by the tensor core, which idles if both warpgroups are between products.
// So all but the additions happens while a product is in flight, the wait for the next step too.
template <int N, int>
DEVICE void add_promoted(Shared& s, Cursor& at, int steps, Sums<Side::tokens>& sums) {
  const int warpgroup = uniform(threadIdx.x / 128);
  float products[1][N / 2];
  float by_row[2], by_half[2], factors[2][2];  // a thread has an upper and a lower row
  const auto enter_step = [&] {
    wait_for_stage(s, at);
    UNROLL for (int i = 0; i < 2; ++i) {
      by_row[i] = TOKEN_GROUPS ? s.token_scales[at.slot][sums.row(2 * i)] : 1.f;
      by_half[i] = weight_scale(s, at, i, 0);
    }
  };
  const auto start = [&](const Sides& sides, int half) {
    begin_products();
    multiply_half<N, Side::tokens>(products[0], sides, half, false);
    commit_products();
  };
  // A row at a time, so that one addition can reuse the factor that the last has read.
  const auto add = [&](int half) {
    await_products<0>(), pin<N>(products);
    UNROLL for (int lower = 0; lower < 2; ++lower)
      UNROLL for (int i = 0; i < N / 2; ++i)
        if (i / 2 % 2 == lower) sums.at[half][i] += factors[half][lower] * products[0][i];
  };

  enter_step();
  Sides next = sides_of<Side::tokens>(s.ring[at.stage], warpgroup);
  int previous = 0;
  NO_UNROLL for (int left = steps; left > 0; --left) {
    const Sides sides = next;
    start(sides, 0);
    release(s, previous, left < steps);
    previous = at.stage;
    at.advance();
    next = sides_of<Side::tokens>(s.ring[at.stage], warpgroup);
    // Or these are worked out after the wait, which leaves the least time for them.
    ptx::pin(at.stage), ptx::pin(at.phase), ptx::pin(at.slot);
    ptx::pin(next.tokens), ptx::pin(next.weights[0]), ptx::pin(next.weights[1]);
    UNROLL for (int i = 0; i < 4; ++i) factors[i / 2][i % 2] = by_row[i % 2] * by_half[i / 2];
    add(0);
    start(sides, 1);
    if (left > 1) enter_step();
    add(1);
  }
  release(s, previous);
}

// With weights as M, a thread's products span N / 4 tokens and two rows of weights.
template <int N>
DEVICE void read_token_scales(float (&to)[1][N / 4], const float* scales, float factor) {
  UNROLL for (int j = 0; j < N / 8; ++j) {
    const float2 pair = reinterpret_cast<const float2&>(scales[8 * j + 2 * (lane_id() % 4)]);
    to[0][2 * j] = factor * pair.x, to[0][2 * j + 1] = factor * pair.y;
  }
}

// One warpgroup multiplies while the other adds. On Hopper, each half is decoded while the last is
// multiplied, in vain after the last step.
template <int N, int HALVES>
DEVICE void add_promoted(Shared& s, Cursor& at, int steps, Sums<Side::weights>& sums) {
  constexpr bool AHEAD = HOPPER && DECODED && HALVES == 2;
  const int warpgroup = uniform(threadIdx.x / 128);
  WeightReader<> readers[2];
  Run weights[2][RUNS];
  const auto start = [&](int half) {
    readers[half].start(s, at, half);
    if (AHEAD)
      UNROLL for (int run = 0; run < RUNS; ++run)
        readers[half].read(weights[half][run], s, at, half, run);
  };

  if (AHEAD) wait_for_stage(s, at), start(0);
  NO_UNROLL for (int left = steps; left > 0; --left) {
    const Cursor now = at;
    Stage& stage = s.ring[now.stage];
    UNROLL for (int half = 0; half < HALVES; ++half) {
      // Waiting again keeps ptxas from merging the halves' mma.sync, and running out of registers.
      if (!AHEAD && (half == 0 || !HOPPER)) wait_for_stage(s, at);
      if (!AHEAD) start(half);
      Product products[1][N / 2];
      if constexpr (IN_REGISTERS) {
        UNROLL for (int run = 0; run < RUNS; ++run) {
          if (!AHEAD) readers[half].read(weights[half][run], s, now, half, run);
          multiply_run<N, 1>(products, &weights[half][run], stage, run, run > 0);
        }
      } else {
        begin_products();
        const Sides sides = sides_of<Side::weights>(stage, warpgroup);
        multiply_half<N, Side::weights>(products[0], sides, half, false);
      }
      commit_products();
      if (half == HALVES - 1) at.advance();
      if (AHEAD && half == 1 && left > 1) wait_for_stage(s, at);
      if (AHEAD) start(1 - half);
      const float(&by_row)[2] = readers[half].remaining;
      float by_token[1][N / 4];
      if (TOKEN_GROUPS) {
        read_token_scales<N>(by_token, s.token_scales[now.slot], TABLE ? 1.f : by_row[0]);
        pin<N / 2>(by_token);
      }
      await_products<0>();
      pin<N>(products);
      if (half == HALVES - 1) release(s, now.stage);
      UNROLL for (int i = 0; i < N / 2; ++i) {
        float factor = TABLE || !TOKEN_GROUPS ? by_row[i / 2 % 2] : 1.f;
        if (TOKEN_GROUPS) factor *= by_token[0][i / 4 * 2 + i % 2];
        sums.at[half][i] += factor * products[0][i];
      }
    }
  }
}

// A team's blocks have little time between stages, and registers for the products of both halves.
template <int N>
DEVICE void add_promoted_at_once(Shared& s, Cursor& at, int steps, Sums<Side::weights>& sums) {
  const int warpgroup = uniform(threadIdx.x / 128);
  WeightReader<> readers[2];
  NO_UNROLL for (int left = steps; left > 0; --left, at.advance()) {
    wait_for_stage(s, at);
    float by_token[1][N / 4];
    if (TOKEN_GROUPS) read_token_scales<N>(by_token, s.token_scales[at.slot], 1.f);
    UNROLL for (int half = 0; half < 2; ++half) readers[half].start(s, at, half);
    Product products[2][1][N / 2];
    begin_products();
    const Sides sides = sides_of<Side::weights>(s.ring[at.stage], warpgroup);
    UNROLL for (int half = 0; half < 2; ++half)
      multiply_half<N, Side::weights>(products[half][0], sides, half, false), commit_products();
    UNROLL for (int half = 0; half < 2; ++half) {
      half == 0 ? await_products<1>() : await_products<0>();
      pin<N>(products[half]);
      if (half == 1) release(s, at.stage);
      UNROLL for (int i = 0; i < N / 2; ++i) {
        float factor = readers[half].remaining[TABLE ? i / 2 % 2 : 0];
        if (TOKEN_GROUPS) factor *= by_token[0][i / 4 * 2 + i % 2];
        sums.at[half][i] += factor * products[half][0][i];
      }
    }
  }
}

// A scale for a whole row is applied once. The last step's slot outlasts its stage.
template <int N, Side M> DEVICE void scale_rows(Shared& s, const Cursor& at, Sums<M>& sums) {
  const float* scales = s.token_scales[(at.slot - 1) & (SCALE_SLOTS - 1)];
  UNROLL for (auto& half : sums.at)
    UNROLL for (int i = 0; i < N / 2; ++i) half[i] *= scales[sums.row(i)];
}

// Runs the narrowest loop, from N on, that covers the tile's rows.
template <int N, int HALVES, Side M>
DEVICE void multiply(Shared& s, Cursor& at, int steps, int rows, Sums<M>& sums) {
  if constexpr (M == Side::weights && HALVES == 2 && N < WIDEST_N)
    if (rows > N) return multiply<(N < 16 ? 16 : N + 16), 2>(s, at, steps, rows, sums);
  if (!HOPPER) __builtin_assume(steps > 0);
  if constexpr (PROMOTED && TEAM > 1 && !IN_REGISTERS) add_promoted_at_once<N>(s, at, steps, sums);
  else if constexpr (PROMOTED) add_promoted<N, HALVES>(s, at, steps, sums);
  else if constexpr (IN_REGISTERS) add_from_registers<N, HALVES>(s, at, steps, sums);
  else add_from_shared<N, HALVES>(s, at, steps, sums);
  if (TOKEN_SCALES && !TOKEN_GROUPS) scale_rows<N>(s, at, sums);
}
