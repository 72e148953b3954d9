// The merge path of two CSR patterns: A's entries, B's entries and the row ends as one sequence of steps, ordered by
// row and then column. Any range of steps is the same amount of work, however the entries are spread over the rows.
//
// Takes THREADS and STEPS (a thread's share of the largest tile) from Python.
#pragma once

#include "common/block.cuh"
#include "common/ptx.cuh"
#include "common/search.cuh"
#include "sparse/csr.cuh"

static_assert(STEPS < 32, "a thread records its steps in one word");
constexpr int LARGEST_TILE = THREADS * STEPS;
constexpr int SEARCH_LANES = 8;               // modelled: more lanes cost sectors, fewer cost latency
constexpr int CUTS = THREADS / SEARCH_LANES;  // found at a time

// A place on the path: how many row ends, entries of A and entries of B lie before it.
template <class Offset> struct Cut { Index row; Offset a, b; };

// Where the first `steps` steps of one row end. A pair of equal columns is never parted: the cut moves past B's.
template <class Offset, class Search, class ColumnA, class ColumnB>
DEVICE Cut<Offset> cut_row(Cut<Offset> start, Offset end_a, Offset end_b, i64 steps, ColumnA column_a,
                           ColumnB column_b, Search search) {
  constexpr Offset LONGEST = 0x7FFFFFFF;  // only junk has more entries in a row than there can be columns
  int length_a = clamp(end_a - start.a, Offset(0), LONGEST), length_b = clamp(end_b - start.b, Offset(0), LONGEST);
  u32 taken = clamp(steps, 0ll, i64(length_a) + length_b);
  int low = taken - min(taken, u32(length_b)), high = min(taken, u32(length_a));
  auto is_taken = [&](int i) { return column_a(start.a + i) <= column_b(start.b + int(taken - 1 - i)); };
  int from_a = search(low, high, is_taken);
  int from_b = taken - from_a;
  if (from_a > 0 && from_b < length_b && column_a(start.a + from_a - 1) == column_b(start.b + from_b)) from_b++;
  return {start.row, start.a + from_a, start.b + from_b};
}

template <class Pattern> using OffsetOf = decltype(Pattern{}.size());

// A and B are `CsrOf`s with one type of offset.
template <class A, class B> struct MergePath {
  using Offset = OffsetOf<A>;

  A a;
  B b;
  Index rows;
  int thread_steps;  // a thread's share of a tile: odd, so that threads start in different banks, and at most STEPS

  DEVICE i64 length() const { return rows + a.entries + b.entries; }
  DEVICE i64 row_start(Index row) const { return i64(row) + a.start(row) + b.start(row); }

  // Rows never decrease with `step`, even on junk: but for the path's ends, every search starts from the same range.
  template <int LANES> DEVICE Index row_at(i64 step) const {
    auto has_ended = [&](Index row) { return row_start(row + 1) <= step; };
    return GroupSearch<LANES>{}(step < length() ? 0 : rows, step > 0 ? rows : 0, has_ended);
  }

  DEVICE Cut<Offset> cut_at(i64 step) const {
    Index row = row_at<SEARCH_LANES>(step), next = row + (row < rows);
    Cut<Offset> start{row, a.start(row), b.start(row)};
    return cut_row(start, a.start(next), b.start(next), step - row - start.a - start.b,
                   [&](Offset i) { return a.column(i); }, [&](Offset j) { return b.column(j); },
                   GroupSearch<SEARCH_LANES>{});
  }
};

template <class A, class B> DEVICE MergePath<A, B> merge_path(const A& a, const B& b, i64 rows, i64 thread_steps) {
  return {a, b, Index(rows), int(thread_steps)};
}

struct StepRange { i64 begin, end; };

// This block's stripe, when each has that many steps.
template <class Path> DEVICE StepRange own_stripe(const Path& path, i64 steps) {
  return {blockIdx.x * steps, min((blockIdx.x + 1) * steps, path.length())};
}

// In shared memory a tile is A's columns, then B's, then a word per row that packs where the row ends in both.
template <class Offset> struct PathTile {
  Cut<Offset> begin;
  int a, b, rows;  // how many of each
  bool is_whole;   // only junk puts the cuts out of order, or too far apart

  DEVICE PathTile(Cut<Offset> begin, Cut<Offset> end) : begin(begin) {
    constexpr int MOST = LARGEST_TILE + 1;  // with the B of an unparted pair
    a = clamp(end.a - begin.a, Offset(0), Offset(MOST));
    b = clamp(end.b - begin.b, Offset(0), Offset(MOST - a));
    rows = clamp(end.row - begin.row, 0, MOST - a - b);
    is_whole = a == end.a - begin.a && b == end.b - begin.b && rows == end.row - begin.row;
  }
};

