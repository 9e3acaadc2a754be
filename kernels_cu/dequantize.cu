// out = code * its block's scale, in float32, rounded to Out. Both are [matrices, rows, columns].
// The scales are of Scale, with any strides. A warp owns a segment of a row. Memory bound.
// Reference: cumoe.reference.dequantize.
//
// Constants: Scale, Out; RUN, the neighbouring columns sure to share a scale; ALIGNED.
#include "blocks.cuh"
#include "ptx/grid.cuh"

struct DequantizeParams {
  Extent extent;
  Matrices codes, out;
  BlockScales blocks;
};

extern "C" __global__ void __launch_bounds__(256) dequantize(const DequantizeParams p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const Segment s(p.extent, blockIdx.x);
  if (!s.exists) return;

  Pieces<e4m3> codes;
  Pieces<float> scales;
  s.load(p.codes, codes);
  UNROLL for (int piece = 0; piece < PIECES; ++piece)
    scales[piece] = scales_of<Scale, RUN>(p.blocks, s, piece);

  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    Eight<float> v = widen(codes[piece]);
    UNROLL for (int i = 0; i < 8; ++i) v.at[i] *= scales[piece].at[i];
    s.store(p.out, piece, narrow<Out>(v));
  }
}
