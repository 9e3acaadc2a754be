// A stack of matrices, with any strides.
#pragma once

// Divides numbers below 2^31 by a multiplication and a shift, since a GPU has no instruction for
// integer division. The host works those out, in `divisor` of cumoe/gpu/rowwise/strips.py.
struct Divisor {
  int value, multiplier, shift;
};

DEVICE int operator/(u32 n, const Divisor& d) {
  return (__umulhi(n, u32(d.multiplier)) + n) >> d.shift;
}

// Takes the last digit off `n`, counting in base `d`.
DEVICE int pop_digit(u32& n, const Divisor& d) {
  const u32 whole = n;
  n = whole / d;
  return whole - n * d.value;
}

// Strides are in bytes.
struct Matrices {
  char* data;
  i64 matrix_stride, row_stride, column_stride;
};

template <class T> DEVICE T& element(const Matrices& x, u32 matrix, u32 row, u32 column) {
  return *reinterpret_cast<T*>(x.data + matrix * x.matrix_stride + row * x.row_stride +
                               column * x.column_stride);
}

// One entry for each block of a quantized stack of matrices, such as its scale or its zero point.
// A block has so many `rows`.
struct Blocks {
  Matrices entries;
  Divisor rows;
};

// The entry of the `index`th block along a row.
template <class T> DEVICE T& entry(const Blocks& blocks, int matrix, int row, int index) {
  return element<T>(blocks.entries, matrix, row / blocks.rows, index);
}
