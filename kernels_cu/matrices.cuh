// A stack of matrices, with any strides.
#pragma once

struct Extent {
  int matrices, rows, columns;
};

// Strides are in bytes.
struct Matrices {
  char* data;
  i64 matrix_stride, row_stride, column_stride;
};

template <class T> DEVICE T& element(const Matrices& x, int matrix, int row, int column) {
  return *reinterpret_cast<T*>(x.data + matrix * x.matrix_stride + row * x.row_stride +
                               column * x.column_stride);
}
