// A piece is one expert and up to `piece_rows` of its rows. They come from a batch or a tile list,
// or, if ROUTED, straight from the ids of at most 32 slots. A slot's row is then its own number.
//
// Constants: ROWS, the most that `piece_rows` may be.
#pragma once
#include "gemm/params.cuh"
#include "common/ids.cuh"

struct GemvParams {
  int piece_rows;
  Ids ids;
  int* rows;     // to fill with each slot's row or -1; or null
  int* loading;  // ROUTED: see relay.cuh
};

struct Piece {
  int expert, rows;
  int first;
  u32 members;  // ROUTED: its slots

  DEVICE int row(int index) const {
    if (!ROUTED) return first + index;
    u32 rest = members;
    UNROLL for (int i = 1; i < ROWS; ++i)
      if (i <= index) rest &= rest - 1;
    return __ffs(rest) - 1;
  }
};

// The whole warp calls each of these.
template <bool = ROUTED> struct Pieces {
  const Schedule& schedule;
  const int piece_rows, count;

  DEVICE Pieces(const Schedule& schedule, const GemvParams& v)
      : schedule(schedule), piece_rows(v.piece_rows), count(piece_count(schedule, piece_rows)) {}

  DEVICE Piece operator[](int index) const {
    const Band band = band_of(schedule, index, piece_rows);
    const int skipped = (index - band.first_piece) * piece_rows;
    return {band.expert, min(band.rows - skipped, piece_rows), band.row + skipped};
  }
};

// Each lane stands for a slot. One that begins a piece holds it.
template <> struct Pieces<true> {
  Piece held;
  int held_index, count;

  DEVICE Pieces(const Schedule&, const GemvParams& v) {
    const int slot = lane_id(), none = v.ids.experts;
    const int expert = slot < v.ids.count ? expert_at(v.ids, slot) : none;
    const u32 earlier = (1u << slot) - 1, peers = __match_any_sync(ALL_LANES, expert);
    const bool begins = expert != none && __popc(peers & earlier) % v.piece_rows == 0;
    const u32 beginners = __ballot_sync(ALL_LANES, begins), members = peers & ~earlier;
    held = {expert, min(__popc(members), v.piece_rows), 0, members};
    held_index = begins ? __popc(beginners & earlier) : -1;
    count = __popc(beginners);
    if (v.rows && blockIdx.x == 0 && threadIdx.x < v.ids.count)
      v.rows[slot] = expert != none ? slot : -1;
  }

  DEVICE Piece operator[](int index) const {
    const int holder = __ffs(__ballot_sync(ALL_LANES, held_index == index)) - 1;
    const auto theirs = [&](auto value) { return __shfl_sync(ALL_LANES, value, holder); };
    return {theirs(held.expert), theirs(held.rows), 0, theirs(held.members)};
  }
};
