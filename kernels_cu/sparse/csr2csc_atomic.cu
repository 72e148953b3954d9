// The specified CSR to CSC conversion: a histogram of all columns for each stripe, a scan, the stripes' bases, and an
// atomic scatter in the entries' order. csr2csc.cu gives the same bits faster.
#include "sparse/entry_tiles.cuh"

constexpr int TILE = THREADS * ITEMS;

struct Striped {
  STRIPED_FIELDS;

  DEVICE u32* counters() const { return table + blockIdx.x * (i64(columns) + 1); }
  DEVICE int column_bits() const { return 32 - __clz(columns); }

  // A column out of range counts as the last one. An entry past a tile's end is in column `columns`, which is spare.
  DEVICE void load_columns(const EntryTile& tile, u32 (&column)[ITEMS]) const {
    tile.load(reinterpret_cast<const u32*>(a.indices), column);
    UNROLL for (int i = 0; i < ITEMS; i++)
      column[i] = i < tile.mine ? min(column[i] - a.base, u32(columns - 1)) : columns;
  }
};

DEVICE bool leads(u32 peers) { return (peers & lanes_below()) == 0; }

// `table` starts as zeros.
ON_DEMAND
__global__ void __launch_bounds__(THREADS) csr2csc_atomic_count(Striped striped) {
  EntryStripe stripe(striped.a.entries, striped.stripe_entries);
  for (i64 begin = stripe.begin; begin < stripe.end; begin += TILE) {
    EntryTile tile(begin, min(stripe.end - begin, i64(TILE)));
    u32 column[ITEMS];
    striped.load_columns(tile, column);
    tile.for_each_item<ITEMS>([&](int i) {
      u32 peers = lanes_with_same(column[i], striped.column_bits());
      if (leads(peers)) atomicAdd(striped.counters() + column[i], u32(__popc(peers)));
    });
  }
}

// A block takes `width` columns. Each count becomes that of the earlier stripes, and each column gets its start among
// the block's entries.
ON_DEMAND
__global__ void __launch_bounds__(THREADS)
csr2csc_atomic_scan(u32* table, int stripes, Index columns, i64 width, u32* local_starts, u32* block_totals) {
  constexpr int BATCH = 8;
  __shared__ WarpTotals<u32, THREADS> totals;
  i64 end = min((blockIdx.x + 1) * width, i64(columns)), pitch = i64(columns) + 1;
  u32 before = 0;
  for (i64 first = blockIdx.x * width; first < end; first += THREADS) {
    i64 column = first + threadIdx.x;
    u32 sum = 0;
    ROLLED for (int batch = 0; column < end && batch < stripes; batch += BATCH) {
      u32 count[BATCH], *cell = table + batch * pitch + column;
      UNROLL for (int i = 0; i < BATCH; i++) count[i] = batch + i < stripes ? cell[i * pitch] : 0;
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (batch + i < stripes) cell[i * pitch] = sum;
        sum += count[i];
      }
    }
    auto prefix = block_prefix_sum(sum, totals);
    if (column < end) local_starts[column] = before + prefix.before;
    before += prefix.total;
    __syncthreads();
  }
  if (threadIdx.x == 0) block_totals[blockIdx.x] = before;
}

// A stripe's base in a column is that column's pointer plus the stripe's cell of the table.
ON_DEMAND
__global__ void __launch_bounds__(THREADS)
csr2csc_atomic_bases(const u32* local_starts, const u32* block_totals, Index columns, i64 width, int* pointers,
                     int base) {
  __shared__ WarpTotals<u32, THREADS> totals;
  const u32 before = base + sum_earlier_blocks(totals, [&](u32 block) { return block_totals[block]; });
  i64 end = min((blockIdx.x + 1) * width, i64(columns));
  for (i64 column = blockIdx.x * width + threadIdx.x; column < end; column += THREADS)
    pointers[column] = before + local_starts[column];
  if (end == columns && threadIdx.x == 0) pointers[columns] = before + block_totals[blockIdx.x];
}

// The warps load and match together, and take turns only for the atomics, which keeps the entries in order.
template <class Value>
__global__ void __launch_bounds__(THREADS)
csr2csc_atomic_scatter(Striped striped, const Value* values, const int* pointers, Index* out_rows, Value* out_values) {
  const int base = striped.a.base;
  for_each_marked_tile<ITEMS>(striped.a, striped.rows, striped.stripe_entries, [&](const MarkedTile<ITEMS>& tile) {
    Index row[ITEMS] = {};
    tile.expansion.spread(tile, tile.marks, row);
    u32 column[ITEMS], peers[ITEMS] = {}, taken[ITEMS] = {};
    striped.load_columns(tile, column);
    tile.for_each_item<ITEMS>([&](int i) { peers[i] = lanes_with_same(column[i], striped.column_bits()); });
    ROLLED for (int turn = 0; turn < WARPS; turn++) {
      if (turn == warp_id())
        tile.for_each_item<ITEMS>([&](int i) {
          if (leads(peers[i])) taken[i] = atomicAdd(striped.counters() + column[i], u32(__popc(peers[i])));
          __syncwarp();
        });
      __syncthreads();
    }
    tile.expansion.join(row);
    tile.for_each_item<ITEMS>([&](int i) {
      u32 rank = __shfl_sync(ALL_LANES, taken[i], __ffs(peers[i]) - 1) + __popc(peers[i] & lanes_below());
      if (i >= tile.mine) return;
      u32 to = rank + __ldg(pointers + column[i]) - base;
      out_rows[to] = row[i] + base;
      if (values) out_values[to] = __ldg(values + tile.entry(i));
    });
  });
}
