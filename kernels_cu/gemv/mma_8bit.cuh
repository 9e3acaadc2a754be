// The PanelMma of an invariant kernel whose tokens have 8 bits.
//
// FP8 tensor cores round their sums as no other unit does, so the bits of gemm.cu can only be had
// from the same instruction. This gives it the 8-bit codes, and does the rest in the order of
// gemm/mainloop.cuh, operation for operation. On Hopper that instruction is wgmma, so four warps
// share each MMA, with a panel each. A k-block is always 128 columns here, or four MMAs.
#pragma once
#include "gemm/small_groups.cuh"
#include "gemv/mma.cuh"
#include "ptx/wgmma.cuh"

template <GemvConfig C> requires(C.multiplied.bits == 8) class PanelMma<C> {
  static_assert(C.rows <= 4, "a lane holds the scales of tokens 0 and 1, or 2 and 3");
  static constexpr Element WEIGHT = C.interleaved ? C.multiplied : C.weight;  // once decoded
  static constexpr bool MX = C.weight == E2M1;

  const StagedTokens<C>& tokens;
  const u32 lane = kept(lane_id()), codes = ldmatrix_place<C>(), row = kept(lane / 4);
  const u32 rows = uniform(tokens.rows), first_place = uniform(ptx::place_of(tokens.at(0)));
  Type<C.multiplied.is_integer ? INT32 : FP32> products[4] = {};
  float units[2] = {};    // what a product of each subtile is worth
  float token_scales[2];  // of the k-block, or of the whole row

  DEVICE void read_scales(const Rings<C>& rings, int stage, int column) {
    UNROLL for (int j = 0; j < 2; ++j)
      units[j] = byte_unit<C.weight>(MX ? 1.f : scale_in(rings, stage, 0, j, row));
    UNROLL for (int i = 0; i < 2; ++i) token_scales[i] = tokens.scales_at(column)[lane % 2 * 2 + i];
  }

  // Reads the weights of MMA k, which are 32 columns.
  DEVICE void read_weights(Fragment& to, const Rings<C>& rings, int stage, int k) const {
    if constexpr (C.interleaved) {
      UNROLL for (int j = 0; j < 2; ++j) {
        const ByteDecoder<C.weight> decode(rings.scales[stage].at[MX ? k : 0][j][MX ? row : 0]);
        const uint4& chunk = rings.codes[stage][j][chunk_place<C>(row, k)];
        const uint2 decoded = decode(codes_for_bytes(chunk, lane));
        to[j] = decoded.x, to[2 + j] = decoded.y;
      }
    } else {
      ptx::ldmatrix(to, rings.codes[stage][0] + (codes ^ 2 * k));
    }
  }

  // One MMA, by two chunks of the tokens. Unless `add`, it overwrites the products.
  DEVICE void multiply(const Fragment& weights, u32 chunk, bool add) {
    if constexpr (C.hopper) {
      const u64 place = ptx::descriptor(first_place + chunk * rows, rows);
      ptx::wgmma<WEIGHT, C.multiplied, 8>(products, weights, place, add);
    } else {
      u32 words[2];
      UNROLL for (int i = 0; i < 2; ++i)
        words[i] = reinterpret_cast<const u32*>(tokens.at(row, 16 * (chunk + i)))[lane % 4];
      if (!add) products[0] = products[1] = products[2] = products[3] = 0;
      ptx::mma<WEIGHT, C.multiplied>(products, weights, words);
    }
  }

  // Adds any small groups of a k-block, and leaves zeros in their place.
  DEVICE void take_out_small_groups(float* acc, Rings<C>& rings, int stage, int column) const {
    const u32 exponents = reinterpret_cast<const u32*>(&rings.scales[stage])[lane % 16];
    if (!any_small_scale(exponents, true)) return;
    const bool has_products = any_small_scale(exponents, false);
    NO_UNROLL for (int group = 0; group < C.block_groups; ++group, column += 32) {
      SmallGroup<C> small;
      UNROLL for (int j = 0; j < 2; ++j)
        small.take(j, rings.codes[stage][j][chunk_place<C>(row, group)],
                   scale_in<e8m0>(rings, stage, group, j, row));
      if (has_products)
        small.add(acc, tokens.at(row, column), tokens.at(row, column + 16), token_scales);
    }
    __syncwarp();
  }

 public:
  DEVICE PanelMma(const StagedTokens<C>& tokens) : tokens(tokens) {}

  DEVICE void start_k_block(auto& acc, Rings<C>& rings, int stage, int column) {
    read_scales(rings, stage, column);
    const u32 chunk = uniform(column / 16);
    if constexpr (MX) take_out_small_groups(acc[0], rings, stage, column);
    Fragment weights[4];
    UNROLL for (int k = 0; k < 4; ++k) read_weights(weights[k], rings, stage, k);
    UNROLL for (auto& product : products) ptx::pin(product);
    UNROLL for (int k = 0; k < 4; ++k) {
      // With a fence of its own, each MMA starts as soon as its weights are decoded.
      if (C.hopper && (k == 0 || C.interleaved)) ptx::wgmma_fence();
      multiply(weights[k], chunk + 2 * k, k > 0 || !C.promoted && chunk > 0);
    }
    if (C.hopper) ptx::wgmma_commit();
  }

  DEVICE void end_k_block(auto& acc) {
    if (C.hopper) ptx::wgmma_wait<0>();
    UNROLL for (int i = 0; i < 4; ++i) {
      ptx::pin(products[i]);
      const float factor = units[i / 2] * (C.token_groups ? token_scales[i % 2] : 1.f);
      if (C.promoted) acc[0][i] += factor * products[i];
    }
  }

  DEVICE void end_panel(auto& acc) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      if (!C.promoted) acc[0][i] = products[i];
      if (!C.token_groups) acc[0][i] *= token_scales[i % 2];
    }
  }
};
