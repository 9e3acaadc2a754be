// Lets a layer's second GEMM start on the SMs that its first has left, while others still work.
//
// A tile of the first GEMM can take a third of that kernel's time, so its last wave leaves many SMs
// idle for long. The first GEMM therefore counts the finished tiles of each L2 group, and the
// second waits for the count of a tile's own group, not for the whole kernel. That wait cannot last
// for ever: the second kernel starts only once every CTA of the first is running.
#pragma once
#include "gemm/pipeline.cuh"

// What a whole tile counts for. Every number of splits divides it.
constexpr int WHOLE_TILE = 840;

// Each consumer warp says so when it has stored its part of the CTA's tile number `index`.
template <GemmConfig C> DEVICE void note_stored(Shared<C>& s, u32 index) {
  if (C.hands_off) __syncwarp(), ptx::mbarrier_arrive(s.stored[index % 2], lane_id() == 0);
}

// The scheduler counts that tile, since the fence before it would stall a consumer for a trip to
// L2.
template <GemmConfig C>
DEVICE void count_finished(Shared<C>& s, const Schedule& schedule, u32 index) {
  if (!C.hands_off || !schedule.finished) return;
  const Tile<C>& tile = s.queue[index % QUEUE];
  ptx::mbarrier_wait(s.stored[index % 2], index / 2 % 2);
  ptx::red_add_release(schedule.finished + tile.l2_group, WHOLE_TILE / tile.splits);
}

// A warp of the second GEMM waits until it may load the tokens of a tile.
template <GemmConfig C> DEVICE void wait_for_rows(const Schedule& schedule, const Tile<C>& tile) {
  if (!C.takes_over || schedule.dependency != ON_ROWS) return;
  const int* finished = schedule.finished + tile.l2_group;
  const int all = tile.l2_group_blocks * schedule.first_tiles * WHOLE_TILE;
  NO_UNROLL while (__any_sync(ALL_LANES, ptx::load_acquire(finished) < all)) __nanosleep(100);
  ptx::fence_proxy_async_global();
}
