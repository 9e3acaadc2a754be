// The MMAs of a k-block. On Hopper they are wgmma, which runs in the background from `wgmma_fence`
// until a `wgmma_wait` covers their commit. Elsewhere they are mma.sync, and are complete at once.
#pragma once
#include "gemm/fragments.cuh"
#include "ptx/wgmma.cuh"

// Where a warpgroup's operands lie in a stage, as descriptors take it. Each of the two warpgroups
// has 64 rows of the M side, and all of the N side.
template <GemmConfig C, bool SWAP_AB> struct SharedOperands {
  u32 tokens, weights[2];

  DEVICE SharedOperands(const Stage<C>& stage, int warpgroup) {
    const int token = SWAP_AB ? 0 : 64 * warpgroup, weight = 64 * warpgroup - token;
    tokens = ptx::place_of(stage.tokens[0][token]);
    weights[0] = ptx::place_of(stage.weights[0][weight]);
    weights[1] = ptx::place_of(stage.weights[1][weight]);
  }
};

// Multiplies a whole k-block of one subtile, with both operands in shared memory. Unless `add`, the
// result overwrites `d`.
template <int N, GemmConfig C, bool SWAP_AB>
DEVICE void mma_from_shared(auto& d, const SharedOperands<C, SWAP_AB>& at, int subtile, bool add) {
  UNROLL for (int k = 0; k < 4; ++k) {
    const u64 x = ptx::descriptor(at.tokens + 2 * k);
    const u64 w = ptx::descriptor(at.weights[subtile] + 2 * k);
    if (SWAP_AB) ptx::wgmma<C.weight, C.token, N>(d, w, x, add || k);
    else ptx::wgmma<C.token, C.weight, N>(d, x, w, add || k);
  }
}

// Multiplies one k-slice of SUBTILES subtiles with swap-AB, their weights being in registers. Of
// the slice's two MMAs it takes those from `first` to `last`, and of the tokens N from `token` on.
template <int N, int SUBTILES, GemmConfig C>
DEVICE void mma_from_registers(auto* d, const Slice* w, Stage<C>& stage, int slice, bool add,
                               int first = 0, int last = 1, int token = 0) {
  if constexpr (C.hopper) {
    ptx::wgmma_fence();
    const int offset = slice / 2 * sizeof(stage.tokens[0]) + slice % 2 * 64 + token * SLAB_BYTES;
    const u64 tokens = ptx::descriptor(ptx::place_of(stage.tokens[0])) + offset / 16;
    UNROLL for (int k = first; k <= last; ++k)
      UNROLL for (int i = 0; i < SUBTILES; ++i)
        ptx::wgmma<C.mma_weight, C.token, N>(d[i], w[i][k], tokens + 2 * k, add || k > first);
  } else {  // An mma.sync takes eight tokens, and one ldmatrix brings their whole k-slice.
    const u32 lane = lane_id();
    const uint4* start = &stage.token_chunk(token + lane % 8, 4 * slice + lane / 8);
    UNROLL for (int row = 0; row < N; row += 8) {
      Fragment tokens;
      ptx::ldmatrix(tokens, start + row * (SLAB_BYTES / 16));
      UNROLL for (int i = 0; i < SUBTILES; ++i) {
        auto* four = d[i] + row / 2;
        if (!add) four[0] = four[1] = four[2] = four[3] = 0;
        UNROLL for (int k = first; k <= last; ++k)
          ptx::mma<C.mma_weight, C.token>(four, w[i][k], tokens + 2 * k);
      }
    }
  }
}
