// The warps that fill the ring: one for the weights, and two for the tokens and all scales.
#pragma once
#include "gemm/pipeline.cuh"
#include "ptx/math.cuh"

// The next tile is asked for this many steps before the end, which hides the scheduler's latency.
constexpr int LOOKAHEAD = 4;

// Weights need not wait for the previous kernel: the scheduler has, if they depend on it.
DEVICE void load_weights(Shared& s, const TensorMaps& maps) {
  ptx::prefetch_tensormap(maps.halves[0]);
  ptx::prefetch_tensormap(maps.halves[1]);
  Cursor at;
  for (TileReader reader; reader.next(s);) {
    const Tile tile = *reader.tile;
    const u64 policy = tile.streamed ? ptx::EVICT_FIRST : ptx::EVICT_NORMAL;
    const auto corner = [&](int i, int half) -> int3 {
      return {(tile.first_step + i) * STEP_BYTES, tile.first_feature(half), tile.expert};
    };
    NO_UNROLL for (int i = 0, steps = uniform(tile.steps); i < steps; ++i, at.advance()) {
      ptx::Barrier& full = s.full[at.stage];
      ptx::mbarrier_wait(s.empty[at.stage], at.phase ^ 1);
      if (!ptx::elect()) continue;
      ptx::mbarrier_arrive_expect(full, sizeof(Stage::weights));
      UNROLL for (int half = 0; half < 2; ++half) {
        void* to = s.ring[at.stage].weights[half];
        if (CLUSTER == 1 || !tile.multicast) ptx::tma_load(to, maps.halves[half], corner(i, half), full, policy);
        else if (half == cluster_rank()) ptx::tma_multicast(to, maps.halves[half], corner(i, half), full, policy);
      }
      if (i == max(steps - LOOKAHEAD, 0)) ptx::mbarrier_arrive(s.wanted);
    }
  }
  ptx::griddep_launch_dependents();
}

// Eight lanes work on a row: each copies 16 bytes of a step, or the scale of one step in eight.
// Two warps must keep up with the tensor cores, so a copy may cost only a few instructions.
struct TokenLoader {
  static constexpr int PASSES = ROWS / 8;
  const int thread = threadIdx.x % TOKEN_LOADERS, lane = thread % 8, first_row = thread / 8;
  int rows;
  u32 sources[PASSES];  // the token in row first_row + 8 * pass. The last row repeats

  DEVICE TokenLoader(const Tokens& tokens, const Tile& tile) : rows(uniform(tile.rows)) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int row = tile.row + min(first_row + 8 * pass, rows - 1);
      sources[pass] = GATHER ? __ldcg(tokens.slots + row) / u32(tokens.slots_per_token) : row;
    }
  }

  // Calls `copy(offset in rows, address)` for each row, which starts `stride` bytes after the last.
  template <class Copy> DEVICE void for_each_row(const void* base, u32 stride, Copy copy) const {
    constexpr int BATCH = PASSES < 4 ? PASSES : 4;
    UNROLL for (int first = 0; first < PASSES; first += BATCH) {
      if (first > 0 && 8 * first >= rows) break;
      UNROLL for (int pass = first; pass < first + BATCH; ++pass)
        copy(8 * pass, ptx::mad_wide(sources[pass], stride, base));
    }
  }

  DEVICE void gather(Stage& stage, const Tokens& tokens, int step) const {
    const int column = step * STEP_BYTES + 16 * lane;
    u8* to = &stage.tokens[first_row][16 * (lane ^ first_row)];
    if ((step + 1) * STEP_BYTES <= tokens.row_bytes)
      return for_each_row(tokens.data + column, tokens.stride, [&](int row, const void* from) {
        ptx::cp_async_16(to + row * STEP_BYTES, from);
      });
    const int bytes = max(min(tokens.row_bytes - column, 16), 0);
    for_each_row(tokens.data + (bytes ? column : 0), tokens.stride, [&](int row, const void* from) {
      ptx::cp_async_16(to + row * STEP_BYTES, from, bytes);
    });
  }

  DEVICE void copy_scales(StepScales& to, const Scales& scales, int step) const {
    const float* column = scales.data + i64(step) * scales.step_stride;
    for_each_row(column, scales.row_stride * sizeof(float), [&](int row, const void* from) {
      ptx::cp_async_4(&to.tokens[first_row + row], from);
    });
  }
};

// Rows that lie together load by TMA, in whole boxes. Those past the tile's end are never stored.
DEVICE void load_boxes(Stage& stage, ptx::Barrier& full, const TensorMaps& maps, int first_row, int rows, int step) {
  ptx::mbarrier_arrive_expect(full, ceil_div(u32(rows), BOX_ROWS) * BOX_ROWS * STEP_BYTES);
  NO_UNROLL for (int row = 0; row < rows; row += BOX_ROWS)
    ptx::tma_load(stage.tokens[row], maps.tokens, {step * STEP_BYTES, first_row + row, 0}, full, ptx::EVICT_NORMAL);
}

DEVICE void load_tokens(Shared& s, const TensorMaps& maps, const GemmParams& p) {
  constexpr bool COPIES = GATHER || SCALED;
  const bool leads = uniform(threadIdx.x % TOKEN_LOADERS < 32);
  if (!COPIES && !leads) return;
  if (!GATHER) ptx::prefetch_tensormap(maps.tokens);
  ptx::griddep_wait();
  Cursor at;
  for (TileReader reader; reader.next(s);) {
    const Tile* tile = reader.tile;
    const TokenLoader loader(p.tokens, *tile);
    const int first_step = uniform(tile->first_step), steps = uniform(tile->steps);
    const int first_row = uniform(tile->row), half = loader.first_row % 2;
    const float* half_scales = SCALED ? weight_scales(p, half, tile->expert, tile->first_feature(half)) : nullptr;
    NO_UNROLL for (int i = 0; i < steps; ++i, at.advance()) {
      ptx::mbarrier_wait(s.empty[at.stage], at.phase ^ 1);
      if (GATHER) loader.gather(s.ring[at.stage], p.tokens, first_step + i);
      else if (leads && ptx::elect()) load_boxes(s.ring[at.stage], s.full[at.stage], maps, first_row, loader.rows, first_step + i);
      if (SCALED && i % SCALE_RUN == 0 && i + loader.lane < steps) {
        StepScales& slot = s.scales[(at.slot + loader.lane) & (SCALE_SLOTS - 1)];
        const int step = first_step + i + loader.lane;
        loader.copy_scales(slot, p.tokens.scales, step);
        if (loader.first_row < 2 && !ROW_SCALES)
          ptx::cp_async_4(&slot.halves[half], half_scales + i64(step) * p.halves[half].scales.step_stride);
      }
      if (COPIES) ptx::cp_async_mbarrier_arrive(s.full[at.stage]);
    }
  }
}
