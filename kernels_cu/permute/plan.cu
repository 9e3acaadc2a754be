// The stable sort of slots by expert: rows[slot] is the slot's row or -1, and slots[row] its slot.
//
// One launch, with no scratch and no traffic between blocks. A block owns a chunk of slots, and
// each of its first `rankers` warps a run of that chunk. Every block counts all the ids for itself,
// in shared memory, which tells each ranker how many of an expert's slots come before its run. The
// rankers then place their runs independently, 32 slots at a time. Reference: cumoe.reference.plan.
//
// For a fused LAYER it also builds the GEMMs' tile list, and one more group with all live rows;
// dead rows stay unmarked. With QUANTIZE, further blocks quantize the layer's input to FP8_GROUP.
//
// Constants: see ids.cuh; LAYER; In and ALIGNED, if QUANTIZE.
#include "common/fp8.cuh"
#include "gemm/tile_list.cuh"
#include "common/ids.cuh"
#include "permute/plan_layout.cuh"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "rowwise/runs.cuh"
#include "common/scan.cuh"

// The division of the work, from cumoe.gpu.planning.divide.
struct PlanSplit {
  int sorters, rankers;
  int run;    // slots for each ranker: a multiple of 32
  int pitch;  // counters for each expert: at least rankers + 2, and odd, to spread the banks
};

struct PlanInput {
  Extent extent;
  Matrices x, codes, scales;
};

// Weights that the first GEMM will read: a matrix for each expert, with no gaps in it.
struct HeadStart {
  const u8* data;
  i64 expert_stride, expert_bytes;
};

struct PlanParams {
  Ids ids;
  PlanSplit split;
  int* rows;
  int* slots;
  PlanLayout layout;
  TileList tiles;
  PlanInput input;
  HeadStart head_start;
  int fetchers;  // the blocks that work on it
};

struct Range {
  int begin, end;
};

// Shared counters: a line for each expert, and one for skipped ids, so that counting has no branch.
// Column 0 counts the slots before the chunk, column r + 1 those of ranker r, and the next those
// after the chunk. Summed along the line, column r becomes the place of ranker r's next slot, and
// the last the expert's total. The column between them is then free for the expert's first row.
struct Table {
  int* cells;
  int rankers, pitch;

  DEVICE int& at(int expert, int column) const { return (cells + column)[expert * pitch]; }
  DEVICE int& start(int expert) const { return at(expert, rankers); }
  DEVICE int& total(int expert) const { return at(expert, rankers + 1); }
};

// Counts a range of slots into a column. `team` threads call it, each as another `member`.
// A range that is not empty begins at a multiple of 32.
DEVICE void count(const Ids& ids, Range slots, Table table, int column, int member, int team) {
  constexpr int WIDTH = 16 / sizeof(Id), IN_FLIGHT = 4;
  struct alignas(16) Vector {
    Id at[WIDTH];
  };
  const auto tally = [&](int expert) { atomicAdd(&table.at(expert, column), 1); };
  const Vector* source = static_cast<const Vector*>(ids.data) + u32(slots.begin) / WIDTH;
  const int length = slots.end - slots.begin;
  const int vectors = ids.packed && length > team ? length / WIDTH : 0;
  NO_UNROLL for (int base = member; base < vectors; base += IN_FLIGHT * team) {
    Vector held[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      UNROLL for (Id& id : held[i].at) id = -1;
      if (base + i * team < vectors) held[i] = source[base + i * team];
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      int experts[WIDTH];
      UNROLL for (int j = 0; j < WIDTH; ++j) experts[j] = expert_of(ids, held[i].at[j]);
      UNROLL for (int j = 0; j < WIDTH; ++j) tally(experts[j]);
    }
  }
  NO_UNROLL for (int slot = slots.begin + vectors * WIDTH + member; slot < slots.end; slot += team)
    tally(expert_at(ids, slot));
}

// Turns counts into places, totals and starts. Returns the rows reserved for all experts.
DEVICE int sum_counts(const PlanParams& p, Table table) {
  BlockScan scan;
  for (int base = 0; base < p.ids.experts; base += blockDim.x) {
    const int expert = base + threadIdx.x;
    const bool exists = expert < p.ids.experts;
    int wanted = 0;
    if (exists) {
      int* line = &table.at(expert, 0);
      for (int i = 0; i < table.rankers + 2; ++i) line[i] = wanted += line[i];
    }
    const int start = scan.exclusive(exists ? reserved(p.layout, wanted) : 0);
    if (exists) table.start(expert) = start;
    if (exists && blockIdx.x == 0) describe_group(p.layout, expert, start, wanted);
  }
  return scan.total;
}

