// The product of gemm.cu, for up to 16 rows of each expert. Reference: cumoe.reference.matmul.
//
// It takes the same GemmParams and the same layouts. K must be a multiple of 32. With so few rows,
// the time goes to latency and to reading each weight once. So the work is cut much finer than
// gemm.cu's tiles, and even one expert fills the GPU. The warps have no roles: each loads, decodes
// and multiplies weights of its own. Once the tokens are staged it waits for no other until its job
// ends, except that four warps share each wgmma in mma_8bit.cuh.
//
// A panel is 16 rows of weights, the M of one mma.sync. A job is a row block of tokens by some
// panels. Each SM has one CTA, which does this for each of its jobs (see job.cuh):
//
//   1. Stage the row block's tokens in shared memory                       load_tokens.cuh
//   2. In each warp, stream a share of the k-blocks through a ring,        load_weights.cuh
//      multiply them, and leave a partial sum for each panel that it met   mma.cuh
//   3. Add the partial sums in a fixed order, activate and store           below
//
// Where there are too few panels to fill the GPU, each goes to a cluster of C.cluster_k CTAs, which
// share its K. An invariant kernel gives the bits of a gemm.cu that has the same C.cluster_k and no
// other split of K. A layer's second GEMV starts beside its first: see prefetch_delay.cuh.
//
// Read gemm/params.cuh and config.cuh for the settings. docs/architecture.md has a glossary.
#include "gemv/mma_8bit.cuh"
#include "gemv/prefetch_delay.cuh"

// The fixed part of shared memory. The tokens follow it, since their size depends on K.
template <GemvConfig C> struct Shared {
  Rings<C> rings;
  // Each warp's partial sums, for each token and each of 8 features, with one subtile in x and the
  // other in y. Set g leaves those of panel i at i + g, so that two sets which share a panel do not
  // collide. In an invariant kernel a panel has one warp, so they are at i.
  float2 sums[C.max_panels + C.warp_sets][C.warps_k][C.rows][8];
  float amaxes[C.rows][C.warps];          // scratch, for quantizing tokens by row
  float2 inbox[C.cluster_k][8 * C.rows];  // for cluster split-K: the sums of each CTA
  alignas(16) ptx::Barrier delivered;     // they have all arrived
};

