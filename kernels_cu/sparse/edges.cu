// The two ends of `coalesce`: an edge list as the sort takes it, and the sort's runs as an edge list.
#include "common/warp.cuh"

struct EdgeList { EDGE_LIST_FIELDS; };
struct EdgeReport { EDGE_REPORT_FIELDS; };
struct JoinedEdges { JOINED_EDGES_FIELDS; };

// Packs the indices as int32, with 0 for one that is out of place. The report starts as zeros.
template <class Stored, int AXES>
__global__ void __launch_bounds__(THREADS) narrow_edges(EdgeList a, int* rows, int* columns, EdgeReport* report) {
  u32 largest[AXES] = {};
  u64 fault[AXES] = {};
  const i64 step = i64(gridDim.x) * (BATCH * THREADS);
  ROLLED for (i64 first = i64(blockIdx.x) * (BATCH * THREADS) + threadIdx.x; first < a.entries; first += step) {
    u64 index[AXES][BATCH];
    UNROLL for (int axis = 0; axis < AXES; axis++)
      UNROLL for (int i = 0; i < BATCH; i++) {
        const i64 entry = min(first + i * THREADS, a.entries - 1);
        index[axis][i] = static_cast<const Stored*>(a.indices)[axis * a.axis_stride + entry * a.stride];
      }
    UNROLL for (int axis = 0; axis < AXES; axis++)
      UNROLL for (int i = 0; i < BATCH; i++) {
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

// Writes each run's indices, and the stored place of its first or its last entry if that is wanted.
template <class Stored, class Offset> __global__ void __launch_bounds__(THREADS) write_edges(JoinedEdges a) {
  const Offset *order = static_cast<const Offset*>(a.order), *runs = static_cast<const Offset*>(a.runs);
  const i64 first = i64(blockIdx.x) * (BATCH * THREADS) + threadIdx.x;
  auto run = [&](int i) { return min(first + i * THREADS, a.distinct - 1); };
  Offset place[BATCH];
  int row[BATCH], column[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++) place[i] = runs[run(i) + a.takes_last] - a.takes_last;
  UNROLL for (int i = 0; i < BATCH; i++) place[i] = order[place[i]];
  UNROLL for (int i = 0; i < BATCH; i++) {
    row[i] = a.rows[place[i]];
    column[i] = a.columns ? a.columns[a.are_columns_joined ? run(i) : place[i]] : 0;
  }
  UNROLL for (int i = 0; i < BATCH; i++) {
    if (first + i * THREADS >= a.distinct) continue;
    static_cast<Stored*>(a.indices)[run(i)] = row[i];
    if (a.columns) static_cast<Stored*>(a.indices)[a.distinct + run(i)] = column[i];
    if (a.chosen) static_cast<Offset*>(a.chosen)[run(i)] = place[i];
  }
}
