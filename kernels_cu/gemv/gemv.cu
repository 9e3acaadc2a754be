// The product of gemm.cu, in row blocks of up to 16 tokens. Reference: cumoe.reference.matmul.
//
// It takes the same GemmParams and the same layouts. K must be a multiple of 32. With so few rows,
// the time goes to latency and to reading each weight once. So the work is cut much finer than
// gemm.cu's tiles, and even one expert fills the GPU. The warps have no roles: each loads, decodes
// and multiplies weights of its own. Once the tokens are staged it waits for no other until its job
// ends, except that four warps share each wgmma in mma_8bit.cuh.
//
// A panel is 16 rows of weights, the M of one mma.sync. A job is a row block of tokens by some
// panels. A launch usually has one CTA for each SM. It does this for each job (see job.cuh):
//
//   1. Stage the row block's tokens in shared memory                       load_tokens.cuh
//   2. In each warp, stream a share of the k-blocks through a ring,        load_weights.cuh
//      multiply them, and leave a partial sum for each panel that it met   mma.cuh
//   3. Add the partial sums in a fixed order, activate and store           below
//
// Where there are too few panels to fill the GPU, each goes to a cluster of C.cluster_k CTAs, which
// share its K. With C.invariant, for batch_invariant=True, the kernel gives the bits of a gemm.cu
// that has the same C.cluster_k and no other split of K.
//
// The row blocks come from one of three places (see row_blocks.cuh). From Hopper on the kernel may
// start while the one before it still runs, and it waits for that as late as each case allows:
//
//   a tile list                       written by plan.cu or tile_list.cu. It waits before all else
//   a dense or batched product        known from the shapes. It first prefetches weights to L2
//   the router's ids (C.planless)     a layer's first GEMV (C.leads) first works out its addresses,
//                                     and its second (C.follows) first fills its rings too, when
//                                     prefetch_delay.cuh lets it
//
// A launch may have a guest: a GEMM of the layer's shared expert, with settings of its own. Beside
// a router's GEMM the guest has CTAs to itself. In a layer's second GEMM eight warps of every CTA
// run it first, in the time that would go to waiting for the first GEMM.
//
// Read gemm/params.cuh and config.cuh for the settings. docs/architecture.md has a glossary.
#include "gemv/mma_8bit.cuh"
#include "gemv/prefetch_delay.cuh"

// The fixed part of shared memory. The tokens follow it, since their size depends on K.
template <GemvConfig C> struct Shared {
  Rings<C> rings;
  // Each warp's partial sums, for each token and each of 8 features, with one subtile in x and the
  // other in y. The warps form sets (see job.cuh). Set g leaves those of panel i at i + g, so that
  // two sets which share a panel do not collide. In an invariant kernel they are at i.
  float2 sums[C.max_panels + C.warp_sets][C.warps_k][C.rows][8];
  // The factor and the bias of each row of weights. A bias lies there in the word that holds it.
  float factors[C.has_factors ? 16 * C.max_panels : 4], biases[C.biased ? 16 * C.max_panels : 4];
  float amaxes[C.rows][C.warps];          // scratch, for quantizing tokens by row
  float2 inbox[C.cluster_k][8 * C.rows];  // for cluster split-K: the sums of each CTA
  alignas(16) ptx::Barrier delivered;     // they have all arrived
};

