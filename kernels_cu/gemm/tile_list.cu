// The tile list of a lone matmul, in one block. The fused layer gets its list from plan.cu.
// With no experts it only clears the counters, and the GEMM may read its weights meanwhile.
#include "gemm/tile_list.cuh"
#include "ptx/grid.cuh"
#include "common/row_groups.cuh"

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
