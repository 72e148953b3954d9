// C = alpha A + beta B, along the merge path. A block takes one stripe of the path and walks it a tile at a time.
#include "sparse/merge_path.cuh"
#include "sparse/sum_values.cuh"

constexpr i64 MOST_OFFSET = 0x7FFFFFFF;

struct PathStripe {
  i64 begin, end;
  DEVICE PathStripe(const Path& path, i64 steps) : begin(blockIdx.x * steps), end(min(begin + steps, path.length())) {}
};

// What `count` leaves for `offset_rows`.
struct StripeCount { u32 outputs; Index end_row; };

// C's last pointer becomes -1 as well if the count does not fit, so that `fill` would write nothing.
DEVICE void publish_total(i64 outputs, Index rows, Offset* pointers, int base, Offset* total) {
  bool fits = outputs + base <= MOST_OFFSET;
  pointers[0] = base;
  if (!fits) pointers[rows] = -1;
  *total = fits ? outputs : -1;
}

// Writes C's row pointers as if the stripe were the first. With one stripe, that is all there is to do.
ON_DEMAND
__global__ void __launch_bounds__(THREADS, RESIDENT)
csrgeam2_count(Path path, i64 stripe_steps, Offset* pointers, int base, Offset* total, StripeCount* counts) {
  __shared__ PathStorage shared;
  PathStripe stripe(path, stripe_steps);
  u32 outputs = 0;
  Index end_row = 0;
  for_each_tile(path, stripe.begin, stripe.end, shared, [&](const PathTile& tile) {
    load_tile(path, tile, shared);
    Merged merged = merge_tile(tile, shared);
    u32 ended = __popc(merged.row_ends);
    auto prefix = block_prefix_sum((__popc(merged.moves) - ended) | ended << 16, shared.totals);

    // A row's end has as many outputs before it as moves, less the row ends among them.
    u32 pointer = base + outputs + (prefix.before & 0xFFFF);
    int* staged = shared.words + (prefix.before >> 16);
    for (u32 ends = merged.row_ends; ends; ends &= ends - 1) *staged++ = --pointer + __ffs(ends);
    __syncthreads();
    Offset* row_ends = pointers + tile.begin.row + 1;
    _Pragma("unroll 4") for (int row = threadIdx.x; row < tile.rows; row += THREADS) row_ends[row] = shared.words[row];

    outputs += prefix.total & 0xFFFF;
    end_row = tile.begin.row + tile.rows;
  });
  if (threadIdx.x > 0) return;
  if (gridDim.x == 1) publish_total(outputs, path.rows, pointers, base, total);
  else counts[blockIdx.x] = {outputs, end_row};
}

// Adds the outputs of all earlier stripes to a stripe's row pointers.
ON_DEMAND
__global__ void __launch_bounds__(OFFSET_THREADS)
csrgeam2_offset_rows(const StripeCount* counts, Index rows, Offset* pointers, int base, Offset* total) {
  constexpr int BATCH = 8;
  __shared__ WarpTotals<i64, OFFSET_THREADS> totals;
  i64 before = 0;
  for (u32 stripe = threadIdx.x; stripe < blockIdx.x; stripe += OFFSET_THREADS) before += counts[stripe].outputs;
  before = block_reduce(before, totals);

  if (blockIdx.x > 0) {
    Offset* row_ends = pointers + 1;
    u32 end = counts[blockIdx.x].end_row;
    for (u32 row = counts[blockIdx.x - 1].end_row + threadIdx.x; row < end; row += BATCH * OFFSET_THREADS) {
      Offset local[BATCH] = {}, *mine = row_ends + row;
      UNROLL for (u32 i = 0; i < BATCH; i++)
        if (i * OFFSET_THREADS < end - row) local[i] = mine[i * OFFSET_THREADS];
      UNROLL for (u32 i = 0; i < BATCH; i++)
        if (i * OFFSET_THREADS < end - row) mine[i * OFFSET_THREADS] = rebase(local[i], int(before));
    }
  }
  __syncthreads();
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0)
    publish_total(before + counts[blockIdx.x].outputs, rows, pointers, base, total);
}

// C's pointers say where a row's outputs start, but a stripe may start inside a row.
// This counts each stripe's outputs in the row that it leaves open, so that the blocks share a long row's recount.
ON_DEMAND
__global__ void __launch_bounds__(THREADS, RESIDENT) csrgeam2_count_tails(Path path, i64 stripe_steps, u32* tails) {
  __shared__ PathStorage shared;
  PathStripe stripe(path, stripe_steps);
  i64 open_row = path.row_start(path.row_at<WARP>(stripe.end));
  u32 outputs = count_outputs(path, max(stripe.begin, open_row), stripe.end, shared);
  if (threadIdx.x == 0) tails[blockIdx.x] = outputs;
}

// Where the stripe's first output goes. Without `tails`, the block recounts the open row itself.
DEVICE u32 first_output(const Path& path, PathStripe stripe, i64 stripe_steps, const Csr& c, const u32* tails,
                        PathStorage& shared) {
  Index row = path.row_at<WARP>(stripe.begin);
  i64 open_row = min(path.row_start(row), stripe.begin);
  if (!tails) return c.start(row) + count_outputs(path, open_row, stripe.begin, shared);
  u32 outputs = 0;
  for (u32 earlier = open_row / stripe_steps + threadIdx.x; earlier < blockIdx.x; earlier += THREADS)
    outputs += tails[earlier];
  return c.start(row) + block_reduce(outputs, shared.totals);
}

constexpr int GROUPS = TILE / WARP + 1;  // of 32 outputs, aligned as they are in C
static_assert(GROUPS <= THREADS);

