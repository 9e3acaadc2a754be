// out[t] = sum over j of weights[t, j] * y[rows[t, j]], skipping rows that y lacks
//        + sum over j of identity_weights[t, j] * x[t], where ids[t, j] is an identity expert
//        + addend_weights[t] * addend[t].
// Reference: cumoe.reference.combine.
//
// One warp owns a strip of one token's columns, and sums in float32 in this order. So there are no
// atomics, and every launch shape gives the same bits. Lane j fetches slot j, and a vote lists the
// live ones, so dead slots cost nothing and no load of y waits for another.
//
// It is bound by memory, and has many streaming 16-byte accesses in flight for each thread.
// A few tokens take narrow strips, which use more SMs and load all their slots at once. Many tokens
// take wide strips, which keep the memory busy even if a token has only one live slot.

struct CombineConfig {
  Element y, out, addend, x, id;  // the types of those arrays
  Element weight;                 // the type of both kinds of weights
  bool has_addend, has_identity;  // whether the third and the second term exist
  int vectors;                    // that a lane holds of a strip
  int in_flight;                  // the rows of y that it loads at once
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
  int strips;  // of a token
  int early;   // the rows and weights are complete, so they load while the previous kernel runs
};

constexpr int WARP_COLUMNS = 32 * 8;

// What one lane holds of a row: C.vectors vectors of eight, WARP_COLUMNS apart.
template <class T> using Held = Eight<T>[C.vectors];

struct LaneColumns {
  int first, valid;  // the first column, and the columns from there to the row's end

  // `is_live` becomes a predicate. A branch would keep one row's loads from overlapping the next's.
  template <class T> DEVICE void load(Held<T>& to, const T* start, bool is_live = true) const {
    UNROLL for (int v = 0; v < C.vectors; ++v) {
      const T* from = start + v * WARP_COLUMNS;
      if constexpr (!C.aligned) {
        to[v] = load8(from, is_live ? valid - v * WARP_COLUMNS : 0);
      } else if (is_live & (v * WARP_COLUMNS < valid)) {
        UNROLL for (int i = 0; i < sizeof(Eight<T>) / sizeof(uint4); ++i)
          reinterpret_cast<uint4*>(&to[v])[i] = __ldcs(reinterpret_cast<const uint4*>(from) + i);
      }
    }
  }

  DEVICE void store(Out* start, const Held<float>& total) const {
    UNROLL for (int v = 0; v < C.vectors; ++v) {
      Out* to = start + v * WARP_COLUMNS;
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

template <class T> DEVICE void add(Held<float>& total, float weight, const Held<T>& values) {
  UNROLL for (int v = 0; v < C.vectors; ++v) {
    const Eight<float> wide = widen(values[v]);
    UNROLL for (int i = 0; i < 8; ++i) total[v].at[i] = fmaf(weight, wide.at[i], total[v].at[i]);
  }
}

// A token's live slots, C.in_flight at a time. The whole warp calls each function.
struct Slots {
  const CombineParams& p;
  const i64 token;
  const LaneColumns strip;
  int fetched = 0, row;  // the slots so far; and of the last 32, this lane's
  float weight;
  u32 live = 0;  // the lanes whose slots are yet to be taken
  int count = 0;
  const Y* sources[C.in_flight];
  float weights[C.in_flight];

  DEVICE bool are_left() const { return live || fetched < p.k; }

  // Works out where the next ones lie.
  DEVICE void take() {
    if (!live) {
      const int j = fetched + lane_id();
      const i64 slot = token * p.k + min(j, p.k - 1);
      row = p.rows ? __ldcg(p.rows + slot) : slot;
      weight = p.weights ? float(__ldcg(p.weights + slot)) : 1.f;
      live = __ballot_sync(ALL_LANES, j < p.k && u32(row) < p.y_rows);
      fetched += 32;
    }
    count = __popc(live);
    UNROLL for (int b = 0; b < C.in_flight; ++b, live &= live - 1) {
      const int lane = __ffs(live) - 1;
      sources[b] = p.y + u32(__shfl_sync(ALL_LANES, row, lane)) * p.y_stride + strip.first;
      weights[b] = __shfl_sync(ALL_LANES, weight, lane);
      ptx::need(sources[b]);
    }
  }

  DEVICE void add_to(Held<float>& total) const {
    Held<Y> values[C.in_flight];
    UNROLL for (int b = 0; b < C.in_flight; ++b) strip.load(values[b], sources[b], b < count);
    UNROLL for (int b = 0; b < C.in_flight && b < count; ++b) add(total, weights[b], values[b]);
  }
};

DEVICE void add_identity(Held<float>& total, const CombineParams& p, LaneColumns strip, i64 token) {
  Held<Type<C.x>> x;
  strip.load(x, p.x + token * p.x_stride + strip.first);
  for (int first = 0; first < p.identity_k; first += 32) {
    const int j = first + lane_id();
    const i64 slot = token * p.identity_k + min(j, p.identity_k - 1), id = p.ids[slot];
    const float weight = float(p.identity_weights[slot]);
    const bool is_identity = j < p.identity_k && id >= p.identity_start && id < p.identity_stop;
    for (u32 live = __ballot_sync(ALL_LANES, is_identity); live; live &= live - 1)
      add(total, __shfl_sync(ALL_LANES, weight, __ffs(live) - 1), x);
  }
}

extern "C" __global__ void combine(const __grid_constant__ CombineParams p) {
  const u32 warp = uniform(blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32);
  const i64 token = warp / p.strips;
  ptx::griddep_launch_dependents();
  if (token >= p.tokens) return;

  // A few tokens' time goes to latency, so all that needs no y comes before the wait for it.
  const int column = warp % p.strips * C.vectors * WARP_COLUMNS + lane_id() * 8;
  const LaneColumns strip = {column, p.columns - column};
  const auto* added = p.addend + token * p.addend_stride + column;
  Out* out = p.out + token * p.columns + column;
  ptx::need(added), ptx::need(out);
  if (!p.early) ptx::griddep_wait();
  const bool is_gated = C.has_addend && p.addend_weights;
  const float addend_weight = is_gated ? __ldcg(p.addend_weights + token) : 1.f;
  Slots slots = {p, token, strip};
  if (slots.are_left()) slots.take();

  ptx::griddep_wait();
  Held<Type<C.addend>> addend;
  if (C.has_addend) strip.load(addend, added);
  Held<float> total = {};
  NO_UNROLL for (;; slots.take()) {
    slots.add_to(total);
    if (!slots.are_left()) break;
  }
  if (C.has_identity) add_identity(total, p, strip, token);
  if (C.has_addend) add(total, addend_weight, addend);
  strip.store(out, total);
}
