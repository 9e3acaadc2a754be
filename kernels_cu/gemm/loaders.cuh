// The warps that fill the ring: one for the weights, and two for the tokens and all scales.
#pragma once
#include "gemm/pipeline.cuh"

// The next tile is asked for this many steps before the end, which hides the scheduler's latency.
constexpr int LOOKAHEAD = 4;

// Weights need not wait for the previous kernel: the scheduler has, if they depend on it.
DEVICE void load_weights(Shared& s, const TensorMaps& maps) {
  if (!ptx::elect()) return;
  ptx::prefetch_tensormap(maps.halves[0]);
  ptx::prefetch_tensormap(maps.halves[1]);
  Cursor at;
  TileReader reader;
  while (const Tile* next = reader.next(s)) {
    const Tile tile = *next;
    const u64 policy = tile.streamed ? ptx::EVICT_FIRST : ptx::EVICT_NORMAL;
    for (int i = 0; i < tile.steps; ++i, at.advance()) {
      ptx::Barrier& full = s.full[at.stage];
      ptx::mbarrier_wait(s.empty[at.stage], at.phase ^ 1);
      ptx::mbarrier_arrive_expect(full, sizeof(Stage::weights));
      UNROLL for (int half = 0; half < 2; ++half) {
        void* to = s.ring[at.stage].weights[half];
        const int3 corner = {(tile.first_step + i) * STEP_BYTES, tile.first_feature(half), tile.expert};
        if (CLUSTER == 1 || !tile.multicast) ptx::tma_load(to, maps.halves[half], corner, full, policy);
        else if (half == cluster_rank()) ptx::tma_multicast(to, maps.halves[half], corner, full, policy);
      }
      if (i == max(tile.steps - LOOKAHEAD, 0)) ptx::mbarrier_arrive(s.wanted);
    }
  }
  ptx::griddep_launch_dependents();
}

// Eight lanes work on a row: each copies 16 bytes of a step, or the scale of one step in eight.
struct TokenLoader {
  static constexpr int PASSES = ROWS / 8;
  const int thread = threadIdx.x % TOKEN_LOADERS, lane = thread % 8, first_row = thread / 8;
  int sources[PASSES];  // the token in row first_row + 8 * pass, or -1

  DEVICE TokenLoader(const Tokens& tokens, const Tile& tile) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int row = first_row + 8 * pass;
      sources[pass] = row >= tile.rows ? -1 : GATHER ? __ldcg(tokens.slots + tile.row + row) : tile.row + row;
    }
    if (GATHER) UNROLL for (int& source : sources)
      if (source >= 0) source = u32(source) / u32(tokens.slots_per_token);
  }

  DEVICE void gather(Stage& stage, const Tokens& tokens, int step) {
    const int column = step * STEP_BYTES + 16 * lane;
    const int bytes = max(min(tokens.row_bytes - column, 16), 0);
    const u8* from = tokens.data + (bytes ? column : 0);
    u8* to = &stage.tokens[first_row][16 * (lane ^ first_row)];
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      ptx::pin(sources[pass]);  // or their 64-bit addresses are hoisted, and spill
      if (sources[pass] >= 0)
        ptx::cp_async_16(to + 8 * pass * STEP_BYTES, from + i64(sources[pass]) * tokens.stride, bytes);
    }
  }

  DEVICE void copy_scales(StepScales& to, const GemmParams& p, const Tile& tile, int step) {
    const Scales& scales = p.tokens.scales;
    const float* from = scales.data + i64(step) * scales.step_stride;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      ptx::pin(sources[pass]);
      if (sources[pass] >= 0)
        ptx::cp_async(&to.tokens[first_row + 8 * pass], from + i64(sources[pass]) * scales.row_stride);
    }
    if (const int half = first_row; half < 2 && !ROW_SCALES) {
      const float* row = weight_scales(p, half, tile.expert, tile.first_feature(half));
      ptx::cp_async(&to.halves[half], row + i64(step) * p.halves[half].scales.step_stride);
    }
  }
};

// Rows that lie together load by TMA, in whole boxes. Those past the tile's end are never stored.
DEVICE void load_boxes(Stage& stage, ptx::Barrier& full, const TensorMaps& maps, const Tile& tile, int step) {
  const int boxes = ceil_div(tile.rows, BOX_ROWS);
  ptx::mbarrier_arrive_expect(full, boxes * BOX_ROWS * STEP_BYTES);
  NO_UNROLL for (int row = 0; row < tile.rows; row += BOX_ROWS)
    ptx::tma_load(stage.tokens[row], maps.tokens, {step * STEP_BYTES, tile.row + row, 0}, full, ptx::EVICT_NORMAL);
}

DEVICE void load_tokens(Shared& s, const TensorMaps& maps, const GemmParams& p) {
  constexpr bool COPIES = GATHER || SCALED;
  const bool leads = uniform(threadIdx.x % TOKEN_LOADERS < 32);
  if (!COPIES && !leads) return;
  if (!GATHER) ptx::prefetch_tensormap(maps.tokens);
  ptx::griddep_wait();
  Cursor at;
  TileReader reader;
  while (const Tile* tile = reader.next(s)) {
    TokenLoader loader(p.tokens, *tile);
    const int first_step = tile->first_step, steps = tile->steps;
    NO_UNROLL for (int i = 0; i < steps; ++i, at.advance()) {
      ptx::mbarrier_wait(s.empty[at.stage], at.phase ^ 1);
      if (GATHER) loader.gather(s.ring[at.stage], p.tokens, first_step + i);
      else if (leads && ptx::elect()) load_boxes(s.ring[at.stage], s.full[at.stage], maps, *tile, first_step + i);
      if (SCALED && i % SCALE_RUN == 0 && i + loader.lane < steps) {
        StepScales& slot = s.scales[(at.slot + loader.lane) & (SCALE_SLOTS - 1)];
        loader.copy_scales(slot, p, *tile, first_step + i + loader.lane);
      }
      if (COPIES) ptx::cp_async_mbarrier_arrive(s.full[at.stage]);
    }
  }
}
