// A job's columns of its piece's tokens, in shared memory as values of type T. Tokens of 8 bits
// keep their codes, which 16 bits hold exactly too, and have a scale for each 128 columns.
//
// Constants: Rounded, the codes that 16-bit tokens are quantized to here, with dynamic scales by
// row or, if TOKEN_GROUPS, by group. For no such step it is Token.
#pragma once
#include "gemv/job.cuh"
#include "ptx/copy.cuh"
#include "common/quantizer.cuh"

constexpr bool ROUNDS = !is_same<Rounded, Token>, SCALED = ROUNDS || TOKEN_BITS == 8;

using TokenQuantizer = Quantizer<is_same<Rounded, i8>     ? CodeType::int8
                                 : is_same<Rounded, e5m2> ? CodeType::e5m2
                                                          : CodeType::e4m3,
                                 ScaleType::float32>;
constexpr float LARGEST = is_same<Rounded, i8> ? 127.f : is_same<Rounded, e5m2> ? 57344.f : 448.f;

// ThinPipeline in cumoe/gpu/gemm/config.py sizes it. Rows are padded with zeros to whole spans.
template <class T> class StagedTokens {
  static constexpr int SPAN = 32 * 8, BATCH = 4;
  const int spans;
  float (*const scales)[ROWS];
  T* const values;

  using Codes = TokenQuantizer::Code::Codes;

  static DEVICE void put(T* to, const Codes& codes) {
    if constexpr (sizeof(T) == 1) *reinterpret_cast<Codes*>(to) = codes;
    else *reinterpret_cast<Eight<T>*>(to) = narrow<T>(TokenQuantizer::Code::decode(codes));
  }

  static DEVICE const Token* source(const GemmParams& p, const Job& job, int index) {
    const u64 token = token_of(p.tokens, job.piece.row(index));
    return reinterpret_cast<const Token*>(p.tokens.data + token * p.tokens.stride);
  }

  // Calls `use(column, eight tokens)` in whole warps. A batch of loads is in flight at once.
  template <class Use> DEVICE void for_each_eight(const Token* row, int columns, Use use) const {
    NO_UNROLL for (int first = threadIdx.x / 32; first < spans; first += BATCH * WARPS) {
      const auto column = [&](int i) { return (first + i * WARPS) * SPAN + 8 * lane_id(); };
      Eight<Token> loaded[BATCH] = {};
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (column(i) < columns) loaded[i] = reinterpret_cast<const Eight<Token>&>(row[column(i)]);
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (first + i * WARPS < spans) use(column(i), loaded[i]);
    }
  }

  DEVICE float row_amax(const Token* row, int columns, float (&by_warp)[WARPS]) const {
    float amax = AMAX_FLOOR;
    for_each_eight(row, columns, [&](int, const auto& x) { amax = amax_of(widen(x), amax); });
    amax = lanes_max<32>(amax);
    if (lane_id() == 0) by_warp[threadIdx.x / 32] = amax;
    __syncthreads();
    return lanes_max<WARPS>(by_warp[lane_id() % WARPS]);
  }

 public:
  const int rows;

  DEVICE StagedTokens(void* memory, const Job& job)
      : spans(ceil_div(job.steps * STEP_COLUMNS, SPAN)),
        scales(static_cast<float(*)[ROWS]>(memory)),
        values(reinterpret_cast<T*>(scales + 2 * spans)),
        rows(job.piece.rows) {}

  // Rows of bytes take turns, 16 at a time, as wgmma reads them. It always reads eight rows.
  DEVICE T* at(int index, u32 column = 0) const {
    if (sizeof(T) == 1) return values + (column / 16 * rows + index) * 16 + column % 16;
    return values + index * (spans * SPAN + 8) + column;
  }

  DEVICE const float* scales_at(u32 column) const { return scales[column / 128]; }

  // The whole block calls these two. Tokens that need no work are one group of copies.
  DEVICE void start(const GemmParams& p, const Job& job) const {
    if (SCALED) return;
    // The warps form a crew for each row, or as many as there can be.
    const u32 shift = 32 - __clz(min(job.piece.rows, WARPS) - 1), warp = threadIdx.x / 32;
    const int first = (warp >> shift) * SPAN + 8 * lane_id(), stride = (WARPS >> shift) * SPAN;
    NO_UNROLL for (int index = warp & (1 << shift) - 1; index < job.piece.rows; index += WARPS) {
      const Token* from = source(p, job, index) + job.first_step * STEP_COLUMNS;
      const int columns = p.columns - job.first_step * STEP_COLUMNS;
      NO_UNROLL for (int column = first; column < spans * SPAN; column += stride)
        ptx::cp_async_16(at(index) + column, from + column, column < columns ? 16 : 0);
    }
    ptx::cp_async_commit();
  }

  DEVICE void finish(const GemmParams& p, const Job& job, float (&amaxes)[ROWS][WARPS]) const {
    static_assert(!SCALED || TEAM == 1);
    NO_UNROLL for (int index = 0; SCALED && index < job.piece.rows; ++index) {
      const Token* from = source(p, job, index);
      const float whole = ROUNDS && !TOKEN_GROUPS ? row_amax(from, p.columns, amaxes[index]) : 0.f;
      // The last warps have the fewest codes to load.
      const u32 token = token_of(p.tokens, job.piece.row(index));
      const float* given = row_of<float>(p.tokens.scales, 0, token);
      const int groups = TOKEN_BITS == 8 ? ceil_div(u32(p.columns), 128) : 0;
      for (int group = 32 * WARPS - 1 - threadIdx.x; group < groups; group += 32 * WARPS)
        scales[group][index] = given[i64(group) * p.tokens.scales.group_stride];
      for_each_eight(from, p.columns, [&](int column, const Eight<Token>& x) {
        Codes codes;
        if constexpr (ROUNDS) {
          const float amax = TOKEN_GROUPS ? lanes_max<16>(amax_of(widen(x))) : whole;
          const float scale = TokenQuantizer(1.f / LARGEST).scale_for(amax);
          codes = TokenQuantizer::encode(x, ptx::rcp_rn(scale));
          if (column % 128 == 0) scales[column / 128][index] = scale;
        } else {
          codes = reinterpret_cast<const Codes&>(x);
        }
        put(at(index, column), codes);
      });
    }
    if (HOPPER && sizeof(T) == 1) ptx::fence_proxy_async();
    __syncthreads();
  }
};