// What a CTA does with one job.
template <GemvConfig C> struct JobRunner {
  Shared<C>& s;
  const GemmParams& p;
  const Job<C>& job;

  // Phases 1 and 2.
  DEVICE void multiply(PrefetchDelay<C>& delay) const {
    const u32 warp = uniform(threadIdx.x / 32), set = warp / C.warps_k, ring = warp * C.stages;
    const StagedTokens<C> tokens(&s + 1, job);
    PanelMma<C> mma(tokens);
    Cursor<C> at(job, warp);
    WeightStream<C> stream(p, job, at);

    // Ask for the tokens first, since they are needed first. But in a layer's second GEMM, which is
    // `early`, the previous kernel may still be writing them, and only the weights can be asked
    // for.
    if (!p.schedule.early) tokens.start(p, job);
    delay.wait();
    NO_UNROLL for (int stage = 0; stage < C.stages; ++stage)
      stream.copy(s.rings, ring + stage), stream.next_panel_if_done();
    if (C.has_factors || C.biased) prefetch_factors();
    if (p.schedule.early) ptx::griddep_wait(), tokens.start(p, job);
    // Let the next kernel start now, while every SM still has its CTA of this one. Later, an SM
    // that is already free could get two of the next kernel's CTAs, and another none.
    ptx::griddep_launch_dependents();
    if (!C.byte_tokens)  // The tokens' group of copies is the newest, or came before the ring's.
      p.schedule.early ? ptx::cp_async_wait<0>() : ptx::cp_async_wait<C.stages>();
    tokens.finish(p, job, s.amaxes);

    // A warp has few others to hide its latency, so it pays in full for every branch. The inner
    // loop therefore has no test for the end of a panel. It runs until the next such end, which may
    // be that of the loading side or of the multiplying side, and the outer loop deals with it.
    float acc[C.mma_tiles][4] = {};
    NO_UNROLL for (int stage = 0; at.left > 0;) {
      NO_UNROLL for (int n = stream.copies_in_panel(at.left); n > 0; --n, at.advance()) {
        ptx::cp_async_wait<C.stages - 1>();
        __syncwarp();  // All lanes' copies into the oldest stage have landed.
        if (at.has_k_block()) mma.start_k_block(acc, s.rings, ring + stage, at.k_block * C.block_k);
        __syncwarp();  // All lanes have read that stage.
        stream.copy(s.rings, ring + stage);
        mma.end_k_block(acc);
        stage = stage + 1 == C.stages ? 0 : stage + 1;
      }
      stream.next_panel_if_done();
      if (at.left > 0) continue;

      // This warp is through with a panel, and leaves its partial sums.
      mma.end_panel(acc);
      auto& sums = s.sums[at.panel + (C.invariant ? 0 : set)][warp % C.warps_k];
      UNROLL for (int i = 0; i < 2 * C.mma_tiles; ++i) {
        const int row = i / 2 * 8 + 2 * (lane_id() % 4) + i % 2;
        float &first = acc[i / 2][i % 2], &second = acc[i / 2][2 + i % 2];
        if (row < C.rows) sums[row][lane_id() / 4] = {first, second};
        first = second = 0.f;
      }
      at.next_panel();
    }
  }

  // Asks L2 for the factors and biases that `store` will need.
  DEVICE void prefetch_factors() const {
    const int subtile = threadIdx.x % 2, expert = job.block.expert;
    const int feature = first_feature<C>(job.first_panel + threadIdx.x / 2, subtile);
    if (threadIdx.x / 2 >= job.panels || feature >= p.features) return;
    if (C.has_factors) ptx::prefetch(factor_of(p, expert, subtile, feature));
    if (const u8* bias = bias_of(p, expert, subtile, feature)) ptx::prefetch(bias);
  }

  // Phase 3. A thread takes the token `index` of the row block, and the same `place` of the eight
  // in both subtiles of a panel. The next job writes `sums` only after the barrier that ends its
  // phase 1, so none is needed at the end.
  DEVICE void finish() const {
    __syncthreads();
    if (C.cluster_k > 1) ptx::cluster_wait();  // until the first CTA has set up its barrier
    for (u32 at = threadIdx.x; at < job.block.rows * C.max_panels * 8; at += 32 * C.warps) {
      const u32 place = at % 8, panel = at / 8 % C.max_panels, index = at / (8 * C.max_panels);
      if (panel >= job.panels) continue;
      float2 sum = add_warps(panel, index, place);
      if constexpr (C.cluster_k > 1)
        if (!add_cluster(sum)) continue;
      store(panel, index, place, sum);
    }
  }

  // Adds the partial sums of all warps that met a panel, in a fixed order.
  DEVICE float2 add_warps(u32 panel, u32 index, u32 place) const {
    if (C.invariant) return s.sums[panel][0][index][place];
    const u32 last_set = ((panel + 1) * job.iterations - 1) / job.share;
    float2 sum = {};
    for (u32 set = panel * job.iterations / job.share; set <= last_set; ++set)
      UNROLL for (const auto& warp : s.sums[panel + set])
        sum.x += warp[index][place].x, sum.y += warp[index][place].y;
    return sum;
  }

  // Every CTA of the cluster sends its sum to the first, which adds them in the order of K, and is
  // the only one for which this returns true. A cluster has one job, so its barrier is used once.
  DEVICE bool add_cluster(float2& sum) const {
    const u32 rank = blockIdx.x % C.cluster_k;
    ptx::send(s.inbox[rank][threadIdx.x], sum, s.delivered, 0);
    if (rank > 0) return false;
    const int bytes = C.cluster_k * 8 * job.block.rows * sizeof(sum);
    if (threadIdx.x == 0) ptx::mbarrier_arrive_expect(s.delivered, bytes);
    ptx::mbarrier_wait(s.delivered, 0);
    sum = {};
    UNROLL for (const auto& from : s.inbox)
      sum.x += from[threadIdx.x].x, sum.y += from[threadIdx.x].y;
    return true;
  }

  // The epilogue of a pair of sums: gate and up of one feature, or two features.
  DEVICE void store(u32 panel, u32 index, u32 place, float2 sum) const {
    using Result = Type<C.result>;
    const int expert = job.block.expert, row = job.block.row(index);
    const int feature = first_feature<C>(job.first_panel + panel, 0) + place;
    const int next = first_feature<C>(job.first_panel + panel, 1) + place;
    if (feature >= p.features) return;
    const auto input = [&](int subtile, int at, float total) {
      const u8* from = C.biased ? bias_of(p, expert, subtile, at) : nullptr;
      const float bias = from ? bias_in(*word_around(from), from, p.weights[subtile].bias.type) : 0;
      const float factor = C.has_factors ? *factor_of(p, expert, subtile, at) : 1.f;
      return scale_and_bias<C>(p, row, total, factor, bias);
    };
    const Activation<C.activation, C.invariant && C.coarse> activation(p.activation, expert);
    const float x = input(0, feature, sum.x), y = input(1, min(next, p.features - 1), sum.y);
    Result* out = static_cast<Result*>(p.out.data) + i64(row) * p.out.stride;
    out[feature] = Result(C.gated ? activation(x, y) : activation(x));
    if (!C.gated && next < p.features) out[next] = Result(activation(y));
  }
};

