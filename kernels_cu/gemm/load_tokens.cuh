// The two loader warps that fill the ring with tokens and their scales.
//
// Tokens that lie together load by TMA. Hopper's TMA cannot gather, so otherwise the lanes copy
// them with cp.async, each to the swizzled address that TMA would have used.
#pragma once
#include "gemm/handoff.cuh"

// Eight lanes work on a row: each copies one chunk of a slab, or the scale of one k-block in eight.
// So the 64 threads cover eight rows in a pass.
//
// These warps share their schedulers with consumers, so every instruction here delays one, and most
// of all the multiplication that makes an address. So a thread keeps its addresses in registers,
// and those of eight consecutive k-blocks differ only by constants.
template <GemmConfig C> struct TokenLoader {
  static constexpr int PASSES = C.rows / 8, BLOCK_BYTES = C.slabs * SLAB_BYTES;
  const int thread = threadIdx.x % TOKEN_LOADERS, lane = thread % 8, first_row = thread / 8;
  const int rows, tile_row;
  u32 gathered[ceil_div(PASSES, 8)];  // each lane of a row holds the token of every eighth pass
  const u8* chunks[PASSES];           // what this thread copies next, in each pass

  DEVICE TokenLoader(const Tokens& tokens, const Tile<C>& tile)
      : rows(uniform(tile.rows)), tile_row(uniform(tile.row)) {
    UNROLL for (int pass = 0; pass < PASSES; pass += 8)
      gathered[pass / 8] = token_of<C>(tokens, row_in(pass + lane));
    const u8* first = tokens.data + tile.first_k_block * BLOCK_BYTES + 16 * lane;
    if (!C.tokens_by_tma)
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        chunks[pass] = ptx::mad_wide(token_in(pass), tokens.stride, first);
  }

  // The thread's row in a pass. Past the end of the tile, its last row repeats.
  DEVICE int row_in(int pass) const { return tile_row + min(first_row + 8 * pass, rows - 1); }

  DEVICE u32 token_in(int pass) const {
    return C.gather ? __shfl_sync(ALL_LANES, gathered[pass / 8], pass % 8, 8) : row_in(pass);
  }

  // Calls `copy` for the passes that cover the tile's rows. It may run a few more, since a branch
  // after each pass would cost more than those copies do.
  DEVICE void for_each_pass(auto copy) const {
    constexpr int TOGETHER = PASSES <= 4 ? 1 : 4;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      if (pass > 0 && pass % TOGETHER == 0 && 8 * pass >= rows) break;
      copy(pass);
    }
  }

  DEVICE void advance(int k_blocks) {
    UNROLL for (auto& chunk : chunks) chunk += u32(k_blocks * BLOCK_BYTES);
  }

  // Copies the whole k-block that lies so many `ahead` of `chunks`.
  DEVICE void copy_k_block(Stage<C>& stage, int ahead) const {
    uint4* to = &stage.token_chunk(first_row, lane);
    for_each_pass([&](int pass) {
      UNROLL for (int slab = 0; slab < C.slabs; ++slab)
        ptx::cp_async_16(to + 8 * (slab * C.rows + 8 * pass),
                         chunks[pass] + ahead * BLOCK_BYTES + slab * SLAB_BYTES);
    });
  }

  // Copies the k-block that `chunks` point to, with zeros past the end of the rows.
  DEVICE void copy_last_k_block(Stage<C>& stage, int k_block, int row_bytes) const {
    const int first_byte = k_block * BLOCK_BYTES + 16 * lane;
    uint4* to = &stage.token_chunk(first_row, lane);
    NO_UNROLL for (int slab = 0; slab < C.slabs; ++slab, to += 8 * C.rows) {
      const int bytes = max(min(row_bytes - first_byte - slab * SLAB_BYTES, 16), 0);
      const int offset = bytes ? slab * SLAB_BYTES : -first_byte;  // even unread, it must be valid
      for_each_pass([&](int pass) {
        ptx::cp_async_16(to + 64 * pass, chunks[pass] + offset, bytes);
      });
    }
  }

  // Copies the scales of up to eight k-blocks from `k_block` on, of the `left` that there are.
  DEVICE void copy_scales(Shared<C>& s, int stage, const Scales& scales, int k_block, int left) {
    float* to = s.token_scales[(stage + lane) & (SCALE_STAGES - 1)] + first_row;
    const float* column = row_of<float>(scales, 0, 0) + i64(k_block + lane) * scales.group_stride;
    for_each_pass([&](int pass) {
      const u8* from = ptx::mad_wide(token_in(pass), scales.row_stride * sizeof(float), column);
      ptx::cp_async_4(to + 8 * pass, from, lane < left);
    });
  }

  // Loads a k-block by TMA. One thread calls it. The last box may bring rows from past the end of
  // the tile, whose results are never stored.
  DEVICE void load_boxes(Stage<C>& stage, ptx::Barrier& full, const ptx::TensorMap& map,
                         int k_block) const {
    ptx::mbarrier_arrive_expect(full, ceil_div(u32(rows), C.box_rows) * C.box_rows * BLOCK_BYTES);
    UNROLL for (int row = 0; row < C.rows && (row == 0 || row < rows); row += C.box_rows)
      UNROLL for (int slab = 0; slab < C.slabs; ++slab) {
        const int3 corner = {(k_block * C.slabs + slab) * SLAB_BYTES, tile_row + row, 0};
        ptx::tma_load(stage.tokens[slab][row], map, corner, full, ptx::EVICT_NORMAL);
      }
  }
};