constexpr int WORD = sizeof(int);

template <class Offset> struct PathStorage {
  int words[LARGEST_TILE + 2 + STEPS];  // on junk, a thread may walk a full share past the tile's last word
  Cut<Offset> cuts[CUTS];
  WarpTotals<u32, THREADS> totals;
  static_assert(sizeof(words) < 1 << 15, "a row's word holds two byte offsets, each with a bit to spare");

  // The merge loop counts in bytes, which saves it a shift for every load.
  DEVICE int at(u32 bytes) const {
    return *reinterpret_cast<const int*>(reinterpret_cast<const char*>(words) + bytes);
  }

  // Where a row of the tile ends among A's and among B's columns, in bytes. Row -1 ends where they begin.
  DEVICE u32 row_ends(const PathTile<Offset>& tile, int row) const {
    return row < 0 ? tile.a * WORD << 16 : words[tile.a + tile.b + row];
  }
};

DEVICE u32 end_in_a(u32 row_ends) { return row_ends & 0xFFFF; }
DEVICE u32 end_in_b(u32 row_ends) { return row_ends >> 16; }

// An index too large for a word becomes -1, which is no column either.
template <class Stored> DEVICE void copy_columns(int* to, const Stored* from, int count) {
  constexpr int BATCH = 8;
  to += threadIdx.x;
  from += threadIdx.x;
  ROLLED for (count -= threadIdx.x; count > 0; count -= BATCH * THREADS) {
    if constexpr (sizeof(Stored) == WORD) {
      UNROLL for (int i = 0; i < BATCH * THREADS; i += THREADS)
        if (i < count) start_copy(to + i, from + i);
    } else {
      u64 held[BATCH] = {};
      UNROLL for (int i = 0; i < BATCH; i++)
        if (i * THREADS < count) held[i] = __ldg(from + i * THREADS);
      UNROLL for (int i = 0; i < BATCH; i++)
        if (i * THREADS < count) to[i * THREADS] = held[i] >> 32 ? -1 : int(held[i]);
    }
    to += BATCH * THREADS;
    from += BATCH * THREADS;
  }
}

// How far a row's end lies past the entry `origin`, with all the bits of its pointer. It wraps if it lies before.
template <class Pointer, class Stored, class Offset>
DEVICE auto distance_to_end(const CsrOf<Pointer, Stored, Offset>& pattern, Index first_row, int row, Offset origin) {
  using Distance = Unsigned<decltype(Pointer() + Offset())>;
  return Distance(__ldg(pattern.pointers + first_row + 1 + row)) - (Distance(origin) + pattern.base);
}

// Each thread touches only what it copied.
DEVICE void rebase_columns(int* columns, int count, int by) {
  if (by) ROLLED for (int i = threadIdx.x; i < count; i += THREADS) columns[i] = rebase(columns[i], by);
}

// Columns end up in A's base, or with FROM_ZERO in base 0. Ends with a barrier. Says whether the row ends that this
// thread read lie in the tile.
template <bool FROM_ZERO = false, class Path, class Offset>
DEVICE bool load_tile(const Path& path, const PathTile<Offset>& tile, PathStorage<Offset>& shared) {
  int *columns_b = shared.words + tile.a, *row_ends = columns_b + tile.b;
  copy_columns(shared.words, path.a.indices + tile.begin.a, tile.a);
  copy_columns(columns_b, path.b.indices + tile.begin.b, tile.b);

  auto pack = [&](u32 a, u32 b) {
    return int(min(a, u32(tile.a)) * WORD | (tile.a + min(b, u32(tile.b))) * WORD << 16);
  };
  bool are_inside = true;
  _Pragma("unroll 4") for (int row = threadIdx.x; row < tile.rows; row += THREADS) {
    auto a = distance_to_end(path.a, tile.begin.row, row, tile.begin.a);
    auto b = distance_to_end(path.b, tile.begin.row, row, tile.begin.b);
    are_inside &= a <= u32(tile.a) & b <= u32(tile.b);
    row_ends[row] = pack(a, b);
  }
  if (threadIdx.x == 0) row_ends[tile.rows] = pack(tile.a, tile.b);  // the row that is still open

  finish_copies();
  const int base = FROM_ZERO ? 0 : path.a.base;
  rebase_columns(shared.words, tile.a, base - path.a.base);
  rebase_columns(columns_b, tile.b, base - path.b.base);
  __syncthreads();
  return are_inside;
}

