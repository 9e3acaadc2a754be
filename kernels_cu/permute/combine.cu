// out[t] = sum over j of weights[t, j] * y[rows[t, j]], skipping rows that y lacks
//        + sum over j of identity_weights[t, j] * x[t], where ids[t, j] is an identity expert
//        + addend_weights[t] * addend[t].
// Reference: cumoe.reference.combine.
//
// One warp owns a strip of one token's columns, and sums in float32 in this order. So there are no
// atomics, and every launch shape gives the same bits. Lane j fetches slot j, and a vote lists the
// live ones, so dead slots cost nothing and no load of y waits for another.
//
// It is bound by memory, and has up to eight streaming 16-byte accesses in flight for each thread.
// A few tokens take narrow strips, which use more SMs and load eight slots at once. Many tokens
// take wide strips, which keep the memory busy even if a token has only one live slot.

struct CombineConfig {
  Element y, out, addend, x, id;  // the types of those arrays
  Element weight;                 // the type of both kinds of weights
  bool has_addend, has_identity;  // whether the third and the second term exist
  int wide_vectors;               // the vectors that a lane holds of a wide strip
  bool aligned;                   // all rows are whole vectors, at addresses fit for one access
};

constexpr CombineConfig C = SETTINGS;
using Y = Type<C.y>;
using Out = Type<C.out>;
using Weight = Type<C.weight>;

struct CombineParams {
  const Y* y;
  const int* rows;        // or null, if each slot's row has the slot's own number
  const Weight* weights;  // or null, for ones
  Out* out;
  const Type<C.addend>* addend;
  const float* addend_weights;  // or null, for ones
  const Type<C.x>* x;
  const Type<C.id>* ids;
  const Weight* identity_weights;
  i64 y_stride, addend_stride, x_stride;
  i64 identity_start, identity_stop;
  int identity_k;  // the slots of `ids` and `identity_weights`, where `k` is those of `rows`
  int tokens, k, columns, y_rows;
  int strips, is_wide;  // the strips of a token, and whether they are wide
  int early;  // the rows and weights are complete, so they load while the previous kernel runs
};

constexpr int WARP_COLUMNS = 32 * 8;

// What one lane holds of a strip: VECTORS vectors of eight, WARP_COLUMNS apart.
template <int VECTORS> struct LaneColumns {
  int first, valid;  // the first column, and the columns from there to the row's end

  // `is_live` becomes a predicate. A branch would keep one row's loads from overlapping the next's.
  template <class T>
  DEVICE void load(Eight<T> (&to)[VECTORS], const T* row, bool is_live = true) const {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const T* from = row + first + v * WARP_COLUMNS;
      if constexpr (!C.aligned) {
        to[v] = load8(from, is_live ? valid - v * WARP_COLUMNS : 0);
      } else if (is_live & (v * WARP_COLUMNS < valid)) {
        UNROLL for (int i = 0; i < sizeof(Eight<T>) / sizeof(uint4); ++i)
          reinterpret_cast<uint4*>(&to[v])[i] = __ldcs(reinterpret_cast<const uint4*>(from) + i);
      }
    }
  }

  DEVICE void store(Out* row, const Eight<float> (&total)[VECTORS]) const {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      Out* to = row + first + v * WARP_COLUMNS;
      const Eight<Out> rounded = narrow<Out>(total[v]);
      if constexpr (!C.aligned) {
        store8(to, valid - v * WARP_COLUMNS, rounded);
      } else if (v * WARP_COLUMNS < valid) {
        UNROLL for (int i = 0; i < sizeof(Eight<Out>) / sizeof(uint4); ++i)
          __stcs(reinterpret_cast<uint4*>(to) + i, reinterpret_cast<const uint4*>(&rounded)[i]);
      }
    }
  }
};

template <class T, int VECTORS>
DEVICE void add(Eight<float> (&total)[VECTORS], float weight, const Eight<T> (&values)[VECTORS]) {
  UNROLL for (int v = 0; v < VECTORS; ++v) {
    const Eight<float> wide = widen(values[v]);
    UNROLL for (int i = 0; i < 8; ++i) total[v].at[i] = fmaf(weight, wide.at[i], total[v].at[i]);
  }
}

