// v = activation(gate, up) in float32, then stored, quantized or measured as STEP says.
// `quantize` alone is the identity with no gate. Inputs are [matrices, rows, columns] of In.
//
//   store          v, rounded to In
//   runs           dynamic scales and codes, where a few lanes hold a block of WIDTH columns
//   patches        the same, where a thread block holds a block in its registers
//   long_patches   the same, where it takes rounds: all but the last are read again, from L2
//   measure        dynamic scales only; where patches share one, fill_scales.cu has cleared it
//   encode         codes, for scales that are in memory
//   encode_whole   codes, for the scale of the whole matrix
//
// A warp owns a segment of a row, or a thread block a patch. Dead rows are not read. Memory bound.
// Reference: cumoe.reference.activate and cumoe.reference.quantize.
//
// Constants: In; KIND, GATED; STEP; CODE, SCALE; ALIGNED; WIDTH, the columns of a block, with 0 for
// all of them, or in the steps by patches those of a segment; STRIDING, by segments with groups.
#include "common/activation.cuh"
#include "rowwise/patch.cuh"
#include "ptx/grid.cuh"
#include "common/row_groups.cuh"
#include "rowwise/runs.cuh"

// As cumoe.gpu.passes.Step.
enum class Step { store, runs, patches, long_patches, measure, encode, encode_whole };

// A float32 for each matrix: its outer scale, or its only one.
struct WholeScale {
  Matrices given;  // or null, for `value`
  float value;
  Matrices kept;  // the result's copy, or null if that is made already
};

struct PassParams {
  Extent extent;
  Patches patches;
  Matrices gate, up, out;
  Blocks scales;
  Divisor block_columns;
  WholeScale whole;
  float unit;  // 1 over the largest code
  RowGroups groups;
  ActivationParams activation;
};

constexpr Step step = Step(STEP);
constexpr bool BY_PATCHES =
    step == Step::patches || step == Step::long_patches || step == Step::measure;
constexpr bool ACTIVATED = GATED || Kind(KIND) != Kind::identity;

using Rule = Quantizer<CodeType(CODE), ScaleType(SCALE)>;
using Stored = Rule::Stored;
constexpr bool HAS_WHOLE_SCALE = Rule::Scale::NEEDS_OUTER || step == Step::encode_whole;

// Values that need no arithmetic stay as they were read, in half the registers.
template <bool> struct HeldAs { using Type = In; };
template <> struct HeldAs<true> { using Type = float; };
using Values = Pieces<HeldAs<ACTIVATED>::Type>;

template <class T>
DEVICE void read_values(const PassParams& p, const Segment& s, int expert, Pieces<T>& values) {
  if constexpr (!ACTIVATED) {
    s.load(p.up, values);
  } else {
    Pieces<In> gate, up;
    if (GATED) s.load(p.gate, gate);
    s.load(p.up, up);
    const Activation<Kind(KIND)> activation(p.activation, expert);
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      const Eight<float> u = widen(up[piece]), g = GATED ? widen(gate[piece]) : u;
      UNROLL for (int i = 0; i < 8; ++i) {
        const float v = GATED ? activation(g.at[i], u.at[i]) : activation(u.at[i]);
        const bool is_padding = (ALIGNED ? 0 : i) >= s.valid(piece);  // it must not reach an amax
        values[piece].at[i] = is_padding ? 0.f : v;
      }
    }
  }
}

DEVICE float whole_scale(const WholeScale& whole, int matrix) {
  if (!HAS_WHOLE_SCALE) return 1.f;
  return whole.given.data ? element<float>(whole.given, matrix, 0, 0) : whole.value;
}

// One thread of each matrix calls it, whether or not its row is dead.
DEVICE void keep(const WholeScale& whole, int matrix) {
  if (HAS_WHOLE_SCALE && whole.kept.data)
    element<float>(whole.kept, matrix, 0, 0) = whole_scale(whole, matrix);
}

// Positive floats order as their bits do, and a maximum is the same in any order.
DEVICE void raise_to(float& scale, float least) {
  atomicMax(reinterpret_cast<int*>(&scale), __float_as_int(least));
}

DEVICE void raise_to(u8& scale, u8 least) {
  const u64 address = reinterpret_cast<u64>(&scale);
  u32* word = reinterpret_cast<u32*>(address & ~3ull);
  const int shift = address % 4 * 8;
  for (u32 seen = __ldcg(word); u8(seen >> shift) < least;)
    seen = atomicCAS(word, seen, seen & ~(0xffu << shift) | u32(least) << shift);
}

