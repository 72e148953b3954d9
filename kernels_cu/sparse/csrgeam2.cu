// The C-shaped API's sum, whose count hands nothing to its fill but C's row pointers.
// A block takes one stripe of the merge path and walks it a tile at a time.
#include "sparse/merge_check.cuh"
#include "sparse/merge_fill.cuh"

using Path = MergePath<Csr, Csr>;
constexpr i64 MOST_OFFSET = 0x7FFFFFFF;
constexpr u32 REFUSED = ~0u;  // the count of a stripe that is not canonical, with which no total fits

// What `count` leaves for `offset_rows`.
struct StripeCount { u32 outputs; Index end_row; };
static_assert(sizeof(StripeCount) == STRIPE_COUNT_BYTES);

// C's last pointer becomes -1 as well if the count does not fit, so that `fill` would write nothing.
DEVICE void publish_total(i64 outputs, Index rows, int* pointers, int base, int* total) {
  bool fits = outputs + base <= MOST_OFFSET;
  pointers[0] = base;
  if (!fits) pointers[rows] = -1;
  *total = fits ? outputs : -1;
}

// Checks the stripe, and writes C's row pointers as if it were the first. With one stripe, that is all there is to do.
ON_DEMAND
__global__ void __launch_bounds__(THREADS, RESIDENT)
csrgeam2_count(Csr a, Csr b, i64 rows, i64 stripe_steps, i64 thread_steps, i64 columns, int* pointers, int base,
               int* total, StripeCount* counts) {
  __shared__ PathStorage<int> shared;
  Path path = merge_path(a, b, rows, thread_steps);
  u32 outputs = 0;
  Index end_row = 0;
  auto count_tile = [&](const PathTile<int>& tile) {
    Merged merged = merge_tile(path, tile, shared);
    TileCounts in_tile(merged, shared.totals);
    int* staged = shared.words + tile.a + tile.b;  // over the rows' words, with which the merge has finished
    stage_row_ends(merged, in_tile, tile.rows, staged);
    __syncthreads();
    write_row_ends(tile, staged, base + outputs, pointers);
    outputs += in_tile.outputs;
    end_row = tile.begin.row + tile.rows;
  };
  if (!check_stripe(path, columns, own_stripe(path, stripe_steps), shared, count_tile)) outputs = REFUSED;
  if (threadIdx.x > 0) return;
  if (gridDim.x == 1) publish_total(outputs, rows, pointers, base, total);
  else counts[blockIdx.x] = {outputs, end_row};
}

// Adds the outputs of all earlier stripes to a stripe's row pointers. Sets `has_long_row`, unless it is null, if no
// row ends in some stripe.
ON_DEMAND
__global__ void __launch_bounds__(OFFSET_THREADS)
csrgeam2_offset_rows(const StripeCount* counts, i64 rows, int* pointers, int base, int* total, int* has_long_row) {
  constexpr int BATCH = 8;
  __shared__ WarpTotals<i64, OFFSET_THREADS> totals;
  const i64 before = sum_earlier_blocks(totals, [&](u32 block) { return counts[block].outputs; });
  const bool is_last = blockIdx.x == gridDim.x - 1;
  if (is_last && has_long_row) {
    __shared__ WarpTotals<u32, OFFSET_THREADS> endless;
    auto ends_no_row = [&](u32 block) { return counts[block].end_row == (block ? counts[block - 1].end_row : 0); };
    if (sum_earlier_blocks(endless, ends_no_row) && threadIdx.x == 0) *has_long_row = 1;
  }

  if (blockIdx.x > 0) {
    int* row_ends = pointers + 1;
    // On junk an earlier stripe may end the last row, whose pointer only the last block may touch.
    const u32 end = min(counts[blockIdx.x].end_row, Index(is_last ? rows : rows - 1));
    for (u32 row = counts[blockIdx.x - 1].end_row + threadIdx.x; row < end; row += BATCH * OFFSET_THREADS) {
      int local[BATCH] = {}, *mine = row_ends + row;
      UNROLL for (u32 i = 0; i < BATCH; i++)
        if (i * OFFSET_THREADS < end - row) local[i] = mine[i * OFFSET_THREADS];
      UNROLL for (u32 i = 0; i < BATCH; i++)
        if (i * OFFSET_THREADS < end - row) mine[i * OFFSET_THREADS] = rebase(local[i], int(before));
    }
  }
  __syncthreads();
  if (is_last && threadIdx.x == 0) publish_total(before + counts[blockIdx.x].outputs, rows, pointers, base, total);
}

