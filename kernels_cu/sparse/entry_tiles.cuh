// Tiles of a sparse matrix's entries, and the row of each. Takes THREADS from Python.
#pragma once

#include "common/block.cuh"
#include "sparse/csr.cuh"
#include "common/ptx.cuh"
#include "common/search.cuh"

constexpr int WARPS = THREADS / WARP;

// Each warp has a share of the tile, and a lane every 32nd entry of it: loads coalesce, and the order of the entries is
// by warp, then item, then lane. A short tile is shared evenly among the warps.
struct EntryTile {
  static constexpr int PAIR = 2;  // items between two checks for the end, so that their latencies overlap

  i64 begin;
  int count;
  int items;  // a lane has at most this many entries, the same throughout the block
  int first;  // this lane's first entry, within the tile
  int mine;   // how many it has
  bool is_full = false;  // as far as the compiler knows

  // `warps` share the tile: the whole block, or one alone.
  DEVICE EntryTile(i64 begin, int count, int warps = WARPS) : begin(begin), count(count) {
    items = ceil_div(u32(count), u32(PAIR * WARP * warps)) * PAIR;
    first = warp_id() % warps * items * WARP + lane_id();
    mine = clamp((count - first + WARP - 1) >> 5, 0, items);
  }

  // With N entries in every lane. Every check for the end then folds away.
  template <int N> DEVICE static EntryTile full(i64 begin) {
    EntryTile tile(begin, N * THREADS);
    tile.mine = N;
    tile.is_full = true;
    return tile;
  }

  // With only the items that this warp needs, so `items` differs between warps. The whole warp calls it.
  DEVICE EntryTile trimmed() const {
    EntryTile tile = *this;
    tile.items = __shfl_sync(ALL_LANES, mine + PAIR - 1 & -PAIR, 0);
    return tile;
  }

  template <class Place = u32> DEVICE Place entry(int item) const { return Place(begin) + first + item * WARP; }

  // Calls `action(item)` in order, in every thread alike: some lanes' last items may lie past the end.
  template <int N, class Action> DEVICE void for_each_item(Action action) const {
    static_assert(N % PAIR == 0);
    UNROLL for (int i = 0; i < N; i++) {
      if (i % PAIR == 0 && i >= items) break;
      action(i);
    }
  }

  template <class T, int N> DEVICE void load(const T* from, T (&to)[N], T absent = {}) const {
    from += begin + first;
    UNROLL for (int i = 0; i < N; i++) to[i] = absent;
    for_each_item<N>([&](int i) {
      if (i < mine) to[i] = __ldg(from + i * WARP);
    });
  }
};

