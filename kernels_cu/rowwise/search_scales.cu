// Quantizes weights, each block with the candidate scale that gives it the least
// sum of importance * (value of the nearest code - weight)^2.
// Reference: cumoe.reference.search, which this matches bit for bit.
//
// Weights are [matrices, rows, columns]. From 2 to 32 neighbouring lanes own a block, and take its
// vectors of eight columns in turn. They read it three times, the last two from cache: for its
// range, for the errors of all candidates at once, and for its codes. So no block has to fit in
// registers. The kernel is bound by arithmetic: about ten instructions for a weight and a
// candidate, none of them a slow conversion, and none fused, since NumPy could not repeat that.
#include "common/matrices.cuh"
#include "common/quantizer.cuh"

struct SearchConfig {
  Element input;        // of the weights, and of the scales if those are floats
  Element code, scale;  // of the format
  int candidates;
  bool signed_scales;  // a scale is negative where its block's largest weight is positive
  bool has_zeros, has_importance;
};

constexpr SearchConfig C = SETTINGS;

struct SearchParams {
  int matrices, rows, columns;
  int block_rows, block_columns, lanes;
  Divisor down, across;  // the blocks of a matrix
  Divisor row_vectors;   // in a row of a block
  float units[10];       // for each candidate, 1 over the value that it maps an amax to
  Matrices weights, importance, outer;  // the last two have one row
  Matrices codes, scales, zeros;
  int outer_is_measured;  // and not static
};

using In = Type<C.input>;
using Rule = Quantizer<C.code, C.scale>;
constexpr bool FLOAT_SCALES = C.scale == FP32;
using Stored = Type<FLOAT_SCALES ? C.input : UINT8>;

constexpr float LARGEST = C.code.largest, LEAST_INTEGER = -LARGEST - 1;
constexpr float IMPORTANCE_FLOOR = 0x1p-100f;

// Eight columns of a row, of which `valid` are within the block. The others read as 0.
struct Place {
  int matrix, row, column, valid;

  DEVICE Eight<float> weights(const SearchParams& p) const {
    return widen(load8(&element<In>(p.weights, matrix, row, column), valid));
  }

  DEVICE Eight<float> importances(const SearchParams& p) const {
    Eight<float> v = load8(&element<float>(p.importance, matrix, 0, column), valid);
    UNROLL for (int i = 0; i < 8; ++i) v.at[i] = fmaxf(v.at[i], IMPORTANCE_FLOOR);
    return v;
  }
};

// The calling lane's block. Lanes past the last block get one with no vectors, and still shuffle.
struct Block {
  int matrix, down, across;  // its place among the scales
  int lane, vectors;

  DEVICE explicit Block(const SearchParams& p) {
    const int shift = __ffs(p.lanes) - 1;
    u32 number = blockIdx.x * (blockDim.x >> shift) + (threadIdx.x >> shift);
    across = pop_digit(number, p.across);
    down = pop_digit(number, p.down);
    matrix = number;
    lane = threadIdx.x & (p.lanes - 1);
    const int rows = matrix < p.matrices ? min(p.block_rows, p.rows - down * p.block_rows) : 0;
    vectors = rows * p.row_vectors.value;
  }

  // Calls `visit` with the place of each of this lane's vectors.
  DEVICE void for_vectors(const SearchParams& p, auto visit) const {
    const int left = across * p.block_columns, width = min(p.block_columns, p.columns - left);
    NO_UNROLL for (int vector = lane; vector < vectors; vector += p.lanes) {
      u32 row = vector;
      const int first = 8 * pop_digit(row, p.row_vectors);
      visit(Place{matrix, down * p.block_rows + int(row), left + first, width - first});
    }
  }
};

DEVICE float from_lane(float own, int step) { return __shfl_xor_sync(ALL_LANES, own, step); }

// The ends of a block's weights, with 0 between them, and its largest importance. A NaN that is to
// reach the scale becomes `high`.
struct Range {
  float low = 0, high = 0, importance = IMPORTANCE_FLOOR;
};

DEVICE Range range_of(const SearchParams& p, const Block& block) {
  Range r;
  block.for_vectors(p, [&](const Place& place) {
    const Eight<float> v = place.weights(p);
    UNROLL for (int i = 0; i < 8; ++i) {
      r.low = fminf(r.low, v.at[i]);
      r.high = larger<C.code>(r.high, v.at[i]);
    }
    if (C.has_importance) r.importance = amax_of(place.importances(p), r.importance);
  });
  for (int step = p.lanes / 2; step; step /= 2) {
    r.low = fminf(r.low, from_lane(r.low, step));
    r.high = larger<C.code>(r.high, from_lane(r.high, step));
    if (C.has_importance) r.importance = fmaxf(r.importance, from_lane(r.importance, step));
  }
  return r;
}

// Some checkpoints store the reciprocal of an outer scale, so a measured one is moved to a float
// that has one. Moving it again changes nothing, so others may read it before or after that.
DEVICE float outer_scale_of(const SearchParams& p, const Block& block) {
  if (!Rule::NEEDS_OUTER || block.matrix >= p.matrices) return 1.f;
  float& stored = element<float>(p.outer, block.matrix, 0, 0);
  const float outer = p.outer_is_measured ? ptx::rcp_rn(ptx::rcp_rn(stored)) : stored;
  if (block.down == 0 && block.across == 0 && block.lane == 0) stored = outer;
  return outer;
}

