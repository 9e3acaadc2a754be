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

template <GemvConfig C> struct Job {
  RowBlock<C> block;
  u32 first_panel, panels;
  u32 first_k_block, k_blocks, iterations;  // of each panel
  u32 share;                                // the iterations of each set
};

// Each row block's panels are divided equally into as many jobs as make whole waves of CTAs. Some
// jobs may be empty, and are run all the same: a CTA that ended at once would leave its SM to two
// CTAs of the next kernel. With cluster split-K there is a cluster for each panel of each row
// block.
template <GemvConfig C> struct Jobs {
  const u32 panels, k_blocks, blocks, count;

  DEVICE Jobs(const GemmParams& p, u32 blocks)
      : panels(ceil_div(u32(p.features), C.panel_features)),
        k_blocks(ceil_div(u32(p.columns), C.block_k)),
        blocks(blocks),
        count(C.cluster_k > 1
                  ? gridDim.x / C.cluster_k
                  : ceil_div(blocks * ceil_div(panels, C.max_panels), gridDim.x) * gridDim.x) {}

  DEVICE Job<C> at(u32 index, const RowBlocks<C>& all) const {
    const u32 parts = C.cluster_k > 1 ? panels : count / blocks;  // the jobs of a row block
    const u32 each = C.cluster_k > 1 ? 1 : ceil_div(panels, parts);
    const u32 block = min(index / parts, blocks - 1);
    const u32 first = min((index - block * parts) * each, panels);
    Job<C> job = {all[block], first, min(each, panels - first)};
    const u32 rank = blockIdx.x % C.cluster_k;
    job.first_k_block = k_blocks * rank / C.cluster_k;
    job.k_blocks = k_blocks * (rank + 1) / C.cluster_k - job.first_k_block;
    job.iterations = ceil_div(job.k_blocks, C.warps_k);
    job.share = ceil_div(job.panels * job.iterations, C.warp_sets);
    return job;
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
      panel = first / job.iterations;
      later = min(int(job.share), int(job.panels * job.iterations - first));
      enter(first % job.iterations);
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
