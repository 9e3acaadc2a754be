// The tile list of a lone matmul, in one block. The fused layer gets its list from plan.cu.
#include "gemm/tile_list.cuh"
#include "ptx/grid.cuh"

struct ListParams {
  TileList list;
  const int* starts;  // null for a batch, whose matrices have equal shares of the rows
  const int* counts;
  int experts, rows;
};

extern "C" __global__ void tile_list(const ListParams p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  build_tile_list(p.list, p.experts, [&](int expert) -> int2 {
    if (!p.starts) return {p.rows / p.experts * expert, p.rows / p.experts};
    // Users may make their own groups, so a range is cut to the rows that exist.
    const i64 start = p.starts[expert], end = min(start + p.counts[expert], i64(p.rows));
    const i64 begin = max(start, 0ll);
    return {int(begin), int(max(end - begin, 0ll))};
  });
}