// What a CTA does with one job.
template <GemvConfig C> struct JobRunner {
  Shared<C>& s;
  const GemmParams& p;
  const Job<C>& job;

  // Phases 1 and 2, for a warp whose `cursor` is at its start.
  DEVICE void multiply(Cursor<C> cursor, WeightStream<C>& stream, PrefetchDelay<C>& delay) const {
    const u32 warp = uniform(threadIdx.x / 32), set = warp / C.warps_k, ring = warp * C.stages;
    const StagedTokens<C> tokens(&s + 1, job);  // They lie just after `s`.
    stream.move_to_expert();

    // The tokens are asked for behind the first stage of weights, since both are needed first. But
    // if the previous kernel may still be writing them, the ring is filled before they can be.
    // A dense or batched product has put off its wait until here. It first brings its weights to
    // L2, which is safe even if that kernel is writing them.
    const int dependency = p.schedule.dependency;
    const bool weights_first = (C.planless || C.is_guest) ? C.follows : dependency == ON_TOKENS;
    if (!C.planless && is_batched(p.schedule) && dependency == ON_ALL) {
      stream.prefetch();
      ptx::griddep_wait_and_launch();
    }
    delay.wait();
    NO_UNROLL for (int stage = 0; stage < C.stages; ++stage) {
      stream.copy(s.rings, ring + stage), stream.next_panel_if_done();
      if (stage == 0 && !weights_first) tokens.start(p, job);
    }
    PanelMma<C> mma(tokens);
    if (weights_first) {
      ptx::griddep_wait_and_launch();
      tokens.start(p, job);
    }
    if (tokens.COPIED) {  // Wait for them, and for no weights that were asked for later.
      if (weights_first) ptx::cp_async_wait<0>();
      else ptx::cp_async_wait<C.stages - 1>();
    }
    tokens.finish(p, job, s.amaxes);
    if (C.has_factors || C.biased) fetch_factors();

    // A warp has few others to hide its latency, so it pays in full for every branch. The inner
    // loop therefore has no test for the end of a panel. It runs until the next such end, which may
    // be that of the loading side or of the multiplying side, and the outer loop deals with it.
    float acc[C.mma_tiles][4] = {};
    NO_UNROLL for (int stage = 0; cursor.left > 0;) {
      NO_UNROLL for (int n = stream.copies_in_panel(cursor.left); n > 0; --n, cursor.advance()) {
        ptx::cp_async_wait<C.stages - 1>();
        __syncwarp();  // All lanes' copies into the oldest stage have landed.
        if (cursor.has_k_block())
          mma.start_k_block(acc, s.rings, ring + stage, cursor.k_block * C.block_k);
        __syncwarp();  // All lanes have read that stage.
        stream.copy(s.rings, ring + stage);
        mma.end_k_block(acc);
        stage = stage + 1 == C.stages ? 0 : stage + 1;
      }
      stream.next_panel_if_done();
      if (cursor.left > 0) continue;

      // This warp is through with a panel, and leaves its partial sums.
      mma.end_panel(acc);
      auto& sums = s.sums[cursor.panel + (C.invariant ? 0 : set)][warp % C.warps_k];
      UNROLL for (int i = 0; i < 2 * C.mma_tiles; ++i) {
        const int row = i / 2 * 8 + 2 * (lane_id() % 4) + i % 2;
        float &first = acc[i / 2][i % 2], &second = acc[i / 2][2 + i % 2];
        if (row < C.rows) sums[row][lane_id() / 4] = {first, second};
        first = second = 0.f;
      }
      cursor.next_panel();
    }
  }

  // Starts to copy the factors and biases that `store` will need.
  DEVICE void fetch_factors() const {
    NO_UNROLL for (u32 i = threadIdx.x; i < 16 * job.panels; i += 32 * C.warps) {
      const int subtile = i / 8 % 2, expert = job.block.expert;
      const int wanted = first_feature<C>(job.first_panel + i / 16, subtile) + i % 8;
      const int feature = min(wanted, p.features - 1);
      if (C.has_factors) ptx::cp_async_4(&s.factors[i], factor_of(p, expert, subtile, feature));
      const u8* bias = C.biased ? bias_of(p, expert, subtile, feature) : nullptr;
      if (bias) ptx::cp_async_4(&s.biases[i], word_around(bias));
    }
  }

  // Phase 3. A thread takes the token `index` of the row block, and the same `place` of the eight
  // in both subtiles of a panel. The next job writes `sums` and `factors` only after the barrier
  // that ends its phase 1, so none is needed at the end.
  DEVICE void finish() const {
    if (C.has_factors || C.biased) ptx::cp_async_commit(), ptx::cp_async_wait<0>();
    sync_warps<C>();
    if (C.cluster_k > 1) ptx::cluster_wait();  // until the first CTA has set up its barrier
    NO_UNROLL for (u32 i = threadIdx.x; i < job.block.rows * job.panels * 8; i += 32 * C.warps) {
      const u32 index = C.max_panels > 1 ? small_quotient(i / 8, job.panels) : i / 8;
      const u32 place = i % 8, panel = C.max_panels > 1 ? i / 8 - index * job.panels : 0;
      float2 sum = add_warps(panel, index, place);
      if constexpr (C.cluster_k > 1)
        if (!add_cluster(sum)) continue;
      store(panel, index, place, sum);
    }
  }

  // Adds the partial sums of all warps that met a panel, in a fixed order.
  DEVICE float2 add_warps(u32 panel, u32 index, u32 place) const {
    if (C.invariant) return s.sums[panel][0][index][place];
    u32 set = C.max_panels > 1 ? small_quotient(panel * job.iterations, job.share) : 0;
    float2 sum = {};
    NO_UNROLL do
      UNROLL for (const auto& warp : s.sums[panel + set])
        sum.x += warp[index][place].x, sum.y += warp[index][place].y;
    while (++set * job.share < (panel + 1) * job.iterations);
    return sum;
  }

  // Every CTA of the panel sends its sum to the first, which adds them in the order of K, and is
  // the only one for which this returns true. Each has one job, so the barrier is used once. A
  // guest's C.cluster_k may be less than the launch's, so the first need not have rank 0.
  DEVICE bool add_cluster(float2& sum) const {
    const u32 rank = blockIdx.x % C.cluster_k;
    ptx::send(s.inbox[rank][threadIdx.x], sum, s.delivered, ptx::cluster_rank() - rank);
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
    const auto input = [&](int subtile, int column, float total) {
      const u8* from = C.biased ? bias_of(p, expert, subtile, column) : nullptr;
      const int own = 16 * panel + 8 * subtile + place;
      const float bias = from ? bias_in(s.biases[own], from, p.weights[subtile].bias.type) : 0;
      const float factor = C.has_factors ? s.factors[own] : 1.f;
      return scale_and_bias<C>(p, row, total, factor, bias);
    };
    const Activation<C.activation, C.invariant && C.coarse> activation(p.activation, expert);
    const float x = input(0, feature, sum.x), y = input(1, min(next, p.features - 1), sum.y);
    Result* out = static_cast<Result*>(p.out.data) + i64(row) * p.out.stride;
    out[feature] = Result(C.gated ? activation(x, y) : activation(x));
    if (!C.gated && next < p.features) out[next] = Result(activation(y));
  }
};

