// The main loop for 8-bit tokens with swap-AB: see mainloop.cuh for what promotion is.
//
// For each subtile of a k-block, a warpgroup starts the MMAs, does what it can while they run, and
// then scales their products and adds them. While it adds, the other warpgroup has the tensor core.
// A thread's products span two rows of weights and a quarter of the tokens.
#pragma once
#include "gemm/mma.cuh"
#include "gemm/small_groups.cuh"

template <GemmConfig C, int N, int SUBTILES> struct PromotedLoop {
  // Each subtile is decoded while the other is multiplied, and in vain after the last k-block.
  // Otherwise each k-slice is decoded just before its MMAs, but a subtile of MXFP4 at once.
  static constexpr bool AHEAD = C.hopper && C.decoded && SUBTILES == 2 && C.ctas_per_sm == 1;
  static constexpr bool MX = C.weight == E2M1;

  // The wait for the next stage hides behind an MMA, unless the tile is bound by memory. There it
  // would delay the release of this stage.
  static constexpr bool WAITS_AHEAD = AHEAD || C.hopper && N > 32;

  // The widest loops take their tokens in parts, since all the products would not fit. 112 has no
  // equal parts but the narrowest, so run_swapped skips it.
  static constexpr int PARTS = N == 144 ? 3 : N == 128 ? 2 : 1, WIDTH = N / PARTS;
  static_assert(PARTS == 1 || AHEAD, "each part would decode its subtile again");
  static_assert(PARTS == 1 || !C.token_groups, "each part would need its tokens' scales");

  Shared<C>& s;
  Accumulators<C, true>& acc;
  PipelineState<C>& pipe;
  const int warpgroup = uniform(threadIdx.x / 128);
  WeightReader<C> readers[2];
  Slice weights[2][C.k_slices];
  bool has_small_groups = false;  // in the k-block that `pipe` is at: see small_groups.cuh

  DEVICE PromotedLoop(Shared<C>& s, Accumulators<C, true>& acc, PipelineState<C>& pipe)
      : s(s), acc(acc), pipe(pipe) {}

  // Adds the k-blocks that are `left` to the accumulators.
  DEVICE void run(int left, int rows) {
    enter_k_block(true);
    if constexpr (!MX) add_until_small_groups(left);
    else
      NO_UNROLL while (left > 0) {
        if (has_small_groups) take_out_small_groups(rows);
        add_until_small_groups(left);
      }
  }

  // Small groups are rare, so this loop has no branch for them: it ends before the next.
  DEVICE void add_until_small_groups(int& left) {
    if (AHEAD) decode(0, 0, 1);
    NO_UNROLL do add_k_block(--left == 0);
    while (left > 0 && !has_small_groups);
  }

  // Waits for a k-block and looks at its scales. If none `exists`, what it finds is not used.
  DEVICE void enter_k_block(bool exists) {
    if (exists) wait_for_stage(s, pipe);
    if constexpr (MX) has_small_groups = any_small_scale(own_scales(), true);
  }

  // Decodes every `stride`th k-slice of a subtile.
  DEVICE void decode(int subtile, int first_slice, int stride) {
    if (first_slice == 0) readers[subtile].start(s, pipe, subtile);
    UNROLL for (int slice = first_slice; slice < C.k_slices; slice += stride)
      readers[subtile].read(weights[subtile][slice], s, pipe, subtile, slice);
  }

  // Adds one k-block, and enters the next.
  DEVICE void add_k_block(bool is_last) {
    const PipelineState<C> now = pipe;
    Stage<C>& stage = s.ring[now.stage];
    float by_token[1][N / 4];
    UNROLL for (int step = 0; step < SUBTILES * PARTS; ++step) {
      const int subtile = step / PARTS, part = step % PARTS, token = part * WIDTH;
      // Off Hopper this wait passes at once. It keeps ptxas from interleaving the two subtiles'
      // mma.sync, whose products would not fit the registers together.
      if (subtile > 0 && !C.hopper) wait_for_stage(s, pipe);
      if (!AHEAD && MX) decode(subtile, 0, 1);
      else if (!AHEAD) readers[subtile].start(s, pipe, subtile);
      Type<C.product> products[1][WIDTH / 2];
      if constexpr (C.in_registers) {
        UNROLL for (int slice = 0; slice < C.k_slices; ++slice) {
          Slice& codes = weights[subtile][slice];
          if (!AHEAD && !MX) readers[subtile].read(codes, s, now, subtile, slice);
          mma_from_registers<WIDTH, 1>(products, &codes, stage, slice, slice > 0, 0, 1, token);
        }
      } else {
        ptx::wgmma_fence();
        const SharedOperands<C, true> operands(stage, warpgroup);
        mma_from_shared<N>(products[0], operands, subtile, false);
      }
      if (C.hopper) {
        ptx::wgmma_commit();
        __syncwarp();  // Or ptxas puts the loads below between the MMAs, which then stall.
      }

      // While those MMAs run: decode the next subtile, and read the tokens' scales. Those serve
      // both subtiles, since shared memory has no bandwidth to spare for reading them twice.
      if (subtile == SUBTILES - 1 && part == 0) {
        pipe.advance();
        if (WAITS_AHEAD) enter_k_block(!is_last);
      }
      if (AHEAD) decode(1 - subtile, part, PARTS);
      const float(&by_weight)[2] = readers[subtile].remaining;
      if (C.token_groups && step == 0) {  // What remains of MXFP4's scales is one constant.
        read_token_scales(by_token[0], s, now, MX ? by_weight[0] : 1.f);
        pin<N / 2>(by_token);
      }

      if (C.hopper) ptx::wgmma_wait<0>();
      pin<WIDTH>(products);
      if (step == SUBTILES * PARTS - 1) s.release(now.stage);
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        float factor = MX && C.token_groups ? 1.f : by_weight[C.table_scales ? i / 2 % 2 : 0];
        if (C.token_groups) factor *= by_token[0][i / 4 * 2 + i % 2];
        acc.at[subtile][token / 2 + i] += factor * products[0][i];
      }
    }
    if (!WAITS_AHEAD && !is_last) enter_k_block(true);
  }

  // Four of the 128 scales that the warp's rows of MXFP4 have in a k-block.
  DEVICE u32 own_scales() const {
    const int lane = lane_id(), row = threadIdx.x / 32 * 16 + lane % 4 * 4;
    const auto& scales = s.scales[pipe.stage].at[lane / 8][lane / 4 % SUBTILES];
    return reinterpret_cast<const u32&>(scales[row]);
  }

  // Adds the small groups of a k-block, and leaves zeros in their place.
  DEVICE void take_out_small_groups(int rows) {
    // The shuffle in `uniform` keeps ptxas from knowing the rows, and so keeps a branch between the
    // tokens below. With none it would load them all at once, and spill.
    rows = uniform(rows);
    Stage<C>& stage = s.ring[pipe.stage];
    if (!any_small_scale(own_scales(), false)) rows = 0;
    NO_UNROLL for (int group = 0; group < C.block_groups; ++group) {
      SmallGroup<C> small[SUBTILES];
      UNROLL for (int subtile = 0; subtile < SUBTILES; ++subtile)
        UNROLL for (int lower = 0; lower < 2; ++lower)
          small[subtile].take(lower, stage.weight_chunk(subtile, weight_row(lower), group),
                              weight_scale<e8m0>(s, pipe, subtile, lower, group));
      const uint4* first = &stage.token_chunk(lane_id() / 4, 2 * group);
      const uint4* second = &stage.token_chunk(lane_id() / 4, 2 * group + 1);
      UNROLL for (int token = 0; token < N; token += 8) {
        if (token >= rows) break;
        const int offset = token * SLAB_BYTES / 16;
        UNROLL for (int subtile = 0; subtile < SUBTILES; ++subtile)
          small[subtile].add(&acc.at[subtile][token / 2], first + offset, second + offset,
                             &s.token_scales[pipe.scale_stage][acc.row(token / 2)]);
      }
    }
    if (C.hopper) ptx::fence_proxy_async();  // TMA will overwrite those zeros.
    __syncwarp();
  }
};
