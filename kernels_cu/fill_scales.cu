// scales = given, or `value` where none are given, skipping dead rows. A thread owns one scale.
// `given` is of Given, with any strides, so it may be broadcast; `scales` is contiguous float32.
// Reference: cumoe.reference.quantize.
#include "matrices.cuh"
#include "ptx/grid.cuh"
#include "row_groups.cuh"

struct FillScalesParams {
  Extent extent;
  Matrices given;
  float value;
  float* scales;
  RowGroups groups;
};

extern "C" __global__ void fill_scales(const FillScalesParams p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 rows_before = index / p.extent.columns, matrix = rows_before / p.extent.rows;
  const int row = rows_before % p.extent.rows, column = index % p.extent.columns;
  if (matrix >= p.extent.matrices || owner_of(p.groups, row) < 0) return;
  p.scales[index] = p.given.data ? float(element<Given>(p.given, matrix, row, column)) : p.value;
}