// Does the jobs of CTA number `cta`, of so many `ctas`. `source` says where the row blocks are.
template <GemvConfig C>
DEVICE void run_gemv(const GemmParams& p, const GemvParams& source, u32 cta, u32 ctas) {
  static_assert(C.rows <= 16 && C.result.bits >= 16);
  static_assert(C.warps % C.warps_k == 0 && C.stages >= 2);
  static_assert(!C.invariant || C.warps_k == 1, "a sum must stay in one warp");
  static_assert(C.cluster_k == 1 || C.hopper && C.max_panels == 1 && !C.planless);
  static_assert(sizeof(Shared<C>) == C.fixed_bytes, "see gemv_pipeline in gpu/gemm/config.py");

  extern __shared__ __align__(128) u8 memory[];
  Shared<C>& s = *reinterpret_cast<Shared<C>*>(memory);
  if constexpr (C.cluster_k > 1) {
    if (threadIdx.x == 0) ptx::mbarrier_init(s.delivered, 1), ptx::fence_mbarrier_init();
    ptx::cluster_arrive();
  }
  // A tile list may not be read before the previous kernel is complete.
  if (!C.planless && !C.is_guest && p.schedule.dependency == ON_ALL && !is_batched(p.schedule))
    ptx::griddep_wait_and_launch();
  PrefetchDelay<C> delay(source);
  RowBlocks<C> blocks = {p.schedule, source, source.ids.count};
  if (!C.leads) blocks.read();

  // The arithmetic that leads to a warp's first load takes over a microsecond. So a planless layer
  // does it while its ids are still being written, for the likeliest number of row blocks, which is
  // one for each slot. If there are fewer, it does it again.
  bool is_guess = C.leads;
  for (u32 index = cta / C.cluster_k; blocks.count > 0;) {
    Job<C> job(p, blocks.count, index, ctas);
    const Cursor<C> start(job, uniform(threadIdx.x / 32));
    WeightStream<C> stream(p, job, start);
    if (is_guess) {
      is_guess = false;
      ptx::griddep_wait_and_launch();
      delay.raise_flag();
      blocks.read();
      if (blocks.count == 0) delay.lower_flag();
      if (blocks.count != source.ids.count) continue;
    }
    job.block = blocks[job.row_block];
    const JobRunner<C> runner = {s, p, job};
    index += ctas / C.cluster_k;
    const bool is_last = C.is_guest || index >= job.count;
    if (job.panels > 0) runner.multiply(start, stream, delay);
    if (is_last) delay.lower_flag();  // This CTA has read its weights, so the second GEMV may load.
    if (job.panels > 0) runner.finish();
    else if (C.leads && job.count == ctas) delay.linger();
    if (is_last) break;
  }
}

constexpr GemvConfig CONFIG = SETTINGS;

// With dependent launch two GEMVs often share an SM, so each may take only half the registers.
constexpr int CTAS_PER_SM = __CUDA_ARCH__ >= 900 && (CONFIG.planless || CONFIG.warps <= 8) ? 2 : 1;

extern "C" __global__ __launch_bounds__(32 * CONFIG.warps, CTAS_PER_SM)
void gemv(const __grid_constant__ GemmParams p, const __grid_constant__ GemvParams source,
          const __grid_constant__ GemmParams guest) {
  if (p.schedule.dependency == ON_NOTHING) ptx::griddep_launch_dependents();
#ifdef GUEST_SETTINGS
  // In a layer's second GEMV the first warps of each CTA run the guest. Beside a router's GEMM,
  // the CTAs after the router's do.
  constexpr GemvConfig GUEST = GUEST_SETTINGS;
  if (CONFIG.follows && threadIdx.x < 32 * GUEST.warps)  // PrefetchDelay has the others wait.
    run_gemv<GUEST>(guest, source, blockIdx.x, gridDim.x);
  if (!CONFIG.follows && blockIdx.x >= source.ctas) {
    const u32 cta = blockIdx.x - source.ctas;
    if (cta < source.guest_ctas) run_gemv<GUEST>(guest, source, cta, source.guest_ctas);
    return;
  }
#endif
  run_gemv<CONFIG>(p, source, blockIdx.x, source.ctas);
  // The next kernel waits only for this one, which may thus not end before the previous one has.
  if (blockIdx.x == 0) ptx::griddep_wait();
}