struct Candidate {
  Stored stored;
  float scale, inverse;  // with any outer scale
  float zero;            // the zero point, less the default one
};

// With zero points, a block's magnitude is measured from the middle of its range.
DEVICE Candidate candidate_for(const Rule& rule, const Range& r) {
  const float high = ptx::mul_rn(r.high, .5f), low = ptx::mul_rn(r.low, .5f);
  const float amax = C.has_zeros ? ptx::add_rn(high, -low) : larger<C.code>(r.high, -r.low);
  auto scale = rule.scale_for(larger<C.code>(amax, AMAX_FLOOR));
  // FP16's subnormals are so coarse that rounding down would clip much, or give 0.
  if (is_same<Stored, f16> && scale < 0x1p-14f) scale = ptx::add_rn(scale, 0x1p-24f);
  if (C.signed_scales && r.high > fmaxf(-r.low, AMAX_FLOOR)) scale = -scale;

  Candidate c = {Stored(scale)};
  c.scale = ptx::mul_rn(Rule::Scale::decode(c.stored), rule.outer);
  c.inverse = ptx::rcp_rn(c.scale);
  if (C.has_zeros) {  // The middle of the codes is -0.5.
    const float middle = ptx::mul_rn(ptx::add_rn(high, low), c.inverse);
    c.zero = fminf(fmaxf(rintf(ptx::add_rn(-.5f, -middle)), LEAST_INTEGER), LARGEST);
  }
  return c;
}

// The value of the code nearest to `x`, less `x`; or its negative.
DEVICE float error_of(float x, float zero) {
  if constexpr (C.code.is_integer) {
    constexpr float ROUNDER = 0x1.8p23f;  // floats of this size are whole
    const float clipped = fminf(fmaxf(x, LEAST_INTEGER - zero), LARGEST - zero);
    return ptx::add_rn(ptx::add_rn(ptx::add_rn(clipped, ROUNDER), -ROUNDER), -x);
  } else {
    return ptx::add_rn(nearest_magnitude<C.code>(x), -ptx::abs(x));
  }
}

// The first of those whose error is least, or the very first if all errors are NaN.
DEVICE Candidate best_of(const SearchParams& p, const Block& block, const Range& range,
                         const Candidate (&candidates)[C.candidates]) {
  const float per_importance = ptx::rcp_rn(range.importance);
  float errors[C.candidates] = {};
  block.for_vectors(p, [&](const Place& place) {
    const Eight<float> v = place.weights(p), given = C.has_importance ? place.importances(p) : v;
    UNROLL for (int i = 0; i < 8; ++i) {
      const float importance = ptx::mul_rn(given.at[i], per_importance);
      UNROLL for (int c = 0; c < C.candidates; ++c) {
        const float scaled = ptx::mul_rn(v.at[i], candidates[c].inverse);
        const float error = error_of(scaled, candidates[c].zero);
        const float square = ptx::mul_rn(error, error);
        const float weighted = C.has_importance ? ptx::mul_rn(square, importance) : square;
        errors[c] = ptx::add_rn(errors[c], weighted);
      }
    }
  });
  for (int step = p.lanes / 2; step; step /= 2)
    UNROLL for (int c = 0; c < C.candidates; ++c)
      errors[c] = ptx::add_rn(errors[c], from_lane(errors[c], step));

  // Errors are compared in units of the first scale, and as bits, which keeps subnormals apart.
  Candidate best = candidates[0];
  u32 least = 0x7f800000;  // infinity, below any NaN
  UNROLL for (int c = 0; c < C.candidates; ++c) {
    const float ratio = ptx::mul_rn(candidates[c].scale, candidates[0].inverse);
    const u32 error = __float_as_uint(ptx::mul_rn(errors[c], ptx::mul_rn(ratio, ratio)));
    if (error < least) least = error, best = candidates[c];
  }
  return best;
}

DEVICE void write_block(const SearchParams& p, const Block& block, const Candidate& best) {
  if (block.lane == 0 && block.matrix < p.matrices) {
    element<Stored>(p.scales, block.matrix, block.down, block.across) = best.stored;
    if (C.has_zeros)
      element<u8>(p.zeros, block.matrix, block.down, block.across) = int(best.zero) + C.code.zero;
  }
  block.for_vectors(p, [&](const Place& place) {
    Eight<float> v = place.weights(p);
    UNROLL for (int i = 0; i < 8; ++i) {
      v.at[i] = ptx::mul_rn(v.at[i], best.inverse);
      if (C.has_zeros) v.at[i] = float(__float2int_rn(v.at[i])) + best.zero;  // NaN counts as 0
    }
    constexpr int PER_BYTE = 8 / C.code.bits;
    using Byte = Type<C.code.is_integer ? UINT8 : C.code>;
    Byte* first = &element<Byte>(p.codes, place.matrix, place.row, place.column / PER_BYTE);
    store8(first, place.valid / PER_BYTE, CodeCodec<C.code>::encode(v));
  });
}

extern "C" __global__ void __launch_bounds__(256)
    search_scales(const __grid_constant__ SearchParams p) {
  const Block block(p);
  ptx::griddep_launch_and_wait();
  Rule rule(1.f, outer_scale_of(p, block));
  const Range range = range_of(p, block);
  Candidate candidates[C.candidates];
  UNROLL for (int c = 0; c < C.candidates; ++c) {
    rule.unit = p.units[c];
    candidates[c] = candidate_for(rule, range);
  }
  write_block(p, block, best_of(p, block, range, candidates));
}
