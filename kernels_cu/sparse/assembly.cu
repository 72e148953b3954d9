// Sums the duplicates of entries that are grouped in short rows, such as finite elements give. A block sorts whole rows
// by itself, which spares the two transposes that sort rows of any length.
#include "common/block.cuh"
#include "common/search.cuh"
#include "sparse/near_sort.cuh"
#include "sparse/term.cuh"

constexpr int TILE = THREADS * ITEMS;
constexpr int MOST_ROWS = 16 * TILE;  // that a block reads; beyond this nearly all are empty
static_assert(ITEMS <= 16 && WARP % ITEMS == 0 && OWN_ENTRIES % ITEMS == 0);

struct JoinedRows { JOINED_ROWS_FIELDS; };
struct AssemblyReport { ASSEMBLY_REPORT_FIELDS; };
struct Assembly { ASSEMBLY_FIELDS; };

// A sort key is an entry's row, counted within the tile, then its column and its value's place in shared memory.
constexpr int PLACE_BITS = 16;
DEVICE u64 key_of(u32 row, u32 column, u32 place) { return (u64(row) << 32 | column) << PLACE_BITS | place; }

// Leaves a gap after every 32 places, or else lanes that are ITEMS places apart would share two banks.
DEVICE constexpr u32 spaced(u32 place, u32 gap = 1) { return place + place / WARP * gap; }

// A thread has ITEMS consecutive places of a tile, which starts at a multiple of ITEMS so that it loads in packs. The
// places before `begin` and from `end` on are two more rows, whose results are dropped.
template <class Value> struct RowJoiner {
  using Kind = TermKind<Value, Value, Value, int, true>;
  using Sum = typename Kind::Joined;
  static constexpr int PACK = PACK_SIZE<Value>, COLUMN_PACK = PACK_SIZE<u32>;
  static constexpr int RESIDENT_BLOCKS = sizeof(Value) > 4 ? 4 : 6;  // that shared memory has room for

  // Which of a thread's places end a run, and how many runs end earlier.
  struct alignas(4) RunEnds { u16 mask, before; };

  struct Storage {
    alignas(PACK_BYTES) Value values[spaced(TILE, PACK)];  // as grouped, and then sorted with no gaps
    union {
      NearSort<ITEMS, THREADS> sorter;
      struct {
        u32 columns[spaced(TILE)];
        Value sums[spaced(TILE)];
      } runs;
    };
    u16 run_begins[TILE + 1];  // only of the runs that follow a thread's last
    u32 row_begins[THREADS + 1];  // a bit per place
    RunEnds run_ends[THREADS + 1];
    WarpTotals<u32, THREADS> totals;
  };

  const Assembly& a;
  Storage& shared;
  Index first_row, end_row;
  int origin, begin, end;  // the tile's first entry, and its rows' places

  DEVICE static int first_place() { return threadIdx.x * ITEMS; }

  DEVICE void load(u32 (&column)[ITEMS]) const {
    UNROLL for (int i = 0; i < ITEMS; i += COLUMN_PACK) {
      Pack<u32, COLUMN_PACK> pack{~0u, ~0u, ~0u, ~0u};
      if (first_place() + i < end) pack = load_pack<COLUMN_PACK, true>(a.columns + origin + first_place() + i);
      UNROLL for (int j = 0; j < COLUMN_PACK; j++) column[i + j] = pack.of[j];
    }
    const Value* values = static_cast<const Value*>(a.values) + origin;
    Pack<Value, PACK> held[ITEMS / PACK];
    UNROLL for (int i = 0; i < ITEMS / PACK; i++)
      held[i] = load_pack<PACK, true>(values + min(int(i * THREADS + threadIdx.x), (end - 1) / PACK) * PACK);
    UNROLL for (int i = 0; i < ITEMS / PACK; i++)
      store_pack<true>(shared.values + spaced((i * THREADS + threadIdx.x) * PACK, PACK), held[i]);
  }

  // It has barriers inside.
  DEVICE void make_keys(const u32 (&column)[ITEMS], u64 (&key)[ITEMS]) const {
    shared.row_begins[threadIdx.x] = 0;
    __syncthreads();
    for (Index row = first_row + threadIdx.x; row <= end_row; row += THREADS) {
      const u32 place = a.pointers[row] - origin;
      atomicOr(&shared.row_begins[place / ITEMS], 1u << place % ITEMS);
    }
    __syncthreads();
    const u32 row_begins = shared.row_begins[threadIdx.x];
    u32 row = block_prefix_sum(u32(__popc(row_begins)), shared.totals).before;
    UNROLL for (int i = 0; i < ITEMS; i++) {
      row += row_begins >> i & 1;
      key[i] = key_of(row, column[i], spaced(first_place(), PACK) + i);
    }
  }

  // A bit for each of this thread's sorted keys that is the last of its entry. `next` follows them.
  DEVICE u32 find_run_ends(const u64 (&key)[ITEMS], u64 next) const {
    u32 ends = 0;
    UNROLL for (int i = 0; i < ITEMS; i++)
      if ((key[i] ^ (i + 1 < ITEMS ? key[i + 1] : next)) >> PLACE_BITS) ends |= 1u << i;
    auto before = [](int place) { return (1u << clamp(place - first_place(), 0, ITEMS)) - 1; };
    return ends & before(end) & ~before(begin);
  }

  // A thread sums the runs that end among its places, in a planned sum's order. Gives the tile's count of runs.
  // It has barriers inside, and one at the end.
  DEVICE int sum_runs(const u64 (&key)[ITEMS], u32 ends) const {
    Pack<Value, PACK> sorted[ITEMS / PACK];
    UNROLL for (int i = 0; i < ITEMS; i++) sorted[i / PACK].of[i % PACK] = shared.values[u16(key[i])];
    const auto [first_run, distinct] = block_prefix_sum(u32(__popc(ends)), shared.totals);
    UNROLL for (int i = 0; i < ITEMS / PACK; i++) store_pack<true>(shared.values + first_place() + i * PACK, sorted[i]);
    u32 run = first_run;
    Sum sum = nothing<Sum>();
    UNROLL for (int i = 0; i < ITEMS; i++) {
      sum = add(sum, convert<Sum>(sorted[i / PACK].of[i % PACK]));
      if (!(ends >> i & 1)) continue;
      shared.runs.columns[spaced(run)] = key[i] >> PLACE_BITS;
      shared.runs.sums[spaced(run++)] = convert<Value>(sum);
      sum = nothing<Sum>();
    }
    shared.run_ends[threadIdx.x] = {u16(ends), u16(first_run)};
    if (ends) shared.run_begins[run] = first_place() + WARP - __clz(ends);
    if (threadIdx.x == 0) {
      shared.run_begins[0] = begin;
      shared.run_ends[THREADS] = {0, u16(distinct)};
    }
    __syncthreads();
    sum_first_run(first_run, ends);
    __syncthreads();
    return distinct;
  }

  // It may have begun among an earlier thread's places, so it is summed anew.
  DEVICE void sum_first_run(u32 run, u32 ends) const {
    SumTerm term{};
    term.values = shared.values;
    const int first = ends ? shared.run_begins[run] : 0, last = ends ? first_place() + __ffs(ends) : 0;
    const Sum sum = TermReader<Kind, true>(term, 1).add_rest(convert<Sum>(shared.values[first]), first + 1, last, 0);
    if (ends) shared.runs.sums[spaced(run)] = convert<Value>(sum);
  }

  DEVICE void write(int distinct) const {
    u32 *columns = a.joined_columns + origin + begin, largest = 0;
    Value* sums = static_cast<Value*>(a.sums) + origin + begin;
    ROLLED for (int run = threadIdx.x; run < distinct; run += THREADS) {
      const u32 column = shared.runs.columns[spaced(run)];
      largest = max(largest, column);
      columns[run] = column;
      sums[run] = shared.runs.sums[spaced(run)];
    }
    if (largest >= u32(a.column_count)) atomicOr(&a.report->is_outside, 1u);
    ROLLED for (Index row = first_row + threadIdx.x; row < end_row; row += THREADS) {
      const u32 place = a.pointers[row] - origin;
      const RunEnds ends = shared.run_ends[place / ITEMS];
      a.local_pointers[row] = ends.before + __popc(ends.mask & ((1u << place % ITEMS) - 1));
    }
  }
};

