// Quantizing in blocks so small that a few lanes of a segment hold one.
#pragma once
#include "common/quantizer.cuh"
#include "rowwise/segment.cuh"

// Each WIDTH columns of a row share a scale. The whole warp calls it.
//
// All the lanes of a run learn the amax of each of their four pieces, and then share out the work
// on the scales: it costs more than a shuffle does.
template <int WIDTH, class Q, class T>
DEVICE void quantize_runs(const Q& quantizer, const Segment& s, const Pieces<T>& values,
                          const Matrices& codes, const Matrices& scales) {
  constexpr int LANES = WIDTH / 8, TOGETHER = LANES < PIECES ? LANES : PIECES;
  static_assert(WIDTH % 8 == 0 && 32 % LANES == 0);
  const int own = lane_id() % TOGETHER;
  UNROLL for (int base = 0; base < PIECES; base += TOGETHER) {
    float amax = 0;
    UNROLL for (int i = 0; i < TOGETHER; ++i) {
      const float found = lanes_max<LANES>(amax_of(values[base + i]));
      if (i == 0 || i == own) amax = found;
    }
    const auto scale = quantizer.scale_for(amax);
    const u32 run = u32(s.column(own)) / WIDTH + base * (s.step / WIDTH);
    if (lane_id() % LANES < TOGETHER && run * WIDTH < s.end)
      element<typename Q::Stored>(scales, s.matrix, s.row, run) = scale;
    const float inverse = quantizer.inverse_of(scale);
    UNROLL for (int i = 0; i < TOGETHER; ++i) {
      const float of_piece = __shfl_sync(ALL_LANES, inverse, i, TOGETHER);
      // The branch keeps the pieces apart: interleaved, they need more registers.
      if (s.valid(base + i) > 0) s.store(codes, base + i, Q::encode(values[base + i], of_piece));
    }
  }
}