// Expands row pointers to a row per entry, for consecutive full tiles from some entry on.
// The block calls `clear`, `mark`, `spread` and `join` in turn, with a barrier after each but the last.
// Whatever the pointers hold, the rows are in range. `Pattern` is a `CsrOf`, or has its two kinds of start.
template <int N> struct RowExpansion {
  static constexpr int TILE = THREADS * N, SEARCH_LANES = 8, SEARCHES = THREADS / SEARCH_LANES;
  static constexpr int MOST_ROWS_READ = 4 * TILE;  // estimated: beyond this, most are empty and searching is cheaper

  using Marks = Index[TILE];  // needed only from `clear` to `spread`, so the caller may overlay them
  Index first_rows[SEARCHES], last_of_warp[WARPS];

  // `number` counts the tiles from 0, and they stop at the entry `end`.
  template <class Pattern>
  DEVICE void clear(const Pattern& a, Index rows, const EntryTile& tile, int number, i64 end, Marks& marks) {
    if (number % (SEARCHES - 1) == 0) {
      int mine = threadIdx.x / SEARCH_LANES;
      using Place = Unsigned<decltype(a.size())>;
      const decltype(a.size()) entry = min(Place(tile.begin) + mine * TILE, Place(end) - 1);
      Index row = GroupSearch<SEARCH_LANES>{}(1, rows, [&](Index r) { return a.start(r) <= entry; }) - 1;
      if (threadIdx.x % SEARCH_LANES == 0) first_rows[mine] = row;
    }
    UNROLL for (int i = 0; i < N; i++) marks[i * THREADS + threadIdx.x] = 0;
  }

  // Writes each row's number where its first entry is.
  template <class Pattern> DEVICE void mark(const Pattern& a, const EntryTile& tile, int number, Marks& marks) const {
    Index first = first_rows[number % (SEARCHES - 1)], last = first_rows[number % (SEARCHES - 1) + 1];
    if (last - first > MOST_ROWS_READ) return mark_by_search(a, tile, first, last, marks);
    constexpr int BATCH = 4;
    using Distance = Unsigned<decltype(a.size())>;
    if (threadIdx.x == 0) atomicMax(&marks[0], first);
    ROLLED for (int batch = 1 + threadIdx.x; batch <= last - first; batch += BATCH * THREADS) {
      Distance start[BATCH], end[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        const i64 row = first + min(batch + i * THREADS, last - first);
        start[i] = Distance(a.unchecked_start(row)) - Distance(tile.begin);
        end[i] = Distance(a.unchecked_start(row + 1)) - Distance(tile.begin);
      }
      // On junk, two rows may claim one entry: hence the atomic.
      UNROLL for (int i = 0; i < BATCH; i++)
        if (batch + i * THREADS <= last - first && start[i] < u32(tile.count) && start[i] != end[i])
          atomicMax(&marks[start[i]], first + batch + i * THREADS);
    }
  }

  template <class Pattern>
  DEVICE void mark_by_search(const Pattern& a, const EntryTile& tile, u32 first, u32 last, Marks& marks) const {
    constexpr int BATCH = 4;
    ROLLED for (int batch = threadIdx.x; batch < tile.count; batch += BATCH * THREADS) {
      u32 row[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) row[i] = first;
      ROLLED for (u32 step = 1u << highest_bit(last - first); step > 0; step /= 2) {
        UNROLL for (int i = 0; i < BATCH; i++) {
          u32 probe = min(row[i] + step, last);
          if (a.start(probe) - decltype(a.size())(tile.begin) <= batch + i * THREADS) row[i] = probe;
        }
      }
      UNROLL for (int i = 0; i < BATCH; i++)
        if (batch + i * THREADS < tile.count) marks[batch + i * THREADS] = row[i];
    }
  }

  // Gives each entry the nearest mark at or before it in its warp's share.
  template <class Row> DEVICE void spread(const EntryTile& tile, const Index* marks, Row (&rows)[N]) {
    Index row = 0;
    tile.for_each_item<N>([&](int i) {
      // No other lane needs the last lane's mark, so it offers its previous row to those with no mark before them.
      const Index mark = marks[tile.first + i * WARP];
      const int source = highest_bit(__ballot_sync(ALL_LANES, mark != 0) & lanes_below());
      const Index earlier = __shfl_sync(ALL_LANES, lane_id() == WARP - 1 ? row : mark, source);
      rows[i] = row = mark ? mark : earlier;
    });
    if (lane_id() == WARP - 1) last_of_warp[warp_id()] = row;
  }

  // Entries before their warp's first mark belong to an earlier warp's last row.
  template <class Row> DEVICE void join(Row (&rows)[N], int base = 0) const {
    Index open = 0;
    UNROLL for (int warp = 0; warp < WARPS - 1; warp++)
      if (warp < warp_id()) open = max(open, last_of_warp[warp]);
    UNROLL for (int i = 0; i < N; i++) rows[i] = max(Index(rows[i]), open) + base;
  }
};

// The entries of this block's stripe, when each stripe has `length` of them.
struct EntryStripe {
  i64 begin, end;
  DEVICE EntryStripe(i64 entries, i64 length)
      : begin(min(blockIdx.x * length, entries)), end(min(begin + length, entries)) {}
};

template <int N> struct MarkedTile : EntryTile {
  RowExpansion<N>& expansion;  // ready for `spread`
  const Index* marks;
};

// Calls `action` with each `MarkedTile` of this block's stripe. There is a barrier before and after every call.
template <int N, class Pattern, class Action>
DEVICE void for_each_marked_tile(const Pattern& a, Index rows, i64 stripe_entries, Action action) {
  __shared__ RowExpansion<N> expansion;
  __shared__ typename RowExpansion<N>::Marks marks;
  auto [begin, end] = EntryStripe(a.entries, stripe_entries);
  for (int number = 0; begin < end; number++) {
    EntryTile tile(begin, min(end - begin, i64(THREADS * N)));
    expansion.clear(a, rows, tile, number, end, marks);
    __syncthreads();
    expansion.mark(a, tile, number, marks);
    __syncthreads();
    action(MarkedTile<N>{tile, expansion, marks});
    __syncthreads();
    begin += tile.count;
  }
}

// A tile's columns as stored, beside those of the entries before them.
template <int N, class Stored = Index> struct Neighbours {
  Stored column[N], previous[N];
  bool starts_row[N];

  template <class Pattern> DEVICE Neighbours(const Pattern& a, const MarkedTile<N>& tile) {
    const Index* marks = tile.marks;
    const Stored* mine = a.indices + tile.begin + tile.first;
    tile.load(a.indices, column);
    UNROLL for (int i = 0; i < N; i++) {
      previous[i] = i < tile.mine && (i > 0 || tile.begin + tile.first > 0) ? __ldg(mine + i * WARP - 1) : 0;
      // The tile's first entry is marked with its row even if that began earlier.
      int at = tile.first + i * WARP;
      starts_row[i] = i == 0 && at == 0 ? a.start(marks[0]) == tile.begin : marks[at] > marks[at - 1];
    }
  }
};

// The lanes whose keys agree with this lane's in the low `bits` bits. Ballots do this faster than `match.any`,
// which takes a step for each distinct key.
DEVICE u32 lanes_with_same(u32 key, int bits) {
  u32 peers = ALL_LANES;
  UNROLL for (int bit = 0; bit < bits; bit++) peers &= lanes_agreeing(key, 1u << bit);
  return peers;
}
