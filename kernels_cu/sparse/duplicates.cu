// Finds the runs of equal columns in a pattern whose rows are sorted. Each run becomes one entry.
#include "sparse/entry_tiles.cuh"

// With WRITE false, counts the runs that start in each stripe. With it true, uses those counts to write where each
// run starts, and its column.
template <bool WRITE>
__global__ void __launch_bounds__(THREADS, RESIDENT)
find_runs(Csr a, Index rows, Offset stripe_entries, u32* counts, Offset* runs, Index* columns) {
  __shared__ WarpTotals<u32, THREADS> totals;
  u32 next = 0;
  if constexpr (WRITE) {
    for (u32 earlier = threadIdx.x; earlier < blockIdx.x; earlier += THREADS) next += counts[earlier];
    next = block_reduce(next, totals);
  }
  for_each_marked_tile<ITEMS>(a, rows, stripe_entries, [&](const MarkedTile<ITEMS>& tile) {
    Neighbours<ITEMS> entries(a, tile);
    u32 heads[ITEMS], in_warp = 0;
    UNROLL for (int i = 0; i < ITEMS; i++) {
      bool is_head = entries.starts_row[i] | entries.column[i] != entries.previous[i];
      heads[i] = __ballot_sync(ALL_LANES, i < tile.mine & is_head);
      in_warp += __popc(heads[i]);
    }
    auto prefix = block_prefix_sum(lane_id() == WARP - 1 ? in_warp : 0, totals);
    if constexpr (WRITE) {
      u32 run = next + prefix.before;
      UNROLL for (int i = 0; i < ITEMS; i++) {
        u32 mine = run + __popc(heads[i] & lanes_below());
        if (heads[i] >> lane_id() & 1) runs[mine] = tile.entry(i), columns[mine] = entries.column[i];
        run += __popc(heads[i]);
      }
    }
    next += prefix.total;
  });
  if (threadIdx.x > 0) return;
  if (!WRITE) counts[blockIdx.x] = next;
  else if (blockIdx.x == gridDim.x - 1) runs[next] = a.entries;
}

ON_DEMAND
__global__ void __launch_bounds__(THREADS)
point_at_runs(Csr a, Index rows, const Offset* runs, Offset count, Offset* pointers) {
  u32 row = blockIdx.x * THREADS + threadIdx.x;
  if (row > u32(rows)) return;
  Offset start = a.start(row), duplicates = a.size() - count;
  pointers[row] = ThreadSearch{}(max(start - duplicates, 0), min(start, count),
                                 [&](Offset run) { return runs[run] < start; });
}
