// Where gemv.cu finds its row blocks. A row block is one expert and up to `tile_rows` of its rows.
//
// They come from a batched product's shape or a tile list, as in gemm.cu. But a layer with at most
// 64 slots is `planless`: every warp sorts the ids for itself, which saves the launch of plan.cu. A
// slot's row in the GEMMs' outputs is then simply the slot's own number.
#pragma once
#include "gemv/config.cuh"

// The rest of what the host tells gemv.cu. All after `tile_rows` is for a planless layer.
struct GemvParams {
  int ctas, guest_ctas;  // those of the launch's own product, and those of a guest beside it
  int tile_rows;     // at most GemvConfig::rows
  int block_starts;  // a bit for each multiple of that
  Ids ids;
  int* rows;     // to fill with each slot's row, or -1 if its expert is not local
  int* loading;  // a flag for each CTA: see prefetch_delay.cuh
};

template <GemvConfig C> struct RowBlock {
  int expert, rows;
  int first;    // its first row, or with no plan the row that bit 0 of `members` stands for
  u32 members;  // with no plan: a bit for each of its slots, and perhaps later ones of its expert

  // The row of the GEMM that is its row number `index`.
  DEVICE int row(int index) const {
    if (!C.planless) return first + index;
    u32 rest = members;
    UNROLL for (int i = 1; i < C.rows; ++i)
      if (i <= index) rest &= rest - 1;
    return first + __ffs(rest) - 1;
  }
};

// All row blocks of the launch. The whole warp calls each function, and `read` first.
template <GemvConfig C> struct RowBlocks {
  const Schedule& schedule;
  const GemvParams& source;
  int count;

  DEVICE void read() { count = C.is_guest ? 1 : row_block_count(schedule, source.tile_rows); }

  DEVICE RowBlock<C> operator[](int index) const {
    if (C.is_guest) return {0, source.tile_rows, 0};
    const L2Group group = l2_group_of(schedule, index, source.tile_rows);
    const int skipped = (index - group.first_block) * source.tile_rows;
    return {group.expert, min(group.rows - skipped, source.tile_rows), group.row + skipped};
  }
};

// The same with no plan. Each round sorts 32 slots by themselves, one in each lane, and the lane of
// a row block's first slot holds that row block.
template <GemvConfig C> requires(C.planless) struct RowBlocks<C> {
  const Schedule& schedule;
  const GemvParams& source;
  int count;
  struct {
    int index, expert;  // the index is -1 in a lane that holds none
    u32 members;
  } held[C.id_rounds];

  DEVICE void read() {
    const int none = source.ids.experts;
    UNROLL for (int round = 0, slot = lane_id(); round < C.id_rounds; ++round, slot += 32)
      held[round].expert = slot < source.ids.count ? expert_at<C.ids>(source.ids, slot) : none;
    count = 0;
    UNROLL for (int round = 0, slot = lane_id(); round < C.id_rounds; ++round, slot += 32) {
      auto& [index, expert, members] = held[round];
      const u32 earlier = (1u << lane_id()) - 1, peers = __match_any_sync(ALL_LANES, expert);
      const u32 place = __popc(peers & earlier);  // among the slots of its expert
      const bool begins = expert != none && source.block_starts >> place & 1;
      const u32 beginners = __ballot_sync(ALL_LANES, begins);
      index = begins ? count + __popc(beginners & earlier) : -1;
      members = peers & ~earlier;
      count += __popc(beginners);
      if (C.leads && blockIdx.x == 0 && threadIdx.x < 32 && slot < source.ids.count)
        source.rows[slot] = expert != none ? slot : -1;
    }
  }

  DEVICE RowBlock<C> operator[](int index) const {
    static_assert(C.id_rounds <= 2);
    const auto last = held[C.id_rounds - 1];
    const int round = C.id_rounds > 1 && __any_sync(ALL_LANES, last.index == index);
    const auto own = round ? last : held[0];
    const int holder = __ffs(__ballot_sync(ALL_LANES, own.index == index)) - 1;
    const u32 members = __shfl_sync(ALL_LANES, own.members, holder);
    const int expert = __shfl_sync(ALL_LANES, own.expert, holder);
    return {expert, min(__popc(members), source.tile_rows), 32 * round, members};
  }
};
