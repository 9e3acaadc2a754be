// A warp's weights, on their way through its own ring in shared memory.
//
// The warp that copies a stage is the one that reads it, so there are no barriers. Each k-block is
// one group of cp.async copies, and waiting for all but the newest C.stages - 1 groups means that
// the oldest stage is full.
#pragma once
#include "gemv/job.cuh"

// The stages of all rings. Warp w has those from w * C.stages on. Copies that straddle lines of 128
// bytes are slow, so the scales lie apart from the codes.
template <GemvConfig C> struct Rings {
  uint4 codes[C.rings * C.stages][2][8 * C.chunks];
  StageScales<C.scale, C.table_scales, C.block_groups, 8> scales[C.rings * C.stages];
  StageScales<C.zero, C.has_zeros, C.block_groups, 8> zeros[C.rings * C.stages];
};

// Where a chunk lies in its subtile. The same chunk of all eight rows covers every bank once, so
// ldmatrix has no conflicts.
template <GemvConfig C> DEVICE u32 chunk_place(u32 row, u32 chunk) {
  return C.interleaved ? 8 * chunk + row : 8 * row + (chunk ^ row);
}

// Keeps a value in a register. The compiler would work out all that follows from the lane's number
// anew in each iteration, which a warp that runs alone has no time for.
DEVICE u32 kept(u32 x) { return ptx::pin(x), x; }

// A lane's share of a panel's codes. Past K they are zeros. Past the last feature, that repeats.
template <GemvConfig C> struct CodeSource {
  static constexpr int PASSES = C.chunks / 4;  // the copies that a warp needs for a subtile
  const int row = C.interleaved ? lane_id() % 8 : lane_id() / 8;
  const int chunk = C.interleaved ? lane_id() / 8 : lane_id() % 8;
  const u32 place = kept(chunk_place<C>(row, chunk));
  u32 k_blocks;  // in which this lane's chunk exists
  const u8* from[2][PASSES];  // for each subtile

  DEVICE CodeSource(const GemmParams& p)
      : k_blocks(kept(ceil_div(u32(p.columns) / (C.block_k / C.chunks) - chunk, C.chunks))) {}

  DEVICE void start(const GemmParams& p, int expert, int panel) {
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const Weights& w = p.weights[i];
        const int feature = min(first_feature<C>(panel, i) + row + 4 * pass, p.features - 1);
        from[i][pass] = w.data + expert * w.expert_stride + chunk_offset<C>(w, feature, chunk);
      }
  }

  // Moves on by so many experts and whole panels.
  DEVICE void skip(const GemmParams& p, int experts, int panels) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const Weights& w = p.weights[i];
      const i64 bytes =
          experts * w.expert_stride + chunk_offset<C>(w, panels * C.panel_features, 0);
      UNROLL for (const u8*& first : from[i]) first += bytes;
    }
  }

  DEVICE void copy(uint4 (&to)[2][8 * C.chunks], u32 k_block, bool really) const {
    UNROLL for (int subtile = 0; subtile < 2; ++subtile)
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const u8* source = ptx::mad_wide(k_block, C.chunks * C.chunk_stride, from[subtile][pass]);
        uint4* chunk = to[subtile] + (place ^ chunk_place<C>(4 * pass, 0));
        ptx::cp_async_ahead(chunk, source, k_block < k_blocks, really);
      }
  }

  DEVICE void prefetch(u32 k_block) const {
    UNROLL for (const auto& subtile : from)
      UNROLL for (const u8* first : subtile)
        if (k_block < k_blocks) ptx::prefetch(first + k_block * C.chunks * C.chunk_stride);
  }
};

