// Builds the tile list of a lone matmul, in one CTA. A fused layer gets its list from plan.cu.
//
// A batched product passes no experts, since it needs no list, and only has its counters cleared.
// Its GEMM reads weights without waiting for this kernel, so it must not start until the kernel
// before this one, which may have written them, is complete.
#include "common/row_groups.cuh"
#include "gemm/tile_list.cuh"

struct ListParams {
  TileList list;
  RowGroups groups;
  int rows;
};

extern "C" __global__ void tile_list(const ListParams p) {
  const int experts = p.groups.experts;
  if (experts) ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  build_tile_list(p.list, experts, [&](int expert) { return range_of(p.groups, expert, p.rows); });
}
