// Where a plan puts each expert's rows.
//
// Constants: LAYER, for the compact plan of a fused layer.
#pragma once

struct PlanLayout {
  int align;
  int capacity;  // or 0, for no limit
  int row_count;
  int* starts;
  int* counts;
  int* overflow;
};

// Of an expert's `wanted` slots, how many get a row.
DEVICE int kept(const PlanLayout& layout, int wanted) {
  return !LAYER && layout.capacity ? min(wanted, layout.capacity) : wanted;
}

// The rows set aside for an expert, dead ones included.
DEVICE int reserved(const PlanLayout& layout, int wanted) {
  if (LAYER) return wanted;
  return layout.capacity ? layout.capacity : ceil_div(u32(wanted), layout.align) * layout.align;
}

DEVICE void describe_group(const PlanLayout& layout, int expert, int start, int wanted) {
  layout.starts[expert] = start;
  layout.counts[expert] = kept(layout, wanted);
  if (!LAYER) layout.overflow[expert] = wanted - kept(layout, wanted);
}