template <GemmConfig C>
DEVICE void load_tokens(Shared<C>& s, const ptx::TensorMap& map, const GemmParams& p) {
  constexpr int UNROLLED = C.tokens_by_tma ? 1 : SCALE_BURST;
  const bool leads = uniform(threadIdx.x % TOKEN_LOADERS < 32);
  if (!C.token_lanes_copy && !leads) return;
  if (C.tokens_by_tma) ptx::prefetch_tensormap(map);
  wait_for_tokens(p.schedule);
  PipelineState<C> pipe;
  for (TileReader<C> reader; reader.next(s);) {
    const Tile<C>& tile = *reader.tile;
    wait_for_rows(p.schedule, tile);
    TokenLoader<C> loader(p.tokens, tile);
    const int first = uniform(tile.first_k_block), k_blocks = uniform(tile.k_blocks);
    const auto load = [&](int i, bool last) {
      const int k_block = first + i;
      Stage<C>& stage = s.ring[pipe.stage];
      ptx::mbarrier_wait(s.empty[pipe.stage], pipe.phase ^ 1);
      if (!C.tokens_by_tma) {
        if (last) loader.copy_last_k_block(stage, k_block, p.columns * sizeof(Type<C.token>));
        else loader.copy_k_block(stage, i % UNROLLED);
      } else if (leads && ptx::elect()) {
        loader.load_boxes(stage, s.full[pipe.stage], map, k_block);
      }
      // Scales by group come with the first k-block of each burst. A scale for the whole row comes
      // with the last k-block, after which the consumers need it.
      if (C.byte_tokens && (C.token_groups ? i % SCALE_BURST == 0 : last))
        loader.copy_scales(s, pipe.scale_stage, p.tokens.scales, k_block, k_blocks - i);
      if (C.token_lanes_copy) ptx::cp_async_mbarrier_arrive(s.full[pipe.stage]);
      pipe.advance();
    };
    NO_UNROLL for (int i = 0; i < k_blocks - 1; i += UNROLLED) {
      const int count = min(k_blocks - 1 - i, UNROLLED);
      UNROLL for (int j = 0; j < UNROLLED && j < count; ++j) load(i + j, false);
      if (!C.tokens_by_tma) loader.advance(count);
    }
    load(k_blocks - 1, true);
  }
}
