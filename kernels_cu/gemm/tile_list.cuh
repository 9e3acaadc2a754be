// The list of work that a GEMM draws from, built on the device so that the host needs no counts.
//
// An expert's rows are cut into pieces of at most `piece_rows`, and runs of pieces into bands. The
// list has one entry for each piece, which describes its band. Both GEMMs of a layer read one list.
#pragma once
#include "common/scan.cuh"

// A band is multiplied by all of its expert's weights before the next begins, so its rows stay in
// L2. Sixteen pieces make the tiles in flight on an H100 roughly a square.
constexpr int BAND_PIECES = 16;

struct alignas(16) Band {
  int expert, row, rows;
  int first_piece;
};

struct TileList {
  Band* bands;
  int* pieces;    // how many entries there are
  int* counters;  // what the GEMMs count with; zeroed here
  int counter_count, piece_rows;
  int capacity;  // of `bands`
};

// The band of an expert's `piece`. `rows` is the expert's first row and its number of rows.
DEVICE Band band_around(int expert, int2 rows, int first_piece, int piece, int piece_rows) {
  const int before = piece / BAND_PIECES * BAND_PIECES, skipped = before * piece_rows;
  const int count = min(rows.y - skipped, BAND_PIECES * piece_rows);
  return {expert, rows.x + skipped, count, first_piece + before};
}

// `rows_of(e)` gives such `rows` for expert e. One whole block calls this.
template <class RowsOf>
DEVICE void build_tile_list(const TileList& list, int experts, RowsOf rows_of) {
  for (int i = threadIdx.x; i < list.counter_count; i += blockDim.x) list.counters[i] = 0;
  BlockScan scan;
  for (int base = 0; base < experts; base += blockDim.x) {
    const int expert = base + threadIdx.x;
    const int2 rows = expert < experts ? rows_of(expert) : int2{};
    const int pieces = ceil_div(rows.y, list.piece_rows), first = scan.exclusive(pieces);
    for (int piece = 0; piece < min(pieces, list.capacity - first); ++piece)
      list.bands[first + piece] = band_around(expert, rows, first, piece, list.piece_rows);
  }
  if (threadIdx.x == 0) *list.pieces = min(scan.total, list.capacity);
}
