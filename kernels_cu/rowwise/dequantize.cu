// out = (code - zero) * scale * outer scale, in float32, and then rounded to the type of out.
// Reference: cumoe.reference.quantize.dequantize.
//
// Codes and out are [matrices, rows, columns]. Scales, zero points and outer scales may have any
// strides. A warp owns a strip of a row, and leaves at once if the row is dead. Indices of
// act-order are bounded, so a wrong one does not lead outside an array. The kernel is bound by
// memory.
#include "common/codecs.cuh"
#include "common/row_groups.cuh"
#include "rowwise/strip.cuh"

enum class ActOrder { none, group_index, order };  // the part of the QArray that places columns

struct DequantizeConfig {
  Element code, scale;                   // of the format
  Element held_scale, zero, outer, out;  // of those arrays. E8M0 and E4M3 scales are held as bytes
  bool has_zeros;                        // if not, the zero point is that of the code's type
  ActOrder act_order;                    // what DequantizeParams::columns holds
  int width;                             // the columns of a block, or 0 for all of them
  bool aligned;                          // as strip.cuh describes
};

constexpr DequantizeConfig C = SETTINGS;

struct DequantizeParams {
  Extent extent;
  Matrices codes, out;
  Blocks scales, zeros;
  Matrices outer;    // or null
  Matrices columns;  // int32: each column's group, or its place in `out`
  RowGroups groups;
};

using Code = CodeCodec<C.code>;
using Outer = Type<C.outer>;
using Out = Type<C.out>;

// Loads the scale or zero point of each of a vector's values. `groups` is read only if the weights
// have a group index.
template <class T>
DEVICE void look_up(const Blocks& blocks, const auto& s, int vector, const Eight<int>& groups,
                    T (&found)[8]) {
  if constexpr (C.act_order == ActOrder::group_index) {
    const u32 last = C.width ? (s.end - 1) / max(C.width, 1) : 0;
    UNROLL for (int i = 0; i < 8; ++i)
      found[i] = entry<T>(blocks, s.matrix, s.row, min(u32(groups.at[i]), last));
  } else {
    load_entries<T, C.width>(blocks, s, vector, found);
  }
}

extern "C" __global__ void __launch_bounds__(256) dequantize(const DequantizeParams p) {
  const Strip<C.aligned> s(p.extent, blockIdx.x);
  ptx::griddep_launch_and_wait();
  if (!s.exists || owner_of(p.groups, s.row) < 0) return;

  Code::Codes codes[VECTORS];
  LaneVectors<int> columns;
  Type<C.held_scale> scales[VECTORS][8];
  Type<C.zero> zeros[VECTORS][8];
  s.load(p.codes, codes);
  if (C.act_order != ActOrder::none) s.load(p.columns, columns);
  UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
    look_up(p.scales, s, vector, columns[vector], scales[vector]);
    if (C.has_zeros) look_up(p.zeros, s, vector, columns[vector], zeros[vector]);
  }
  const float outer = p.outer.data ? float(element<Outer>(p.outer, s.matrix, s.row, 0)) : 1.f;

  UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
    Eight<float> v = Code::decode(codes[vector]);
    UNROLL for (int i = 0; i < 8; ++i) {
      if (C.has_zeros) v.at[i] -= float(zeros[vector][i]);
      else if (C.code.zero) v.at[i] -= C.code.zero;
      const float scale = ScaleCodec<C.scale>::decode(scales[vector][i]);
      v.at[i] = ptx::mul_rn(ptx::mul_rn(v.at[i], scale), outer);
    }
    const Eight<Out> rounded = narrow<Out>(v);
    if constexpr (C.act_order == ActOrder::order) {
      UNROLL for (int i = 0; i < 8; ++i)
        if (i < s.valid(vector) && u32(columns[vector].at[i]) < u32(s.end))
          element<Out>(p.out, s.matrix, s.row, columns[vector].at[i]) = rounded.at[i];
    } else {
      s.store(p.out, vector, rounded);
    }
  }
}
