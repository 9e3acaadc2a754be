// Where gemv.cu finds its row blocks. A row block is one expert and up to `tile_rows` of its rows.
//
// They come from a batch or a tile list, as in gemm.cu. But a layer with at most 32 slots is
// `planless`: every warp sorts the ids for itself, one slot in each lane, which saves the launch of
// plan.cu. A slot's row in the GEMMs' outputs is then simply the slot's own number.
#pragma once
#include "gemv/config.cuh"

// The rest of what the host tells gemv.cu. Only `tile_rows` is used unless it is planless.
struct GemvParams {
  int tile_rows;  // at most GemvConfig::rows
  Ids ids;
  int* rows;     // to fill with each slot's row, or -1 if its expert is not local; or null
  int* loading;  // a flag for each CTA: see prefetch_delay.cuh
};

template <GemvConfig C> struct RowBlock {
  int expert, rows;
  int first;    // with a plan: its first row
  u32 members;  // with none: a bit for each of its slots, and perhaps for later ones of its expert

  // The row of the GEMM that is its row number `index`.
  DEVICE int row(int index) const {
    if (!C.planless) return first + index;
    u32 rest = members;
    UNROLL for (int i = 1; i < C.rows; ++i)
      if (i <= index) rest &= rest - 1;
    return __ffs(rest) - 1;
  }
};

// All row blocks of the launch. The whole warp calls each function.
template <GemvConfig C> struct RowBlocks {
  const Schedule& schedule;
  const int tile_rows, count;

  DEVICE RowBlocks(const Schedule& schedule, const GemvParams& v)
      : schedule(schedule), tile_rows(v.tile_rows), count(row_block_count(schedule, tile_rows)) {}

  DEVICE RowBlock<C> operator[](int index) const {
    const L2Group group = l2_group_of(schedule, index, tile_rows);
    const int skipped = (index - group.first_block) * tile_rows;
    return {group.expert, min(group.rows - skipped, tile_rows), group.row + skipped};
  }
};

// The same with no plan. The lane of each row block's first slot holds that row block.
template <GemvConfig C> requires(C.planless) struct RowBlocks<C> {
  RowBlock<C> held;
  int held_index, count;

  DEVICE RowBlocks(const Schedule&, const GemvParams& v) {
    const int slot = lane_id(), none = v.ids.experts;
    const int expert = slot < v.ids.count ? expert_at<C.ids>(v.ids, slot) : none;
    const u32 earlier = (1u << slot) - 1, peers = __match_any_sync(ALL_LANES, expert);
    const bool begins = expert != none && __popc(peers & earlier) % v.tile_rows == 0;
    const u32 beginners = __ballot_sync(ALL_LANES, begins), members = peers & ~earlier;
    held = {expert, min(__popc(members), v.tile_rows), 0, members};
    held_index = begins ? __popc(beginners & earlier) : -1;
    count = __popc(beginners);
    if (v.rows && blockIdx.x == 0 && threadIdx.x < v.ids.count)
      v.rows[slot] = expert != none ? slot : -1;
  }

  DEVICE RowBlock<C> operator[](int index) const {
    const int holder = __ffs(__ballot_sync(ALL_LANES, held_index == index)) - 1;
    const auto theirs = [&](auto value) { return __shfl_sync(ALL_LANES, value, holder); };
    return {theirs(held.expert), theirs(held.rows), 0, theirs(held.members)};
  }
};
