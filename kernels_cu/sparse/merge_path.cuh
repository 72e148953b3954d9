// The merge path of two CSR patterns: A's entries, B's entries and the row ends as one sequence of steps, ordered by
// row and then column. Any run of steps is the same amount of work, however the entries are spread over the rows.
//
// Takes THREADS and STEPS (a thread's share of a tile) from Python.
#pragma once

#include "common/block.cuh"
#include "sparse/csr.cuh"
#include "common/ptx.cuh"
#include "common/search.cuh"

static_assert(STEPS < 32, "a thread records its steps in one word");
constexpr int TILE = THREADS * STEPS;
constexpr int SEARCH_LANES = 8;               // modelled: more lanes cost sectors, fewer cost latency
constexpr int CUTS = THREADS / SEARCH_LANES;  // found at a time

// A place on the path: how many row ends, entries of A and entries of B lie before it.
struct Cut { Index row; Offset a, b; };

// Where the first `steps` steps of one row end. A pair of equal columns is never parted: the cut moves past B's.
template <class Search, class ColumnA, class ColumnB>
DEVICE Cut cut_row(Cut start, Offset end_a, Offset end_b, i64 steps, ColumnA column_a, ColumnB column_b,
                   Search search) {
  int length_a = max(end_a - start.a, 0), length_b = max(end_b - start.b, 0);
  u32 taken = clamp(steps, 0ll, i64(length_a) + length_b);
  int low = taken - min(taken, u32(length_b)), high = min(taken, u32(length_a));
  auto is_taken = [&](int i) { return column_a(start.a + i) <= column_b(start.b + int(taken - 1 - i)); };
  int from_a = search(low, high, is_taken);
  int from_b = taken - from_a;
  if (from_a > 0 && from_b < length_b && column_a(start.a + from_a - 1) == column_b(start.b + from_b)) from_b++;
  return {start.row, start.a + from_a, start.b + from_b};
}

struct Path {
  PATH_FIELDS;

  DEVICE i64 length() const { return i64(rows) + a.entries + b.entries; }
  DEVICE i64 row_start(Index row) const { return i64(row) + a.start(row) + b.start(row); }

  // Rows never decrease with `step`, even on junk, because every search starts from the same range.
  template <int LANES> DEVICE Index row_at(i64 step) const {
    return GroupSearch<LANES>{}(0, rows, [&](Index row) { return row_start(row + 1) <= step; });
  }

  DEVICE Cut cut_at(i64 step) const {
    Index row = row_at<SEARCH_LANES>(step), next = row + (row < rows);
    Cut start{row, a.start(row), b.start(row)};
    return cut_row(start, a.start(next), b.start(next), step - row - start.a - start.b,
                   [&](Offset i) { return a.column(i); }, [&](Offset j) { return b.column(j); },
                   GroupSearch<SEARCH_LANES>{});
  }
};

// In shared memory a tile is A's columns, then B's, then a word a row that packs where the row ends in both.
struct PathTile {
  Cut begin;
  int a, b, rows;  // how many of each

  DEVICE PathTile(Cut begin, Cut end) : begin(begin) {
    constexpr int MOST = TILE + 1;  // with the B of an unparted pair
    a = clamp(end.a - begin.a, 0, MOST);
    b = clamp(end.b - begin.b, 0, MOST - a);
    rows = clamp(end.row - begin.row, 0, MOST - a - b);
  }
};

struct PathStorage {
  int words[TILE + 2 + STEPS];  // on junk, a thread may walk a full share past the tile's last word
  Cut cuts[CUTS];
  WarpTotals<u32, THREADS> totals;

  // The merge loop counts in bytes, which saves it a shift for every load.
  DEVICE int at(u32 bytes) const {
    return *reinterpret_cast<const int*>(reinterpret_cast<const char*>(words) + bytes);
  }
};
constexpr int WORD = sizeof(int);
static_assert(sizeof(PathStorage::words) < 1 << 16, "a row's word holds two byte offsets");

DEVICE void copy_to_shared(int* to, const int* from, int count) {
  constexpr int BATCH = 8;
  to += threadIdx.x, from += threadIdx.x, count -= threadIdx.x;
  ROLLED for (; count > 0; count -= BATCH * THREADS, to += BATCH * THREADS, from += BATCH * THREADS) {
    UNROLL for (int i = 0; i < BATCH * THREADS; i += THREADS)
      if (i < count) start_copy(to + i, from + i);
  }
}

