// MXFP4 by FP8: the groups whose scale is more than 2^11 under the largest of their row.
//
// E4M3 cannot hold their weights beside the others. They are rare, so the decoder ignores them. A
// warp that has one in a k-block first multiplies each group by itself, unscaled and by mma.sync,
// and adds the products of the small ones in float32. It then clears their codes in shared memory.
// Other rows get zeros added, so their bits do not depend on which rows share the warp.
#pragma once
#include "gemm/decoders.cuh"
#include "ptx/mma.cuh"

// Whether any lane has a small scale among its four. They are at most 1, so no sum carries. An
// exponent of 0 stands for zero: it needs clearing, but no adding.
DEVICE bool any_small_scale(u32 exponents, bool or_zero) {
  const u32 counted = or_zero ? ~0u : exponents + 0x7f7f7f7f;
  const u32 large = exponents + 0x01010101 * (128 - ByteDecoder<E2M1>::LEAST);
  return __any_sync(ALL_LANES, counted & ~large & 0x80808080);
}

// A thread's share of one group of 16 rows of weights.
template <MatmulConfig C> struct SmallGroup {
  Fragment weights;
  float units[2];

  // Reads the thread's upper or lower row, and if its group is small, leaves zeros in its place.
  DEVICE void take(int lower, uint4& chunk, e8m0 scale) {
    const uint2 decoded = ByteDecoder<E2M1>(e8m0{127})(codes_for_bytes(chunk, lane_id()));
    __syncwarp();  // Four lanes read each chunk.
    if (scale.exponent < ByteDecoder<E2M1>::LEAST) (&chunk.x)[lane_id() % 4] = 0;
    weights[lower] = decoded.x, weights[2 + lower] = decoded.y;
    units[lower] = scale.exponent < ByteDecoder<E2M1>::LEAST ? byte_unit<E2M1>(scale) : 0.f;
  }

  // Adds to the four accumulators of eight tokens. The two chunks are those of token lane / 4, and
  // the two scales those of the accumulators' tokens.
  DEVICE void add(float* acc, const void* first, const void* second, const float* scales) const {
    const u32 tokens[2] = {static_cast<const u32*>(first)[lane_id() % 4],
                           static_cast<const u32*>(second)[lane_id() % 4]};
    float products[4] = {};
    ptx::mma<E4M3, E4M3>(products, weights, tokens);
    UNROLL for (int i = 0; i < 4; ++i)
      acc[i] += units[i / 2] * (C.token_groups ? scales[i % 2] : 1.f) * products[i];
  }
};
