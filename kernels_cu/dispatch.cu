// out[r] = x[slots[r] / k], leaving alone the rows whose slot is negative.
// Rows are moved as words, whatever they hold. One warp owns a span of one row of out.
// Memory bound: each lane has LANE_WORDS loads in flight. Reference: cumoe.reference.dispatch.
//
// Expects WORD_BYTES, a power of two that divides every row's address and length, and LANE_WORDS.
#include "ptx/grid.cuh"

template <int BYTES> struct WordOf;
template <> struct WordOf<1> { using type = u8; };
template <> struct WordOf<2> { using type = u16; };
template <> struct WordOf<4> { using type = u32; };
template <> struct WordOf<8> { using type = uint2; };
template <> struct WordOf<16> { using type = uint4; };
using Word = WordOf<WORD_BYTES>::type;

struct DispatchParams {
  const Word* x;
  const int* slots;
  Word* out;
  i64 x_stride, words;
  int rows, k, spans;
};

extern "C" __global__ void dispatch(const __grid_constant__ DispatchParams p) {
  const u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const u32 row = warp / p.spans;
  const i64 first = i64(warp % p.spans) * 32 * LANE_WORDS + lane_id();
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  const int slot = row < p.rows ? p.slots[row] : -1;
  if (slot < 0) return;

  const Word* from = p.x + u32(slot) / p.k * p.x_stride + first;
  Word* to = p.out + row * p.words + first;
  Word words[LANE_WORDS];
  UNROLL for (int i = 0; i < LANE_WORDS; ++i)
    if (first + 32 * i < p.words) words[i] = from[32 * i];
  UNROLL for (int i = 0; i < LANE_WORDS; ++i)
    if (first + 32 * i < p.words) to[32 * i] = words[i];
}
