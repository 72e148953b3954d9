// Sums the duplicates of entries that are grouped in short rows, such as finite elements give. A block sorts whole rows
// in shared memory, which spares the two transposes that sort rows of any length.
#include "sparse/entry_tiles.cuh"
#include "sparse/term.cuh"

constexpr int TILE = THREADS * ITEMS;
constexpr int MOST_ROWS = 16 * TILE;  // that a block reads; beyond this nearly all are empty

// What a block of `join_rows` leaves for `close_gaps`.
struct JoinedRows { Index first_row; int begin, distinct; };
struct AssemblyReport { ASSEMBLY_REPORT_FIELDS; };
struct Assembly { ASSEMBLY_FIELDS; };

// Sorts by row, column and stored order. A row is known by its first place in the tile.
struct SortKey {
  static constexpr int PLACE_BITS = 16;
  u64 bits;

  DEVICE static SortKey of(u32 row_begin, u32 column, u32 place) {
    return {(u64(row_begin) << 32 | column) << PLACE_BITS | place};
  }
  DEVICE u64 entry() const { return bits >> PLACE_BITS; }
  DEVICE u32 column() const { return entry(); }
};

struct alignas(4) RowExtent { u16 begin, end; };  // within the tile
struct alignas(16) FourKeys { SortKey of[4]; };

template <class Value> struct RowJoiner {
  struct Storage {
    union {
      FourKeys fours[TILE / 4 + 1];
      SortKey keys[TILE + 4];
    };
    union {
      RowExtent rows[TILE];  // of each entry
      Value values[TILE];
    };
    u16 run_begins[TILE + 1];
    u32 heads[TILE / WARP + 1], runs_before[TILE / WARP + 1];  // by 32 sorted entries: which start a run
    WarpTotals<u32, THREADS> totals;
  };

  const Assembly& a;
  const EntryTile& tile;
  Storage& shared;

  DEVICE int place(int item) const { return tile.first + item * WARP; }

  DEVICE void mark_rows(Index first_row, Index end_row) const {
    for (Index row = first_row + threadIdx.x; row < end_row; row += THREADS) {
      const int begin = a.pointers[row] - tile.begin, end = a.pointers[row + 1] - tile.begin;
      const RowExtent extent{u16(begin), u16(end)};
      for (int entry = begin; entry < end; entry++) shared.rows[entry] = extent;
    }
    if (threadIdx.x < 4) shared.keys[tile.count + threadIdx.x] = {~0ull};
  }

  // Counts the smaller keys from the start of the row. Those of other rows compare as they lie, so whole fours will do.
  DEVICE int slot_of(SortKey key, int place) const {
    const auto [begin, end] = shared.rows[place];
    int slot = begin / 4 * 4;
    const FourKeys* last = shared.fours + (end - 1) / 4;
    ROLLED for (const FourKeys* next = shared.fours + begin / 4; next <= last; next++) {
      const FourKeys four = *next;
      UNROLL for (int i = 0; i < 4; i++) slot += four.of[i].bits < key.bits;
    }
    return slot;
  }

  // It has a barrier before each step, and one at the end.
  DEVICE void sort(const u32 (&column)[ITEMS], const Value (&value)[ITEMS]) const {
    SortKey key[ITEMS] = {};
    int slot[ITEMS] = {};
    __syncthreads();
    UNROLL for (int i = 0; i < ITEMS; i++)
      if (i < tile.mine) shared.keys[place(i)] = key[i] = SortKey::of(shared.rows[place(i)].begin, column[i], place(i));
    __syncthreads();
    UNROLL for (int i = 0; i < ITEMS; i++) {
      if (i < tile.mine) slot[i] = slot_of(key[i], place(i));
      __syncwarp();
    }
    __syncthreads();
    UNROLL for (int i = 0; i < ITEMS; i++) {
      if (i >= tile.mine) continue;
      shared.keys[slot[i]] = key[i];
      shared.values[slot[i]] = value[i];
    }
    __syncthreads();
  }

  // Numbers the runs of equal entries, and gives their count. It has a barrier inside, and one at the end.
  DEVICE int find_runs() const {
    u32 heads[ITEMS] = {}, in_warp = 0;
    tile.for_each_item<ITEMS>([&](int i) {
      const SortKey* key = shared.keys + place(i);
      const bool is_head = i < tile.mine && (place(i) == 0 || key[0].entry() != key[-1].entry());
      heads[i] = __ballot_sync(ALL_LANES, is_head);
      in_warp += __popc(heads[i]);
    });
    const auto prefix = block_prefix_sum(lane_id() == WARP - 1 ? in_warp : 0, shared.totals);
    u32 run = prefix.before;
    tile.for_each_item<ITEMS>([&](int i) {
      if (heads[i] >> lane_id() & 1) shared.run_begins[run + __popc(heads[i] & lanes_below())] = place(i);
      if (lane_id() == 0) {
        shared.heads[place(i) / WARP] = heads[i];
        shared.runs_before[place(i) / WARP] = run;
      }
      run += __popc(heads[i]);
    });
    if (threadIdx.x == 0) shared.run_begins[prefix.total] = tile.count;
    __syncthreads();
    return prefix.total;
  }

  // The order of additions is that of a planned sum. The results replace the tile's first entries.
  DEVICE void sum_runs(int distinct) const {
    using Kind = TermKind<Value, Value, Value, int, true>;
    SumTerm term{};
    term.values = shared.values;
    term.stride = 1;
    const TermReader<Kind, true> reader(term, 1);
    ROLLED for (int first = warp_id() * WARP; first < distinct; first += THREADS) {
      const int run = min(first + lane_id(), distinct - 1), begin = shared.run_begins[run];
      const bool exists = run == first + lane_id();
      const auto leading = convert<typename Kind::Joined>(shared.values[begin]);
      const auto sum = reader.add_rest(leading, begin + 1, exists ? shared.run_begins[run + 1] : 0, 0);
      if (!exists) continue;
      a.columns[tile.begin + run] = shared.keys[begin].column();
      static_cast<Value*>(a.values)[tile.begin + run] = convert<Value>(sum);
    }
  }

  DEVICE void point_at_runs(Index first_row, Index end_row, int distinct) const {
    for (Index row = first_row + threadIdx.x; row < end_row; row += THREADS) {
      const int begin = a.pointers[row] - tile.begin, group = begin / WARP;
      const u32 earlier = (1u << begin % WARP) - 1;
      if (begin == tile.count) a.local_pointers[row] = distinct;
      else a.local_pointers[row] = shared.runs_before[group] + __popc(shared.heads[group] & earlier);
    }
  }
};

