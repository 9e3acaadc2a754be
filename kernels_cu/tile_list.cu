// The tile list of a lone matmul, in one block. The fused layer gets its list from plan.cu.
// With no experts it only clears the counters, and the GEMM may read its weights meanwhile.
#include "gemm/tile_list.cuh"
#include "ptx/grid.cuh"
#include "row_groups.cuh"

struct ListParams {
  TileList list;
  RowGroups groups;
  int rows;
};

extern "C" __global__ void tile_list(const ListParams p) {
  const auto [starts, counts, experts] = p.groups;
  if (experts) ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
  build_tile_list(p.list, experts, [&](int expert) -> int2 {
    // Users may make their own groups, so a range is cut to the rows that exist.
    const i64 start = starts[expert], end = min(start + counts[expert], i64(p.rows));
    const i64 begin = max(start, 0ll);
    return {int(begin), int(max(end - begin, 0ll))};
  });
}
