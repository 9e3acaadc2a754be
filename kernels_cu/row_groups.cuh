// Which expert owns a row. Reference: cumoe.Groups.
#pragma once

struct RowGroups {
  const int* starts;
  const int* counts;
  int experts;  // or 0: expert 0 owns every row
};

// The row's expert, or -1 if the row is dead.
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
