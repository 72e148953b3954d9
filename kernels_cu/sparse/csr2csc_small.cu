// A small transpose in one launch, with no workspace. Each block takes up to THREADS columns and reads every index,
// from the cache, so no block needs anything from another. One further block checks the operand.
#include "sparse/transposition_faults.cuh"

constexpr int COLUMN_BITS = 9;
static_assert(THREADS == 1 << COLUMN_BITS);

struct SmallTranspose {
  const Transposition& t;
  const SparseArrays &source, &out;
  int first_column, width;
  u32 (&cursors)[WARPS][THREADS];  // by warp and column

  // Each warp has a share of the entries. Calls `action(entry, column)` in order, in all its lanes alike. Columns count
  // from the block's first, and are beyond its last where there is no entry.
  template <class Action> DEVICE void for_each_entry(Action action) const {
    constexpr int BATCH = 4;
    const int entries = t.entries, length = ceil_div(entries, THREADS) * WARP;
    const int begin = warp_id() * length, end = min(begin + length, entries);
    ROLLED for (int batch = begin; batch < end; batch += BATCH * WARP) {
      int column[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        const int entry = batch + i * WARP + lane_id();
        column[i] = entry < end ? int(t.checked(t.columns_of(source).at(entry))) - first_column : width;
      }
      UNROLL for (int i = 0; i < BATCH; i++) action(batch + i * WARP + lane_id(), column[i]);
    }
  }

  // Counts each warp's entries by column. Gives how many of this thread's lie in earlier blocks' columns.
  DEVICE u32 count() const {
    u32 earlier = 0;
    for_each_entry([&](int, int column) {
      earlier += column < 0;
      if (u32(column) < u32(width)) atomicAdd(&cursors[warp_id()][column], 1u);
    });
    return earlier;
  }

  // Turns the counts into places and writes the pointers. Gives the number of the block's entries.
  DEVICE u32 place(u32 begin, WarpTotals<u32, THREADS>& totals) const {
    u32 in_column = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) in_column += cursors[warp][threadIdx.x];
    const auto [before, total] = block_prefix_sum(in_column, totals);
    u32 next = begin + before;
    const int column = first_column + threadIdx.x;
    if (threadIdx.x < width && column > 0) t.write_pointer(out, column, next);
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      const u32 of_warp = cursors[warp][threadIdx.x];
      cursors[warp][threadIdx.x] = next;
      next += of_warp;
    }
    return total;
  }

  // Until its row is known, an output holds the place that it comes from.
  DEVICE u32& source_of(u32 output) const { return reinterpret_cast<u32*>(out.second)[output * (t.out_row_bytes / 4)]; }

  DEVICE void order() const {
    for_each_entry([&](int entry, int column) {
      const bool is_ours = u32(column) < u32(width);
      const u32 ours = __ballot_sync(ALL_LANES, is_ours);
      if (!ours) return;
      const u32 peers = ours & lanes_with_same(column, COLUMN_BITS);
      const u32 to = is_ours ? cursors[warp_id()][column] + __popc(peers & lanes_below()) : 0;
      __syncwarp();
      if (is_ours) source_of(to) = entry;
      if (is_ours && peers >> lane_id() == 1) cursors[warp_id()][column] = to + 1;
      __syncwarp();
    });
  }

  DEVICE u32 row_of(int entry) const {
    if (!t.is_compressed) return t.rows_of(source).at(entry);
    const auto pointers = t.pointers_of<int>(source);
    return ThreadSearch{}(0, t.rows - 1, [&](Index row) { return pointers.start(row + 1) <= entry; }) + u32(t.base);
  }

  template <class Part> DEVICE void copy_value(int entry, u32 output) const {
    const int parts = t.value_bytes / sizeof(Part);
    const Part* from = reinterpret_cast<const Part*>(static_cast<const char*>(source.values) + entry * t.value_step);
    for (int part = 0; part < parts; part++) static_cast<Part*>(out.values)[output * parts + part] = from[part];
  }

  DEVICE void fill(u32 output) const {
    const int entry = source_of(output);
    write_index(out.second, t.out_row_bytes, output, row_of(entry));
    if (!t.value_bytes) return;
    const bool is_in_words = (u64(source.values) | u64(out.values) | t.value_step | t.value_bytes) % 4 == 0;
    if (!source.values) write_index(out.values, t.value_bytes, output, entry);
    else if (is_in_words) copy_value<u32>(entry, output);
    else copy_value<u8>(entry, output);
  }
};

// The first pointer has no other writer, so nothing overwrites its mark.
DEVICE void write_outer_pointers(const Transposition& t, const SparseArrays& source, const SparseArrays& out) {
  if (threadIdx.x == 0) {
    t.write_pointer(out, 0, 0);
    t.write_pointer(out, t.columns, t.entries);
  }
  __syncthreads();
  const FaultSearch search{t, source, threadIdx.x, THREADS};
  if (t.marks_faults && (search.in_columns() | search.in_rows())) mark_invalid(t, out.first);
}

ON_DEMAND
__global__ void __launch_bounds__(THREADS, 2)
csr2csc_small(Transposition t, SparseArrays source, SparseArrays out, int width) {
  __shared__ u32 cursors[WARPS][THREADS];
  __shared__ WarpTotals<u32, THREADS> earlier_totals, totals;
  if (blockIdx.x == gridDim.x - 1) return write_outer_pointers(t, source, out);
  const int first_column = blockIdx.x * width;
  const SmallTranspose block{t, source, out, first_column, min(width, t.columns - first_column), cursors};
  UNROLL for (int warp = 0; warp < WARPS; warp++) cursors[warp][threadIdx.x] = 0;
  __syncthreads();
  const u32 begin = block_reduce(block.count(), earlier_totals);
  const u32 end = begin + block.place(begin, totals);
  if (begin == end) return;
  __syncthreads();
  block.order();
  __syncthreads();
  for (u32 output = begin + threadIdx.x; output < end; output += THREADS) block.fill(output);
}