// Every thread gets the result.
DEVICE u32 count_outputs(const Path& path, StepRange range, PathStorage<int>& shared) {
  u32 outputs = 0;
  for_each_tile(path, range, shared, [&](const PathTile<int>& tile) {
    load_tile(path, tile, shared);
    outputs += merge_tile(path, tile, shared).outputs;
  });
  return block_reduce(outputs, shared.totals);
}

// C's pointers say where a row's outputs start, but a stripe may start inside a row.
// This counts each stripe's outputs in the row that it leaves open, so that the blocks share a long row's recount.
ON_DEMAND
__global__ void __launch_bounds__(THREADS, RESIDENT)
csrgeam2_count_tails(Csr a, Csr b, i64 rows, i64 stripe_steps, i64 thread_steps, u32* tails) {
  __shared__ PathStorage<int> shared;
  Path path = merge_path(a, b, rows, thread_steps);
  StepRange stripe = own_stripe(path, stripe_steps);
  i64 open_row = path.row_start(path.row_at<WARP>(stripe.end));
  u32 outputs = count_outputs(path, {max(stripe.begin, open_row), stripe.end}, shared);
  if (threadIdx.x == 0) tails[blockIdx.x] = outputs;
}

// Where a stripe starts or ends: in `row`, which starts at the step `row_start`.
struct Border { i64 step, row_start; Index row; };

// The two borders of this block's stripe. One that is at most `slack` steps into a row moves to the row's start.
DEVICE void find_borders(const Path& path, i64 stripe_steps, i64 slack, Border (&borders)[2]) {
  static_assert(THREADS >= 2 * WARP);
  if (warp_id() < 2) {
    const i64 step = min((blockIdx.x + warp_id()) * stripe_steps, path.length());
    const Index row = path.row_at<WARP>(step);
    const i64 row_start = min(path.row_start(row), step);
    if (lane_id() == 0) borders[warp_id()] = {step - row_start <= slack ? row_start : step, row_start, row};
  }
  __syncthreads();
}

// The outputs of the open row before a stripe's start. Without `tails`, the block recounts them itself.
DEVICE u32 open_outputs(const Path& path, Border start, i64 stripe_steps, const u32* tails, PathStorage<int>& shared) {
  if (start.step == start.row_start) return 0;
  if (!tails) return count_outputs({path.a, path.b, path.rows, STEPS}, {start.row_start, start.step}, shared);
  return sum_earlier_blocks(shared.totals, [&](u32 block) { return tails[block]; }, start.row_start / stripe_steps);
}

ON_DEMAND
__global__ void __launch_bounds__(THREADS, RESIDENT)
csrgeam2_fill(Csr a, Csr b, i64 rows, i64 stripe_steps, i64 thread_steps, i64 slack, Csr c, const u32* tails,
              const float* __restrict__ values_a, const float* __restrict__ values_b, float* __restrict__ values_c,
              Factor alpha, Factor beta) {
  __shared__ PathStorage<int> shared;
  Path path = merge_path(a, b, rows, thread_steps);
  Index* columns = const_cast<Index*>(c.indices);
  ValueWriter<float, Index> write{values_a, values_b, alpha.as<float>(), beta.as<float>(), columns, values_c};
  __shared__ Border borders[2];
  find_borders(path, stripe_steps, slack, borders);
  const u32 first = c.start(borders[0].row) + open_outputs(path, borders[0], stripe_steps, tails, shared);
  OutputCursor<int, false> cursor(first, clamp(c.unchecked_start(rows), 0, c.size()), nullptr);
  merge_and_write(path, {borders[0].step, borders[1].step}, c.base, cursor, write, shared);
}
