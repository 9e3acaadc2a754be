// out[rows[t, j]] = x[t] for each of a few pairs of arrays, skipping rows that out lacks.
// Reference: cumoe.reference.dispatch.
//
// Rows are moved as words, whatever they hold. One warp owns a strip of one token. It reads that
// once, if any of the token's slots is live, and writes it to each of their rows. It is bound by
// memory.

struct DispatchConfig {
  int lane_words;  // the words of a strip that each lane has, whose loads are all in flight at once
};

constexpr DispatchConfig C = SETTINGS;

struct DispatchPair {
  const u8* x;
  u8* out;
  i64 x_stride, row_bytes;
  int word_bytes;  // a power of two that divides every row's address and length
  int strips;
};

struct DispatchParams {
  DispatchPair pairs[4];
  const int* rows;
  const int* sources;  // the row of x that stands for each token, or null for its own
  int tokens, k, strips, out_rows;
};

template <class Word>
DEVICE void copy_strip(const DispatchParams& p, const DispatchPair& pair, i64 token, int strip) {
  const i64 first = (i64(strip) * 32 * C.lane_words + lane_id()) * sizeof(Word);
  const auto exists = [&](int i) { return first + 32 * i * sizeof(Word) < pair.row_bytes; };
  const u8* from = pair.x + (p.sources ? p.sources[token] : token) * pair.x_stride + first;
  NO_UNROLL for (int base = 0; base < p.k; base += 32) {
    const int j = base + lane_id(), row = j < p.k ? p.rows[token * p.k + j] : -1;
    u32 live = __ballot_sync(ALL_LANES, u32(row) < p.out_rows);
    Word words[C.lane_words];
    UNROLL for (int i = 0; i < C.lane_words; ++i)
      if (live && exists(i)) words[i] = reinterpret_cast<const Word*>(from)[32 * i];
    for (; live; live &= live - 1) {
      u8* to = pair.out + __shfl_sync(ALL_LANES, row, __ffs(live) - 1) * pair.row_bytes + first;
      UNROLL for (int i = 0; i < C.lane_words; ++i)
        if (exists(i)) reinterpret_cast<Word*>(to)[32 * i] = words[i];
    }
  }
}

extern "C" __global__ void dispatch(const __grid_constant__ DispatchParams p) {
  const u64 warp = u64(blockIdx.x) * (blockDim.x / 32) + uniform(threadIdx.x / 32);
  const i64 token = warp / p.strips;
  int strip = warp % p.strips, index = 0;
  while (strip >= p.pairs[index].strips) strip -= p.pairs[index++].strips;
  ptx::griddep_launch_and_wait();
  if (token >= p.tokens) return;

  const DispatchPair& pair = p.pairs[index];
  switch (pair.word_bytes) {
    case 16: return copy_strip<uint4>(p, pair, token, strip);
    case 8: return copy_strip<uint2>(p, pair, token, strip);
    case 4: return copy_strip<u32>(p, pair, token, strip);
    case 2: return copy_strip<u16>(p, pair, token, strip);
    default: return copy_strip<u8>(p, pair, token, strip);
  }
}
