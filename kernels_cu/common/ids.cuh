// The router's ids, and how they become local experts. A slot is one of a token's k choices, and
// slots are numbered token by token.
#pragma once

struct IdConfig {
  Element id;         // of the ids
  bool mapped;        // an expert map gives each id's local expert. If not, an offset is subtracted
  Element map_entry;  // of that map
};

// `data` is [T, k], or null if every id is 0, as for a shared expert. Strides are in elements.
struct Ids {
  const void* data;
  i64 token_stride, choice_stride;
  int count, k;
  int packed;  // whether they are contiguous and aligned to 16 bytes
  int offset, experts;
  const void* map;
  i64 map_length, map_stride;
};

// `n` if it is from 0 to `limit`, and otherwise `limit`.
DEVICE int or_limit(int n, int limit) { return min(u32(n), u32(limit)); }
DEVICE int or_limit(i64 n, int limit) { return min(u64(n), u64(limit)); }

// An id's local expert, or `ids.experts` if it has none.
template <IdConfig C, class Id> DEVICE int expert_of(const Ids& ids, Id id) {
  if constexpr (C.mapped) {
    using Entry = Type<C.map_entry>;
    const Entry* map = static_cast<const Entry*>(ids.map);
    return or_limit(u64(id) < ids.map_length ? map[id * ids.map_stride] : Entry(-1), ids.experts);
  } else {
    return or_limit(max(id, Id(-1)) - ids.offset, ids.experts);  // the max keeps it from wrapping
  }
}

// The same for the id in a slot.
template <IdConfig C> DEVICE int expert_at(const Ids& ids, u32 slot) {
  const i64 at =
      ids.packed ? slot : slot / ids.k * ids.token_stride + slot % ids.k * ids.choice_stride;
  return expert_of<C>(ids, ids.data ? static_cast<const Type<C.id>*>(ids.data)[at] : 0);
}
