// The two warps that fill the ring with tokens and their scales.
#pragma once
#include "gemm/pipeline.cuh"
#include "ptx/math.cuh"

// Eight lanes work on a row: each copies 16 bytes of a slab, or the scale of one step in eight.
// Every instruction here delays a consumer, most of all the multiply that makes an address. So a
// thread keeps its addresses in registers, and the steps of a run differ only by constants.
struct TokenLoader {
  static constexpr int PASSES = ROWS / 8, STEP_BYTES = SLABS * SLAB_BYTES;
  const int thread = threadIdx.x % TOKEN_LOADERS, lane = thread % 8, first_row = thread / 8;
  const int rows, tile_row;
  u32 gathered[ceil_div(PASSES, 8)];  // the lanes of a row share out the passes' tokens
  const u8* chunks[PASSES];

  DEVICE TokenLoader(const Tokens& tokens, const Tile& tile)
      : rows(uniform(tile.rows)), tile_row(uniform(tile.row)) {
    UNROLL for (int pass = 0; pass < PASSES; pass += 8)
      gathered[pass / 8] = token_of(tokens, row_in(pass + lane));
    const u8* first = tokens.data + tile.first_step * STEP_BYTES + 16 * lane;
    if (!TOKENS_BY_TMA)
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        chunks[pass] = ptx::mad_wide(token_in(pass), tokens.stride, first);
  }

  // A pass takes eight rows. The tile's last row repeats.
  DEVICE int row_in(int pass) const { return tile_row + min(first_row + 8 * pass, rows - 1); }

  DEVICE u32 token_in(int pass) const {
    return GATHER ? __shfl_sync(ALL_LANES, gathered[pass / 8], pass % 8, 8) : row_in(pass);
  }

  template <class Copy> DEVICE void for_each_pass(Copy copy) const {
    constexpr int BATCH = PASSES <= 4 ? 1 : 4;  // a branch costs more than a few copies in vain
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      if (pass > 0 && pass % BATCH == 0 && 8 * pass >= rows) break;
      copy(pass);
    }
  }

  DEVICE void advance(int steps) {
    UNROLL for (auto& chunk : chunks) chunk += u32(steps * STEP_BYTES);
  }

  // The step that is so many `ahead` of the chunks.
  DEVICE void copy_step(Stage& stage, int ahead) const {
    uint4* to = &stage.token_chunk(first_row, lane);
    for_each_pass([&](int pass) {
      UNROLL for (int slab = 0; slab < SLABS; ++slab)
        ptx::cp_async_16(to + 8 * (slab * ROWS + 8 * pass),
                         chunks[pass] + ahead * STEP_BYTES + slab * SLAB_BYTES);
    });
  }

  // The chunks' own step, in which the rows may end.
  DEVICE void copy_last_step(Stage& stage, int step, int row_bytes) const {
    const int first_byte = step * STEP_BYTES + 16 * lane;
    uint4* to = &stage.token_chunk(first_row, lane);
    NO_UNROLL for (int slab = 0; slab < SLABS; ++slab, to += 8 * ROWS) {
      const int bytes = max(min(row_bytes - first_byte - slab * SLAB_BYTES, 16), 0);
      const int offset = bytes ? slab * SLAB_BYTES : -first_byte;
      for_each_pass([&](int pass) {
        ptx::cp_async_16(to + 64 * pass, chunks[pass] + offset, bytes);
      });
    }
  }

  // The scales of so many steps from `step` on.
  DEVICE void copy_scales(Shared& s, int slot, const Scales& scales, int step, int steps) const {
    float* to = s.token_scales[(slot + lane) & (SCALE_SLOTS - 1)] + first_row;
    const float* column = row_of<float>(scales, 0, 0) + i64(step + lane) * scales.group_stride;
    for_each_pass([&](int pass) {
      const u8* from = ptx::mad_wide(token_in(pass), scales.row_stride * sizeof(float), column);
      ptx::cp_async_4(to + 8 * pass, from, lane < steps);
    });
  }
};

// Rows that lie together load by TMA, in whole boxes. Those past the tile's end are never stored.
DEVICE void load_token_boxes(Stage& stage, ptx::Barrier& full, const ptx::TensorMap& map,
                             int first_row, int rows, int step) {
  ptx::mbarrier_arrive_expect(full, ceil_div(u32(rows), BOX_ROWS) * BOX_ROWS * SLABS * SLAB_BYTES);
  UNROLL for (int row = 0; row < ROWS && (row == 0 || row < rows); row += BOX_ROWS)
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const int3 corner = {(step * SLABS + slab) * SLAB_BYTES, first_row + row, 0};
      ptx::tma_load(stage.tokens[slab][row], map, corner, full, ptx::EVICT_NORMAL);
    }
}

DEVICE void load_tokens(Shared& s, const ptx::TensorMap& map, const GemmParams& p) {
  constexpr int UNROLLED = TOKENS_BY_TMA ? 1 : SCALE_RUN;
  const bool leads = uniform(threadIdx.x % TOKEN_LOADERS < 32);
  if (!TOKEN_LANES_COPY && !leads) return;
  if (TOKENS_BY_TMA) ptx::prefetch_tensormap(map);
  ptx::griddep_wait();
  Cursor at;
  for (TileReader reader; reader.next(s);) {
    TokenLoader loader(p.tokens, *reader.tile);
    const int first_step = uniform(reader.tile->first_step), steps = uniform(reader.tile->steps);
    const auto load_step = [&](int i, bool last) {
      const int step = first_step + i;
      Stage& stage = s.ring[at.stage];
      ptx::mbarrier_wait(s.empty[at.stage], at.phase ^ 1);
      if (!TOKENS_BY_TMA) {
        if (last) loader.copy_last_step(stage, step, p.columns * sizeof(Token));
        else loader.copy_step(stage, i % UNROLLED);
      } else if (leads && ptx::elect()) {
        load_token_boxes(stage, s.full[at.stage], map, loader.tile_row, loader.rows, step);
      }
      if (TOKEN_SCALES && (TOKEN_GROUPS ? i % SCALE_RUN == 0 : last))
        loader.copy_scales(s, at.slot, p.tokens.scales, step, steps - i);
      if (TOKEN_LANES_COPY) ptx::cp_async_mbarrier_arrive(s.full[at.stage]);
      at.advance();
    };
    NO_UNROLL for (int i = 0; i < steps - 1; i += UNROLLED) {
      const int count = min(steps - 1 - i, UNROLLED);
      UNROLL for (int j = 0; j < UNROLLED && j < count; ++j) load_step(i + j, false);
      if (!TOKENS_BY_TMA) loader.advance(count);
    }
    load_step(steps - 1, true);
  }
}
