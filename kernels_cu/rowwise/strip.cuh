// Streaming over a stack of matrices, for the kernels that are bound by memory.
//
// A strip is a stretch of one row that neighbouring lanes share: 1024 columns for a whole warp.
// Each lane holds four vectors of eight columns, and loads them all before it uses any, so that
// enough bytes are in flight. Columns must be contiguous. The host's side is
// cumoe/gpu/rowwise/strips.py.
#pragma once
#include "common/matrices.cuh"

constexpr int VECTORS = 4;

template <class T> using LaneVectors = Eight<T>[VECTORS];

struct Extent {
  int matrices, columns;
  Divisor rows, strips;  // of a matrix, and of a row
};

// One lane's view of a strip. ALIGNED promises that every vector is whole or absent, and lies at an
// address fit for one access.
template <bool ALIGNED> struct Strip {
  int matrix, row;
  int first, stride;  // this lane's first column, and the columns from one vector to the next
  int end;          // the column after the last that may be touched
  bool exists;

  Strip() = default;

  // Strip number `index` of a row, with so many `lanes`, counting from the column `left`.
  DEVICE Strip(int matrix, int row, int left, int end, int index, int lanes = 32)
      : matrix(matrix), row(row), stride(8 * lanes), end(end), exists(true) {
    first = left + index * VECTORS * stride + threadIdx.x % lanes * 8;
  }

  // The strip of the calling warp, in CTA number `cta` of those that share the work.
  DEVICE Strip(const Extent& extent, u32 cta) {
    u32 number = cta * (blockDim.x / 32) + threadIdx.x / 32;
    const int index = pop_digit(number, extent.strips), row = pop_digit(number, extent.rows);
    *this = Strip(number, row, 0, extent.columns, index);
    exists = matrix < extent.matrices;
  }

  DEVICE int column(int vector) const { return first + vector * stride; }

  // The columns from the vector's first to the end, which may be negative.
  DEVICE int valid(int vector) const { return end - column(vector); }

  // What lies past the end reads as 0. `N` elements hold eight columns.
  template <class T, int N>
  DEVICE void load(const Matrices& x, Vector<T, N> (&vectors)[VECTORS]) const {
    UNROLL for (int i = 0; i < VECTORS; ++i) {
      const T* p = address<T, N>(x, i);
      vectors[i] = {};
      if constexpr (!ALIGNED)
        vectors[i] = load8<T, N>(p, valid(i) / (8 / N));
      else if (valid(i) > 0)
        vectors[i] = *reinterpret_cast<const Vector<T, N>*>(p);
    }
  }

  template <class T, int N>
  DEVICE void store(const Matrices& x, int vector, const Vector<T, N>& v) const {
    T* p = address<T, N>(x, vector);
    if constexpr (!ALIGNED)
      store8(p, valid(vector) / (8 / N), v);
    else if (valid(vector) > 0)
      *reinterpret_cast<Vector<T, N>*>(p) = v;
  }

 private:
  template <class T, int N> DEVICE T* address(const Matrices& x, int vector) const {
    return &element<T>(x, matrix, row, 0) + u32(first) / (8 / N) + vector * stride / (8 / N);
  }
};

// Loads the scale or zero point of each of a vector's values, where blocks have WIDTH columns, or
// are whole rows if that is 0. Past the end they are those of the last column.
template <class T, int WIDTH>
DEVICE void load_entries(const Blocks& blocks, const auto& s, int vector, T (&found)[8]) {
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 column = min(s.column(vector) + i, s.end - 1);
    const u32 index = WIDTH ? column / max(WIDTH, 1) : 0;
    found[i] = i && WIDTH % 8 == 0 ? found[0] : entry<T>(blocks, s.matrix, s.row, index);
  }
}
