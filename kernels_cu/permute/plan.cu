// The stable sort of slots by expert: rows[slot] is the slot's row or -1, and slots[row] its slot.
// Reference: cumoe.reference.plan.
//
// It is a counting sort in one launch, with no scratch and no traffic between CTAs. Each sorting
// CTA owns a share of the slots, and each of its first `rankers` warps a range of that share. Every
// CTA counts all the ids for itself, in shared memory, which tells each ranker how many of an
// expert's slots come before its range. The rankers then place their ranges independently, 32 slots
// at a time.
//
// For a fused layer it also builds the GEMMs' tile list, and one more group that has all live rows,
// and it leaves dead rows unmarked. Further CTAs may then prefetch weights and quantize the input.
#include "common/ids.cuh"
#include "gemm/tile_list.cuh"
#include "permute/plan_layout.cuh"
#include "rowwise/quantize_strip.cuh"

struct PlanConfig {
  IdConfig ids;    // how to read the ids
  bool layer;      // the plan is that of a fused layer
  bool quantizes;  // the layer's input is quantized to FP8_GROUP here
  bool powers;     // its scales are rounded up to powers of two
  Element input;   // the type of that input
  bool aligned;    // its vectors are aligned, as strip.cuh describes
};

constexpr PlanConfig C = SETTINGS;
using Id = Type<C.ids.id>;

// The division of the sort, from `divide` in cumoe/gpu/plan.py.
struct PlanSplit {
  int sorters, rankers;  // the CTAs that sort, and the warps of each that place slots
  int ranker_slots;      // the length of each ranker's range: a multiple of 32
  int pitch;             // an expert's counters: at least rankers + 2, and odd, to spread the banks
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
  int fetchers;  // the CTAs that prefetch it
};

struct Range {
  int begin, end;
};

// Shared counters: a line for each expert, and one for skipped ids, so that counting has no branch.
// Column 0 counts the slots before the CTA's share, column r + 1 those of ranker r, and the next
// those after the share. Once summed along the line, column r is the place of ranker r's next slot,
// and the last is the expert's total. The column between them is then free for its first row.
struct Table {
  int* cells;
  int rankers, pitch;

  DEVICE int& at(int expert, int column) const { return (cells + column)[expert * pitch]; }
  DEVICE int& start(int expert) const { return at(expert, rankers); }
  DEVICE int& total(int expert) const { return at(expert, rankers + 1); }
};

// Counts a range of slots into a column. So many `threads` call it, each with its own `index`.
// A range that is not empty begins at a multiple of 32.
DEVICE void count(const Ids& ids, Range slots, Table table, int column, int index, int threads) {
  constexpr int WIDTH = 16 / sizeof(Id), IN_FLIGHT = 4;
  struct alignas(16) Load {
    Id at[WIDTH];
  };
  const auto tally = [&](int expert) { atomicAdd(&table.at(expert, column), 1); };
  const Load* source = static_cast<const Load*>(ids.data) + u32(slots.begin) / WIDTH;
  const int length = slots.end - slots.begin;
  const int vectors = ids.packed && length > threads ? length / WIDTH : 0;
  NO_UNROLL for (int base = index; base < vectors; base += IN_FLIGHT * threads) {
    Load held[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      UNROLL for (Id& id : held[i].at) id = -1;
      if (base + i * threads < vectors) held[i] = source[base + i * threads];
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      int experts[WIDTH];
      UNROLL for (int j = 0; j < WIDTH; ++j) experts[j] = expert_of<C.ids>(ids, held[i].at[j]);
      UNROLL for (int j = 0; j < WIDTH; ++j) tally(experts[j]);
    }
  }
  NO_UNROLL for (int i = slots.begin + vectors * WIDTH + index; i < slots.end; i += threads)
    tally(expert_at<C.ids>(ids, i));
}

// Turns counts into places, totals and starts. Returns the rows reserved for all experts.
DEVICE int sum_counts(const PlanParams& p, Table table) {
  CtaScan scan;
  for (int base = 0; base < p.ids.experts; base += blockDim.x) {
    const int expert = base + threadIdx.x;
    const bool exists = expert < p.ids.experts;
    int wanted = 0;
    if (exists) {
      int* line = &table.at(expert, 0);
      for (int i = 0; i < table.rankers + 2; ++i) line[i] = wanted += line[i];
    }
    const int start = scan.exclusive(exists ? reserved<C.layer>(p.layout, wanted) : 0);
    if (exists) table.start(expert) = start;
    if (exists && blockIdx.x == 0) describe_group<C.layer>(p.layout, expert, start, wanted);
  }
  return scan.total;
}

