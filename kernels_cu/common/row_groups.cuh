// Which expert owns a row. A row that none owns is dead. Reference: cumoe.Groups.
#pragma once
#include "common/scan.cuh"

struct RowGroups {
  const int* starts;
  const int* counts;
  int experts;  // or 0: expert 0 owns every row
};

// An expert's first row and their number. Users may make their own groups, so a range is cut to the
// rows that exist.
DEVICE int2 range_of(const RowGroups& groups, int expert, int rows) {
  const i64 start = groups.starts[expert], end = min(start + groups.counts[expert], i64(rows));
  const i64 begin = max(start, 0ll);
  return {int(begin), int(max(end - begin, 0ll))};
}

// The row's expert, by binary search, or -1 if the row is dead.
DEVICE int owner_of(const RowGroups& groups, int row) {
  if (!groups.experts) return 0;
  int low = 0, high = groups.experts;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (groups.starts[middle] <= row ? low : high) = middle;
  }
  const i64 place = i64(row) - groups.starts[low], count = groups.counts[low];
  return (place >= 0) & (place < count) ? low : -1;  // with no branch, both loads go out at once
}

// A warp's walk through the live rows, in order. Each lane holds one of 32 experts at a time.
class LiveRows {
  int next = 0;    // the first expert that is not held yet
  u32 end = 0;     // the live rows of the lane's expert and of all before it
  int offset = 0;  // from a number among the live rows to that expert's row

 public:
  // The expert and the row of live row `n`, or {-1} past the last. `n` never goes down.
  DEVICE int2 find(const RowGroups& groups, int rows, u32 n) {
    u32 later;
    NO_UNROLL for (; !(later = __ballot_sync(ALL_LANES, n < end)); next += 32) {
      if (next >= groups.experts) return {-1};
      const int expert = min(next + lane_id(), groups.experts - 1);
      const auto [start, count] = range_of(groups, expert, rows);
      const int own = next + lane_id() < groups.experts ? count : 0;
      end = __shfl_sync(ALL_LANES, end, 31) + warp_scan(own);
      offset = start + own - end;
    }
    const int holder = __ffs(later) - 1;
    return {next - 32 + holder, int(n + __shfl_sync(ALL_LANES, offset, holder))};
  }
};