// Each lane offers a row of y, or -1, and its weight. They are loaded BATCH at a time.
template <int BATCH, int VECTORS>
DEVICE void add_rows(Eight<float> (&total)[VECTORS], const CombineParams& p,
                     LaneColumns<VECTORS> strip, int row, float weight) {
  for (u32 live = __ballot_sync(ALL_LANES, u32(row) < p.y_rows); live;) {
    const int count = __popc(live);
    const Y* sources[BATCH];
    float weights[BATCH];
    UNROLL for (int b = 0; b < BATCH; ++b, live &= live - 1) {
      const int lane = __ffs(live) - 1;
      sources[b] = p.y + u32(__shfl_sync(ALL_LANES, row, lane)) * p.y_stride;
      weights[b] = __shfl_sync(ALL_LANES, weight, lane);
    }
    Eight<Y> values[BATCH][VECTORS];
    UNROLL for (int b = 0; b < BATCH; ++b) strip.load(values[b], sources[b], b < count);
    UNROLL for (int b = 0; b < BATCH; ++b)
      if (b < count) add(total, weights[b], values[b]);
  }
}

template <int VECTORS>
DEVICE void add_identity(Eight<float> (&total)[VECTORS], const CombineParams& p,
                         LaneColumns<VECTORS> strip, i64 token) {
  Eight<Type<C.x>> x[VECTORS];
  strip.load(x, p.x + token * p.x_stride);
  for (int first = 0; first < p.identity_k; first += 32) {
    const int j = first + lane_id();
    const i64 slot = token * p.identity_k + min(j, p.identity_k - 1), id = p.ids[slot];
    const float weight = float(p.identity_weights[slot]);
    const bool is_identity = j < p.identity_k && id >= p.identity_start && id < p.identity_stop;
    for (u32 live = __ballot_sync(ALL_LANES, is_identity); live; live &= live - 1)
      add(total, __shfl_sync(ALL_LANES, weight, __ffs(live) - 1), x);
  }
}

template <int VECTORS, int BATCH>
DEVICE void combine_strip(const CombineParams& p, i64 token, int index) {
  const int column = index * VECTORS * WARP_COLUMNS + lane_id() * 8;
  const LaneColumns<VECTORS> strip = {column, p.columns - column};
  // Lane j's slot of the 32 from `first` on.
  int row = -1;
  float weight;
  const auto fetch_slots = [&](int first) {
    const int j = first + lane_id();
    const i64 slot = token * p.k + min(j, p.k - 1);
    const int found = p.rows ? __ldcg(p.rows + slot) : slot;
    weight = p.weights ? float(__ldcg(p.weights + slot)) : 1.f;
    row = j < p.k ? found : -1;
  };
  if (!p.early) ptx::griddep_wait();
  if (p.k > 0) fetch_slots(0);
  const bool is_gated = C.has_addend && p.addend_weights;
  const float addend_weight = is_gated ? __ldcg(p.addend_weights + token) : 1.f;

  ptx::griddep_wait();
  Eight<Type<C.addend>> addend[VECTORS];
  if (C.has_addend) strip.load(addend, p.addend + token * p.addend_stride);
  Eight<float> total[VECTORS] = {};
  NO_UNROLL for (int first = 0; first < p.k; first += 32) {
    if (first > 0) fetch_slots(first);
    add_rows<BATCH>(total, p, strip, row, weight);
  }
  if (C.has_identity) add_identity(total, p, strip, token);
  if (C.has_addend) add(total, addend_weight, addend);
  strip.store(p.out + token * p.columns, total);
}

extern "C" __global__ void combine(const __grid_constant__ CombineParams p) {
  const u32 warp = uniform(blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32);
  const u32 token = warp / p.strips, index = warp % p.strips;
  ptx::griddep_launch_dependents();
  if (token >= p.tokens) return;
  if (p.is_wide)
    combine_strip<C.wide_vectors, 2>(p, token, index);
  else
    combine_strip<1, 8>(p, token, index);
}
