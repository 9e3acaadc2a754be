// out[t] lists, in ascending order, the ranks that hold one of the experts ids[t, :], and then -1.
// Reference: cumoe.reference.plan.destinations.
//
// `plan` takes this as ids, with ranks for experts, so that a token goes to each rank at most once.
// ids is [T, k], holds is [E, ranks] and out is [T, width]. One warp owns a token, and its lanes
// ask about 32 ranks at a time.

struct DestinationsParams {
  const int* ids;
  const u8* holds;
  int* out;
  int tokens, k, ranks, width;
};

extern "C" __global__ void destinations(const __grid_constant__ DestinationsParams p) {
  const i64 token = i64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
  ptx::griddep_launch_and_wait();
  if (token >= p.tokens) return;

  const int* ids = p.ids + token * p.k;
  int* out = p.out + token * p.width;
  int count = 0;
  for (int base = 0; base < p.ranks; base += 32) {
    const int rank = base + lane_id();
    int held = 0;
    if (rank < p.ranks)
      for (int j = 0; j < p.k; ++j) held |= ids[j] >= 0 && p.holds[i64(ids[j]) * p.ranks + rank];
    const u32 holders = __ballot_sync(ALL_LANES, held);
    if (held) out[count + __popc(holders & ((1u << lane_id()) - 1))] = rank;
    count += __popc(holders);
  }
  for (int j = count + lane_id(); j < p.width; j += 32) out[j] = -1;
}
