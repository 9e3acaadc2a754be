// v = activation(gate, up) in float32, which is then stored, quantized or measured. `quantize`
// alone is the identity with no gate. Reference: cumoe.reference.activate and
// cumoe.reference.quantize.
//
// Inputs are [matrices, rows, columns], and dead rows are not read. The kernel is bound by memory,
// so the modes differ in who holds the block of values that shares a scale, such that those are
// read only once where that is possible. A warp owns a strip of a row, or a CTA a tile.
#include "common/activation.cuh"
#include "common/row_groups.cuh"
#include "rowwise/cta_tile.cuh"
#include "rowwise/quantize_strip.cuh"

// What a pass writes. cumoe/gpu/rowwise/passes.py chooses.
//   store          v, rounded to the inputs' type
//   lanes          dynamic scales and codes, where a few lanes of a strip hold a block
//   tiles          the same, where a CTA holds a block in its registers
//   long_tiles     the same, where a CTA takes rounds, and reads all but the last again from L2
//   measure        dynamic scales only. Where tiles share one, fill_scales.cu has cleared it
//   encode         codes only, for scales that are in memory
//   encode_whole   codes only, for one scale that covers the whole matrix
enum class Mode { store, lanes, tiles, long_tiles, measure, encode, encode_whole };

struct PassConfig {
  Element input;        // of gate and up
  Kind activation;      // the identity, to quantize only
  bool gated;           // there is a gate
  Mode mode;            // what becomes of the values
  Element code, scale;  // of the result, where it is quantized
  bool powers;          // float32 scales are rounded up to powers of two
  int width;            // the columns of a block, or 0 for all; by tiles, the columns of a strip
  bool aligned;         // as strip.cuh describes
  bool striding;        // by strips: there are groups, so a small grid strides over the live rows

  bool by_tiles = mode == Mode::tiles || mode == Mode::long_tiles || mode == Mode::measure;
  bool activated = gated || activation != Kind::identity;
};

constexpr PassConfig C = SETTINGS;

// A float32 for each matrix: its outer scale, or its only one.
struct WholeScale {
  Matrices given;  // or null, for `value`
  float value;
  Matrices kept;  // the result's copy, or null if that is made already
};

struct PassParams {
  Extent extent;
  CtaTiling tiling;
  Matrices gate, up, out;
  Blocks scales;
  Divisor block_columns;
  WholeScale whole;
  float unit;  // 1 over the value that an amax is mapped to
  RowGroups groups;
  ActivationParams activation;
};

using In = Type<C.input>;
using OwnStrip = Strip<C.aligned>;
using Rule = Quantizer<C.code, C.scale, C.powers>;
using Stored = Rule::Stored;
constexpr bool HAS_WHOLE_SCALE = Rule::NEEDS_OUTER || C.mode == Mode::encode_whole;

// Values that need no arithmetic stay as they were read, which for 16 bits saves registers.
using Values = LaneVectors<Type<C.activated ? FP32 : C.input>>;

DEVICE void read_values(const PassParams& p, const OwnStrip& s, int expert, auto& values) {
  if constexpr (!C.activated) {
    s.load(p.up, values);
  } else {
    LaneVectors<In> gate, up;
    if (C.gated) s.load(p.gate, gate);
    s.load(p.up, up);
    const Activation<C.activation> activation(p.activation, expert);
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      const Eight<float> u = widen(up[vector]), g = C.gated ? widen(gate[vector]) : u;
      UNROLL for (int i = 0; i < 8; ++i) {
        const float v = C.gated ? activation(g.at[i], u.at[i]) : activation(u.at[i]);
        // The activation of padding need not be 0, and must not reach an amax.
        const bool is_padding = (C.aligned ? 0 : i) >= s.valid(vector);
        values[vector].at[i] = is_padding ? 0.f : v;
      }
    }
  }
}

DEVICE float whole_scale(const WholeScale& whole, int matrix) {
  if (!HAS_WHOLE_SCALE) return 1.f;
  return whole.given.data ? element<float>(whole.given, matrix, 0, 0) : whole.value;
}

// Copies a static scale into the result, which saves a launch. One thread of each matrix calls it,
// whether or not its row is dead.
DEVICE void keep(const WholeScale& whole, int matrix) {
  if (HAS_WHOLE_SCALE && whole.kept.data)
    element<float>(whole.kept, matrix, 0, 0) = whole_scale(whole, matrix);
}

// Positive floats order as their bits do, and a maximum is the same in any order.
DEVICE void raise_to(float& scale, float least) {
  atomicMax(reinterpret_cast<int*>(&scale), __float_as_int(least));
}

// There is no atomic maximum of a byte, so this swaps the word around it.
DEVICE void raise_to(u8& scale, u8 least) {
  const u64 address = reinterpret_cast<u64>(&scale);
  u32* word = reinterpret_cast<u32*>(address & ~3ull);
  const int shift = address % 4 * 8;
  for (u32 seen = __ldcg(word); u8(seen >> shift) < least;)
    seen = atomicCAS(word, seen, seen & ~(0xffu << shift) | u32(least) << shift);
}

