// out[r, j] = a[slots[r] / k, order[e, j]] for each live row r of expert e; with no slots, a[r].
// The elements have 16 bits. This puts tokens in the column order of act-order weights.
//
// A thread block writes some segments of one row: all of them, unless rows are few. If STAGED, it
// has a warp for each segment of the row, and first copies the row to shared memory, where a gather
// costs a few bank conflicts. Longer rows are gathered through L1. Memory bound, with every load
// issued before the first is used.
//
// Constants: STAGED; ALIGNED.
#include "ptx/grid.cuh"
#include "common/row_groups.cuh"
#include "rowwise/segment.cuh"

struct ReorderParams {
  Matrices a, order, out;  // `order` has a matrix for each expert, with a row stride of 0
  const int* slots;        // or null
  Divisor k, parts;        // `parts` thread blocks share a row
  Divisor expert_rows;     // where there are no groups
  int columns, part_segments;
  RowGroups groups;
};

extern "C" __global__ void __launch_bounds__(1024) reorder(const ReorderParams p) {
  extern __shared__ Eight<u16> staged[];
  u32 row = blockIdx.x;
  const int part = pop_digit(row, p.parts), warp = threadIdx.x / 32;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int slot = p.slots ? p.slots[row] : 0;
  const int expert = p.groups.experts ? owner_of(p.groups, row) : row / p.expert_rows;
  if (expert < 0 || slot < 0) return;
  const int source = p.slots ? slot / p.k : row;

  const int end = warp < p.part_segments ? p.columns : 0;
  const Segment written(expert, row, 0, end, part * p.part_segments + warp);
  Pieces<int> order;
  written.load(p.order, order);

  const u16* values = &element<u16>(p.a, 0, source, 0);
  if constexpr (STAGED) {
    const Segment read(0, source, 0, p.columns, warp);
    Pieces<u16> pieces;
    read.load(p.a, pieces);
    UNROLL for (int i = 0; i < PIECES; ++i) staged[u32(read.column(i)) / 8] = pieces[i];
    __syncthreads();
    values = reinterpret_cast<const u16*>(staged);
  }

  if (written.valid(0) <= 0) return;
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    // The host has not seen the order, which may be wrong.
    const auto value = [&](int i) -> u32 {
      return values[min(u32(order[piece].at[i]), u32(p.columns - 1))];
    };
    Eight<u16> v;
    UNROLL for (int i = 0; i < 4; ++i) v.words[i] = value(2 * i) | value(2 * i + 1) << 16;
    written.store(p.out, piece, v);
  }
}
