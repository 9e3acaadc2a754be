// Quantizing in blocks so small that a few lanes of a strip hold one.
#pragma once
#include "common/quantizer.cuh"
#include "rowwise/strip.cuh"

// Each WIDTH columns of a row share a scale. The whole warp calls it.
//
// The lanes that share a block do so in each of their four vectors. They all learn those four
// amaxes, and then each works out only one of the scales, since that costs more than a shuffle
// does.
template <int WIDTH, class Q>
DEVICE void quantize_strip(const Q& quantizer, const auto& s, const auto& values,
                           const Matrices& codes, const Matrices& scales) {
  constexpr int LANES = WIDTH / 8, TOGETHER = LANES < VECTORS ? LANES : VECTORS;
  static_assert(WIDTH % 8 == 0 && 32 % LANES == 0);
  const int own = lane_id() % TOGETHER;
  UNROLL for (int base = 0; base < VECTORS; base += TOGETHER) {
    float amax = 0;
    UNROLL for (int i = 0; i < TOGETHER; ++i) {
      const float found = lanes_max<LANES, Q::CODE_TYPE>(amax_of<Q::CODE_TYPE>(values[base + i]));
      if (i == 0 || i == own) amax = found;
    }
    const auto scale = quantizer.scale_for(amax);
    const u32 block = u32(s.column(own)) / WIDTH + base * (s.stride / WIDTH);
    if (lane_id() % LANES < TOGETHER && block * WIDTH < s.end)
      element<typename Q::Stored>(scales, s.matrix, s.row, block) = scale;
    const float inverse = quantizer.inverse_of(scale);
    UNROLL for (int i = 0; i < TOGETHER; ++i) {
      const float of_vector = __shfl_sync(ALL_LANES, inverse, i, TOGETHER);
      // The branch keeps the work on the vectors apart. Interleaved, it needs more registers.
      if (s.valid(base + i) > 0) s.store(codes, base + i, Q::encode(values[base + i], of_vector));
    }
  }
}
