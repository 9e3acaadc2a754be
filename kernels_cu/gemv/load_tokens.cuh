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

// gemv_shared_bytes in cumoe/gpu/gemm/config.py adds up the same sizes.
template <GemvConfig C> class StagedTokens {
  using Token = Type<C.token>;
  using T = Type<C.multiplied>;
  using Codec = CodeCodec<C.token_code>;
  using Codes = typename Codec::Codes;
  using Amaxes = float[C.rows][C.warps];

  // A strip is the columns that a warp moves at once. Rows are padded with zeros to whole strips.
  static constexpr int STRIP = 32 * 8;
  const int strips;
  float (*const scales)[C.rows];
  T* const values;

  static DEVICE const Token* source(const GemmParams& p, const Job<C>& job, int index) {
    const u64 token = token_of<C>(p.tokens, job.block.row(index));
    return reinterpret_cast<const Token*>(p.tokens.data + token * p.tokens.stride);
  }

  // Calls `use(column, eight values)` for so many strips of a row, in whole warps, beginning with
  // warp `turn`. Each thread has several loads in flight at once.
  static DEVICE void for_each_eight(const Token* row, int strips, int columns, int turn, auto use) {
    constexpr int IN_FLIGHT = 4;
    const int own = (threadIdx.x / 32 - turn) % C.warps;
    NO_UNROLL for (int first = own; first < strips; first += IN_FLIGHT * C.warps) {
      const auto column = [&](int i) { return (first + i * C.warps) * STRIP + 8 * lane_id(); };
      Eight<Token> loaded[IN_FLIGHT] = {};
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
        if (column(i) < min(columns, strips * STRIP))
          loaded[i] = reinterpret_cast<const Eight<Token>&>(row[column(i)]);
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * C.warps < strips) use(column(i), loaded[i]);
    }
  }

  // Calls `use(index, first column, stride)` for the rows of which this thread copies a part. The
  // warps are divided among the rows, whose number is rounded up to a power of two.
  DEVICE void for_each_own_row(auto use) const {
    const u32 shift = 32 - __clz(min(rows, C.warps) - 1), warp = threadIdx.x / 32;
    NO_UNROLL for (int index = warp & (1 << shift) - 1; index < rows; index += C.warps)
      use(index, (warp >> shift) * STRIP + 8 * lane_id(), (C.warps >> shift) * STRIP);
  }

  // Leaves each warp's part of the amax of each whole row.
  DEVICE void find_amaxes(const GemmParams& p, const Job<C>& job, Amaxes& amaxes) const {
    constexpr bool IS_HERE = COPIED && C.cluster_k == 1;
    if (IS_HERE) sync_warps<C>();
    NO_UNROLL for (int index = 0; index < rows; ++index) {
      const Token* row = IS_HERE ? reinterpret_cast<Token*>(at(index)) : source(p, job, index);
      float amax = AMAX_FLOOR;
      const auto take = [&](int, const Eight<Token>& x) { amax = amax_of<C.token_code>(x, amax); };
      for_each_eight(row, ceil_div(p.columns, STRIP), p.columns, 0, take);
      amaxes[index][threadIdx.x / 32] = warp_max(amax);
    }
    sync_warps<C>();
  }

  // Stages eight codes of a row, and if it makes them, their scale. The whole warp calls it.
  DEVICE void stage(int index, u32 column, const Eight<Token>& x, const Amaxes& amaxes) const {
    Codes codes;
    if constexpr (C.quantizes) {
      const float amax = C.token_groups ? half_warp_max(amax_of<C.token_code>(x))
                                        : warp_max(amaxes[index][lane_id() % C.warps]);
      const float scale = Quantizer<C.token_code, FP32, C.power_scales>().scale_for(amax);
      codes = Quantizer<C.token_code>::encode(x, ptx::rcp_rn(scale));
      scales[column / 128][index] = scale;
    } else {
      codes = reinterpret_cast<const Codes&>(x);
    }
    T* to = at(index, column);
    if constexpr (sizeof(T) == 1) *reinterpret_cast<Codes*>(to) = codes;
    else *reinterpret_cast<Eight<T>*>(to) = narrow<T>(Codec::decode(codes));
  }

  // Stages a row that `start` has not copied, with any scales that it has.
  DEVICE void load_row(const GemmParams& p, const Job<C>& job, int index, Amaxes& amaxes) const {
    const int skipped = job.first_k_block * C.block_k, columns = p.columns - skipped;
    if constexpr (!C.quantizes) {  // The last threads have the fewest codes to load.
      const u32 token = token_of<C>(p.tokens, job.block.row(index));
      const float* theirs = row_of<float>(p.tokens.scales, 0, token);
      const int groups = min(ceil_div(u32(columns), 128), 2 * strips);
      for (int group = 32 * C.warps - 1 - threadIdx.x; group < groups; group += 32 * C.warps)
        scales[group][index] = theirs[i64(skipped / 128 + group) * p.tokens.scales.group_stride];
    }
    for_each_eight(source(p, job, index) + skipped, strips, columns, index * strips,
                   [&](int column, const Eight<Token>& x) { stage(index, column, x, amaxes); });
  }

 public:
  // Whether `start` copies them.
  static constexpr bool COPIED = sizeof(Token) == 2 && sizeof(T) == 2;
  const int rows;

  DEVICE StagedTokens(void* memory, const Job<C>& job)
      : strips(ceil_div(job.k_blocks * C.block_k, STRIP)),
        scales(static_cast<float(*)[C.rows]>(memory)),
        values(reinterpret_cast<T*>(scales + 2 * strips)),
        rows(job.block.rows) {}

  // 16-bit rows lie 16 bytes more than their length apart, so that they start in different banks.
  // 8-bit rows alternate every 16 bytes, which is wgmma's layout with no swizzle. That always reads
  // eight rows, and what it finds past the real ones is never stored.
  DEVICE T* at(int index, u32 column = 0) const {
    if (sizeof(T) == 1) return values + (column / 16 * rows + index) * 16 + column % 16;
    return values + index * (strips * STRIP + 8) + column;
  }

  // Each row's scale at a column.
  DEVICE const float* scales_at(u32 column) const { return scales[column / 128]; }

  // Starts to copy 16-bit tokens, as one group of cp.async. The whole CTA calls it.
  DEVICE void start(const GemmParams& p, const Job<C>& job) const {
    if (!COPIED) return;
    const int skipped = job.first_k_block * C.block_k;
    for_each_own_row([&](int index, int first, int stride) {
      const Token* from = source(p, job, index) + skipped;
      NO_UNROLL for (int column = first; column < strips * STRIP; column += stride)
        ptx::cp_async_16(at(index) + column, from + column, skipped + column < p.columns ? 16 : 0);
    });
    ptx::cp_async_commit();
  }

  // Stages any 8-bit codes, and then waits for the whole CTA. Each thread must have waited for the
  // copies of its `start`, which are the ones that it quantizes.
  DEVICE void finish(const GemmParams& p, const Job<C>& job, Amaxes& amaxes) const {
    if constexpr (C.quantizes && !C.token_groups) find_amaxes(p, job, amaxes);
    if constexpr (C.byte_tokens && COPIED)
      for_each_own_row([&](int index, u32 first, u32 stride) {
        NO_UNROLL for (u32 column = first; column < strips * STRIP; column += stride)
          stage(index, column, *reinterpret_cast<Eight<Token>*>(at(index, column)), amaxes);
      });
    else if constexpr (C.byte_tokens)
      NO_UNROLL for (int index = 0; index < rows; ++index) load_row(p, job, index, amaxes);
    if (C.hopper && sizeof(T) == 1) ptx::fence_proxy_async();  // for wgmma
    sync_warps<C>();
  }
};
