// The GEMM of gemm.cu for a handful of rows, where time goes to latency and to reading weights.
//
// A block takes some units of one piece's weights, with all their K, so no block depends on
// another and one expert fills the GPU. Its warps share out those steps evenly. Each streams its
// own through a ring, decodes them to 16 bits for mma.sync, and leaves a sum for each unit that it
// meets. An SM has room for the next kernel's block too, whose rings fill while this one ends.
// K is a multiple of 32.
//
// Constants: see gemm/params.cuh, ids.cuh and gemv/tokens.cuh; WARPS; DEPTH, the steps in a ring;
// and FIXED_BYTES. Reference: cumoe.reference.matmul.
#include "gemm/decoders.cuh"
#include "gemv/stream.cuh"
#include "gemv/tokens.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"

constexpr int MOST_UNITS = 32;  // of one job

// Small groups are scaled as they are decoded. Others are scaled after each step, in float32.
constexpr bool PRESCALED = TABLE && GROUP < STEP_COLUMNS;
constexpr bool POSTSCALED = !PRESCALED && (TABLE || BLOCK_SCALES);

// One instruction converts a pair of FP8 codes to FP16, which holds all 8-bit codes of tokens too.
constexpr bool CONVERTED = WEIGHT_BITS == 8 && !is_integer<Weight> && !PRESCALED &&
                           (SCALED || is_same<Token, f16>);

using Half = Choice<WEIGHT_BITS == 16, Weight, Choice<CONVERTED, f16, Choice<SCALED, bf16, Token>>>;

// What a decoded 1 is worth.
constexpr float WEIGHT_UNIT = POWER<WEIGHT_BITS < 16 ? SHRINK<Half> : 0>;

struct Shared {
  Step rings[WARPS][DEPTH];
  float2 sums[MOST_UNITS + WARPS][ROWS][8];  // warp w leaves both halves of unit u at u + w
  float amaxes[ROWS][WARPS];
};

static_assert(sizeof(Shared) == FIXED_BYTES, "see thin_pipeline in cumoe/tiles.py");

// Pair j of a word of codes, from a group of the step, as the tensor core takes it.
template <class T = Weight> DEVICE u32 pair_of(u32 word, int j, Step& step, int half, int group) {
  if constexpr (WEIGHT_BITS == 16) {
    return word;
  } else if constexpr (CONVERTED) {
    const auto kind = is_same<T, e4m3> ? __NV_E4M3 : __NV_E5M2;
    const auto pair = __nv_cvt_fp8x2_to_halfraw2(word >> 16 * j, kind);
    return reinterpret_cast<const u32&>(pair);
  } else {
    using Decode = Decoder<Half, T, ZEROS>;
    using Given = Choice<is_same<Scale, e8m0> && PRESCALED && !ZEROS, e8m0, float>;
    const int row = lane_id() / 4;
    Given scale = {1};
    if constexpr (PRESCALED) scale = Given(step.scales.at[group][half][row]);
    if constexpr (ZEROS) return Decode(scale, float(step.zeros.at[group][half][row]))(word, j);
    else return Decode(scale)(word, j);
  }
}

// A lane's four pairs of a run of 32 columns. `row` is that of its token, or of lane % 8's.
DEVICE void read_tokens(Fragment& pairs, const Half* row) {
  if constexpr (WEIGHT_BITS != 8) return ptx::ldmatrix(pairs, row + lane_id() / 8 * 8);
  UNROLL for (int i = 0; i < 2; ++i) {  // a word of such weights is four neighbours
    const uint2 four = reinterpret_cast<const uint2*>(row)[4 * i + lane_id() % 4];
    pairs[2 * i] = four.x, pairs[2 * i + 1] = four.y;
  }
}

// Sum i is that of token 2 * (lane % 4) + i % 2 and row lane / 4 of half i / 2.
DEVICE void add_step(float (&sums)[4], Step& step, const Half* tokens, const float* token_scales) {
  constexpr int PAIRS = 16 / WEIGHT_BITS;
  Fragment words[CHUNKS / 2];
  UNROLL for (int i = 0; i < CHUNKS / 2; ++i)
    ptx::ldmatrix(words[i], &step.chunk(lane_id() / 8 % 2, lane_id() % 8, 2 * i + lane_id() / 16));

  float products[2][4] = {};  // two chains, so that one's latency hides the other's
  UNROLL for (int run = 0; run < STEP_COLUMNS / 32; ++run) {
    Fragment pairs, weights[2];
    read_tokens(pairs, tokens + 32 * run);
    UNROLL for (int j = 0; j < 4; ++j)
      UNROLL for (int half = 0; half < 2; ++half) {
        const int pair = 4 * run + j, chunk = pair / PAIRS;
        const int group = STEP_GROUPS > 1 ? 8 * pair / GROUP : 0;
        const u32 word = words[chunk / 2][chunk % 2 * 2 + half];
        weights[j / 2][j % 2 * 2 + half] = pair_of(word, pair % PAIRS, step, half, group);
      }
    UNROLL for (int k = 0; k < 2; ++k) ptx::mma<Half, Half>(products[k], weights[k], pairs + 2 * k);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    float factor = WEIGHT_UNIT;
    if (POSTSCALED) factor *= float(step.scales.at[0][i / 2][TABLE ? lane_id() / 4 : 0]);
    if (SCALED) factor *= token_scales[lane_id() % 2 * 2 + i % 2];
    sums[i] += (products[0][i] + products[1][i]) * factor;
  }
}

