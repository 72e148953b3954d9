// Checks, on the tiles that a merge loads anyway, that both operands are valid and canonical.
//
// The tiles are whole, so each entry and each row lies in exactly one. Columns rise within every row if they fall only
// where a row ends, so it is enough to count all the falls, and those at row ends. A row's last column is then its
// largest, and as an unsigned number the only one that can be out of range.
#pragma once

#include "sparse/merge_path.cuh"

struct Suspicion {
  u32 falls_a = 0, falls_b = 0;  // that no row end explains; only their sums over the block mean anything
  u32 largest = 0;               // of the rows' last columns
  u32 lengths = 0;               // the OR of the rows' lengths, packed as their ends are
  bool is_sound = true;

  DEVICE bool has_negative_length() const { return lengths & 0x80008000; }
};

// A refusal is certain, but its reasons are hints: one operand's junk can make the other look wrong, and they may be 0.
struct Verdict {
  bool is_canonical;
  u32 reasons;  // A's, and then B's, shifted by REASON_BITS

  DEVICE operator bool() const { return is_canonical; }
};

// The column before an entry, or -1 if there is none in `row`.
template <class Pattern, class Offset> DEVICE Index column_before(const Pattern& pattern, Index row, Offset entry) {
  Index previous = entry > 0 ? pattern.column(entry - 1) : -1;
  return pattern.start(row) < entry ? previous : -1;
}

template <class Pattern> DEVICE bool spans_its_entries(const Pattern& pattern, Index rows) {
  return pattern.pointers[0] == pattern.base && pattern.pointers[rows] == pattern.entries + pattern.base;
}

// One operand's part of a row, in bytes of the tile. An empty part must not explain its neighbour's fall again.
template <class Offset>
DEVICE void check_row(u32 begin, u32 end, const PathStorage<Offset>& shared, u32& largest, u32& falls) {
  if (begin >= end) return;
  u32 last = shared.at(end - WORD);
  largest = max(largest, last);
  falls -= u32(shared.at(end)) <= last;
}

template <class Path, class Offset>
DEVICE void load_and_check_tile(const Path& path, const PathTile<Offset>& tile, PathStorage<Offset>& shared,
                                Suspicion& suspicion) {
  Index before_a = -1, before_b = -1;
  if (threadIdx.x == 0) {
    before_a = column_before(path.a, tile.begin.row, tile.begin.a);
    before_b = column_before(path.b, tile.begin.row, tile.begin.b);
  }
  suspicion.is_sound &= load_tile<true>(path, tile, shared);
  if (threadIdx.x == 0) {
    u32 ends = shared.row_ends(tile, 0);
    suspicion.is_sound &= tile.is_whole && (end_in_a(ends) == 0 || before_a < shared.words[0]) &&
                          (end_in_b(ends) == u32(tile.a * WORD) || before_b < shared.words[tile.a]);
  }

  // The open row ends with the tile, so it explains a fall from A's columns to B's, and from B's to the next word.
  auto falls = [&](int i) { return u32(shared.words[i + 1]) <= u32(shared.words[i]); };
  int i = threadIdx.x;
  _Pragma("unroll 2") for (; i < tile.a; i += THREADS) suspicion.falls_a += falls(i);
  _Pragma("unroll 2") for (; i < tile.a + tile.b; i += THREADS) suspicion.falls_b += falls(i);
  const int *row_ends = shared.words + tile.a + tile.b, *own = row_ends + threadIdx.x;
  ROLLED for (; own <= row_ends + tile.rows; own += THREADS) {
    u32 before = own > row_ends ? own[-1] : shared.row_ends(tile, -1), ends = own[0];
    suspicion.lengths |= ends - before;
    check_row(end_in_a(before), end_in_a(ends), shared, suspicion.largest, suspicion.falls_a);
    check_row(end_in_b(before), end_in_b(ends), shared, suspicion.largest, suspicion.falls_b);
  }
}

// Calls `action(tile)` with each tile of the stripe loaded, in base 0. Every thread learns whether the stripe is free
// of faults. `shared.totals` needs a barrier afterwards. SKIPS_MARKED loads no tile if a first pointer is negative.
template <bool SKIPS_MARKED = false, class Path, class Offset, class Action>
DEVICE Verdict check_stripe(const Path& path, u32 columns, StepRange stripe, PathStorage<Offset>& shared,
                            Action action) {
  Suspicion suspicion;
  if (threadIdx.x == 0)
    suspicion.is_sound = spans_its_entries(path.a, path.rows) & spans_its_entries(path.b, path.rows);
  // It is not needed until the tiles' cuts are found, so it delays nothing.
  const bool is_marked = SKIPS_MARKED && (path.a.pointers[0] | path.b.pointers[0]) < 0;
  for_each_tile(path, stripe, shared, [&](const PathTile<Offset>& tile) {
    if (is_marked) return;
    load_and_check_tile(path, tile, shared, suspicion);
    action(tile);
  });
  bool is_inside = suspicion.largest < columns || path.a.entries + path.b.entries == 0;
  bool is_sound = suspicion.is_sound && is_inside && !suspicion.has_negative_length();
  u32 falls = block_reduce(suspicion.falls_a + suspicion.falls_b, shared.totals);
  __syncthreads();
  if (block_reduce(u32(!is_sound), shared.totals) == 0 && falls == 0) return {true, 0};

  __syncthreads();
  u32 falls_a = block_reduce(suspicion.falls_a, shared.totals);
  auto of_both = [](bool a, bool b) { return a | b << REASON_BITS; };
  u32 are_unspanned = of_both(!spans_its_entries(path.a, path.rows), !spans_its_entries(path.b, path.rows));
  return {false, are_unspanned ? are_unspanned * REASON_POINTERS : of_both(falls_a, falls - falls_a) * REASON_ORDER};
}
