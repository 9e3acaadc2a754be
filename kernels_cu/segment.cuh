// Streaming over a stack of matrices. A warp owns a segment: 1024 neighbouring columns of one row.
// Each lane holds four pieces of eight columns, and loads them all before it uses any.
//
// ALIGNED promises that every piece is whole or absent, and lies at an address fit for one access.
// Columns must be contiguous. The host's side is cumoe/gpu/segments.py.
#pragma once
#include "fp8.cuh"
#include "matrices.cuh"

constexpr int PIECES = 4, PIECE_STEP = 32 * 8, SEGMENT_COLUMNS = PIECES * PIECE_STEP;

template <class T> using Pieces = Eight<T>[PIECES];

struct Segment {
  int matrix, row;
  int first;  // this lane's first column
  int columns;
  bool exists;

  // The segment of the calling warp, in the `block`th block of those that share the work.
  DEVICE Segment(const Extent& extent, u32 block) : columns(extent.columns) {
    const u32 index = block * (blockDim.x / 32) + threadIdx.x / 32;
    const u32 per_row = ceil_div(columns, SEGMENT_COLUMNS), rows_before = index / per_row;
    matrix = rows_before / extent.rows;
    row = rows_before % extent.rows;
    first = index % per_row * SEGMENT_COLUMNS + lane_id() * 8;
    exists = matrix < extent.matrices;
  }

  DEVICE int column(int piece) const { return first + piece * PIECE_STEP; }

  // The columns from the piece's first to the row's end, which may be negative.
  DEVICE int valid(int piece) const { return columns - column(piece); }

  // What lies past the row's end reads as 0.
  template <class T> DEVICE void load(const Matrices& x, Pieces<T>& pieces) const {
    const T* start = &element<T>(x, matrix, row, 0) + first;
    UNROLL for (int i = 0; i < PIECES; ++i) {
      const T* p = start + i * PIECE_STEP;
      pieces[i] = {};
      if constexpr (!ALIGNED)
        pieces[i] = load8(p, valid(i));
      else if (valid(i) > 0)
        pieces[i] = *reinterpret_cast<const Eight<T>*>(p);
    }
  }

  template <class T> DEVICE void store(const Matrices& x, int piece, const Eight<T>& v) const {
    T* start = &element<T>(x, matrix, row, 0) + first + piece * PIECE_STEP;
    if constexpr (!ALIGNED)
      store8(start, valid(piece), v);
    else if (valid(piece) > 0)
      *reinterpret_cast<Eight<T>*>(start) = v;
  }
};

// Quantizes a piece to FP8_GROUP: half a warp shares a scale. The whole warp calls it.
DEVICE void quantize_group(const Segment& s, int piece, const Eight<float>& v,
                           const Matrices& codes, const Matrices& scales) {
  const float scale = group_scale(v);
  s.store(codes, piece, encode(v, scale));
  if (lane_id() % 16 == 0 && s.valid(piece) > 0)
    (&element<float>(scales, s.matrix, s.row, 0))[u32(s.column(piece)) / 128] = scale;
}
