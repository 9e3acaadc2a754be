// out[t, r] = r if rank r holds one of the experts ids[t, :], and otherwise -1.
// `plan` takes this as ids, with ranks for experts, so that a token goes to a rank once at most.
// ids is [T, k] and holds is [E, ranks]. One thread owns one element of out, and neighbours read
// the same id and neighbouring bytes of holds. Reference: cumoe.reference.destinations.
#include "ptx/grid.cuh"

struct DestinationsParams {
  const int* ids;
  const u8* holds;
  int* out;
  int tokens, k, ranks;
};

extern "C" __global__ void destinations(const __grid_constant__ DestinationsParams p) {
  const u32 element = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 token = element / p.ranks;
  const int rank = element % p.ranks;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (token >= p.tokens) return;

  const int* ids = p.ids + i64(token) * p.k;
  int held = 0;
  for (int j = 0; j < p.k; ++j) held |= p.holds[i64(ids[j]) * p.ranks + rank];
  p.out[element] = held ? rank : -1;
}
