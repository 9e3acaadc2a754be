// out[r, j] = a[slots[r] / k, order[e, j]] for each live row r of expert e; with no slots, a[r].
// The elements have 16 bits. This puts tokens in the column order of act-order weights.
//
// A CTA writes some strips of one row: all of them, unless there are too few rows to fill the GPU.
// It first copies the whole row to shared memory, where a gather costs only a few bank conflicts.
// A row that is too long for that is gathered through L1. The kernel is bound by memory, so every
// load is issued before the first is used.
#include "common/row_groups.cuh"
#include "rowwise/strip.cuh"

struct ReorderConfig {
  bool staged;   // the row goes through shared memory, and the CTA has a warp for each strip of it
  bool aligned;  // as strip.cuh describes
};

constexpr ReorderConfig C = SETTINGS;

struct ReorderParams {
  Matrices a, order, out;  // `order` has a matrix for each expert, with a row stride of 0
  const int* slots;        // or null
  Divisor k, parts;        // `parts` CTAs share a row
  Divisor expert_rows;     // where there are no groups
  int columns, part_strips;
  RowGroups groups;
};

extern "C" __global__ void __launch_bounds__(1024) reorder(const ReorderParams p) {
  extern __shared__ Eight<u16> staged[];
  u32 row = blockIdx.x;
  const int part = pop_digit(row, p.parts), warp = threadIdx.x / 32;
  ptx::griddep_launch_and_wait();
  const int slot = p.slots ? p.slots[row] : 0;
  const int expert = p.groups.experts ? owner_of(p.groups, row) : row / p.expert_rows;
  if (expert < 0 || slot < 0) return;
  const int source = p.slots ? slot / p.k : row;

  const int end = warp < p.part_strips ? p.columns : 0;
  const Strip<C.aligned> written(expert, row, 0, end, part * p.part_strips + warp);
  LaneVectors<int> order;
  written.load(p.order, order);

  const u16* values = &element<u16>(p.a, 0, source, 0);
  if constexpr (C.staged) {
    const Strip<C.aligned> read(0, source, 0, p.columns, warp);
    LaneVectors<u16> vectors;
    read.load(p.a, vectors);
    UNROLL for (int i = 0; i < VECTORS; ++i) staged[u32(read.column(i)) / 8] = vectors[i];
    __syncthreads();
    values = reinterpret_cast<const u16*>(staged);
  }

  if (written.valid(0) <= 0) return;
  UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
    // The host has not seen the order, which may be wrong.
    const auto value = [&](int i) -> u32 {
      return values[min(u32(order[vector].at[i]), u32(p.columns - 1))];
    };
    Eight<u16> v;
    UNROLL for (int i = 0; i < 4; ++i) v.words[i] = value(2 * i) | value(2 * i + 1) << 16;
    written.store(p.out, vector, v);
  }
}