DEVICE void encode_blocks(const PassParams& p, const Rule& rule, const OwnStrip& s,
                          const Values& values) {
  Stored scales[VECTORS][8];
  UNROLL for (int vector = 0; vector < VECTORS; ++vector)
    load_entries<Stored, C.width>(p.scales, s, vector, scales[vector]);
  UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
    Eight<float> v = widen(values[vector]);
    float inverse;
    UNROLL for (int i = 0; i < 8; ++i) {
      if (i == 0 || C.width % 8) inverse = rule.inverse_of(scales[vector][i]);
      v.at[i] = ptx::mul_rn(v.at[i], inverse);
    }
    s.store(p.out, vector, CodeCodec<C.code>::encode(v));
  }
}

// These three are templates, so that only the mode in use is compiled.
template <Mode M> DEVICE void run_strip(const PassParams& p, const OwnStrip& s, int expert) {
  Values values;
  read_values(p, s, expert, values);
  const Rule rule(p.unit, whole_scale(p.whole, s.matrix));
  if constexpr (M == Mode::lanes) {
    quantize_strip<M == Mode::lanes ? C.width : 8>(rule, s, values, p.out, p.scales.entries);
  } else if constexpr (M == Mode::encode) {
    encode_blocks(p, rule, s, values);
  } else if constexpr (M == Mode::encode_whole) {
    const float inverse = ptx::rcp_rn(rule.outer);
    UNROLL for (int i = 0; i < VECTORS; ++i) s.store(p.out, i, Rule::encode(values[i], inverse));
  } else {
    UNROLL for (int i = 0; i < VECTORS; ++i) s.store(p.out, i, narrow<In>(widen(values[i])));
  }
}

// Most rows of a masked plan are dead. So with groups there is no warp for each strip: the grid is
// small, and strides over the live rows.
template <Mode M> DEVICE void run_strips(const PassParams& p) {
  OwnStrip s(p.extent, blockIdx.x);
  ptx::griddep_wait();
  if (s.exists && s.row == 0 && s.first == 0) keep(p.whole, s.matrix);
  if (!C.striding) return s.exists ? run_strip<M>(p, s, 0) : void();
  LiveRows live;
  NO_UNROLL for (u32 cta = blockIdx.x; s.exists; s = OwnStrip(p.extent, cta += gridDim.x)) {
    const auto [expert, row] = live.find(p.groups, p.extent.rows.value, s.row);
    if (expert < 0) return;
    s.row = row;  // it was a number among the live rows
    run_strip<M>(p, s, expert);
  }
}

// Reads the thread's strip in a round. That of a dead row is made empty.
DEVICE OwnStrip read_round(const PassParams& p, const CtaTile& tile, int round, Values& values) {
  OwnStrip s = tile.strip<C.aligned, C.by_tiles ? C.width / (8 * VECTORS) : 32>(p.tiling, round);
  const int expert = s.exists ? owner_of(p.groups, s.row) : -1;
  if (expert < 0) s.end = 0;
  read_values(p, s, max(expert, 0), values);
  return s;
}

template <Mode M> DEVICE void run_tile(const PassParams& p) {
  // The tiles run backwards, since L2 still holds the end of what the previous kernel wrote, and
  // the next kernel will read the start of what this one writes.
  const CtaTile tile(p.tiling, p.extent.columns, gridDim.x - 1 - blockIdx.x);
  ptx::griddep_wait();
  const bool is_first = threadIdx.x == 0;
  if (is_first && tile.top == 0 && tile.left == 0) keep(p.whole, tile.matrix);
  if (p.tiling.rows_own_scales && owner_of(p.groups, tile.top) < 0) return;

  const int last = M == Mode::tiles ? 0 : p.tiling.rounds - 1;
  Values values;
  OwnStrip s;
  float amax = AMAX_FLOOR;
  NO_UNROLL for (int round = 0; round <= last; ++round) {
    s = read_round(p, tile, round, values);
    UNROLL for (int i = 0; i < VECTORS; ++i) amax = amax_of<C.code>(values[i], amax);
  }

  const Rule rule(p.unit, whole_scale(p.whole, tile.matrix));
  const Stored scale = rule.scale_for(cta_max(amax));
  if (is_first) {
    Stored& stored = entry<Stored>(p.scales, tile.matrix, tile.top, tile.left / p.block_columns);
    if (M == Mode::measure && p.tiling.split) raise_to(stored, scale);
    else stored = scale;
  }
  if constexpr (M != Mode::measure) {
    const float inverse = rule.inverse_of(scale);
    NO_UNROLL for (int round = last; round >= 0; --round) {
      if (round < last) s = read_round(p, tile, round, values);
      UNROLL for (int i = 0; i < VECTORS; ++i) s.store(p.out, i, Rule::encode(values[i], inverse));
    }
  }
}

// Left alone, the compiler spends registers on overlapping work within a warp. But more resident
// warps hide more latency, so these bounds hold it to fewer registers.
constexpr bool IS_LEAN = C.aligned && sizeof(In) == 2 && C.mode != Mode::encode;
constexpr int CTAS_PER_SM = C.by_tiles || C.width % 8 ? 1 : IS_LEAN ? 4 : 2;

extern "C" __global__ void __launch_bounds__(C.by_tiles ? 1024 : 256, CTAS_PER_SM)
    activate_quantize(const __grid_constant__ PassParams p) {
  ptx::griddep_launch_dependents();
  if constexpr (C.by_tiles) run_tile<C.mode>(p);
  else run_strips<C.mode>(p);
}
