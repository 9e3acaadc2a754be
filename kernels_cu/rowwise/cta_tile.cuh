// A CTA's tile of a matrix, for quantizing where more values share a scale than a warp holds. The
// tile's strips are dealt out to the threads row by row, in as many rounds as that takes.
#pragma once
#include "rowwise/strip.cuh"

// How each matrix is cut into tiles of `rows` by `columns`. The last on either axis may be short.
struct CtaTiling {
  int matrix_rows, rows, columns;
  Divisor down, across;  // the tiles of a matrix
  Divisor strips;        // in a row of a tile
  int rounds;
  int split;            // several tiles lie in one block, and so share a scale
  int rows_own_scales;  // a tile is a block of one row, so a dead one has no scale
};

struct CtaTile {
  int matrix, top, bottom, left, right;

  DEVICE CtaTile(const CtaTiling& tiling, int matrix_columns, u32 number) {
    left = pop_digit(number, tiling.across) * tiling.columns;
    top = pop_digit(number, tiling.down) * tiling.rows;
    matrix = number;
    right = left + min(tiling.columns, matrix_columns - left);
    bottom = top + min(tiling.rows, tiling.matrix_rows - top);
  }

  // The calling thread's strip, which LANES lanes share. One below the tile does not exist.
  template <bool ALIGNED, int LANES> DEVICE auto strip(const CtaTiling& tiling, int round) const {
    u32 number = round * (blockDim.x / LANES) + threadIdx.x / LANES;
    const int index = pop_digit(number, tiling.strips);
    Strip<ALIGNED> s(matrix, top + number, left, right, index, LANES);
    s.exists = s.row < bottom;
    return s;
  }
};
