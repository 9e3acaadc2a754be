// The two warps that fill the ring with tokens and their scales.
#pragma once
#include "gemm/pipeline.cuh"
#include "ptx/math.cuh"

// Eight lanes work on a row: each copies 16 bytes of a slab, or the scale of one step in eight.
// Two warps must keep up with the tensor cores, so a copy may cost only a few instructions.
struct TokenLoader {
  static constexpr int PASSES = ROWS / 8;
  const int thread = threadIdx.x % TOKEN_LOADERS, lane = thread % 8, first_row = thread / 8;
  int rows;
  u32 sources[PASSES];  // the token in row first_row + 8 * pass. The last row repeats

  DEVICE TokenLoader(const Tokens& tokens, const Tile& tile) : rows(uniform(tile.rows)) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      sources[pass] = token_of(tokens, tile.row + min(first_row + 8 * pass, rows - 1));
  }

  // Calls `copy(offset in rows, address)` for each row, which starts `stride` bytes after the last.
  // A copy is slow to give up its address's registers, so a batch has its own for each.
  template <class Copy> DEVICE void for_each_row(const void* base, u32 stride, Copy copy) const {
    constexpr int BATCH = PASSES <= 4 ? 1 : 4;
    UNROLL for (int first = 0; first < PASSES; first += BATCH) {
      if (first > 0 && 8 * first >= rows) break;
      const u8* from[BATCH];
      UNROLL for (int i = 0; i < BATCH && first + i < PASSES; ++i)
        from[i] = ptx::mad_wide(sources[first + i], stride, base);
      UNROLL for (int i = 0; i < BATCH && first + i < PASSES; ++i) copy(8 * (first + i), from[i]);
    }
  }

  DEVICE void copy_step(Stage& stage, const GemmParams& p, int step) const {
    const int first_byte = step * SLABS * SLAB_BYTES, row_bytes = p.columns * sizeof(Token);
    uint4* to = &stage.token_chunk(first_row, lane);
    const u32 stride = p.tokens.stride;
    if (first_byte + SLABS * SLAB_BYTES <= row_bytes)
      return for_each_row(p.tokens.data + first_byte + 16 * lane, stride, [&](int row, auto from) {
        UNROLL for (int slab = 0; slab < SLABS; ++slab)
          ptx::cp_async_16(to + 8 * (slab * ROWS + row), from + slab * SLAB_BYTES);
      });
    NO_UNROLL for (int slab = 0; slab < SLABS; ++slab, to += 8 * ROWS) {
      const int byte = first_byte + slab * SLAB_BYTES + 16 * lane;
      const int bytes = max(min(row_bytes - byte, 16), 0);
      for_each_row(p.tokens.data + (bytes ? byte : 0), stride, [&](int row, auto from) {
        ptx::cp_async_16(to + 8 * row, from, bytes);
      });
    }
  }

  DEVICE void copy_scales(float* to, const Scales& scales, int step) const {
    const float* column = static_cast<const float*>(scales.data) + i64(step) * scales.group_stride;
    for_each_row(column, scales.row_stride * sizeof(float), [&](int row, auto from) {
      ptx::cp_async_4(to + first_row + row, from);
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
  const bool leads = uniform(threadIdx.x % TOKEN_LOADERS < 32);
  if (!TOKEN_LANES_COPY && !leads) return;
  if (TOKENS_BY_TMA) ptx::prefetch_tensormap(map);
  ptx::griddep_wait();
  Cursor at;
  for (TileReader reader; reader.next(s);) {
    const TokenLoader loader(p.tokens, *reader.tile);
    const int first_step = uniform(reader.tile->first_step), steps = uniform(reader.tile->steps);
    const int first_row = uniform(reader.tile->row);
    NO_UNROLL for (int i = 0; i < steps; ++i, at.advance()) {
      const int step = first_step + i;
      Stage& stage = s.ring[at.stage];
      ptx::mbarrier_wait(s.empty[at.stage], at.phase ^ 1);
      if (!TOKENS_BY_TMA) {
        loader.copy_step(stage, p, step);
      } else if (leads && ptx::elect()) {
        load_token_boxes(stage, s.full[at.stage], map, first_row, loader.rows, step);
      }
      const bool has_scales = TOKEN_GROUPS ? i % SCALE_RUN == 0 : i == steps - 1;
      if (TOKEN_SCALES && has_scales && i + loader.lane < steps) {
        float* slot = s.token_scales[(at.slot + loader.lane) & (SCALE_SLOTS - 1)];
        loader.copy_scales(slot, p.tokens.scales, step + loader.lane);
      }
      if (TOKEN_LANES_COPY) ptx::cp_async_mbarrier_arrive(s.full[at.stage]);
    }
  }
}
