// scales = given, or `value` where none are given, rounded as SCALE says, skipping dead rows.
// A thread owns one scale. `given` is of Given, with any strides, so it may be broadcast.
// Reference: cumoe.reference.quantize.
#include "common/codecs.cuh"
#include "common/matrices.cuh"
#include "ptx/grid.cuh"
#include "common/row_groups.cuh"

struct FillScalesParams {
  int matrices;
  Divisor rows, columns;
  Matrices given, scales;
  float value;
  RowGroups groups;
};

extern "C" __global__ void fill_scales(const FillScalesParams p) {
  using Scale = ScaleCodec<ScaleType(SCALE)>;
  u32 number = blockIdx.x * blockDim.x + threadIdx.x;
  const int column = pop_digit(number, p.columns), row = pop_digit(number, p.rows), matrix = number;
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (matrix >= p.matrices || owner_of(p.groups, row) < 0) return;
  const float scale = p.given.data ? float(element<Given>(p.given, matrix, row, column)) : p.value;
  element<Scale::Stored>(p.scales, matrix, row, column) = Scale::encode(scale);
}
