// The consumers' loops along K. A kernel has those of one kind:
//
//   add_from_shared      16 bits by 16 bits, and INT8 with one scale a row, on Hopper
//   add_from_registers   weights that are decoded to 16 bits; 16 bits by 16 bits off Hopper
//   PromotedLoop         all other 8-bit tokens. Its variants are add_promoted_unswapped for full
//                        FP8 tiles, and add_promoted_at_once for cluster split-K
//   add_promoted_groups  FP16 tokens by weights that FP16 could not hold once they are scaled
//
// Promotion means that each k-block's MMAs start from zero, and that the CUDA cores then scale the
// products and add them to the accumulators in float32. It applies scales that change along K. It
// also keeps FP8 accurate, since the tensor core adds FP8 products with only about 14 bits.
// Operands.promoted in cumoe/gpu/gemm/config.py says which operands need it.
//
// A batch-invariant gemv.cu must give the same bits as these loops, so a change to their arithmetic
// needs the same change there.
#pragma once
#include "gemm/promoted_loop.cuh"

// SUBTILES is 2, or 1 in a CTA that has a tile split by subtile. N is the width of an MMA.
template <GemmConfig C, bool SWAP_AB, int N, int SUBTILES = 2>
struct Mainloop {
  using Operands = SharedOperands<C, SWAP_AB>;
  using Pipe = PipelineState<C>;
  Shared<C>& s;
  Accumulators<C, SWAP_AB>& acc;

  // Adds so many k-blocks to the accumulators. The tile has at most N rows.
  DEVICE void run(Pipe& pipe, int k_blocks, int rows) {
    constexpr bool AT_ONCE = C.cluster_k > 1 && !C.decoded;
    if (!C.hopper) __builtin_assume(k_blocks > 0);
    if constexpr (C.promoted && !SWAP_AB) add_promoted_unswapped(pipe, k_blocks);
    else if constexpr (C.promoted && C.token == FP16) add_promoted_groups(pipe, k_blocks);
    else if constexpr (C.promoted && AT_ONCE) add_promoted_at_once(pipe, k_blocks);
    else if constexpr (C.promoted) PromotedLoop<C, N, SUBTILES>(s, acc, pipe).run(k_blocks, rows);
    else if constexpr (C.in_registers) add_from_registers(pipe, k_blocks);
    else add_from_shared(pipe, k_blocks);
    if (C.byte_tokens && !C.token_groups) scale_by_tokens(pipe);
  }

  // The plain Hopper loop, with both operands in shared memory. One k-block stays in flight while
  // the next is issued, so each stage is released one iteration late. Unswapped, the two subtiles
  // are one MMA of twice the width, which reads the tokens only once.
  DEVICE void add_from_shared(Pipe& pipe, int k_blocks) {
    constexpr int PARTS = SWAP_AB ? SUBTILES : 1, WIDTH = SUBTILES * N / PARTS;
    const int warpgroup = uniform(threadIdx.x / 128);
    Type<C.product> totals[PARTS][WIDTH / 2] = {};
    int previous = 0;
    pin<WIDTH>(totals);
    NO_UNROLL for (int i = 0; i < k_blocks; ++i, pipe.advance()) {
      wait_for_stage(s, pipe);
      ptx::wgmma_fence();
      const Operands operands(s.ring[pipe.stage], warpgroup);
      UNROLL for (int part = 0; part < PARTS; ++part)
        mma_from_shared<WIDTH>(totals[part], operands, part, true);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      s.release(previous, i > 0);
      previous = pipe.stage;
    }
    ptx::wgmma_wait<0>();
    pin<WIDTH>(totals);
    s.release(previous);
    UNROLL for (int i = 0; i < SUBTILES * N / 2; ++i)
      acc.at[2 * i / N][i % (N / 2)] = totals[2 * i / WIDTH][i % (WIDTH / 2)];
  }

