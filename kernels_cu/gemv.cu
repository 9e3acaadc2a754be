// The GEMM of gemm.cu for a handful of rows, where time goes to latency and to reading weights.
//
// A warp owns 16 rows of weights (8 of gate and 8 of up, if GATED) by up to 8 rows of tokens, and
// SPLITS warps of a block share its K. Such small units fill the GPU with a single expert, and no
// block depends on another. Weights go from memory straight to registers, a batch at a time, and
// are decoded to 16 bits for mma.sync. A lane takes 16 neighbouring bytes of a row, which permutes
// K; it takes the same columns of its token, so the sum is the same. K is a multiple of 32.
//
// Constants: see gemm/params.cuh; SPLITS. Reference: cumoe.reference.matmul.
#include "gemm/decoders.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"

constexpr int WARPS = 8, ROWS = 8, RESIDENT = 2;
constexpr int WARP_FEATURES = GATED ? 8 : 16, BLOCK_FEATURES = WARPS / SPLITS * WARP_FEATURES;

// A step is 128 columns. A lane loads LOADS vectors of each of its two rows, of COLUMNS each.
constexpr int STEP_COLUMNS = 128, COLUMNS = 128 / WEIGHT_BITS, LOADS = WEIGHT_BITS / 4;
constexpr int BATCH = 4 / LOADS;

// Small groups are scaled as they are decoded. Others are scaled after each step, in float32.
constexpr bool PRESCALED = TABLE && GROUP < STEP_COLUMNS;
constexpr bool POSTSCALED = !PRESCALED && (TABLE || BLOCK_SCALES);
constexpr int VECTOR_GROUPS = GROUP < COLUMNS ? COLUMNS / GROUP : 1;
constexpr int SCALES = PRESCALED ? LOADS * VECTOR_GROUPS : 1;

using Half = Choice<is_same<Token, bf16>, bf16, f16>;  // FP16 holds every 8-bit code

// What a decoded 1 is worth.
constexpr float WEIGHT_UNIT = POWER<WEIGHT_BITS < 16 ? SHRINK<Half> : 0>;

struct Piece {
  int expert, row, rows;
};

DEVICE Piece piece_at(const Schedule& schedule, int index) {
  const Band band = band_of<ROWS>(schedule, index);
  const int skipped = (index - band.first_piece) * ROWS;
  return {band.expert, band.row + skipped, min(band.rows - skipped, ROWS)};
}

DEVICE int column_of(int step, int load) {
  return step * STEP_COLUMNS + (4 * load + lane_id() % 4) * COLUMNS;
}

// A lane's share of one step of one row of weights.
struct RowStep {
  Vector<u32, 4> codes[LOADS];
  Scale scales[SCALES];
  Zero zeros[SCALES];

  // Pair j of a load, as the tensor core takes it.
  template <class T = Weight> DEVICE u32 pair(int load, int j) const {
    if constexpr (BITS_OF<T> == 16) {
      return codes[load].words[j];
    } else {
      using Decode = Decoder<Half, T, ZEROS>;
      const int i = PRESCALED ? load * VECTOR_GROUPS + 2 * j / GROUP : 0;
      const float zero = ZEROS ? float(zeros[i]) : Code<T>::ZERO;
      const Decode decode(PRESCALED ? float(scales[i]) : 1.f, zero);
      return decode(codes[load].words[j / Decode::PAIRS], j % Decode::PAIRS);
    }
  }
};

struct WeightRow {
  const u8* codes;
  const Scale* scales;
  const Zero* zeros;
  int scale_stride, zero_stride;

  DEVICE WeightRow(const Weights& w, int expert, int feature)
      : codes(w.data + expert * w.expert_stride + i64(feature) * w.stride),
        scales(row_of<Scale>(w.scales, expert, TABLE ? feature : feature / w.scales.block_rows)),
        zeros(row_of<Zero>(w.zeros, expert, feature)),
        scale_stride(w.scales.group_stride),
        zero_stride(w.zeros.group_stride) {}

  // What lies from column `end` on reads as zeros.
  DEVICE RowStep load(int step, int end) const {
    RowStep loaded = {};
    UNROLL for (int load = 0; load < LOADS; ++load) {
      const int column = column_of(step, load);
      const u8* from = codes + u32(column) / 2 * (WEIGHT_BITS / 4);
      if (column < end) reinterpret_cast<uint4&>(loaded.codes[load]) = ptx::load_once(from);
    }
    UNROLL for (int i = 0; i < SCALES; ++i) {
      const u32 column = PRESCALED ? column_of(step, i / VECTOR_GROUPS) + i % VECTOR_GROUPS * GROUP
                                   : step * STEP_COLUMNS;
      const i64 group = column / GROUP;
      if ((TABLE || BLOCK_SCALES) && column < end) loaded.scales[i] = scales[group * scale_stride];
      if (ZEROS && column < end) loaded.zeros[i] = zeros[group * zero_stride];
    }
    return loaded;
  }
};

// Two FP8 codes in FP16. Unlike a Decoder, this keeps a NaN.
template <class T> DEVICE u32 converted(u16 codes) {
  const auto pair = __nv_cvt_fp8x2_to_halfraw2(codes, is_same<T, e4m3> ? __NV_E4M3 : __NV_E5M2);
  return reinterpret_cast<const u32&>(pair);
}

// A lane multiplies the codes of one token, and holds the sums of two. The last row repeats.
struct TokenRows {
  const Token* codes;
  const float* scales[2];