// One thread's share of a tile. A pair of equal columns is one output.
struct Merged {
  int a, b;            // where it began, within the tile
  u32 from_a, from_b;  // a bit per output: which operands have it
  u32 row_ends;        // a bit per move, which is an output or a row end: set for the row ends
  u32 outputs;
};

// Where the first `steps` steps of a loaded tile end, as places among its words.
template <class Offset>
DEVICE Cut<int> cut_tile(const PathTile<Offset>& tile, const PathStorage<Offset>& shared, int steps) {
  const int* row_ends = shared.words + tile.a + tile.b;
  int row = ThreadSearch{}(0, tile.rows, [&](int r) {
    return int(end_in_a(row_ends[r]) + end_in_b(row_ends[r])) + r * WORD < (steps + tile.a) * WORD;
  });
  u32 before = shared.row_ends(tile, row - 1), ends = row_ends[row];
  Cut<int> start{row, int(end_in_a(before) / WORD), int(end_in_b(before) / WORD)};
  auto column = [&](int i) { return shared.words[i]; };
  return cut_row<int>(start, end_in_a(ends) / WORD, end_in_b(ends) / WORD, steps + tile.a - row - start.a - start.b,
                      column, column, ThreadSearch{});
}

template <class Path, class Offset>
DEVICE Merged merge_tile(const Path& path, const PathTile<Offset>& tile, const PathStorage<Offset>& shared) {
  const int first_step = threadIdx.x * path.thread_steps;
  Cut<int> cut = cut_tile(tile, shared, first_step);
  constexpr u32 NO_COLUMN = ~0u;  // after every column

  // The two cursors count bytes, and together with the rows that have ended they measure the steps.
  u32 a = cut.a * WORD, b = cut.b * WORD;
  int share = min(path.thread_steps, tile.a + tile.b + tile.rows - first_step);
  int ahead = max(cut.a + cut.b + cut.row - tile.a - first_step, 0);
  int stop = a + b + (share - ahead) * WORD;

  Merged merged{cut.a, cut.b - tile.a, 0, 0, 0, 0};
  const int* row = shared.words + tile.a + tile.b + cut.row;
  u32 end_a = end_in_a(*row), end_b = end_in_b(*row), column_a = shared.at(a), column_b = shared.at(b);
  u32 output = 1, move = 1;
  for (; int(a + b) < stop; move <<= 1) {
    bool has_a = a < end_a, has_b = b < end_b;
    u32 next_a = has_a ? column_a : NO_COLUMN, next_b = has_b ? column_b : NO_COLUMN;
    bool take_a = has_a & (column_a <= next_b), take_b = has_b & (column_b <= next_a);
    if (take_a) {
      merged.from_a |= output;
      a += WORD;
      column_a = shared.at(a);
    }
    if (take_b) {
      merged.from_b |= output;
      b += WORD;
      column_b = shared.at(b);
    }
    output <<= take_a | take_b;
    if (!(take_a | take_b)) {
      merged.row_ends |= move;
      stop -= WORD;
      row++;
      end_a = end_in_a(*row);
      end_b = end_in_b(*row);
    }
  }
  merged.outputs = highest_bit(move) - __popc(merged.row_ends);  // so a kernel that only counts drops `output`
  return merged;
}

// Calls `action(tile)` for each tile of the range, with a barrier before every call.
template <class Path, class Offset, class Action>
DEVICE void for_each_tile(const Path& path, StepRange range, PathStorage<Offset>& shared, Action action) {
  const int tile_steps = THREADS * path.thread_steps;
  for (i64 begin = range.begin; begin < range.end; begin += (CUTS - 1) * tile_steps) {
    int mine = threadIdx.x / SEARCH_LANES;
    Cut<Offset> cut = path.cut_at(min(begin + mine * tile_steps, range.end));
    __syncthreads();
    if (threadIdx.x % SEARCH_LANES == 0) shared.cuts[mine] = cut;
    int left = min(range.end - begin, i64(CUTS - 1) * tile_steps);
    for (int i = 0; i * tile_steps < left; i++) {
      __syncthreads();
      action(PathTile<Offset>(shared.cuts[i], shared.cuts[i + 1]));
    }
  }
}
