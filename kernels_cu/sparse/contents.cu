// Finds the first place at which index arrays break each rule. A `Position` starts as all ones, which means none.
#include "sparse/entry_tiles.cuh"

template <class Position> struct FirstFaults { Position pointer, range, order; };
static_assert(sizeof(FirstFaults<u64>) == 24, "contents.py sizes the scratch");
template <class Position> constexpr Position NONE = ~Position(0);

struct Minimum {
  template <class T> DEVICE T operator()(T a, T b) const { return min(a, b); }
};

// The whole warp must call it.
template <class Position> DEVICE void report(Position* first, Position position) {
  position = warp_reduce(position, Minimum{});
  if (lane_id() == 0 && position != NONE<Position>) atomicMin(first, position);
}

// Reports the first of `count` positions, shared among all threads, at which `is_wrong`.
template <class Position, class Predicate> DEVICE void report_first(Position* first, i64 count, Predicate is_wrong) {
  Position found = NONE<Position>;
  _Pragma("unroll 4") for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
    found = min(found, is_wrong(i) ? Position(i) : NONE<Position>);
  report(first, found);
}

// A fault in order means something only if the pointers, which give the entries their rows, are sound.
template <class Pointer, class Stored, class Offset>
__global__ void __launch_bounds__(THREADS)
inspect_pattern(CsrOf<Pointer, Stored, Offset> a, i64 rows, i64 columns, i64 stripe_entries,
                FirstFaults<Unsigned<Offset>>* faults) {
  using Position = Unsigned<Offset>;
  report_first(&faults->pointer, rows + 1, [&](i64 row) {
    i64 start = i64(a.pointers[row]) - a.base, previous = i64(a.pointers[max(row - 1, 0ll)]) - a.base;
    return (start < previous) | (start > a.entries) | (row == 0 & start != 0) | (row == rows & start != a.entries);
  });

  Position range = NONE<Position>, order = NONE<Position>;
  if (rows == 0) return;
  for_each_marked_tile<ITEMS>(a, rows, stripe_entries, [&](const MarkedTile<ITEMS>& tile) {
    Neighbours<ITEMS, Stored> entries(a, tile);
    // Faults are rare, so the common tile costs no more than the comparisons.
    auto is_outside = [&](int i) {
      return i < tile.mine & Unsigned<Stored>(entries.column[i]) - a.base >= u32(columns);
    };
    auto is_unordered = [&](int i) {
      return i < tile.mine & entries.column[i] <= entries.previous[i] & !entries.starts_row[i];
    };
    bool any = false;
    UNROLL for (int i = 0; i < ITEMS; i++) any |= is_outside(i) | is_unordered(i);
    if (any) UNROLL for (int i = 0; i < ITEMS; i++) {
      if (is_outside(i)) range = min(range, tile.entry<Position>(i));
      if (is_unordered(i)) order = min(order, tile.entry<Position>(i));
    }
  });
  report(&faults->range, range);
  report(&faults->order, order);
}

ON_DEMAND
__global__ void __launch_bounds__(THREADS)
find_difference(const int* actual, const int* expected, i64 count, u32* first) {
  report_first(first, count, [&](i64 i) { return actual[i] != expected[i]; });
}

template <class Stored, class Position>
__global__ void __launch_bounds__(THREADS) find_outside(const Stored* indices, i64 count, i64 size, Position* first) {
  report_first(first, count, [&](i64 i) { return u64(indices[i]) >= u64(size); });
}
