// Finds the first place at which index arrays break each rule. The positions start as all ones, which means none.
#include "sparse/entry_tiles.cuh"

struct FirstFaults { u32 pointer, range, order; };
constexpr u32 NONE = ~0u;

struct Minimum {
  DEVICE u32 operator()(u32 a, u32 b) const { return min(a, b); }
};

// The whole warp must call it.
DEVICE void report(u32* first, u32 position) {
  position = warp_reduce(position, Minimum{});
  if (lane_id() == 0 && position != NONE) atomicMin(first, position);
}

// Reports the first of `count` positions, shared among all threads, at which `is_wrong`.
template <class Predicate> DEVICE void report_first(u32* first, i64 count, Predicate is_wrong) {
  u32 found = NONE;
  _Pragma("unroll 4") for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
    found = min(found, is_wrong(i) ? u32(i) : NONE);
  report(first, found);
}

// A fault in order means something only if the pointers, which give the entries their rows, are sound.
ON_DEMAND
__global__ void __launch_bounds__(THREADS)
inspect_pattern(Csr a, Index rows, Index columns, Offset stripe_entries, FirstFaults* faults) {
  report_first(&faults->pointer, i64(rows) + 1, [&](i64 row) {
    i64 start = i64(a.pointers[row]) - a.base, previous = i64(a.pointers[max(row - 1, 0ll)]) - a.base;
    return (start < previous) | (start > a.entries) | (row == 0 & start != 0) | (row == rows & start != a.entries);
  });

  u32 range = NONE, order = NONE;
  if (rows == 0) return;
  for_each_marked_tile<ITEMS>(a, rows, stripe_entries, [&](const MarkedTile<ITEMS>& tile) {
    Neighbours<ITEMS> entries(a, tile);
    // Faults are rare, so the common tile costs no more than the comparisons.
    auto is_outside = [&](int i) { return i < tile.mine & u32(entries.column[i]) - a.base >= u32(columns); };
    auto is_unordered = [&](int i) {
      return i < tile.mine & entries.column[i] <= entries.previous[i] & !entries.starts_row[i];
    };
    bool any = false;
    UNROLL for (int i = 0; i < ITEMS; i++) any |= is_outside(i) | is_unordered(i);
    if (any) UNROLL for (int i = 0; i < ITEMS; i++) {
      if (is_outside(i)) range = min(range, tile.entry(i));
      if (is_unordered(i)) order = min(order, tile.entry(i));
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

// Copies indices of any width and stride to int32, and reports the first that is not in [0, limit]. Those become 0.
template <class T>
__global__ void __launch_bounds__(THREADS)
narrow_indices(const T* __restrict__ source, i64 stride, i64 count, i64 limit, int* __restrict__ out, u32* first) {
  report_first(first, count, [&](i64 i) {
    i64 index = source[i * stride];
    bool is_wrong = index < 0 || index > limit;
    if (out) out[i] = is_wrong ? 0 : index;
    return is_wrong;
  });
}
