// The scales of a quantized stack of matrices, one for each block.
#pragma once
#include "segment.cuh"

struct BlockScales {
  Matrices scales;
  int block_rows, block_columns;
};

// The scale of the `i`th value of a piece. Past the row's end, it is that of the last column.
template <class T>
DEVICE T& scale_of(const BlockScales& b, const Segment& s, int piece, int i = 0) {
  const u32 column = min(s.column(piece) + i, s.columns - 1);
  return element<T>(b.scales, s.matrix, u32(s.row) / b.block_rows, column / b.block_columns);
}

// The scales of a piece's values, of which every RUN neighbours lie in one block.
template <class T, int RUN>
DEVICE Eight<float> scales_of(const BlockScales& b, const Segment& s, int piece) {
  Eight<float> found;
  UNROLL for (int i = 0; i < 8; ++i)
    found.at[i] = i % RUN ? found.at[i - 1] : float(scale_of<T>(b, s, piece, i));
  return found;
}
