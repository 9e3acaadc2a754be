// The loader warp that fills the ring with weights, their scales and their zero points.
#pragma once
#include "gemm/pipeline.cuh"

// Loads a k-block of a tile's weights. On Hopper each subtile is one TMA box.
template <GemmConfig C> struct WeightLoader {
  const ptx::TensorMap* maps;  // for each subtile
  const Tile<C>& tile;

  // The map of interleaved weights counts 4-byte words and sets of eight rows, since a side of a
  // box may have at most 256 elements. Any other map counts bytes and rows.
  DEVICE int3 corner(int subtile, int k_block) const {
    return {k_block * (C.interleaved ? 2 : 1) * C.weight_bytes,
            tile.first_feature(subtile) >> (C.interleaved ? 3 : 0), tile.expert};
  }

  DEVICE u64 policy() const { return tile.evict_first ? ptx::EVICT_FIRST : ptx::EVICT_NORMAL; }

  // Asks L2 for what this CTA loads of the tile's k-block i.
  DEVICE void prefetch(int i) const {
    UNROLL for (int own = 0; own < 2; own += C.multicast) {
      const int subtile = own + blockIdx.x % C.multicast;
      ptx::tma_prefetch(maps[subtile], corner(subtile, tile.first_k_block + i), policy());
    }
  }

  // How many subtiles to load. The sums of one that lies past the last feature are never stored,
  // and TMA is slow to fill it with zeros: on an H200, 8,192 tokens by 128 features would take
  // 44 us and not 24. With decoded weights, leaving it out is no faster, and can be 3% slower.
  DEVICE int subtiles(int features) const {
    const bool is_past_edge = !C.decoded && tile.first_feature(1) >= features;
    return is_past_edge || (C.may_split_subtiles && tile.by_subtile) ? 1 : 2;
  }

  // One thread calls it. With multicast, each CTA of the pair loads one subtile for both.
  DEVICE void load_boxes(Stage<C>& stage, ptx::Barrier& full, int k_block, int places) const {
    const u64 hint = policy();
    ptx::mbarrier_arrive_expect(full, places * sizeof(stage.weights[0]));
    if (C.multicast > 1 && tile.multicast) {
      const int own = blockIdx.x % C.multicast;
      if (own >= places) return;
      const int3 at = corner(own, k_block);
      return ptx::tma_multicast(stage.weights[own], maps[own], at, full, hint, pair_start<C>());
    }
    UNROLL for (int place = 0; place < 2 && place < places; ++place) {
      const int subtile = tile.subtile_in(place);
      ptx::tma_load(stage.weights[place], maps[subtile], corner(subtile, k_block), full, hint);
    }
  }

  // The same off Hopper, by cp.async from the whole warp. Like TMA, it gives zeros past every edge.
  DEVICE void copy(Stage<C>& stage, const GemmParams& p, int k_block) const {
    constexpr int CHUNKS = C.weight_bytes / 16, PASS_ROWS = 32 / CHUNKS;
    const int own_row = C.interleaved ? lane_id() % 8 : lane_id() / CHUNKS;
    const int chunk = C.interleaved ? lane_id() / 8 : lane_id() % CHUNKS;
    const int left = p.columns * C.weight.bits / 8 - 16 * (k_block * CHUNKS + chunk);
    const int bytes = left <= 0 ? 0 : C.interleaved ? 16 : min(left, 16);
    UNROLL for (int subtile = 0; subtile < 2; ++subtile) {
      const Weights& w = p.weights[subtile];
      const auto source = [&](int feature) {
        const int column = bytes ? k_block * CHUNKS + chunk : 0;
        return w.data + tile.expert * w.expert_stride + chunk_offset<C>(w, feature, column);
      };
      if (bytes == 16 && tile.first_feature(subtile) + SUBTILE_ROWS <= p.features) {  // no edge
        const u8* first = source(tile.first_feature(subtile) + own_row);
        UNROLL for (int row = 0; row < SUBTILE_ROWS; row += PASS_ROWS) {
          uint4* to = &stage.weight_chunk(subtile, row % 8 + own_row, chunk) + row / 8 * 8 * CHUNKS;
          ptx::cp_async_16(to, ptx::mad_wide(C.interleaved ? row / 8 : row, w.stride, first));
        }
        continue;
      }
      NO_UNROLL for (int row = own_row; row < SUBTILE_ROWS; row += PASS_ROWS) {
        const int feature = tile.first_feature(subtile) + row;
        ptx::cp_async_16(&stage.weight_chunk(subtile, row, chunk),
                         source(min(feature, p.features - 1)), feature < p.features ? bytes : 0);
      }
    }
  }
};

__device__ const uint4 E8M0_ONES = {0x7f7f7f7f, 0x7f7f7f7f, 0x7f7f7f7f, 0x7f7f7f7f};

