// Streaming over a stack of matrices. A segment is a stretch of one row, shared by neighbouring
// lanes: 1024 columns for a whole warp. Each lane holds four pieces of eight columns, and loads
// them all before it uses any.
//
// ALIGNED promises that every piece is whole or absent, and lies at an address fit for one access.
// Columns must be contiguous. The host's side is cumoe/gpu/rowwise/segments.py.
#pragma once
#include "common/matrices.cuh"
#include "common/vector.cuh"

constexpr int PIECES = 4;

template <class T> using Pieces = Eight<T>[PIECES];

struct Extent {
  int matrices, columns;
  Divisor rows, segments;  // of a matrix, and of a row
};

struct Segment {
  int matrix, row;
  int first, step;  // this lane's first column, and the columns from one piece to the next
  int end;          // the column after the last that may be touched
  bool exists;

  Segment() = default;

  // The `index`th stretch of `lanes` lanes in a row, counting from the column `left`.
  DEVICE Segment(int matrix, int row, int left, int end, int index, int lanes = 32)
      : matrix(matrix), row(row), step(8 * lanes), end(end), exists(true) {
    first = left + index * PIECES * step + threadIdx.x % lanes * 8;
  }

  // The segment of the calling warp, in the `block`th block of those that share the work.
  DEVICE Segment(const Extent& extent, u32 block) {
    u32 number = block * (blockDim.x / 32) + threadIdx.x / 32;
    const int index = pop_digit(number, extent.segments), row = pop_digit(number, extent.rows);
    *this = Segment(number, row, 0, extent.columns, index);
    exists = matrix < extent.matrices;
  }

  DEVICE int column(int piece) const { return first + piece * step; }

  // The columns from the piece's first to the end, which may be negative.
  DEVICE int valid(int piece) const { return end - column(piece); }

  // What lies past the end reads as 0. `N` elements hold eight columns.
  template <class T, int N>
  DEVICE void load(const Matrices& x, Vector<T, N> (&pieces)[PIECES]) const {
    UNROLL for (int i = 0; i < PIECES; ++i) {
      const T* p = address<T, N>(x, i);
      pieces[i] = {};
      if constexpr (!ALIGNED)
        pieces[i] = load8<T, N>(p, valid(i) / (8 / N));
      else if (valid(i) > 0)
        pieces[i] = *reinterpret_cast<const Vector<T, N>*>(p);
    }
  }

  template <class T, int N>
  DEVICE void store(const Matrices& x, int piece, const Vector<T, N>& v) const {
    T* p = address<T, N>(x, piece);
    if constexpr (!ALIGNED)
      store8(p, valid(piece) / (8 / N), v);
    else if (valid(piece) > 0)
      *reinterpret_cast<Vector<T, N>*>(p) = v;
  }

 private:
  template <class T, int N> DEVICE T* address(const Matrices& x, int piece) const {
    return &element<T>(x, matrix, row, 0) + u32(first) / (8 / N) + piece * step / (8 / N);
  }
};

// The entries of a piece's values, in blocks of WIDTH columns, or of whole rows if that is 0.
// Past the end they are those of the last column.
template <class T, int WIDTH>
DEVICE void load_entries(const Blocks& blocks, const Segment& s, int piece, T (&found)[8]) {
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 column = min(s.column(piece) + i, s.end - 1);
    const u32 index = WIDTH ? column / max(WIDTH, 1) : 0;
    found[i] = i && WIDTH % 8 == 0 ? found[0] : entry<T>(blocks, s.matrix, s.row, index);
  }
}
