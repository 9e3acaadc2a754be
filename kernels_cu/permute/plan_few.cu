// The plan of plan.cu for at most 32 slots, where the time goes to latency.
// Reference: cumoe.reference.plan.
//
// Each lane stands for a slot, so a warp knows the whole plan from votes, with no shared memory and
// no barrier. Each CTA writes one expert's part. One more CTA writes that of the skipped slots, and
// marks the rows past the last expert as dead.
#include "common/ids.cuh"
#include "permute/plan_layout.cuh"

constexpr IdConfig C = SETTINGS;

struct FewParams {
  Ids ids;
  int* rows;
  int* slots;
  PlanLayout layout;
};

extern "C" __global__ void plan_few(const FewParams p) {
  ptx::griddep_launch_and_wait();
  const int own = blockIdx.x, slot = lane_id();
  const int expert = slot < p.ids.count ? expert_at<C>(p.ids, slot) : -1;
  const u32 earlier = (1u << slot) - 1, members = __ballot_sync(ALL_LANES, expert == own);

  int start = own * p.layout.capacity;
  if (!p.layout.capacity) {
    const u32 peers = __match_any_sync(ALL_LANES, expert);
    const bool adds = u32(expert) < own && !(peers & earlier);
    start = __reduce_add_sync(ALL_LANES, adds ? reserved(p.layout, __popc(peers)) : 0);
  }
  const bool is_expert = own < p.ids.experts;
  const int wanted = is_expert ? __popc(members) : 0, live = admitted(p.layout, wanted);
  if (is_expert && threadIdx.x == 0) describe_group(p.layout, own, start, wanted);
  if (expert == own && threadIdx.x < 32) {
    const int place = __popc(members & earlier);
    p.rows[slot] = place < live ? start + place : -1;
    if (place < live) p.slots[start + place] = slot;
  }
  const int end = is_expert ? start + reserved(p.layout, wanted) : p.layout.row_count;
  NO_UNROLL for (int row = start + live + threadIdx.x; row < end; row += blockDim.x)
    p.slots[row] = -1;
}