  DEVICE TokenRows(const Tokens& tokens, const Piece& piece) {
    const u32 token = token_of(tokens, piece.row + min(lane_id() / 4, piece.rows - 1));
    codes = reinterpret_cast<const Token*>(tokens.data + u64(token) * tokens.stride);
    UNROLL for (int i = 0; i < 2; ++i) {
      const int summed = __shfl_sync(ALL_LANES, token, 8 * (lane_id() % 4) + 4 * i);
      scales[i] = row_of<float>(tokens.scales, 0, summed);
    }
  }

  template <class T = Token>
  DEVICE void load(u32 (&pairs)[COLUMNS / 2], int column, int end) const {
    Vector<Token, COLUMNS> loaded = {};
    if (column < end) loaded = *reinterpret_cast<const Vector<Token, COLUMNS>*>(codes + column);
    UNROLL for (int j = 0; j < COLUMNS / 2; ++j) {
      if constexpr (BITS_OF<T> == 16) pairs[j] = loaded.words[j];
      else if constexpr (is_integer<T>) pairs[j] = Decoder<f16, T>(1.f)(loaded.words[j / 2], j % 2);
      else pairs[j] = converted<T>(loaded.words[j / 2] >> j % 2 * 16);
    }
  }
};

DEVICE void add_step(float (&sums)[4], const GemmParams& p, const RowStep (&weights)[2],
                     const TokenRows& tokens, int step, int end) {
  float products[2][4] = {};  // two chains, so that one's latency hides the other's
  UNROLL for (int load = 0; load < LOADS; ++load) {
    u32 pairs[COLUMNS / 2];
    tokens.load(pairs, column_of(step, load), end);
    UNROLL for (int j = 0; j < COLUMNS / 2; j += 2) {
      const Fragment a = {weights[0].pair(load, j), weights[1].pair(load, j),
                          weights[0].pair(load, j + 1), weights[1].pair(load, j + 1)};
      ptx::mma<Half, Half>(products[j / 2 % 2], a, pairs + j);
    }
  }
  float by_token[2] = {1.f, 1.f};
  if (TOKEN_BITS == 8)
    UNROLL for (int i = 0; i < 2; ++i)
      by_token[i] = tokens.scales[i][i64(step) * p.tokens.scales.group_stride];
  UNROLL for (int i = 0; i < 4; ++i) {
    const float by_row = POSTSCALED ? float(weights[i / 2].scales[0]) : 1.f;
    sums[i] += (products[0][i] + products[1][i]) * WEIGHT_UNIT * by_row * by_token[i % 2];
  }
}

DEVICE void store(const GemmParams& p, const Piece& piece, int feature, const float (&sums)[4]) {
  const Activation<Kind(ACTIVATION)> activation(p.activation, piece.expert);
  UNROLL for (int i = 0; i < 2; ++i) {
    const int local = 2 * (lane_id() % 4) + i, row = piece.row + local;
    if (local >= piece.rows) break;
    Result* out = static_cast<Result*>(p.out.data) + i64(row) * p.out.stride;
    const int next = GATED ? feature : feature + 8;
    const float upper = finish_sum(p, piece.expert, 0, feature, row, sums[i]);
    const float lower = finish_sum(p, piece.expert, 1, next, row, sums[2 + i]);
    const float first = GATED ? activation(upper, lower) : activation(upper);
    if (feature < p.features) out[feature] = Result(first);
    if (!GATED && next < p.features) out[next] = Result(activation(lower));
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, RESIDENT)
void gemv(const __grid_constant__ GemmParams p) {
  __shared__ float4 partials[2][WARPS][32];
  if (!p.schedule.early) ptx::griddep_wait();
  ptx::griddep_launch_dependents();

  const int warp = uniform(threadIdx.x / 32), split = warp % SPLITS;
  const int steps = ceil_div(p.columns, STEP_COLUMNS);
  const int first_step = steps * split / SPLITS, last_step = steps * (split + 1) / SPLITS;
  const int end = min(last_step * STEP_COLUMNS, p.columns);
  const u32 per_piece = ceil_div(p.features, BLOCK_FEATURES);
  Piece next = piece_at(p.schedule, blockIdx.x / per_piece);
  const u32 jobs = per_piece * piece_count<ROWS>(p.schedule);
  bool waited = !p.schedule.early;

  for (u32 job = blockIdx.x, turn = 0; job < jobs; job += gridDim.x, turn ^= 1) {
    const Piece piece = next;
    next = piece_at(p.schedule, (job + gridDim.x) / per_piece);
    const int first_feature = job % per_piece * BLOCK_FEATURES + warp / SPLITS * WARP_FEATURES;
    const int feature = first_feature + lane_id() / 4;
    const WeightRow rows[2] = {
        {p.halves[0], piece.expert, min(feature, p.features - 1)},
        {p.halves[1], piece.expert, min(GATED ? feature : feature + 8, p.features - 1)}};
    const TokenRows tokens(p.tokens, piece);

    float sums[4] = {};
    NO_UNROLL for (int step = first_step; step < last_step; step += BATCH) {
      RowStep weights[BATCH][2];
      UNROLL for (int i = 0; i < BATCH; ++i)
        UNROLL for (int row = 0; row < 2; ++row) weights[i][row] = rows[row].load(step + i, end);
      if (!waited) ptx::griddep_wait();  // the first weights load while the last kernel ends
      waited = true;
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (i == 0 || step + i < last_step) add_step(sums, p, weights[i], tokens, step + i, end);
    }

    if (SPLITS > 1) {
      partials[turn][warp][lane_id()] = {sums[0], sums[1], sums[2], sums[3]};
      __syncthreads();
      if (split > 0) continue;
      UNROLL for (int i = 1; i < SPLITS; ++i) {
        const float4 part = partials[turn][warp + i][lane_id()];
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
      }
    }
    store(p, piece, feature, sums);
  }
  if (!waited) ptx::griddep_wait();  // or the next kernel could overtake the last
}
