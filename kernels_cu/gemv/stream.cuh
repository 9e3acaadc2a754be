// A warp's weights on their way through its own ring in shared memory.
//
// A unit is two halves of 8 rows: gate and up if GATED, or else neighbours. A step is 64 bytes of
// each row if the codes are tiled, and otherwise 128. The warp reads a run of steps, unit by unit.
#pragma once
#include "gemm/params.cuh"
#include "ptx/copy.cuh"
#include "ptx/math.cuh"

constexpr int UNIT_FEATURES = GATED ? 8 : 16;
constexpr int CHUNKS = TILED ? 4 : 8, STEP_COLUMNS = CHUNKS * 128 / WEIGHT_BITS;
constexpr int STEP_GROUPS = GROUP < STEP_COLUMNS ? STEP_COLUMNS / GROUP : 1;

DEVICE int first_feature(int unit, int half) { return unit * UNIT_FEATURES + (GATED ? 0 : 8 * half); }

template <class T, bool TABLED> struct alignas(16) StepScales {
  T at[TABLED ? STEP_GROUPS : 1][2][TABLED ? 8 : 1];
};

struct Step {
  uint4 codes[2][8 * CHUNKS];
  StepScales<Scale, TABLE> scales;
  StepScales<Zero, ZEROS> zeros;

  DEVICE uint4& chunk(int half, u32 row, u32 chunk) {
    return codes[half][TILED ? 8 * chunk + row : 8 * row + (chunk ^ row)];
  }
};

// A lane's share of a unit's codes. Past K they are zeros, and past N the last row repeats.
struct CodeSource {
  static constexpr int PASSES = CHUNKS / 4;
  const u8* from[2][PASSES];

  static DEVICE int row(int pass) { return TILED ? lane_id() % 8 : lane_id() / 8 + 4 * pass; }
  static DEVICE int chunk() { return TILED ? lane_id() / 8 : lane_id() % 8; }

  DEVICE void start(const GemmParams& p, int expert, int unit) {
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const Weights& w = p.halves[half];
        const int feature = min(first_feature(unit, half) + row(pass), p.features - 1);
        from[half][pass] = w.data + expert * w.expert_stride + chunk_offset(w, feature, chunk());
      }
  }

  DEVICE void copy(Step& to, const GemmParams& p, int step) const {
    const bool exists = (step * CHUNKS + chunk()) * (STEP_COLUMNS / CHUNKS) < p.columns;
    const u32 offset = exists ? step * CHUNKS * CHUNK_STRIDE : 0;
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        ptx::cp_async_ahead(&to.chunk(half, row(pass), chunk()), from[half][pass] + offset, exists);
  }
};

// The same for scales or zero points, of which a lane copies four bytes at a time.
template <class T, bool TABLED> struct ScaleSource {
  static constexpr int WORDS = TABLED ? 2 * sizeof(T) : 1;  // for one half and one group
  static constexpr int COUNT = (TABLED ? STEP_GROUPS : 1) * 2 * WORDS;
  const T* from;
  u32 stride;

  DEVICE void start(Scales Weights::*member, const GemmParams& p, int expert, int unit) {
    const int half = lane_id() / WORDS % 2;
    const Scales& scales = p.halves[half].*member;
    const int wanted = first_feature(unit, half) + lane_id() % WORDS * (4 / sizeof(T));
    const int feature = wanted < p.features ? wanted : 0;
    from = row_of<T>(scales, expert, TABLED ? feature : feature / scales.block_rows);
    stride = scales.group_stride * sizeof(T);
  }

  DEVICE void copy(StepScales<T, TABLED>& to, const GemmParams& p, int step) const {
    UNROLL for (int base = 0; base < COUNT; base += 32) {
      const u32 word = base + lane_id(), last = u32(p.columns - 1) / GROUP;
      const u32 group = min(u32(step * STEP_COLUMNS) / GROUP + word / (2 * WORDS), last);
      if (word < COUNT)
        ptx::cp_async_4(reinterpret_cast<u32*>(&to) + word, ptx::mad_wide(group, stride, from));
    }
  }
};

class Stream {
  const GemmParams& p;
  const int expert, steps;
  int unit, step, left;
  CodeSource codes;
  ScaleSource<Scale, TABLE> scales;
  ScaleSource<Zero, ZEROS> zeros;

  DEVICE void start_unit() {
    codes.start(p, expert, unit);
    if (BLOCK_SCALES || TABLE) scales.start(&Weights::scales, p, expert, unit);
    if (ZEROS) zeros.start(&Weights::zeros, p, expert, unit);
  }

 public:
  DEVICE Stream(const GemmParams& p, int expert, int steps, int unit, int step, int count)
      : p(p), expert(expert), steps(steps), unit(unit), step(step), left(count) {
    start_unit();
  }

  DEVICE bool has_ended() const { return left <= 0; }

  // Starts to copy the next step, if there is one, as a group of copies of its own.
  DEVICE void copy(Step& to) {
    if (left > 0) {
      codes.copy(to, p, step);
      if (BLOCK_SCALES || TABLE) scales.copy(to.scales, p, step);
      if (ZEROS) zeros.copy(to.zeros, p, step);
      --left;
      if (++step == steps) step = 0, ++unit, start_unit();
    }
    ptx::cp_async_commit();
  }
};
