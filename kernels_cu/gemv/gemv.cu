// The GEMM of gemm.cu for a handful of rows, where time goes to latency and to reading weights.
//
// A job is some units of one piece's weights, so even one expert fills the GPU. A block's warps
// share out its steps evenly. Each streams its own through a ring, decodes them to 16 bits for
// mma.sync, and leaves a sum for each unit that it meets. Where units are few, a cluster of TEAM
// blocks has just one, and each a part of its K. K is a multiple of 32.
//
// An INVARIANT kernel gives the bits of a gemm.cu that has the same TEAM and no other split of K.
// So a unit stays with one warp, which adds its products in order.
//
// Constants: see gemm/params.cuh, ids.cuh and gemv/. Reference: cumoe.reference.matmul.
#include "gemv/bytes.cuh"
#include "gemv/relay.cuh"

using Staged = Choice<INVARIANT && SCALED, Rounded, Half>;

struct Shared {
  Rings rings;
  // Both halves of a unit, as one warp found them. Gang g leaves a shared unit u at u + g.
  float2 sums[MOST_UNITS + GANGS][GANG][ROWS][8];
  float amaxes[ROWS][WARPS];
  float2 inbox[TEAM][8 * ROWS];
  alignas(16) ptx::Barrier delivered;
};

static_assert(sizeof(Shared) == FIXED_BYTES, "see thin_pipeline in cumoe/gpu/gemm/config.py");

DEVICE void prefetch_factors(const GemmParams& p, const Job& job) {
  const int half = threadIdx.x % 2, feature = first_feature(job.first_unit + threadIdx.x / 2, half);
  if (threadIdx.x / 2 >= job.units || feature >= p.features) return;
  if (FACTORS) ptx::prefetch(factor_of(p, job.piece.expert, half, feature));
  if (const float* bias = bias_of(p, job.piece.expert, half, feature)) ptx::prefetch(bias);
}

DEVICE void multiply(Shared& s, const GemmParams& p, const Job& job, Relay& relay) {
  const u32 warp = uniform(threadIdx.x / 32), gang = warp / GANG, ring = warp * DEPTH;
  const StagedTokens<Staged> staged(&s + 1, job);
  Products<Staged> products(staged);
  Cursor at(job, warp);
  Stream stream(p, job, at);

  // What can be asked for first is: the tokens, unless the last kernel is still at work on them.
  if (!p.schedule.early) staged.start(p, job);
  relay.wait();
  NO_UNROLL for (int slot = 0; slot < DEPTH; ++slot)
    stream.copy(s.rings, ring + slot), stream.turn_over();
  if (FACTORS || BIASED) prefetch_factors(p, job);
  if (p.schedule.early) ptx::griddep_wait(), staged.start(p, job);
  // Every SM still has its block now. Later, one that is free could get two of the next kernel's.
  ptx::griddep_launch_dependents();
  if (!SCALED) p.schedule.early ? ptx::cp_async_wait<0>() : ptx::cp_async_wait<DEPTH>();
  staged.finish(p, job, s.amaxes);

  Sums sums = {};
  NO_UNROLL for (int slot = 0; at.turns > 0;) {
    // A lone warp pays the latency of every branch, so this loop has no more than it must.
    NO_UNROLL for (int turns = stream.reach(at.turns); turns > 0; --turns, at.advance()) {
      ptx::cp_async_wait<DEPTH - 1>();
      __syncwarp();
      if (at.has_step()) products.start_step(sums, s.rings, ring + slot, at.step * STEP_COLUMNS);
      __syncwarp();
      stream.copy(s.rings, ring + slot);
      products.end_step(sums);
      slot = slot + 1 == DEPTH ? 0 : slot + 1;
    }
    stream.turn_over();
    if (at.turns > 0) continue;

    products.end_unit(sums);
    auto& found = s.sums[at.unit + (INVARIANT ? 0 : gang)][warp % GANG];
    UNROLL for (int i = 0; i < 2 * ROW_TILES; ++i) {
      const int row = i / 2 * 8 + 2 * (lane_id() % 4) + i % 2;
      float &upper = sums[i / 2][i % 2], &lower = sums[i / 2][2 + i % 2];
      if (row < ROWS) found[row][lane_id() / 4] = {upper, lower};
      upper = lower = 0.f;
    }
    at.next_unit();
  }
}