// Turns each thread's bits, which start at output `first`, into a `Sources` for every group.
DEVICE void gather_sources(const Merged& merged, u32 first, u32 outputs, Sources* groups) {
  Sources* group = groups + first / WARP;
  u32 shift = first % WARP, room = WARP - shift;
  if (outputs == 0) return;
  atomicOr(&group->from_a, merged.from_a << shift);
  atomicOr(&group->from_b, merged.from_b << shift);
  if (shift == 0) group->first_a = merged.a, group->first_b = merged.b;
  if (outputs <= room) return;
  group++;
  atomicOr(&group->from_a, merged.from_a >> room);
  atomicOr(&group->from_b, merged.from_b >> room);
  group->first_a = merged.a + __popc(merged.from_a << shift);
  group->first_b = merged.b + __popc(merged.from_b << shift);
}

// Merges a stripe and calls `write(tile, groups, origin, end)` for each tile: the groups describe the outputs from
// `origin` on, and only those before `origin + end` have room in C.
template <class Write>
DEVICE void fill_stripe(const Path& path, i64 stripe_steps, const Csr& c, const u32* tails, PathStorage& shared,
                        Write write) {
  __shared__ Sources groups[GROUPS];
  PathStripe stripe(path, stripe_steps);
  u32 room = clamp(rebase(c.pointers[path.rows], -c.base), 0, c.size());
  u32 next = min(first_output(path, stripe, stripe_steps, c, tails, shared), room);
  for_each_tile(path, stripe.begin, stripe.end, shared, [&](const PathTile& tile) {
    if (threadIdx.x < GROUPS) groups[threadIdx.x] = {};
    load_tile(path, tile, shared);
    Merged merged = merge_tile(tile, shared);
    u32 outputs = __popc(merged.from_a | merged.from_b), origin = next / WARP * WARP;
    auto prefix = block_prefix_sum(outputs, shared.totals);
    gather_sources(merged, next - origin + prefix.before, outputs, groups);
    __syncthreads();
    next = min(next + prefix.total, room);
    write(tile, groups, origin, int(next - origin));
  });
}

// A lane's output within a tile. On junk an entry could lie outside the tile; it is then left out.
struct Output {
  bool has_a, has_b;
  Offset a, b;

  DEVICE Output() : has_a(false), has_b(false), a(0), b(0) {}
  DEVICE Output(Sources group, const PathTile& tile) : a(group.a()), b(group.b()) {
    has_a = group.has_a() && a < tile.a, has_b = group.has_b() && b < tile.b;
  }
  DEVICE bool exists() const { return has_a || has_b; }
  DEVICE Index column(const PathTile& tile, const PathStorage& shared) const {
    return shared.words[has_a ? a : tile.a + b];
  }
};

// Values never pass through shared memory: consecutive outputs read consecutive entries, which coalesces as it is.
template <class T>
__global__ void __launch_bounds__(THREADS, RESIDENT)
csrgeam2_fill(Path path, i64 stripe_steps, Csr c, const u32* tails, const T* __restrict__ values_a,
              const T* __restrict__ values_b, T* __restrict__ values_c, Scalar alpha_at, Scalar beta_at) {
  constexpr int BATCH = sizeof(T) > 8 ? 2 : 4;
  __shared__ PathStorage shared;
  Wide<T> alpha = alpha_at.as<Wide<T>>(), beta = beta_at.as<Wide<T>>();
  fill_stripe(path, stripe_steps, c, tails, shared, [&](const PathTile& tile, const Sources* groups, u32 origin, int end) {
    const T *tile_a = values_a + tile.begin.a, *tile_b = values_b + tile.begin.b;
    for (int first = threadIdx.x; first < end; first += BATCH * THREADS) {
      Index* columns = const_cast<Index*>(c.indices) + origin + first;
      T *values = values_c + origin + first, a[BATCH] = {}, b[BATCH] = {};
      Output outputs[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i * THREADS < end) outputs[i] = Output(groups[u32(first) / WARP + i * (THREADS / WARP)], tile);
        if (outputs[i].has_a) a[i] = tile_a[outputs[i].a];
        if (outputs[i].has_b) b[i] = tile_b[outputs[i].b];
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (!outputs[i].exists()) continue;
        columns[i * THREADS] = rebase(outputs[i].column(tile, shared), c.base - path.a.base);
        values[i * THREADS] = combine<T>(alpha, outputs[i].has_a, widen(a[i]), beta, outputs[i].has_b, widen(b[i]));
      }
    }
  });
}

// Writes C's columns, and for a plan the sources of its values. `plan` starts as zeros.
ON_DEMAND
__global__ void __launch_bounds__(THREADS, RESIDENT)
csrgeam2_record(Path path, i64 stripe_steps, Csr c, const u32* tails, Sources* plan) {
  __shared__ PathStorage shared;
  fill_stripe(path, stripe_steps, c, tails, shared, [&](const PathTile& tile, const Sources* groups, u32 origin, int end) {
    Index* columns = const_cast<Index*>(c.indices) + origin;
    for (int i = threadIdx.x; i < end; i += THREADS) {
      Output output(groups[i / WARP], tile);
      if (output.exists()) columns[i] = rebase(output.column(tile, shared), c.base - path.a.base);
    }
    if (int(threadIdx.x) * WARP >= end) return;

    // Tiles share the groups at their edges; the one that has a group's first output says where it starts.
    Sources group = groups[threadIdx.x], *kept = plan + origin / WARP + threadIdx.x;
    atomicOr(&kept->from_a, group.from_a);
    atomicOr(&kept->from_b, group.from_b);
    if ((group.from_a | group.from_b) & 1)
      kept->first_a = rebase(tile.begin.a, group.first_a), kept->first_b = rebase(tile.begin.b, group.first_b);
  });
}
