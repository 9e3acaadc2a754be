// v = activation(gate, up) in float32, then stored, quantized or measured as STEP says.
// `quantize` alone is the identity with no gate. Inputs are [matrices, rows, columns] of In.
//
// A warp owns a segment of a row, and leaves at once if the row is dead. Memory bound.
// FP8_GROUP takes one pass, since half a warp holds a whole group. Other blocks span warps:
// fill_scales.cu sets their scales, `measure` raises those that are dynamic, and `encode` follows.
// Reference: cumoe.reference.activate and cumoe.reference.quantize.
//
// Constants: In; KIND, GATED; STEP; RUN, the neighbouring columns sure to share a scale; ALIGNED.
#include "activation.cuh"
#include "blocks.cuh"
#include "ptx/grid.cuh"
#include "row_groups.cuh"

static_assert(RUN == 1 || RUN == 8 || RUN == 128);

enum class Step { store, quantize_groups, measure, encode };  // as cumoe.gpu.passes.Step

struct PassParams {
  Extent extent;
  Matrices gate, up, out;
  BlockScales blocks;
  RowGroups groups;
  ActivationParams activation;
};

// Positive floats order as their bits do, and a maximum is the same in any order. Looking first
// spares most of the atomics where many warps share a scale.
DEVICE void raise_to(float& scale, float least) {
  if (least > scale) atomicMax(reinterpret_cast<int*>(&scale), __float_as_int(least));
}

DEVICE void measure(const BlockScales& blocks, const Segment& s, int piece, const Eight<float>& v) {
  if constexpr (RUN == 1) {
    UNROLL for (int i = 0; i < 8; ++i)
      raise_to(scale_of<float>(blocks, s, piece, i), scale_for(fabsf(v.at[i])));
  } else {
    const float least = RUN == 128 ? group_scale(v) : scale_for(amax_of(v));
    if (s.column(piece) % RUN == 0) raise_to(scale_of<float>(blocks, s, piece), least);
  }
}

DEVICE Eight<e4m3> encode(Eight<float> v, const Eight<float>& scales) {
  if constexpr (RUN == 1) {
    UNROLL for (int i = 0; i < 8; ++i) v.at[i] *= __frcp_rn(scales.at[i]);
    return narrow<e4m3>(v);
  } else {
    return encode(v, scales.at[0]);
  }
}

extern "C" __global__ void __launch_bounds__(256, 2) activate_quantize(const PassParams p) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  constexpr Step step = Step(STEP);
  const Segment s(p.extent, blockIdx.x);
  const int expert = s.exists ? owner_of(p.groups, s.row) : -1;
  if (expert < 0) return;

  Pieces<In> gate, up;
  Pieces<float> scales;
  if (GATED) s.load(p.gate, gate);
  s.load(p.up, up);
  if (step == Step::encode)
    UNROLL for (int piece = 0; piece < PIECES; ++piece)
      scales[piece] = scales_of<float, RUN>(p.blocks, s, piece);
  const Activation<Kind(KIND)> activation(p.activation, expert);

  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    Eight<float> v = widen(up[piece]);
    if (GATED || Kind(KIND) != Kind::identity) {
      const Eight<float> g = GATED ? widen(gate[piece]) : v;
      UNROLL for (int i = 0; i < 8; ++i) {
        const float y = GATED ? activation(g.at[i], v.at[i]) : activation(v.at[i]);
        v.at[i] = (ALIGNED ? 0 : i) < s.valid(piece) ? y : 0.f;  // padding must not reach an amax
      }
    }
    if (step == Step::store) s.store(p.out, piece, narrow<In>(v));
    if (step == Step::quantize_groups) quantize_group(s, piece, v, p.out, p.blocks.scales);
    if (step == Step::measure) measure(p.blocks, s, piece, v);
    if (step == Step::encode) s.store(p.out, piece, encode(v, scales[piece]));
  }
}
