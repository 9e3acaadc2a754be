// The warp that fills the ring with weights, their scales and their zero points.
#pragma once
#include "gemm/pipeline.cuh"
#include "ptx/math.cuh"

// The next tile is asked for this many steps before the end, which hides the scheduler's latency.
constexpr int LOOKAHEAD = 4;

// The map of tiled weights counts words and slabs, and any other bytes and rows.
DEVICE int3 corner_of(const Tile& tile, int half, int step) {
  return {step * (TILED ? 2 : 1) * WEIGHT_BYTES, tile.first_feature(half) >> (TILED ? 3 : 0),
          tile.expert};
}

DEVICE u64 policy_of(const Tile& tile) {
  return tile.streamed ? ptx::EVICT_FIRST : ptx::EVICT_NORMAL;
}

// Asks L2 for the boxes that a block of a team will load in a step.
DEVICE void prefetch_weight_boxes(const ptx::TensorMap* maps, const Tile& tile, int step) {
  UNROLL for (int half = 0; half < 2; ++half)
    if (CLUSTER == 1 || half == cluster_rank())
      ptx::tma_prefetch(maps[half], corner_of(tile, half, step), policy_of(tile));
}

DEVICE void load_weight_boxes(Stage& stage, ptx::Barrier& full, const ptx::TensorMap* maps,
                              const Tile& tile, int step) {
  const u64 policy = policy_of(tile);
  const int places = HALVING && tile.halved ? 1 : 2;
  ptx::mbarrier_arrive_expect(full, places * sizeof(stage.weights[0]));
  if (CLUSTER > 1 && tile.multicast) {
    const int half = cluster_rank();
    const int3 corner = corner_of(tile, half, step);
    return ptx::tma_multicast(stage.weights[half], maps[half], corner, full, policy, pair_start());
  }
  UNROLL for (int place = 0; place < 2 && place < places; ++place) {
    const int half = tile.half_in(place);
    ptx::tma_load(stage.weights[place], maps[half], corner_of(tile, half, step), full, policy);
  }
}

// The same without TMA. Like it, this gives zeros past every edge.
DEVICE void copy_weights(Stage& stage, const GemmParams& p, const Tile& tile, int step) {
  constexpr int CHUNKS = WEIGHT_BYTES / 16, PASS_ROWS = 32 / CHUNKS;
  const int own_row = TILED ? lane_id() % 8 : lane_id() / CHUNKS;
  const int chunk = TILED ? lane_id() / 8 : lane_id() % CHUNKS;
  const int left = p.columns * WEIGHT_BITS / 8 - 16 * (step * CHUNKS + chunk);
  const int bytes = left <= 0 ? 0 : TILED ? 16 : min(left, 16);
  UNROLL for (int half = 0; half < 2; ++half) {
    const Weights& w = p.halves[half];
    const auto source = [&](int feature) {
      const int column = bytes ? step * CHUNKS + chunk : 0;
      return w.data + tile.expert * w.expert_stride + chunk_offset(w, feature, column);
    };
    if (bytes == 16 && tile.first_feature(half) + HALF_ROWS <= p.features) {
      const u8* corner = source(tile.first_feature(half) + own_row);
      UNROLL for (int row = 0; row < HALF_ROWS; row += PASS_ROWS) {
        uint4* to = &stage.weight_chunk(half, row % 8 + own_row, chunk) + row / 8 * 8 * CHUNKS;
        ptx::cp_async_16(to, ptx::mad_wide(TILED ? row / 8 : row, w.stride, corner));
      }
      continue;
    }
    NO_UNROLL for (int row = own_row; row < HALF_ROWS; row += PASS_ROWS) {
      const int feature = tile.first_feature(half) + row;
      ptx::cp_async_16(&stage.weight_chunk(half, row, chunk), source(min(feature, p.features - 1)),
                       feature < p.features ? bytes : 0);
    }
  }
}