  // Weights go through two buffers of registers. A k-block takes several rounds, each of which
  // multiplies one buffer while it decodes the next k-slice into the other. No MMA outlasts its
  // k-block, or ptxas would run out of registers.
  DEVICE void add_from_registers(Pipe& pipe, int k_blocks) {
    // The subtiles in a round. With two, each load of tokens serves both, but the buffers are twice
    // as large, which the widest Hopper loops have no room for.
    constexpr int EACH = C.hopper && (N > 64 || C.ctas_per_sm > 1) ? 1 : SUBTILES;
    constexpr int ROUNDS = SUBTILES * C.k_slices / EACH;
    // Decoding runs ahead into the next k-block, and in vain after the last.
    constexpr bool AHEAD = C.hopper;
    // A narrow MMA is too short to hide the latency of shared memory, so each k-slice's codes are
    // fetched as soon as the last one's are decoded. Wider MMAs, and FP16's longer decoders, leave
    // no registers for that.
    constexpr bool FETCHES_EARLY = C.hopper && C.rows <= 64 && N <= 32 && C.token == BF16;
    // In wide mma.sync loops, ptxas would load the tokens of two rounds at once, and spill.
    // Tiles too narrow for that take 7% longer in BF16 and 29% in INT4, at 8,192 tokens on an H200.
    constexpr bool KEEP_ROUNDS_APART = !C.hopper && N > (C.decoded ? 32 : 64);
    WeightReader<C> readers[2];
    Slice weights[2][EACH];
    const auto decode = [&](int round) {
      const int slice = round * EACH / SUBTILES;
      if constexpr (FETCHES_EARLY)
        UNROLL for (int subtile = 0; subtile < SUBTILES && round == 0; ++subtile)
          readers[subtile].fetch(s, pipe, subtile, 0);
      UNROLL for (int i = 0, subtile = round * EACH % SUBTILES; i < EACH; ++i, ++subtile)
        if constexpr (FETCHES_EARLY) {
          readers[subtile].decode(weights[round % 2][i], slice);
          if (slice + 1 < C.k_slices) readers[subtile].fetch(s, pipe, subtile, slice + 1);
        } else {
          readers[subtile].read(weights[round % 2][i], s, pipe, subtile, slice);
        }
    };

    if (AHEAD) wait_for_stage(s, pipe), decode(0);
    NO_UNROLL for (int left = k_blocks; left > 0; --left) {
      const int stage = pipe.stage;
      if (!AHEAD) wait_for_stage(s, pipe), decode(0);
      if (KEEP_ROUNDS_APART) __syncwarp();
      pin<N>(acc.at);
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const int first = round * EACH % SUBTILES, slice = round * EACH / SUBTILES;
        mma_from_registers<N, EACH>(acc.at + first, weights[round % 2], s.ring[stage], slice, true);
        if (C.hopper) ptx::wgmma_commit();
        const bool last = round == ROUNDS - 1;
        if (KEEP_ROUNDS_APART && !last) __syncwarp();
        if (last) pipe.advance();
        if (last && AHEAD && left > 1) wait_for_stage(s, pipe);
        if (C.hopper && round > 0) ptx::wgmma_wait<1>();  // for the buffer that is filled next
        if (!last || AHEAD) decode((round + 1) % ROUNDS);
      }
      if (C.hopper) ptx::wgmma_wait<0>();
      pin<N>(acc.at);
      s.release(stage);
    }
  }

  // Promotion for cluster split-K. Few CTAs take part, so each must multiply as fast as it loads,
  // and its tile is narrow enough to hold both subtiles' products. That gains 5 to 10% at 128 rows.
  DEVICE void add_promoted_at_once(Pipe& pipe, int k_blocks) {
    const int warpgroup = uniform(threadIdx.x / 128);
    NO_UNROLL for (int left = k_blocks; left > 0; --left, pipe.advance()) {
      wait_for_stage(s, pipe);
      WeightReader<C> readers[2];
      float by_token[N / 4];
      if (C.token_groups) read_token_scales(by_token, s, pipe, 1.f);
      UNROLL for (int subtile = 0; subtile < 2; ++subtile) readers[subtile].start(s, pipe, subtile);
      Type<C.product> products[2][1][N / 2];
      ptx::wgmma_fence();
      const Operands operands(s.ring[pipe.stage], warpgroup);
      UNROLL for (int subtile = 0; subtile < 2; ++subtile)
        mma_from_shared<N>(products[subtile][0], operands, subtile, false), ptx::wgmma_commit();
      UNROLL for (int subtile = 0; subtile < 2; ++subtile) {
        subtile == 0 ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
        pin<N>(products[subtile]);
        if (subtile == 1) s.release(pipe.stage);
        UNROLL for (int i = 0; i < N / 2; ++i) {
          float factor = readers[subtile].remaining[C.table_scales ? i / 2 % 2 : 0];
          if (C.token_groups) factor *= by_token[i / 4 * 2 + i % 2];
          acc.at[subtile][i] += factor * products[subtile][0][i];
        }
      }
    }
  }

  // Promotion for full FP8 tiles. These are bound by the tensor core, which idles whenever both
  // warpgroups are between MMAs. So everything but the additions themselves is done while an MMA is
  // in flight: releasing the last stage, finding the next, waiting for it, and reading its scales.
  DEVICE void add_promoted_unswapped(Pipe& pipe, int k_blocks) {
    const int warpgroup = uniform(threadIdx.x / 128);
    float products[1][N / 2];
    float by_token[2], by_block[2], factors[2][2];  // a thread has an upper and a lower token
    const auto enter_k_block = [&] {
      wait_for_stage(s, pipe);
      UNROLL for (int i = 0; i < 2; ++i) {
        by_token[i] = C.token_groups ? s.token_scales[pipe.scale_stage][acc.row(2 * i)] : 1.f;
        by_block[i] = weight_scale(s, pipe, i, 0);
      }
    };
    const auto start = [&](const Operands& operands, int subtile) {
      ptx::wgmma_fence();
      mma_from_shared<N>(products[0], operands, subtile, false);
      ptx::wgmma_commit();
    };
    // One token at a time, so that each FFMA finds the factor in the operand reuse cache.
    const auto add = [&](int subtile) {
      ptx::wgmma_wait<0>(), pin<N>(products);
      UNROLL for (int lower = 0; lower < 2; ++lower)
        UNROLL for (int i = 0; i < N / 2; ++i)
          if (i / 2 % 2 == lower) acc.at[subtile][i] += factors[subtile][lower] * products[0][i];
    };

    enter_k_block();
    Operands next(s.ring[pipe.stage], warpgroup);
    int previous = 0;
    NO_UNROLL for (int left = k_blocks; left > 0; --left) {
      const Operands operands = next;
      start(operands, 0);
      s.release(previous, left < k_blocks);
      previous = pipe.stage;
      pipe.advance();
      next = Operands(s.ring[pipe.stage], warpgroup);
      // Unpinned, these would be worked out after the wait, when the tensor core is idle.
      ptx::pin(pipe.stage), ptx::pin(pipe.phase), ptx::pin(pipe.scale_stage);
      ptx::pin(next.tokens), ptx::pin(next.weights[0]), ptx::pin(next.weights[1]);
      UNROLL for (int i = 0; i < 4; ++i) factors[i / 2][i % 2] = by_token[i % 2] * by_block[i / 2];
      add(0);
      start(operands, 1);
      if (left > 1) enter_k_block();
      add(1);
    }
    s.release(previous);
  }

  // Promotion for FP16 tokens, after each C.span columns. Codes are multiplied as they are, which
  // is exact, so the scales may be of any size.
  DEVICE void add_promoted_groups(Pipe& pipe, int k_blocks) {
    constexpr int STEP = C.span == 16 ? 16 : C.slice_k;  // the columns of one MMA, or of two
    NO_UNROLL for (int left = k_blocks; left > 0; --left, pipe.advance()) {
      wait_for_stage(s, pipe);
      UNROLL for (int subtile = 0; subtile < SUBTILES; ++subtile) {
        WeightReader<C> reader;
        Slice weights[C.k_slices];
        float products[1][N / 2];
        UNROLL for (int column = 0; column < C.block_k; column += STEP) {
          const int slice = column / C.slice_k, first = column / 16 % 2;
          if (first == 0) reader.read(weights[slice], s, pipe, subtile, slice);
          mma_from_registers<N, 1>(products, &weights[slice], s.ring[pipe.stage], slice,
                                   column % C.span > 0, first, first + STEP / 16 - 1);
          if ((column + STEP) % C.span > 0) continue;
          if (C.hopper) ptx::wgmma_commit();
          const float scales[2] = {weight_scale(s, pipe, subtile, 0, column / C.span),
                                   weight_scale(s, pipe, subtile, 1, column / C.span)};
          if (C.hopper) ptx::wgmma_wait<0>();
          pin<N>(products);
          UNROLL for (int i = 0; i < N / 2; ++i)
            acc.at[subtile][i] += scales[i / 2 % 2] * products[0][i];
        }
      }
      s.release(pipe.stage);
    }
  }

  // A scale for a whole token is applied once, at the end. It was loaded with the last k-block.
  // That stage is released by now, but the ring of scales is longer, so the scale is still there.
  DEVICE void scale_by_tokens(const Pipe& pipe) {
    const float* scales = s.token_scales[(pipe.scale_stage - 1) & (SCALE_STAGES - 1)];
    UNROLL for (auto& subtile : acc.at)
      UNROLL for (int i = 0; i < N / 2; ++i) subtile[i] *= scales[acc.row(i)];
  }
};

// N is a compile-time constant of the MMA, so with swap-AB there is a copy of the loop for 8 rows
// and for each multiple of 16. This runs the narrowest, from N on, that covers the tile's rows.
template <GemmConfig C, int N = 8>
DEVICE void run_swapped(Shared<C>& s, Accumulators<C, true>& acc, PipelineState<C>& pipe,
                        int k_blocks, int rows) {
  constexpr int WIDER = C.promoted && C.decoded && N == 96 ? 128 : N / 16 * 16 + 16;
  if (N == C.swapped_rows || rows <= N) Mainloop<C, true, N>{s, acc}.run(pipe, k_blocks, rows);
  else if constexpr (N < C.swapped_rows) run_swapped<C, WIDER>(s, acc, pipe, k_blocks, rows);
}
