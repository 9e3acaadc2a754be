// scales = given, or `value` where none are given, rounded to the type of the scales.
// Reference: cumoe.reference.quantize.
//
// A thread owns one scale, and skips it if its row is dead. `given` may have any strides, so it may
// be broadcast.
#include "common/codecs.cuh"
#include "common/matrices.cuh"
#include "common/row_groups.cuh"

struct FillScalesConfig {
  Element given, scale;  // the types that are read and written
};

constexpr FillScalesConfig C = SETTINGS;

struct FillScalesParams {
  int matrices;
  Divisor rows, columns;
  Matrices given, scales;
  float value;
  RowGroups groups;
};

extern "C" __global__ void fill_scales(const FillScalesParams p) {
  using Given = Type<C.given>;
  u32 number = blockIdx.x * blockDim.x + threadIdx.x;
  const int column = pop_digit(number, p.columns), row = pop_digit(number, p.rows), matrix = number;
  ptx::griddep_launch_and_wait();
  if (matrix >= p.matrices || owner_of(p.groups, row) < 0) return;
  const float scale = p.given.data ? float(element<Given>(p.given, matrix, row, column)) : p.value;
  using Codec = ScaleCodec<C.scale>;
  auto stored = Codec::encode(scale);
  if (C.scale == E8M0 && isnan(scale)) stored = 255;
  element<decltype(stored)>(p.scales, matrix, row, column) = stored;
}