// Copies a tile's scales or zero points. Half a warp works on each half of the tile.
template <class T, bool TABLED> struct ScaleLoader {
  static constexpr int WIDTH = 16 / sizeof(T), CHUNKS = HALF_ROWS / WIDTH;
  const int half = lane_id() / 16, lane = lane_id() % 16;
  const T* first;
  int stride, features, groups;

  DEVICE ScaleLoader(Scales Weights::*member, const GemmParams& p, const Tile& tile) {
    const Scales& scales = p.halves[tile.half_in(half)].*member;
    const int feature = tile.first_feature(tile.half_in(half));
    features = p.features - feature;
    const int row = features <= 0 ? 0 : TABLED ? feature : feature / scales.block_rows;
    first = row_of<T>(scales, tile.expert, row);
    stride = scales.group_stride;
    groups = ceil_div(u32(p.columns), GROUP);
  }

  DEVICE void copy_table(StageScales<T, TABLED>& to, int step) const {
    const int first_group = u32(step * STEP_COLUMNS) / GROUP;
    UNROLL for (int base = 0; base < STEP_GROUPS * CHUNKS; base += 16) {
      const int group = (base + lane) / CHUNKS, feature = (base + lane) % CHUNKS * WIDTH;
      const int count = first_group + group < groups ? max(min(features - feature, WIDTH), 0) : 0;
      const T* from = count ? first + i64(first_group + group) * stride + feature : first;
      if (group < STEP_GROUPS)
        ptx::cp_async_16(&to.at[group][half][feature], from, count * sizeof(T));
    }
  }

  // The block scales of so many steps from `step` on. A lane has one.
  DEVICE void copy_run(StageScales<T, TABLED>* ring, int slot, int step, int steps) const {
    const int group = u32((step + lane) * STEP_COLUMNS) / GROUP;
    T* to = ring[(slot + lane) & (SCALE_SLOTS - 1)].at[0][half];
    ptx::cp_async_4(to, first + i64(group) * stride, lane < steps);
  }
};

// Weights need not wait for the previous kernel: the scheduler has, if they depend on it.
DEVICE void load_weights(Shared& s, const ptx::TensorMap* maps, const GemmParams& p) {
  if (HOPPER) ptx::prefetch_tensormap(maps[0]), ptx::prefetch_tensormap(maps[1]);
  Cursor at;
  for (TileReader reader; reader.next(s);) {
    const Tile tile = *reader.tile;
    const ScaleLoader<Scale, TABLE> scales(&Weights::scales, p, tile);
    const ScaleLoader<Zero, ZEROS> zeros(&Weights::zeros, p, tile);
    NO_UNROLL for (int i = 0, steps = uniform(tile.steps); i < steps; ++i, at.advance()) {
      const int step = tile.first_step + i;
      ptx::mbarrier_wait(s.empty[at.stage], at.phase ^ 1);
      if (ptx::elect()) {
        if (HOPPER) load_weight_boxes(s.ring[at.stage], s.full[at.stage], maps, tile, step);
        // A pair's two rings hold the same weights, so too few bytes would be in flight.
        if constexpr (TEAM > 1 && CLUSTER > 1)
          if (i + 1 >= STAGES && i + 1 < steps) prefetch_weight_boxes(maps, tile, step + 1);
        if (i == max(steps - LOOKAHEAD, 0)) ptx::mbarrier_arrive(s.wanted);
      }
      if (!HOPPER) copy_weights(s.ring[at.stage], p, tile, step);
      if (BLOCK_SCALES && i % SCALE_RUN == 0)
        scales.copy_run(s.scales, at.slot, step, min(steps - i, SCALE_RUN));
      if (TABLE) scales.copy_table(s.scales[at.stage], step);
      if (ZEROS) zeros.copy_table(s.zeros[at.stage], step);
      if (WEIGHT_LANES_COPY) ptx::cp_async_mbarrier_arrive(s.full[at.stage]);
    }
  }
  ptx::griddep_launch_dependents();
}