// Both halves of a feature of a unit, for one row, added in a fixed order.
DEVICE float2 block_sum(const Shared& s, const Job& job, u32 unit, u32 index, u32 place) {
  if (INVARIANT) return s.sums[unit][0][index][place];
  const u32 last_gang = ((unit + 1) * job.turns - 1) / job.share;
  float2 sum = {};
  for (u32 gang = unit * job.turns / job.share; gang <= last_gang; ++gang)
    UNROLL for (const auto& member : s.sums[unit + gang])
      sum.x += member[index][place].x, sum.y += member[index][place].y;
  return sum;
}

DEVICE void store(const GemmParams& p, const Job& job, u32 unit, u32 index, u32 place, float2 sum) {
  const int expert = job.piece.expert, row = job.piece.row(index);
  const int feature = first_feature(job.first_unit + unit, 0) + place;
  const int next = first_feature(job.first_unit + unit, 1) + place;
  if (feature >= p.features) return;
  const auto finish = [&](int half, int at, float x) {
    const float* bias = BIASED ? bias_of(p, expert, half, at) : nullptr;
    const float factor = FACTORS ? *factor_of(p, expert, half, at) : 1.f;
    return finish_sum(p, row, x, factor, bias ? *bias : 0.f);
  };
  const Activation<Kind(ACTIVATION), INVARIANT && COARSE> activation(p.activation, expert);
  const float upper = finish(0, feature, sum.x);
  const float lower = finish(1, min(next, p.features - 1), sum.y);
  Result* out = static_cast<Result*>(p.out.data) + i64(row) * p.out.stride;
  out[feature] = Result(GATED ? activation(upper, lower) : activation(upper));
  if (!GATED && next < p.features) out[next] = Result(activation(lower));
}

// The first block of a team is sent everyone's sums, and adds them in the order of K.
template <int BLOCKS> DEVICE bool join_team(Shared& s, const Job& job, float2& sum) {
  const u32 rank = blockIdx.x % BLOCKS;
  ptx::send(s.inbox[rank][threadIdx.x], sum, s.delivered, 0);
  if (rank > 0) return false;
  const int bytes = BLOCKS * 8 * job.piece.rows * sizeof(sum);
  if (threadIdx.x == 0) ptx::mbarrier_arrive_expect(s.delivered, bytes);
  ptx::mbarrier_wait(s.delivered, 0);
  sum = {};
  UNROLL for (const auto& from : s.inbox)
    sum.x += from[threadIdx.x].x, sum.y += from[threadIdx.x].y;
  return true;
}

DEVICE void finish(Shared& s, const GemmParams& p, const Job& job) {
  __syncthreads();
  if (TEAM > 1) ptx::cluster_wait();
  for (u32 at = threadIdx.x; at < job.piece.rows * MOST_UNITS * 8; at += 32 * WARPS) {
    const u32 place = at % 8, unit = at / 8 % MOST_UNITS, index = at / (8 * MOST_UNITS);
    if (unit >= job.units) continue;
    float2 sum = block_sum(s, job, unit, index, place);
    if constexpr (TEAM > 1)
      if (!join_team<TEAM>(s, job, sum)) continue;
    store(p, job, unit, index, place, sum);
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, ROUTED ? 2 : 1)
void gemv(const __grid_constant__ GemmParams p, const __grid_constant__ GemvParams v) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& s = *reinterpret_cast<Shared*>(memory);
  if constexpr (TEAM > 1) {
    if (threadIdx.x == 0) ptx::mbarrier_init(s.delivered, 1), ptx::fence_mbarrier_init();
    ptx::cluster_arrive();
  }
  if (!p.schedule.early) ptx::griddep_wait();
  Relay relay(p.schedule, v);
  const Pieces<> pieces(p.schedule, v);
  const Jobs jobs(p, pieces.count);
  relay.set(jobs.count > 0);
  for (u32 index = blockIdx.x / TEAM; index < jobs.count; index += gridDim.x / TEAM) {
    const Job job = jobs.at(index, pieces);
    multiply(s, p, job, relay);
    relay.set(index + gridDim.x < jobs.count);
    finish(s, p, job);
  }
  ptx::griddep_wait();  // or the next kernel could overtake the last
}
