// A job's tokens in shared memory, where all its columns stay for the whole job.
//
// They are stored in the type that the tensor core multiplies. 16-bit tokens are just copied. 8-bit
// codes are widened to 16 bits, which is exact, unless the kernel is invariant, and keep a scale
// for each 128 columns. If C.quantizes, each CTA first makes those codes from 16-bit tokens, with
// dynamic scales by row or by group, which saves the launch of a quantizer. It does so in place,
// from a copy that was asked for before the weights.
#pragma once
#include "common/quantizer.cuh"
#include "gemv/job.cuh"

// GemvPipeline.shared_bytes in cumoe/gpu/gemm/config.py adds up the same sizes.
template <GemvConfig C> class StagedTokens {
  using Token = Type<C.token>;
  using T = Type<C.multiplied>;
  using Codec = CodeCodec<C.rounded>;
  using Codes = typename Codec::Codes;

  // A span is the columns that a warp moves at once. Rows are padded with zeros to whole spans.
  static constexpr int SPAN = 32 * 8;
  const int spans;
  float (*const scales)[C.rows];
  T* const values;

  static DEVICE const Token* source(const GemmParams& p, const Job<C>& job, int index) {
    const u64 token = token_of<C>(p.tokens, job.block.row(index));
    return reinterpret_cast<const Token*>(p.tokens.data + token * p.tokens.stride);
  }

  // Calls `use(column, eight values)` for so many spans of a row, in whole warps, beginning with
  // warp `turn`. Each thread has a batch of loads in flight at once.
  static DEVICE void for_each_eight(const Token* row, int spans, int columns, int turn, auto use) {
    constexpr int BATCH = 4;
    const int own = (threadIdx.x / 32 - turn) % C.warps;
    NO_UNROLL for (int first = own; first < spans; first += BATCH * C.warps) {
      const auto column = [&](int i) { return (first + i * C.warps) * SPAN + 8 * lane_id(); };
      Eight<Token> loaded[BATCH] = {};
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (column(i) < min(columns, spans * SPAN))
          loaded[i] = reinterpret_cast<const Eight<Token>&>(row[column(i)]);
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (first + i * C.warps < spans) use(column(i), loaded[i]);
    }
  }

  DEVICE float row_amax(const Token* row, int columns, float* by_warp) const {
    float amax = AMAX_FLOOR;
    const auto take = [&](int, const auto& x) { amax = amax_of(widen(x), amax); };
    for_each_eight(row, ceil_div(columns, SPAN), columns, 0, take);
    amax = lanes_max<32>(amax);
    if (lane_id() == 0) by_warp[threadIdx.x / 32] = amax;
    sync_warps<C>();
    return lanes_max<C.warps>(by_warp[lane_id() % C.warps]);
  }

  // Stages the codes and the scales of one row. `by_warp` is scratch for its amax.
  DEVICE void stage_codes(const GemmParams& p, const Job<C>& job, int index, float* by_warp) const {
    const int skipped = job.first_k_block * C.block_k, columns = p.columns - skipped;
    const Token* given = source(p, job, index);
    const Token* from = COPIED ? reinterpret_cast<Token*>(at(index)) : given + skipped;
    float whole = 0;
    if (C.quantizes && !C.token_groups)
      whole = row_amax(C.cluster_k > 1 ? given : from, p.columns, by_warp);
    if constexpr (!C.quantizes) {  // The last threads have the fewest codes to load.
      const u32 token = token_of<C>(p.tokens, job.block.row(index));
      const float* theirs = row_of<float>(p.tokens.scales, 0, token);
      const int groups = min(ceil_div(u32(columns), 128), 2 * spans);
      for (int group = 32 * C.warps - 1 - threadIdx.x; group < groups; group += 32 * C.warps)
        scales[group][index] = theirs[i64(skipped / 128 + group) * p.tokens.scales.group_stride];
    }
    for_each_eight(from, spans, columns, index * spans, [&](int column, const Eight<Token>& x) {
      Codes codes;
      if constexpr (C.quantizes) {
        const float amax = C.token_groups ? lanes_max<16>(amax_of(widen(x))) : whole;
        const float scale = Quantizer<C.rounded, FP32, C.power_scales>().scale_for(amax);
        codes = Quantizer<C.rounded>::encode(x, ptx::rcp_rn(scale));
        if (column % 128 == 0) scales[column / 128][index] = scale;
      } else {
        codes = reinterpret_cast<const Codes&>(x);
      }
      T* to = at(index, column);
      if constexpr (sizeof(T) == 1) *reinterpret_cast<Codes*>(to) = codes;
      else *reinterpret_cast<Eight<T>*>(to) = narrow<T>(Codec::decode(codes));
    });
  }

 public:
  // Whether `start` copies them.
  static constexpr bool COPIED = sizeof(Token) == 2 && sizeof(T) == 2;
  const int rows;

  DEVICE StagedTokens(void* memory, const Job<C>& job)
      : spans(ceil_div(job.k_blocks * C.block_k, SPAN)),
        scales(static_cast<float(*)[C.rows]>(memory)),
        values(reinterpret_cast<T*>(scales + 2 * spans)),
        rows(job.block.rows) {}

  // 16-bit rows lie 16 bytes more than their length apart, so that they start in different banks.
  // 8-bit rows alternate every 16 bytes, which is wgmma's layout with no swizzle. That always reads
  // eight rows, and what it finds past the real ones is never stored.
  DEVICE T* at(int index, u32 column = 0) const {
    if (sizeof(T) == 1) return values + (column / 16 * rows + index) * 16 + column % 16;
    return values + index * (spans * SPAN + 8) + column;
  }

  // Each row's scale at a column.
  DEVICE const float* scales_at(u32 column) const { return scales[column / 128]; }

  // Starts to copy 16-bit tokens, as one group of cp.async. The whole CTA calls it.
  DEVICE void start(const GemmParams& p, const Job<C>& job) const {
    if (!COPIED) return;
    // The warps are divided among the rows, whose number is rounded up to a power of two.
    const u32 shift = 32 - __clz(min(job.block.rows, C.warps) - 1), warp = threadIdx.x / 32;
    const int first = (warp >> shift) * SPAN + 8 * lane_id(), stride = (C.warps >> shift) * SPAN;
    NO_UNROLL for (int index = warp & (1 << shift) - 1; index < job.block.rows; index += C.warps) {
      const Token* from = source(p, job, index) + job.first_k_block * C.block_k;
      const int columns = p.columns - job.first_k_block * C.block_k;
      NO_UNROLL for (int column = first; column < spans * SPAN; column += stride)
        ptx::cp_async_16(at(index) + column, from + column, column < columns ? 16 : 0);
    }
    ptx::cp_async_commit();
  }

  // Stages any 8-bit codes, and then waits for the whole CTA. Each thread must have waited for the
  // copies of its `start`.
  DEVICE void finish(const GemmParams& p, const Job<C>& job, float (*amaxes)[C.warps]) const {
    if (C.byte_tokens && COPIED) sync_warps<C>();
    if constexpr (C.byte_tokens)
      NO_UNROLL for (int i = 0; i < job.block.rows; ++i) stage_codes(p, job, i, amaxes[i]);
    if (C.hopper && sizeof(T) == 1) ptx::fence_proxy_async();  // for wgmma
    sync_warps<C>();
  }
};