// The same for scales or zero points of type T, of which a lane copies four bytes at a time.
template <GemvConfig C, class T, bool TABLE> struct ScaleSource {
  static constexpr int WORDS = TABLE ? 2 * sizeof(T) : 1;  // of one subtile in one group
  static constexpr int COUNT = (TABLE ? C.block_groups : 1) * 2 * WORDS;
  const u32 lane = kept(lane_id());
  const T* from;
  u32 stride;

  DEVICE void start(Scales Weights::*member, const GemmParams& p, int expert, int panel) {
    const int subtile = lane / WORDS % 2;
    const Scales& scales = p.weights[subtile].*member;
    const u32 wanted = first_feature<C>(panel, subtile) + lane % WORDS * (4 / sizeof(T));
    const u32 feature = wanted < p.features ? wanted : 0;
    from = row_of<T>(scales, expert, TABLE ? feature : feature / scales.block_rows);
    stride = scales.group_stride * sizeof(T);
  }

  // Moves on by so many experts and, in a table, whole panels.
  DEVICE void skip(Scales Weights::*member, const GemmParams& p, int experts, int panels) {
    const Scales& scales = p.weights[lane / WORDS % 2].*member;
    from += experts * scales.expert_stride + (TABLE ? panels * C.panel_features : 0);
  }

  // Fills a StageScales. Past K, the last group repeats.
  DEVICE void copy(auto& to, const GemmParams& p, int k_block, bool really) const {
    UNROLL for (int base = 0; base < COUNT; base += 32) {
      u32 group = u32(k_block * C.block_k) / C.group;
      if (C.block_groups > 1)
        group = min(group + (base + lane) / (2 * WORDS), (p.columns - 1u) / C.group);
      u32* word = reinterpret_cast<u32*>(&to) + base + lane;
      ptx::cp_async_4(word, ptx::mad_wide(group, stride, from), really && base + lane < COUNT);
    }
  }
};

// The loading side of a warp. It has a Cursor of its own, C.stages iterations ahead of the one that
// multiplies, so the ring stays full from one panel to the next.
template <GemvConfig C> class WeightStream {
  const GemmParams& p;
  const Job<C>& job;
  Cursor<C> at;
  CodeSource<C> codes;
  ScaleSource<C, Type<C.scale>, C.table_scales> scales;
  ScaleSource<C, Type<C.zero>, C.has_zeros> zeros;

  DEVICE void start_panel(int expert) {
    const int panel = job.first_panel + at.panel;
    codes.start(p, expert, panel);
    if (C.scaling != Scaling::none) scales.start(&Weights::scales, p, expert, panel);
    if (C.has_zeros) zeros.start(&Weights::zeros, p, expert, panel);
  }

  DEVICE void skip(int experts, int panels) {
    codes.skip(p, experts, panels);
    if (C.scaling != Scaling::none) scales.skip(&Weights::scales, p, experts, panels);
    if (C.has_zeros) zeros.skip(&Weights::zeros, p, experts, panels);
  }

 public:
  // It works out its addresses here and now, for expert 0, since the job's may not be known yet.
  DEVICE WeightStream(const GemmParams& p, const Job<C>& job, const Cursor<C>& at)
      : p(p), job(job), at(at), codes(p) {
    start_panel(0);
    UNROLL for (const auto& subtile : codes.from)
      UNROLL for (const u8* first : subtile) ptx::need(first);
    if (C.scaling != Scaling::none) ptx::need(scales.from);
  }

  DEVICE void move_to_expert() { skip(job.block.expert, 0); }

  // How many of `most` calls of `copy` may be made before `next_panel_if_done` must be called.
  DEVICE int copies_in_panel(int most) const { return at.left > 0 ? min(at.left, most) : most; }

  // Starts to copy the next k-block. If there is none it still commits a group, an empty one, so
  // that counting groups stays right.
  DEVICE void copy(Rings<C>& to, int stage) {
    const int k_block = job.first_k_block + at.k_block;
    const bool really = at.has_panel() && at.has_k_block();
    codes.copy(to.codes[stage], k_block, really);
    // A warp that only keeps in lockstep gets scales too, or it would find small groups in garbage.
    const bool scaled = at.left > 0 && at.has_k_block();
    if (C.scaling != Scaling::none) scales.copy(to.scales[stage], p, k_block, scaled);
    if (C.has_zeros) zeros.copy(to.zeros[stage], p, k_block, really);
    ptx::cp_async_commit();
    at.advance();
  }

  // Asks L2 for the first codes, as far as they are of one panel.
  DEVICE void prefetch() const {
    NO_UNROLL for (int i = 0; at.has_panel() && i < min(C.prefetched, at.left); ++i)
      codes.prefetch(job.first_k_block + at.k_block + i * C.warps_k);
  }

  // Moves on to the warp's next panel, if this one is finished and there is another.
  DEVICE void next_panel_if_done() {
    if (at.left != 0 || at.later <= 0) return;
    at.next_panel();
    const int panel = job.first_panel + at.panel;
    if (first_feature<C>(panel + 1, 0) > p.features) return start_panel(job.block.expert);
    // The new panel is whole, so its addresses follow from the last ones, but for the scale of any
    // new block of 128 rows.
    skip(0, at.stride);
    if (C.block_scales && first_feature<C>(panel, 0) % 128u < at.stride * C.panel_features)
      scales.start(&Weights::scales, p, job.block.expert, panel);
  }
};
