// The two ends of `coalesce`: an edge list as the sort takes it, and compressed rows as an edge list.
#include "sparse/entry_tiles.cuh"

struct EdgeList { EDGE_LIST_FIELDS; };
struct EdgeReport { EDGE_REPORT_FIELDS; };
struct Expansion { EXPANSION_FIELDS; };

// Packs the indices as int32, with 0 for one that is out of place. The report starts as zeros.
template <class Stored, int AXES>
__global__ void __launch_bounds__(THREADS) narrow_edges(EdgeList a, int* rows, int* columns, EdgeReport* report) {
  u32 largest[AXES] = {};
  u64 fault[AXES] = {};
  const i64 step = i64(gridDim.x) * (LOADS * THREADS);
  ROLLED for (i64 first = i64(blockIdx.x) * (LOADS * THREADS) + threadIdx.x; first < a.entries; first += step) {
    u64 index[AXES][LOADS];
    UNROLL for (int axis = 0; axis < AXES; axis++)
      UNROLL for (int i = 0; i < LOADS; i++) {
        const i64 entry = min(first + i * THREADS, a.entries - 1);
        index[axis][i] = static_cast<const Stored*>(a.indices)[axis * a.axis_stride + entry * a.stride];
      }
    UNROLL for (int axis = 0; axis < AXES; axis++)
      UNROLL for (int i = 0; i < LOADS; i++) {
        const i64 entry = first + i * THREADS;
        if (entry >= a.entries) continue;
        const bool is_inside = index[axis][i] < u64(a.sizes[axis]);
        const u32 kept = is_inside ? index[axis][i] : 0;
        if (!is_inside) fault[axis] = max(fault[axis], u64(a.entries - entry));
        largest[axis] = max(largest[axis], kept);
        (axis ? columns : rows)[entry] = kept;
      }
  }
  __syncwarp();
  UNROLL for (int axis = 0; axis < AXES; axis++) {
    const u64 most = warp_reduce(largest[axis], Maximum{}), earliest = warp_reduce(fault[axis], Maximum{});
    if (lane_id() == 0 && a.finds_largest) atomicMax(&report->largest[axis], most);
    if (lane_id() == 0 && earliest) atomicMax(&report->fault_from_end[axis], earliest);
  }
}

// Writes each entry's row and column. With no `columns` to write, it joins the two into one index; and where `a` has
// no indices, that is the row.
template <class Pointer, class Offset, class Out>
__global__ void __launch_bounds__(THREADS, 4)
expand_edges(CsrOf<Pointer, Pointer, Offset> a, Expansion e, Out* __restrict__ rows, Out* __restrict__ columns) {
  for_each_marked_tile<ITEMS>(a, e.rows, e.stripe_entries, [&](const MarkedTile<ITEMS>& tile) {
    Index row[ITEMS] = {};
    Pointer column[ITEMS] = {};
    if (a.indices) tile.load(a.indices, column);
    tile.expansion.spread(tile, tile.marks, row);
    __syncthreads();
    tile.expansion.join(row);
    UNROLL for (int i = 0; i < ITEMS; i++) {
      if (i >= tile.mine) continue;
      const i64 entry = tile.entry<i64>(i);
      if (!columns) {
        rows[entry] = row[i] << e.low_bits | column[i];
      } else {
        rows[entry] = e.row_names ? e.row_names[row[i]] : row[i];
        columns[entry] = e.column_names ? e.column_names[column[i]] : column[i];
      }
    }
  });
}
