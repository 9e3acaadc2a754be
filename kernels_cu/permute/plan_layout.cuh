// Where a plan puts each expert's rows: one after another, each padded to a multiple of `align`, or
// each with room for exactly `capacity`. The COMPACT plan of a fused layer does neither.
#pragma once

struct PlanLayout {
  int align;
  int capacity;  // or 0, for no limit
  int row_count;
  int* starts;
  int* counts;
  int* overflow;  // the slots of each expert that did not fit
};

// Of an expert's `wanted` slots, how many get a row.
template <bool COMPACT = false> DEVICE int admitted(const PlanLayout& layout, int wanted) {
  return !COMPACT && layout.capacity ? min(wanted, layout.capacity) : wanted;
}

// The rows that are set aside for an expert, dead ones included.
template <bool COMPACT = false> DEVICE int reserved(const PlanLayout& layout, int wanted) {
  if (COMPACT) return wanted;
  return layout.capacity ? layout.capacity : ceil_div(u32(wanted), layout.align) * layout.align;
}

template <bool COMPACT = false>
DEVICE void describe_group(const PlanLayout& layout, int expert, int start, int wanted) {
  layout.starts[expert] = start;
  layout.counts[expert] = admitted<COMPACT>(layout, wanted);
  if (!COMPACT) layout.overflow[expert] = wanted - admitted(layout, wanted);
}