// Copies a tile's scales or zero points, of type T. Sixteen lanes work on each subtile.
template <GemmConfig C, class T, bool TABLE> struct ScaleLoader {
  static constexpr int WIDTH = 16 / sizeof(T), CHUNKS = SUBTILE_ROWS / WIDTH;
  const int place = lane_id() / 16, lane = lane_id() % 16;
  const T* first;
  int stride, features, groups;  // `features` counts from the subtile's first to the matrix's last

  DEVICE ScaleLoader(Scales Weights::*member, const GemmParams& p, const Tile<C>& tile) {
    const Scales& scales = p.weights[tile.subtile_in(place)].*member;
    const int feature = tile.first_feature(tile.subtile_in(place));
    features = p.features - feature;
    const int row = features <= 0 ? 0 : TABLE ? feature : feature / scales.block_rows;
    first = row_of<T>(scales, tile.expert, row);
    stride = scales.group_stride;
    groups = ceil_div(u32(p.columns), C.group);
  }

  // Copies the StageScales of one k-block from a table, with zeros past every edge. MXFP4 by FP8
  // would take those for small groups, which are slow. So it gets ones, beside codes that are zero.
  DEVICE void copy_table(auto& to, int k_block) const {
    const int first_group = u32(k_block * C.block_k) / C.group;
    UNROLL for (int base = 0; base < C.block_groups * CHUNKS; base += 16) {
      const int group = (base + lane) / CHUNKS, feature = (base + lane) % CHUNKS * WIDTH;
      const int count = first_group + group < groups ? max(min(features - feature, WIDTH), 0) : 0;
      const void* from = count ? first + i64(first_group + group) * stride + feature : first;
      int bytes = count * sizeof(T);
      if (C.weight == E2M1 && C.byte_tokens && !count) from = &E8M0_ONES, bytes = 16;
      if (group < C.block_groups) ptx::cp_async_16(&to.at[group][place][feature], from, bytes);
    }
  }

  // Copies the block scales of `count` k-blocks from `k_block` on, one in each lane.
  DEVICE void copy_burst(auto* ring, int stage, int k_block, int count) const {
    const int group = u32((k_block + lane) * C.block_k) / C.group;
    T* to = ring[(stage + lane) & (SCALE_STAGES - 1)].at[0][place];
    ptx::cp_async_4(to, first + i64(group) * stride, lane < count);
  }
};

// This warp does not wait for the previous kernel, so a layer's second GEMM fills its ring with
// weights while the first still runs. If the weights are that kernel's output, the scheduler waits
// before it sends a tile.
template <GemmConfig C>
DEVICE void load_weights(Shared<C>& s, const ptx::TensorMap* maps, const GemmParams& p) {
  // The next tile is asked for so many k-blocks before the end, which hides the scheduler's
  // latency.
  constexpr int LOOKAHEAD = 4;
  if (C.hopper) ptx::prefetch_tensormap(maps[0]), ptx::prefetch_tensormap(maps[1]);
  PipelineState<C> pipe;
  for (TileReader<C> reader; reader.next(s);) {
    const Tile<C> tile = *reader.tile;
    const WeightLoader<C> weights = {maps, tile};
    const int subtiles = weights.subtiles(p.features);
    const ScaleLoader<C, Type<C.scale>, C.table_scales> scales(&Weights::scales, p, tile);
    const ScaleLoader<C, Type<C.zero>, C.has_zeros> zeros(&Weights::zeros, p, tile);
    NO_UNROLL for (int i = 0, count = uniform(tile.k_blocks); i < count; ++i, pipe.advance()) {
      const int k_block = tile.first_k_block + i;
      ptx::mbarrier_wait(s.empty[pipe.stage], pipe.phase ^ 1);
      if (ptx::elect()) {
        if (C.hopper) weights.load_boxes(s.ring[pipe.stage], s.full[pipe.stage], k_block, subtiles);
        // A pair's two rings hold the same weights, so with so few CTAs too little is in flight.
        if (C.multicast > 1 && C.cluster_k > 1 && i + 1 >= C.stages && i + 1 < count)
          weights.prefetch(i + 1);
        if (i == max(count - LOOKAHEAD, 0)) ptx::mbarrier_arrive(s.wanted);
      }
      if (!C.hopper) weights.copy(s.ring[pipe.stage], p, k_block);
      if (C.block_scales && i % SCALE_BURST == 0)
        scales.copy_burst(s.scales, pipe.scale_stage, k_block, min(count - i, SCALE_BURST));
      if (C.table_scales) scales.copy_table(s.scales[pipe.stage], k_block);
      if (C.has_zeros) zeros.copy_table(s.zeros[pipe.stage], k_block);
      if (C.weight_lanes_copy) ptx::cp_async_mbarrier_arrive(s.full[pipe.stage]);
    }
  }
}
