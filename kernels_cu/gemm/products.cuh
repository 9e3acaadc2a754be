// Products of a stage's weights and tokens. On Hopper they are wgmma's, and run in the background
// from `begin_products` until `await_products`. Elsewhere they are mma.sync's, and end at once.
#pragma once
#include "gemm/fragments.cuh"
#include "ptx/wgmma.cuh"

using Product = Choice<is_same<Token, i8>, int, float>;
using Multiplied = Choice<DECODED, Token, Weight>;  // the weights in the tensor core

// Whether weights pass through registers on their way there.
constexpr bool IN_REGISTERS = DECODED || !HOPPER;

template <int N, class D, int HALVES, int SIZE> DEVICE void pin(D (&d)[HALVES][SIZE]) {
  UNROLL for (auto& half : d)
    UNROLL for (int i = 0; i < N / 2; ++i) ptx::pin(half[i]);
}

DEVICE void wait_for_stage(Shared& s, const Cursor& at) {
  ptx::mbarrier_wait(s.full[at.stage], at.phase);
  if (HOPPER && GATHER) ptx::fence_proxy_async();
}

DEVICE void begin_products() { if (HOPPER) ptx::wgmma_fence(); }
DEVICE void commit_products() { if (HOPPER) ptx::wgmma_commit(); }

// Waits for all that were committed, but for the last PENDING commits.
template <int PENDING> DEVICE void await_products() { if (HOPPER) ptx::wgmma_wait<PENDING>(); }

// Where a warpgroup's operands lie in a stage. Each takes 64 rows of side M.
struct Sides {
  u32 tokens, weights[2];
};

template <Side M> DEVICE Sides sides_of(const Stage& stage, int warpgroup) {
  const int token = M == Side::tokens ? 64 * warpgroup : 0, weight = 64 * warpgroup - token;
  return {ptx::place_of(stage.tokens[0][token]),
          {ptx::place_of(stage.weights[0][weight]), ptx::place_of(stage.weights[1][weight])}};
}

// One half of a whole step, from shared memory.
template <int N, Side M, class D, int SIZE>
DEVICE void multiply_half(D (&d)[SIZE], const Sides& sides, int half, bool add) {
  UNROLL for (int k = 0; k < 4; ++k) {
    const u64 x = ptx::descriptor(sides.tokens + 2 * k);
    const u64 w = ptx::descriptor(sides.weights[half] + 2 * k);
    if (M == Side::tokens) ptx::wgmma<Token, Weight, N>(d, x, w, add || k);
    else ptx::wgmma<Weight, Token, N>(d, w, x, add || k);
  }
}

// One run of each of HALVES halves, from registers.
template <int N, int HALVES, class D, int SIZE>
DEVICE void multiply_run(D (*d)[SIZE], const Run* weights, Stage& stage, int run, bool add) {
  begin_products();
  if constexpr (HOPPER) {
    const int offset = run / 2 * sizeof(stage.tokens[0]) + run % 2 * 64;
    const u64 tokens = ptx::descriptor(ptx::place_of(stage.tokens[0])) + offset / 16;
    UNROLL for (int k = 0; k < 2; ++k)
      UNROLL for (int half = 0; half < HALVES; ++half)
        ptx::wgmma<Multiplied, Token, N>(d[half], weights[half][k], tokens + 2 * k, add || k);
  } else {
    constexpr bool TIGHT = __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200;
    // The scales of token groups leave no registers to keep these addresses from step to step.
    u32 lane = lane_id();
    if (TOKEN_GROUPS) ptx::pin(lane);
    const uint4* first = &stage.token_chunk(lane % 8, 4 * run + lane / 8);
    UNROLL for (int row = 0; row < N; row += 8) {
      if (TIGHT && N > 64 && row == 48) __syncwarp();  // or NVRTC 12.9 or 13.5 spills
      Fragment tokens;
      ptx::ldmatrix(tokens, first + row * (SLAB_BYTES / 16));
      UNROLL for (int half = 0; half < HALVES; ++half) {
        D* four = d[half] + row / 2;
        if (!add) four[0] = four[1] = four[2] = four[3] = 0;
        UNROLL for (int k = 0; k < 2; ++k)
          ptx::mma<Multiplied, Token>(four, weights[half][k], tokens + 2 * k);
      }
    }
  }
}