DEVICE void encode_blocks(const PassParams& p, const Rule& rule, const Segment& s,
                          const Values& values) {
  Stored scales[PIECES][8];
  UNROLL for (int piece = 0; piece < PIECES; ++piece)
    load_entries<Stored, WIDTH>(p.scales, s, piece, scales[piece]);
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    Eight<float> v = widen(values[piece]);
    float inverse;
    UNROLL for (int i = 0; i < 8; ++i) {
      if (i == 0 || WIDTH % 8) inverse = rule.inverse_of(scales[piece][i]);
      v.at[i] = ptx::mul_rn(v.at[i], inverse);
    }
    s.store(p.out, piece, Rule::Code::encode(v));
  }
}

// A template, so that only the step in use is compiled.
template <Step S> DEVICE void run_segment(const PassParams& p, const Segment& s, int expert) {
  Values values;
  read_values(p, s, expert, values);
  const Rule rule(p.unit, whole_scale(p.whole, s.matrix));
  if constexpr (S == Step::runs) {
    quantize_runs<S == Step::runs ? WIDTH : 8>(rule, s, values, p.out, p.scales.entries);
  } else if constexpr (S == Step::encode) {
    encode_blocks(p, rule, s, values);
  } else if constexpr (S == Step::encode_whole) {
    const float inverse = ptx::rcp_rn(rule.outer);
    UNROLL for (int i = 0; i < PIECES; ++i) s.store(p.out, i, Rule::encode(values[i], inverse));
  } else {
    UNROLL for (int i = 0; i < PIECES; ++i) s.store(p.out, i, narrow<In>(widen(values[i])));
  }
}

// Most rows of groups may be dead, so then the grid is small, and strides over the live ones.
template <Step S> DEVICE void run_segments(const PassParams& p) {
  Segment s(p.extent, blockIdx.x);
  ptx::griddep_wait();
  if (s.exists && s.row == 0 && s.first == 0) keep(p.whole, s.matrix);
  if (!STRIDING) return s.exists ? run_segment<S>(p, s, 0) : void();
  LiveRows live;
  NO_UNROLL for (u32 block = blockIdx.x; s.exists; s = Segment(p.extent, block += gridDim.x)) {
    const auto [expert, row] = live.find(p.groups, p.extent.rows.value, s.row);
    if (expert < 0) return;
    s.row = row;  // it was a number among the live rows
    run_segment<S>(p, s, expert);
  }
}

// Reads the thread's segment in a round. That of a dead row is made empty.
DEVICE Segment read_round(const PassParams& p, const Patch& patch, int round, Values& values) {
  Segment s = patch.segment<BY_PATCHES ? WIDTH / (8 * PIECES) : 32>(p.patches, round);
  const int expert = s.exists ? owner_of(p.groups, s.row) : -1;
  if (expert < 0) s.end = 0;
  read_values(p, s, max(expert, 0), values);
  return s;
}

template <Step S> DEVICE void run_patch(const PassParams& p) {
  // Backwards: L2 holds the end of what the last kernel wrote, and the next one reads the start.
  const Patch patch(p.patches, p.extent.columns, gridDim.x - 1 - blockIdx.x);
  ptx::griddep_wait();
  const bool is_first = threadIdx.x == 0;
  if (is_first && patch.top == 0 && patch.left == 0) keep(p.whole, patch.matrix);
  if (p.patches.rows_own_scales && owner_of(p.groups, patch.top) < 0) return;

  const int last = S == Step::patches ? 0 : p.patches.rounds - 1;
  Values values;
  Segment s;
  float amax = AMAX_FLOOR;
  NO_UNROLL for (int round = 0; round <= last; ++round) {
    s = read_round(p, patch, round, values);
    UNROLL for (int i = 0; i < PIECES; ++i) amax = amax_of(values[i], amax);
  }

  const Rule rule(p.unit, whole_scale(p.whole, patch.matrix));
  const Stored scale = rule.scale_for(block_max(amax));
  if (is_first) {
    Stored& stored = entry<Stored>(p.scales, patch.matrix, patch.top, patch.left / p.block_columns);
    if (S == Step::measure && p.patches.split) raise_to(stored, scale);
    else stored = scale;
  }
  if constexpr (S != Step::measure) {
    const float inverse = rule.inverse_of(scale);
    NO_UNROLL for (int round = last; round >= 0; --round) {
      if (round < last) s = read_round(p, patch, round, values);
      UNROLL for (int i = 0; i < PIECES; ++i) s.store(p.out, i, Rule::encode(values[i], inverse));
    }
  }
}

// Left alone, the compiler spends registers on overlap within a warp; more warps hide more.
constexpr bool IS_LEAN = ALIGNED && sizeof(In) == 2 && step != Step::encode;
constexpr int BLOCKS_PER_SM = BY_PATCHES || WIDTH % 8 ? 1 : IS_LEAN ? 4 : 2;

extern "C" __global__ void __launch_bounds__(BY_PATCHES ? 1024 : 256, BLOCKS_PER_SM)
    activate_quantize(const __grid_constant__ PassParams p) {
  ptx::griddep_launch_dependents();
  if constexpr (BY_PATCHES) run_patch<step>(p);
  else run_segments<step>(p);
}
