// The list of work that a GEMM draws from. It is built on the device, so that the host never needs
// to know how many rows each expert has. Both GEMMs of a layer read the same list.
//
// An expert's rows are cut into row blocks, each of which fits a tile. Up to 16 neighbouring row
// blocks make an L2 group. The list has an entry for each row block, which describes its L2 group.
#pragma once
#include "common/scan.cuh"

// An L2 group is multiplied by all of its expert's weights before the next begins, so its tokens
// stay in L2. With sixteen row blocks, the tiles in flight on an H100 cover roughly a square of the
// output, which needs the fewest distinct bytes.
constexpr int L2_GROUP_BLOCKS = 16;

struct alignas(16) L2Group {
  int expert, row, rows;
  int first_block;  // the index in the list of its first row block
};

struct TileList {
  L2Group* l2_groups;
  int* row_blocks;  // how many entries there are
  int* counters;    // what the GEMMs count with, which is zeroed here
  int counter_count, tile_rows;
  int capacity;  // of `l2_groups`
};

// The L2 group of an expert's row block number `block`. `rows` is the expert's first row and its
// number of rows, and `first_block` is where its entries begin in the list.
DEVICE L2Group l2_group_around(int expert, int2 rows, int first_block, int block, int tile_rows) {
  const int before = block / L2_GROUP_BLOCKS * L2_GROUP_BLOCKS, skipped = before * tile_rows;
  const int count = min(rows.y - skipped, L2_GROUP_BLOCKS * tile_rows);
  return {expert, rows.x + skipped, count, first_block + before};
}

// `rows_of(e)` gives such `rows` for expert e. All threads of one CTA call this.
DEVICE void build_tile_list(const TileList& list, int experts, auto rows_of) {
  for (int i = threadIdx.x; i < list.counter_count; i += blockDim.x) list.counters[i] = 0;
  CtaScan scan;
  for (int base = 0; base < experts; base += blockDim.x) {
    const int expert = base + threadIdx.x;
    const int2 rows = expert < experts ? rows_of(expert) : int2{};
    const int blocks = ceil_div(rows.y, list.tile_rows), first = scan.exclusive(blocks);
    for (int block = 0; block < min(blocks, list.capacity - first); ++block)
      list.l2_groups[first + block] = l2_group_around(expert, rows, first, block, list.tile_rows);
  }
  if (threadIdx.x == 0) *list.row_blocks = min(scan.total, list.capacity);
}