struct Job {
  Piece piece;
  u32 first_unit, units, steps;
  u32 share;  // the steps of each warp
};

// `is_last` lets the next kernel start once all of this job's weights have been asked for.
DEVICE void multiply(Shared& s, const GemmParams& p, const Job& job, bool is_last) {
  const int warp = uniform(threadIdx.x / 32), first = warp * job.share;
  const int count = min(int(job.share), int(job.units * job.steps) - first);
  int unit = first / job.steps, step = first % job.steps;
  Stream stream(p, job.piece.expert, job.steps, job.first_unit + unit, step, count);
  NO_UNROLL for (Step& empty : s.rings[warp]) stream.copy(empty);

  ptx::griddep_wait();
  const StagedTokens<Half> staged(&s + 1, p.columns);
  staged.fill(p, job.piece, s.amaxes);
  const int token = WEIGHT_BITS == 8 ? lane_id() / 4 : lane_id() % 8;
  const Half* tokens = staged.row(min(token, job.piece.rows - 1));

  float sums[4] = {};
  NO_UNROLL for (int left = count, slot = 0; left > 0; --left) {
    if (is_last && (stream.has_ended() || EXP & 1) && !(EXP & 2)) ptx::griddep_launch_dependents();
    ptx::cp_async_wait<DEPTH - 1>();
    __syncwarp();
    const int column = step * STEP_COLUMNS;
    add_step(sums, s.rings[warp][slot], tokens + column, staged.scales_at(column));
    __syncwarp();
    stream.copy(s.rings[warp][slot]);
    if (++slot == DEPTH) slot = 0;
    if (++step < job.steps && left > 1) continue;

    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = 2 * (lane_id() % 4) + i;
      if (row < ROWS) s.sums[unit + warp][row][lane_id() / 4] = {sums[i], sums[2 + i]};
      sums[i] = sums[2 + i] = 0.f;
    }
    step = 0, ++unit;
  }
  if (is_last) ptx::griddep_launch_dependents();
}

// Adds the warps' sums in the order of K.
DEVICE void store(const Shared& s, const GemmParams& p, const Job& job) {
  const Activation<Kind(ACTIVATION)> activation(p.activation, job.piece.expert);
  for (u32 at = threadIdx.x; at < job.units * 8 * ROWS; at += 32 * WARPS) {
    const u32 place = at % 8, index = at / 8 % ROWS, unit = at / (8 * ROWS);
    const u32 last_warp = ((unit + 1) * job.steps - 1) / job.share;
    float2 sum = {};
    for (u32 warp = unit * job.steps / job.share; warp <= last_warp; ++warp) {
      const float2 part = s.sums[unit + warp][index][place];
      sum.x += part.x, sum.y += part.y;
    }
    if (index >= job.piece.rows) continue;

    const int expert = job.piece.expert, row = job.piece.row(index);
    const int feature = first_feature(job.first_unit + unit, 0) + place;
    const int next = first_feature(job.first_unit + unit, 1) + place;
    const float upper = finish_sum(p, expert, 0, feature, row, sum.x);
    const float lower = finish_sum(p, expert, 1, next, row, sum.y);
    Result* out = static_cast<Result*>(p.out.data) + i64(row) * p.out.stride;
    if (feature < p.features) out[feature] = Result(GATED ? activation(upper, lower) : activation(upper));
    if (!GATED && next < p.features) out[next] = Result(activation(lower));
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 2)
void gemv(const __grid_constant__ GemmParams p, const __grid_constant__ GemvParams v) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  const u32 units = ceil_div(u32(p.features), UNIT_FEATURES);
  const u32 steps = ceil_div(u32(p.columns), STEP_COLUMNS);
  if (!p.schedule.early) ptx::griddep_wait();

  // Each piece is cut into as many parts as make whole waves of jobs.
  const Pieces<> pieces(p.schedule, v);
  const u32 count = pieces.count, waves = ceil_div(count * ceil_div(units, MOST_UNITS), gridDim.x);
  const u32 parts = min(waves * gridDim.x / max(count, 1), units), jobs = count * parts;
  for (u32 index = blockIdx.x; index < jobs; index += gridDim.x) {
    const u32 part = index % parts, each = units / parts, extra = units % parts;
    Job job = {pieces[index / parts], part * each + min(part, extra), each + (part < extra), steps};
    job.share = ceil_div(job.units * steps, WARPS);
    multiply(s, p, job, index + gridDim.x >= jobs);
    __syncthreads();
    store(s, p, job);
  }
  ptx::griddep_wait();  // or the next kernel could overtake the last
}