// A block takes the rows that start within its OWN_ENTRIES. It gives up if they overrun a tile.
template <class Value>
__global__ void __launch_bounds__(THREADS, RowJoiner<Value>::RESIDENT_BLOCKS) join_rows(Assembly a) {
  __shared__ typename RowJoiner<Value>::Storage shared;
  const i64 sought = i64(blockIdx.x + lane_id() / (WARP / 2)) * OWN_ENTRIES;
  const Index found = GroupSearch<WARP / 2>{}(0, a.rows, [&](Index row) { return a.pointers[row] < sought; });
  const Index first_row = __shfl_sync(ALL_LANES, found, 0), end_row = __shfl_sync(ALL_LANES, found, WARP - 1);
  const int begin = a.pointers[first_row], origin = begin / ITEMS * ITEMS, end = a.pointers[end_row];
  if (end - origin > TILE || end_row - first_row > MOST_ROWS) {
    if (threadIdx.x == 0) atomicOr(&a.report->has_given_up, 1u);
    return;
  }
  const RowJoiner<Value> block{a, shared, first_row, end_row, origin, begin - origin, end - origin};
  u32 column[ITEMS];
  u64 key[ITEMS];
  block.load(column);
  block.make_keys(column, key);
  const u64 next = shared.sorter.sort(key);
  const int distinct = block.sum_runs(key, block.find_run_ends(key, next));
  block.write(distinct);
  if (threadIdx.x > 0) return;
  a.joined[blockIdx.x] = {first_row, begin, distinct};
  atomicAdd(&a.report->distinct, u32(distinct));
  atomicAdd(a.stripe_counts + blockIdx.x / a.stripe_tiles, u32(distinct));
  if (a.pointers[a.rows] != a.entries) atomicOr(&a.report->is_outside, 1u);
}

// Moves the joined entries of a stripe of tiles to their places in the result.
template <class Value>
__global__ void __launch_bounds__(THREADS)
close_gaps(Assembly a, int tiles, void* pointers, void* indices, Value* values, int index_bytes) {
  __shared__ WarpTotals<u32, THREADS> totals;
  const int first = blockIdx.x * a.stripe_tiles, end = min(first + a.stripe_tiles, tiles);
  u32 next = sum_earlier_blocks(totals, [&](u32 block) { return a.stripe_counts[block]; });
  for (int tile = first; tile < end; tile++) {
    const auto [first_row, begin, distinct] = a.joined[tile];
    const Index end_row = tile + 1 < tiles ? a.joined[tile + 1].first_row : a.rows;
    for (int entry = threadIdx.x; entry < distinct; entry += THREADS) {
      const u32 column = a.joined_columns[begin + entry];
      const Value value = static_cast<const Value*>(a.sums)[begin + entry];
      write_index(indices, index_bytes, next + entry, column);
      values[next + entry] = value;
    }
    for (Index row = first_row + threadIdx.x; row < end_row; row += THREADS)
      write_index(pointers, index_bytes, row, next + a.local_pointers[row]);
    next += distinct;
  }
  if (end == tiles && threadIdx.x == 0) write_index(pointers, index_bytes, a.rows, next);
}