// A block takes the rows that start within its OWN_ENTRIES. It gives up if they overrun a tile.
template <class Value> __global__ void __launch_bounds__(THREADS, 3) join_rows(Assembly a) {
  __shared__ typename RowJoiner<Value>::Storage shared;
  const i64 sought = i64(blockIdx.x + lane_id() / (WARP / 2)) * OWN_ENTRIES;
  const Index found = GroupSearch<WARP / 2>{}(0, a.rows, [&](Index row) { return a.pointers[row] < sought; });
  const Index first_row = __shfl_sync(ALL_LANES, found, 0), end_row = __shfl_sync(ALL_LANES, found, WARP - 1);
  const int begin = a.pointers[first_row], count = a.pointers[end_row] - begin;
  if (count > TILE || end_row - first_row > MOST_ROWS) {
    if (threadIdx.x == 0) atomicOr(&a.report->has_given_up, 1u);
    return;
  }
  const EntryTile tile(begin, count);
  const RowJoiner<Value> block{a, tile, shared};
  u32 column[ITEMS] = {};
  Value value[ITEMS] = {};
  bool is_outside = a.pointers[a.rows] != a.entries;
  UNROLL for (int i = 0; i < ITEMS; i++) {
    if (i >= tile.mine) continue;
    column[i] = a.columns[tile.entry(i)];
    value[i] = static_cast<const Value*>(a.values)[tile.entry(i)];
  }
  block.mark_rows(first_row, end_row);
  UNROLL for (int i = 0; i < ITEMS; i++) is_outside |= column[i] >= u32(a.column_count);
  if (is_outside) atomicOr(&a.report->is_outside, 1u);
  block.sort(column, value);
  const int distinct = block.find_runs();
  block.sum_runs(distinct);
  block.point_at_runs(first_row, end_row, distinct);
  if (threadIdx.x > 0) return;
  a.joined[blockIdx.x] = {first_row, begin, distinct};
  atomicAdd(&a.report->distinct, u32(distinct));
}

// Moves the joined entries of `tiles_per_block` tiles to their places in the result.
template <class Value>
__global__ void __launch_bounds__(THREADS)
close_gaps(Assembly a, int tiles, int tiles_per_block, void* pointers, void* indices, Value* values, int index_bytes) {
  __shared__ WarpTotals<u32, THREADS> totals;
  const int first = blockIdx.x * tiles_per_block, end = min(first + tiles_per_block, tiles);
  u32 next = 0;
  for (int earlier = threadIdx.x; earlier < first; earlier += THREADS) next += a.joined[earlier].distinct;
  __syncwarp();
  next = block_reduce(next, totals);
  for (int tile = first; tile < end; tile++) {
    const auto [first_row, begin, distinct] = a.joined[tile];
    const Index end_row = tile + 1 < tiles ? a.joined[tile + 1].first_row : a.rows;
    for (int entry = threadIdx.x; entry < distinct; entry += THREADS) {
      const u32 column = a.columns[begin + entry];
      const Value value = static_cast<const Value*>(a.values)[begin + entry];
      write_index(indices, index_bytes, next + entry, column);
      values[next + entry] = value;
    }
    for (Index row = first_row + threadIdx.x; row < end_row; row += THREADS)
      write_index(pointers, index_bytes, row, next + a.local_pointers[row]);
    next += distinct;
  }
  if (end == tiles && threadIdx.x == 0) write_index(pointers, index_bytes, a.rows, next);
}
