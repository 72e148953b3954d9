// Finds the runs of equal columns in a pattern whose rows are sorted. Each run becomes one entry.
#include "sparse/entry_tiles.cuh"

// Without `runs`, counts the runs that start in each stripe. With it, uses those counts to write where each run
// starts, and its column.
template <class Pointer, class Offset>
__global__ void __launch_bounds__(THREADS, RESIDENT)
find_runs(CsrOf<Pointer, Index, Offset> a, Index rows, i64 stripe_entries, Offset* counts, Offset* runs,
          Pointer* columns) {
  __shared__ WarpTotals<Offset, THREADS> earlier_totals;
  __shared__ WarpTotals<u32, THREADS> totals;
  Offset next = runs ? sum_earlier_blocks(earlier_totals, [&](u32 block) { return counts[block]; }) : 0;
  for_each_marked_tile<ITEMS>(a, rows, stripe_entries, [&](const MarkedTile<ITEMS>& tile) {
    Neighbours<ITEMS> entries(a, tile);
    u32 heads[ITEMS], in_warp = 0;
    UNROLL for (int i = 0; i < ITEMS; i++) {
      bool is_head = entries.starts_row[i] | entries.column[i] != entries.previous[i];
      heads[i] = __ballot_sync(ALL_LANES, i < tile.mine & is_head);
      in_warp += __popc(heads[i]);
    }
    auto prefix = block_prefix_sum(lane_id() == WARP - 1 ? in_warp : 0, totals);
    Offset run = next + prefix.before;
    if (runs) UNROLL for (int i = 0; i < ITEMS; i++) {
      if (heads[i] >> lane_id() & 1) {
        Offset mine = run + __popc(heads[i] & lanes_below());
        runs[mine] = tile.entry<Offset>(i);
        columns[mine] = entries.column[i];
      }
      run += __popc(heads[i]);
    }
    next += prefix.total;
  });
  if (threadIdx.x > 0) return;
  if (!runs) counts[blockIdx.x] = next;
  else if (blockIdx.x == gridDim.x - 1) runs[next] = a.size();
}

// Replaces each pointer with the number of runs before it.
template <class Pointer, class Offset>
__global__ void __launch_bounds__(THREADS)
point_at_runs(CsrOf<Pointer, Index, Offset> a, Index rows, const Offset* runs, i64 count) {
  u32 row = blockIdx.x * THREADS + threadIdx.x;
  if (row > u32(rows)) return;
  Offset start = a.start(row), duplicates = a.entries - count;
  Offset low = max(start - duplicates, Offset(0)), high = min(start, Offset(count));
  const_cast<Pointer*>(a.pointers)[row] = bisect(low, high, [&](Offset run) { return runs[run] < start; });
}
