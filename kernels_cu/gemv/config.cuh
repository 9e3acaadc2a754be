// The compile-time settings of gemv.cu. The host chooses them in cumoe/gpu/gemm/config.py.
#pragma once
#include "common/ids.cuh"
#include "gemm/params.cuh"

struct GemvConfig : MatmulConfig {
  IdConfig ids;     // how to read the ids, if `planless`
  int id_rounds;    // there are at most 32 times so many of them
  bool is_guest;    // of another product's launch: see gemv.cu. It has one row block, in one wave
  bool invariant;   // it gives the bits of gemm.cu: see mma.cuh
  int rows;         // the most token rows in a row block: 4, 8 or 16
  int cluster_k;    // the CTAs of a cluster that share a panel's K, or 1
  int warps;        // of a CTA
  int warps_k;      // the warps of a set, which take neighbouring k-blocks of one panel
  int rings;        // so many of the first warps have a ring, and no other may have any work
  int stages;       // of a ring. Each holds one k-block of a panel
  int prefetched;   // the iterations that a batched product brings to L2 before it waits
  int max_panels;   // the most panels in a job
  int fixed_bytes;  // the shared memory that comes before the tokens

  // The 8-bit codes that 16-bit tokens are quantized to here, or else `token`.
  Element token_code;

  int warp_sets = warps / warps_k;

  // Whether it is the first or the second GEMM of a layer with no plan. Only the first gathers.
  bool leads = planless && gather, follows = planless && !gather;

  // A panel is two subtiles of 8 rows of weights, and covers so many features of the output.
  int panel_features = gated ? 8 : 16;

  // A k-block is `block_k` columns: so many 16-byte `chunks` of each row of weights, with
  // `block_groups` groups of scales.
  int chunks = interleaved ? 4 : 8, block_k = chunks * 128 / weight.bits;
  int block_groups = group < block_k ? block_k / group : 1;

  // An MMA takes 8 tokens, so a row block needs so many.
  int mma_tiles = (rows + 7) / 8;

  // Whether the kernel quantizes the tokens, and whether they have 8 bits and scales by then.
  bool quantizes = token_code.bits != token.bits, byte_tokens = token_code.bits == 8;

  // Where gemm.cu promotes FP16 products, so does this. Other weights are scaled as they are
  // decoded, which is what gemm.cu does, if the bits must match or a k-block has several scales.
  // Otherwise each k-block's products are scaled, in float32.
  bool promotes_spans = promoted && !byte_tokens;
  bool prescaled = !promotes_spans && (invariant || table_scales && group < block_k);

  // FP8 weights that need no scaling become FP16 by one instruction a pair. So they are multiplied
  // in FP16 if that holds the tokens exactly, as it does all 8-bit codes.
  bool converted = weight.bits == 8 && !weight.is_integer && !prescaled &&
                   (byte_tokens || token.mantissa == FP16.mantissa);

  // What the tensor core multiplies, and so the type of the tokens in shared memory. That has 16
  // bits, except that an invariant kernel leaves 8-bit tokens as they are.
  Element multiplied = invariant && byte_tokens ? token_code
                       : weight.bits == 16       ? weight
                       : converted               ? FP16
                       : byte_tokens             ? BF16
                                                 : token;
};

// A barrier for the warps of a product. A guest may have only some of the CTA's.
template <GemvConfig C> DEVICE void sync_warps() { ptx::bar_sync<C.is_guest, 32 * C.warps>(); }
