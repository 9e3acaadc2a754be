// A CTA's work, and how its warps share it.
//
// A job is one row block by some neighbouring panels of its expert's weights. The warps form sets
// of C.warps_k. In one iteration, the warps of a set take neighbouring k-blocks of one panel, so
// that together they read a long stretch of each row. The iterations of all panels are laid end to
// end, and each set takes an equal share, wherever that begins and ends. With 3 panels and 2 sets:
//
//   iterations   | panel 0 . . . . | panel 1 . . . . | panel 2 . . . . |
//   taken by     | set 0                    | set 1                    |
//
// An invariant kernel may not split a sum. So there a set is one warp, and takes only whole panels.
#pragma once
#include "gemv/row_blocks.cuh"

// The first of the 8 features in a subtile of a panel.
template <GemvConfig C> DEVICE int first_feature(int panel, int subtile) {
  return panel * C.panel_features + (C.gated ? 0 : 8 * subtile);
}

// n / d for n under 2^21, in half the time of an integer division.
DEVICE u32 small_quotient(u32 n, u32 d) { return __fdividef(n + 0.5f, d); }

// Each row block's panels are divided equally into as many jobs as make whole waves of `ctas`. Some
// jobs may be empty. With cluster split-K there is a cluster for each panel of each row block.
template <GemvConfig C> struct Job {
  u32 count;      // of all jobs in the launch
  u32 row_block;  // its number, of so many `blocks`, which must be at least 1
  u32 first_panel, panels;
  u32 first_k_block, k_blocks, iterations;  // of each panel
  u32 share;                                // the iterations of each set
  RowBlock<C> block = {};                   // for the caller to fill

  DEVICE Job(const GemmParams& p, u32 blocks, u32 index, u32 ctas) {
    const u32 all = ceil_div(u32(p.features), C.panel_features);
    const u32 least = blocks * ceil_div(all, C.max_panels);
    count = C.cluster_k > 1 || C.is_guest ? ctas / C.cluster_k : ceil_div(least, ctas) * ctas;
    const u32 parts = C.cluster_k > 1 ? all : count / blocks;  // the jobs of a row block
    const u32 each = C.cluster_k > 1 ? 1 : ceil_div(all, parts);
    row_block = min(index / parts, blocks - 1);
    first_panel = min((index - row_block * parts) * each, all);
    panels = min(each, all - first_panel);

    // The CTAs of a cluster divide K between k-blocks, but within no group of the tokens' scales.
    constexpr u32 UNIT = C.byte_tokens ? 128 / C.block_k : 1;
    const u32 whole = ceil_div(u32(p.columns), C.block_k), units = ceil_div(whole, UNIT);
    const u32 rank = blockIdx.x % C.cluster_k;
    first_k_block = units * rank / C.cluster_k * UNIT;
    k_blocks = min(units * (rank + 1) / C.cluster_k * UNIT, whole) - first_k_block;
    iterations = ceil_div(k_blocks, C.warps_k);
    share = ceil_div(panels * iterations, C.warp_sets);
  }
};

// A warp's place in its job. Its panel and its k-block count from the job's first.
template <GemvConfig C> struct Cursor {
  // The four warps that share a wgmma must all take part in it, even those past the last panel.
  static constexpr int LOCKSTEP = C.hopper && C.multiplied.bits == 8 ? 4 : 1;
  const Job<C>& job;
  const u32 member;  // of its set
  u32 panel, stride = 1, k_block;
  int left, later;  // the iterations that are left in this panel, and after it

  DEVICE Cursor(const Job<C>& job, u32 warp) : job(job), member(warp % C.warps_k) {
    if constexpr (C.invariant) {
      // The panels are dealt out in rounds of about equal size. A round is a multiple of four, so
      // that an SM's four warp schedulers have the same load.
      const int rounds = max(ceil_div(job.panels, C.warps), 1u);
      panel = warp, stride = 4 * ceil_div(max(job.panels, 1u), 4 * rounds);
      const u32 first = warp / LOCKSTEP * LOCKSTEP;
      const bool has_work = first < min(stride, job.panels);
      later = has_work ? ceil_div(job.panels - first, stride) * job.iterations : 0;
      enter(0);
    } else {
      const u32 first = warp / C.warps_k * job.share;
      panel = small_quotient(first, job.iterations);
      later = min(int(job.share), int(job.panels * job.iterations - first));
      enter(first - panel * job.iterations);
    }
  }

  DEVICE void enter(u32 iteration) {
    k_block = iteration * C.warps_k + member;
    left = min(later, int(job.iterations - iteration)), later -= left;
  }

  // In a panel's last iteration, some warps of a set may have no k-block.
  DEVICE bool has_k_block() const { return C.warps_k == 1 || k_block < job.k_blocks; }
  DEVICE bool has_panel() const { return left > 0 && (LOCKSTEP == 1 || panel < job.panels); }

  DEVICE void advance() { k_block += C.warps_k, --left; }
  DEVICE void next_panel() { panel += stride, enter(0); }
};