// Columns end up in A's base. Ends with a barrier.
DEVICE void load_tile(const Path& path, const PathTile& tile, PathStorage& shared) {
  int *columns_b = shared.words + tile.a, *row_ends = columns_b + tile.b;
  copy_to_shared(shared.words, path.a.indices + tile.begin.a, tile.a);
  copy_to_shared(columns_b, path.b.indices + tile.begin.b, tile.b);

  auto pack = [&](u32 a, u32 b) {
    return int(min(a, u32(tile.a)) * WORD | (tile.a + min(b, u32(tile.b))) * WORD << 16);
  };
  const Offset *ends_a = path.a.pointers + tile.begin.row + 1, *ends_b = path.b.pointers + tile.begin.row + 1;
  u32 origin_a = u32(tile.begin.a) + path.a.base, origin_b = u32(tile.begin.b) + path.b.base;
  _Pragma("unroll 4") for (int row = threadIdx.x; row < tile.rows; row += THREADS)
    row_ends[row] = pack(__ldg(ends_a + row) - origin_a, __ldg(ends_b + row) - origin_b);
  if (threadIdx.x == 0) row_ends[tile.rows] = pack(tile.a, tile.b);  // the row that is still open

  finish_copies();
  if (path.a.base != path.b.base)  // each thread touches only what it copied
    ROLLED for (int i = threadIdx.x; i < tile.b; i += THREADS)
      columns_b[i] = rebase(columns_b[i], path.a.base - path.b.base);
  __syncthreads();
}

// One thread's share of a tile. A pair of equal columns is one output.
struct Merged {
  Offset a, b;          // where it began, within the tile
  u32 from_a, from_b;   // a bit an output: which operands have it
  u32 moves, row_ends;  // a bit an output or row end: all of them, and the row ends alone
};

DEVICE Merged merge_tile(const PathTile& tile, const PathStorage& shared) {
  const int first_step = threadIdx.x * STEPS, *row_ends = shared.words + tile.a + tile.b;
  auto end_a = [&](int row) { return row < 0 ? 0 : (row_ends[row] & 0xFFFF) / WORD; };
  auto end_b = [&](int row) { return row < 0 ? tile.a : int(u32(row_ends[row]) >> 16) / WORD; };
  auto column = [&](int i) { return shared.words[i]; };
  int row = ThreadSearch{}(0, tile.rows, [&](int r) {
    u32 ends = row_ends[r];
    return int((ends & 0xFFFF) + (ends >> 16)) + r * WORD < (first_step + tile.a) * WORD;
  });
  Cut start{row, end_a(row - 1), end_b(row - 1)};
  Cut cut = cut_row(start, end_a(row), end_b(row), first_step + tile.a - row - start.a - start.b, column, column,
                    ThreadSearch{});

  // The three cursors add up to the step, plus a constant.
  u32 a = cut.a * WORD, b = cut.b * WORD, r = (tile.a + tile.b + row) * WORD;
  int share = min(STEPS, tile.a + tile.b + tile.rows - first_step);
  int ahead = max(cut.a + cut.b + row - tile.a - first_step, 0);
  u32 stop = a + b + r + max(share - ahead, 0) * WORD;

  Merged merged{cut.a, cut.b - tile.a, 0, 0, 0, 0};
  u32 ends = shared.at(r), move = 1, output = 1;
  int column_a = shared.at(a), column_b = shared.at(b);
  for (; a + b + r < stop; move += move) {
    bool has_a = a < (ends & 0xFFFF), has_b = b < ends >> 16;
    bool take_a = has_a & (!has_b | (column_a <= column_b)), take_b = has_b & (!has_a | (column_b <= column_a));
    if (take_a) merged.from_a |= output, column_a = shared.at(a += WORD);
    if (take_b) merged.from_b |= output, column_b = shared.at(b += WORD);
    if (has_a | has_b) output += output;
    else merged.row_ends |= move, ends = shared.at(r += WORD);
  }
  merged.moves = move - 1;
  return merged;
}

// Calls `visit(tile)` for each tile of the steps [begin, end), with a barrier before every call.
template <class Visit>
DEVICE void for_each_tile(const Path& path, i64 begin, i64 end, PathStorage& shared, Visit visit) {
  for (; begin < end; begin += (CUTS - 1) * TILE) {
    int mine = threadIdx.x / SEARCH_LANES;
    Cut cut = path.cut_at(min(begin + mine * TILE, end));
    __syncthreads();
    if (threadIdx.x % SEARCH_LANES == 0) shared.cuts[mine] = cut;
    int tiles = min(end - begin + TILE - 1, i64(CUTS - 1) * TILE) / TILE;
    for (int i = 0; i < tiles; i++) {
      __syncthreads();
      visit(PathTile(shared.cuts[i], shared.cuts[i + 1]));
    }
  }
}

// How many outputs the steps [begin, end) have. Every thread gets the result.
DEVICE u32 count_outputs(const Path& path, i64 begin, i64 end, PathStorage& shared) {
  u32 outputs = 0;
  for_each_tile(path, begin, end, shared, [&](const PathTile& tile) {
    load_tile(path, tile, shared);
    Merged merged = merge_tile(tile, shared);
    outputs += __popc(merged.moves ^ merged.row_ends);
  });
  return block_reduce(outputs, shared.totals);
}