template <GemvConfig C> DEVICE void run_gemv(const GemmParams& p, const GemvParams& v) {
  static_assert(C.rows <= 16 && C.result.bits >= 16);
  static_assert(C.warps % C.warps_k == 0 && C.stages >= 2);
  static_assert(!C.invariant || C.warps_k == 1, "a sum must stay in one warp");
  static_assert(C.cluster_k == 1 || C.hopper && C.max_panels == 1 && !C.planless);
  static_assert(C.cluster_k == 1 || !C.byte_tokens, "8-bit tokens are staged from column 0");
  static_assert(sizeof(Shared<C>) == C.fixed_bytes, "see gemv_pipeline in gpu/gemm/config.py");

  extern __shared__ __align__(128) u8 memory[];
  Shared<C>& s = *reinterpret_cast<Shared<C>*>(memory);
  if constexpr (C.cluster_k > 1) {
    if (threadIdx.x == 0) ptx::mbarrier_init(s.delivered, 1), ptx::fence_mbarrier_init();
    ptx::cluster_arrive();
  }
  if (!p.schedule.early) ptx::griddep_wait();
  PrefetchDelay<C> delay(p.schedule, v);
  const RowBlocks<C> blocks(p.schedule, v);
  const Jobs<C> jobs(p, blocks.count);
  delay.set(jobs.count > 0);
  for (u32 index = blockIdx.x / C.cluster_k; index < jobs.count; index += gridDim.x / C.cluster_k) {
    const Job<C> job = jobs.at(index, blocks);
    const JobRunner<C> runner = {s, p, job};
    runner.multiply(delay);
    delay.set(index + gridDim.x < jobs.count);
    runner.finish();
  }
  // The next kernel waits only for this one. So even with no job, this one may not end before the
  // previous kernel has.
  ptx::griddep_wait();
}

constexpr GemvConfig CONFIG = SETTINGS;

// The two GEMMs of a planless layer share each SM, so each may take only half of its registers.
extern "C" __global__ __launch_bounds__(32 * CONFIG.warps, CONFIG.planless ? 2 : 1)
void gemv(const __grid_constant__ GemmParams p, const __grid_constant__ GemvParams v) {
  run_gemv<CONFIG>(p, v);
}