// Gives each slot of a range its row. One whole warp calls it.
DEVICE void rank(const PlanParams& p, Range range, Table table, int ranker) {
  NO_UNROLL for (int base = range.begin; base < range.end; base += 32) {
    const int slot = base + lane_id();
    const int expert = slot < range.end ? expert_at<C.ids>(p.ids, slot) : p.ids.experts;
    const bool local = expert < p.ids.experts;
    const u32 peers = __match_any_sync(ALL_LANES, expert);
    const int ahead = __popc(peers & ((1u << lane_id()) - 1));
    const int place = local ? table.at(expert, ranker) + ahead : 0;
    __syncwarp();
    if (local && ahead == 0) table.at(expert, ranker) = place + __popc(peers);
    __syncwarp();
    const bool fits = local && admitted<C.layer>(p.layout, place + 1) > place;
    const int row = fits ? table.start(expert) + place : -1;
    if (slot < range.end) p.rows[slot] = row;
    if (row >= 0) p.slots[row] = slot;
  }
}

// Marks each expert's padding, and the rows from `used` on. All sorters share the work.
DEVICE void mark_dead_rows(const PlanParams& p, Table table, int used) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  // Each expert gets about an equal share of the warps, rounded to a power of two.
  const int each_bits = 5 + max(__clz(p.ids.experts) - __clz(threads / 32), 0);
  const int each = 1 << each_bits;
  NO_UNROLL for (u32 job = thread; job < p.ids.experts * each; job += threads) {
    const int expert = job >> each_bits, wanted = table.total(expert);
    const int first = admitted(p.layout, wanted) + (job & (each - 1));
    const int end = reserved(p.layout, wanted);
    int* own = p.slots + table.start(expert);
    NO_UNROLL for (int place = first; place < end; place += each) own[place] = -1;
  }
  NO_UNROLL for (int row = used + thread; row < p.layout.row_count; row += threads)
    p.slots[row] = -1;
}

DEVICE void quantize_input(const PlanInput& input, int cta) {
  const Strip<C.aligned> s(input.extent, cta);
  if (!s.exists) return;
  LaneVectors<Type<C.input>> x;
  s.load(input.x, x);
  quantize_strip<128>(Quantizer<E4M3, FP32, C.powers>(), s, x, input.codes, input.scales);
}

// With few tokens, the memory is idle until the GEMM has its tile list. Meanwhile four warps of
// each of these CTAs share out the local experts of the first 32 slots, and ask L2 for the start of
// their weights.
DEVICE void fetch_head_start(const Ids& ids, const HeadStart& weights, int cta) {
  constexpr int WARP_BYTES = 32 * 1024;
  const int expert = lane_id() < ids.count ? expert_at<C.ids>(ids, lane_id()) : ids.experts;
  const u32 local = __ballot_sync(ALL_LANES, expert < ids.experts), count = max(__popc(local), 1);
  const int warp = threadIdx.x / 32, share = cta * 4 + warp;
  const int place = __popc(local << (31 - lane_id())) - 1;
  const bool mine = expert < ids.experts && place == share % count;
  const i64 offset = i64(share / count) * WARP_BYTES;
  if (mine && warp < 4 && offset + WARP_BYTES <= weights.expert_bytes)
    ptx::bulk_prefetch(weights.data + expert * weights.expert_stride + offset, WARP_BYTES);
}

extern "C" __global__ void __launch_bounds__(1024, 1) plan(const PlanParams p) {
  ptx::griddep_launch_dependents();
  const auto [sorters, rankers, ranker_slots, pitch] = p.split;
  if (const int cta = blockIdx.x - sorters; C.layer && cta >= 0) {
    ptx::griddep_wait();
    if (cta < p.fetchers) fetch_head_start(p.ids, p.head_start, cta);
    else if (C.quantizes) quantize_input(p.input, cta - p.fetchers);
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
    return min(int(blockIdx.x * p.split.rankers + ranker) * p.split.ranker_slots, p.ids.count);
  };
  const Range range = {first_slot(min(warp, rankers)), first_slot(min(warp + 1, rankers))};

  // A warp asks for its own range first, so that all CTAs find it in L2, and counts it last, so
  // that ranking finds it in L1.
  if (sorters > 1) {
    const int own = range.begin + lane_id();
    if (p.ids.packed && own < range.end) ptx::prefetch(static_cast<const Id*>(p.ids.data) + own);
    NO_UNROLL for (int after = 0; after < 2; ++after) {
      const Range others =
          after ? Range{first_slot(rankers), p.ids.count} : Range{0, first_slot(0)};
      count(p.ids, others, table, after * (rankers + 1), threadIdx.x, blockDim.x);
    }
  }
  count(p.ids, range, table, warp + 1, lane_id(), 32);
  __syncthreads();
  const int used = sum_counts(p, table);
  __syncthreads();
  rank(p, range, table, warp);

  if (!C.layer) mark_dead_rows(p, table, used);
  if (C.layer && blockIdx.x == 0) {
    if (threadIdx.x == 0) p.layout.starts[p.ids.experts] = 0, p.layout.counts[p.ids.experts] = used;
    build_tile_list(p.tiles, p.ids.experts,
                    [&](int expert) { return int2{table.start(expert), table.total(expert)}; });
  }
}