// Gives each slot of a run its row. One whole warp calls it.
DEVICE void rank(const PlanParams& p, Range run, Table table, int ranker) {
  NO_UNROLL for (int base = run.begin; base < run.end; base += 32) {
    const int slot = base + lane_id();
    const int expert = slot < run.end ? expert_at(p.ids, slot) : p.ids.experts;
    const bool local = expert < p.ids.experts;
    const u32 peers = __match_any_sync(ALL_LANES, expert);
    const int ahead = __popc(peers & ((1u << lane_id()) - 1));
    const int place = local ? table.at(expert, ranker) + ahead : 0;
    __syncwarp();
    if (local && ahead == 0) table.at(expert, ranker) = place + __popc(peers);
    __syncwarp();
    const int row = local && kept(p.layout, place + 1) > place ? table.start(expert) + place : -1;
    if (slot < run.end) p.rows[slot] = row;
    if (row >= 0) p.slots[row] = slot;
  }
}

// Marks each expert's padding, and the rows from `used` on. All sorters share the work.
DEVICE void mark_dead_rows(const PlanParams& p, Table table, int used) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  // Each expert gets a crew of about an equal share of the warps, as a power of two.
  const int crew_bits = 5 + max(__clz(p.ids.experts) - __clz(threads / 32), 0);
  const int crew = 1 << crew_bits;
  NO_UNROLL for (u32 job = thread; job < p.ids.experts * crew; job += threads) {
    const int expert = job >> crew_bits, wanted = table.total(expert);
    const int first = kept(p.layout, wanted) + (job & (crew - 1)), end = reserved(p.layout, wanted);
    int* own = p.slots + table.start(expert);
    NO_UNROLL for (int place = first; place < end; place += crew) own[place] = -1;
  }
  NO_UNROLL for (int row = used + thread; row < p.layout.row_count; row += threads)
    p.slots[row] = -1;
}

DEVICE void quantize_input(const PlanInput& input, int block) {
  const Segment s(input.extent, block);
  if (!s.exists) return;
  Pieces<In> x;
  s.load(input.x, x);
  quantize_runs<128>(Fp8Quantizer(FP8_UNIT), s, x, input.codes, input.scales);
}

// A few tokens leave the memory idle until the GEMM has its tile list. Meanwhile these blocks share
// out the local experts of the first 32 slots, and ask L2 for the start of their weights.
DEVICE void fetch_head_start(const Ids& ids, const HeadStart& weights, int block) {
  constexpr int WARP_BYTES = 32 * 1024;
  const int expert = lane_id() < ids.count ? expert_at(ids, lane_id()) : ids.experts;
  const u32 local = __ballot_sync(ALL_LANES, expert < ids.experts), count = max(__popc(local), 1);
  const int warp = threadIdx.x / 32, share = block * 4 + warp;
  const int place = __popc(local << (31 - lane_id())) - 1;
  const bool mine = expert < ids.experts && place == share % count;
  const i64 offset = i64(share / count) * WARP_BYTES;
  if (mine && warp < 4 && offset + WARP_BYTES <= weights.expert_bytes)
    ptx::bulk_prefetch(weights.data + expert * weights.expert_stride + offset, WARP_BYTES);
}

extern "C" __global__ void __launch_bounds__(1024, 1) plan(const PlanParams p) {
  ptx::griddep_launch_dependents();
  const auto [sorters, rankers, run_length, pitch] = p.split;
  if (const int block = blockIdx.x - sorters; LAYER && block >= 0) {
    ptx::griddep_wait();
    if (block < p.fetchers) fetch_head_start(p.ids, p.head_start, block);
    else if (QUANTIZE) quantize_input(p.input, block - p.fetchers);
    return;
  }

  // Shared memory is cleared while the kernel before this one still runs.
  extern __shared__ int cells[];
  const Table table = {cells, rankers, pitch};
  NO_UNROLL for (int i = threadIdx.x; i < (p.ids.experts + 1) * pitch; i += blockDim.x)
    cells[i] = 0;
  __syncthreads();
  ptx::griddep_wait();

  const int warp = uniform(threadIdx.x / 32);
  const auto first_slot = [&](int ranker) {
    return min(int(blockIdx.x * p.split.rankers + ranker) * p.split.run, p.ids.count);
  };
  const Range run = {first_slot(min(warp, rankers)), first_slot(min(warp + 1, rankers))};

  // A warp asks for its own run first, so that all blocks find it in L2, and counts it last, so
  // that ranking finds it in L1.
  if (sorters > 1) {
    const int own = run.begin + lane_id();
    if (p.ids.packed && own < run.end) ptx::prefetch(static_cast<const Id*>(p.ids.data) + own);
    NO_UNROLL for (int after = 0; after < 2; ++after) {
      const Range others =
          after ? Range{first_slot(rankers), p.ids.count} : Range{0, first_slot(0)};
      count(p.ids, others, table, after * (rankers + 1), threadIdx.x, blockDim.x);
    }
  }
  count(p.ids, run, table, warp + 1, lane_id(), 32);
  __syncthreads();
  const int used = sum_counts(p, table);
  __syncthreads();
  rank(p, run, table, warp);

  if (!LAYER) mark_dead_rows(p, table, used);
  if (LAYER && blockIdx.x == 0) {
    if (threadIdx.x == 0) p.layout.starts[p.ids.experts] = 0, p.layout.counts[p.ids.experts] = used;
    build_tile_list(p.tiles, p.ids.experts,
                    [&](int expert) { return int2{table.start(expert), table.total(expert)}; });
  }
}
