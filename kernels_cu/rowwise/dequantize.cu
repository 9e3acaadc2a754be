// out = (code - zero) * scale * outer scale, in float32, rounded to Out. Codes and out are
// [matrices, rows, columns]; scales, zeros and outer scales have any strides. A warp owns a segment
// of a row, and leaves at once if the row is dead. No index leads outside an array. Memory bound.
// Reference: cumoe.reference.dequantize.
//
// Constants: CODE, SCALE; the types Scale, Zero, Outer and Out; HAS_ZEROS; ACT_ORDER; ALIGNED;
// WIDTH, the columns of a block, with 0 for all of them.
#include "common/codecs.cuh"
#include "ptx/grid.cuh"
#include "common/row_groups.cuh"
#include "rowwise/segment.cuh"

enum class ActOrder { none, group_index, order };  // as cumoe.gpu.quantization.ActOrder

struct DequantizeParams {
  Extent extent;
  Matrices codes, out;
  Blocks scales, zeros;
  Matrices outer;    // or null
  Matrices columns;  // int32: each column's group, or its place in `out`
  RowGroups groups;
};

using Code = CodeCodec<CodeType(CODE)>;

// What the blocks hold for a piece's values. `groups` is read only under a group index.
template <class T>
DEVICE void look_up(const Blocks& blocks, const Segment& s, int piece, const Eight<int>& groups,
                    T (&found)[8]) {
  if constexpr (ActOrder(ACT_ORDER) == ActOrder::group_index) {
    const u32 last = WIDTH ? (s.end - 1) / max(WIDTH, 1) : 0;
    UNROLL for (int i = 0; i < 8; ++i)
      found[i] = entry<T>(blocks, s.matrix, s.row, min(u32(groups.at[i]), last));
  } else {
    load_entries<T, WIDTH>(blocks, s, piece, found);
  }
}

extern "C" __global__ void __launch_bounds__(256) dequantize(const DequantizeParams p) {
  const Segment s(p.extent, blockIdx.x);
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  if (!s.exists || owner_of(p.groups, s.row) < 0) return;

  Code::Codes codes[PIECES];
  Pieces<int> columns;
  Scale scales[PIECES][8];
  Zero zeros[PIECES][8];
  s.load(p.codes, codes);
  if (ACT_ORDER) s.load(p.columns, columns);
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    look_up(p.scales, s, piece, columns[piece], scales[piece]);
    if (HAS_ZEROS) look_up(p.zeros, s, piece, columns[piece], zeros[piece]);
  }
  const float outer = p.outer.data ? float(element<Outer>(p.outer, s.matrix, s.row, 0)) : 1.f;

  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    Eight<float> v = Code::decode(codes[piece]);
    UNROLL for (int i = 0; i < 8; ++i) {
      if (HAS_ZEROS || Code::ZERO) v.at[i] -= HAS_ZEROS ? float(zeros[piece][i]) : Code::ZERO;
      const float scale = ScaleCodec<ScaleType(SCALE)>::decode(scales[piece][i]);
      v.at[i] = ptx::mul_rn(ptx::mul_rn(v.at[i], scale), outer);
    }
    const Eight<Out> rounded = narrow<Out>(v);
    if constexpr (ActOrder(ACT_ORDER) == ActOrder::order) {
      UNROLL for (int i = 0; i < 8; ++i)
        if (i < s.valid(piece) && u32(columns[piece].at[i]) < u32(s.end))
          element<Out>(p.out, s.matrix, s.row, columns[piece].at[i]) = rounded.at[i];
    } else {
      s.store(p.out, piece, rounded);
    }
  }
}
