// Sorts within short rows, and joins their duplicates. A block sorts whole rows by itself, which spares the two
// transposes that sort rows of any length. Neither pointers nor columns are trusted.
#include "common/block.cuh"
#include "common/search.cuh"
#include "sparse/findings.cuh"
#include "sparse/near_sort.cuh"
#include "sparse/term.cuh"

constexpr int TILE = THREADS * ITEMS;
constexpr int MOST_ROWS = 16 * TILE;  // that a block reads; beyond this nearly all are empty
static_assert(ITEMS <= 16 && WARP % ITEMS == 0 && THREADS % WARP == 0);

struct JoinedRows { JOINED_ROWS_FIELDS; };
struct Assembly { ASSEMBLY_FIELDS; };

// In place of a value's type: entries carry their stored places, which are all kept. A run gives where it ends.
struct Places;

// A sort key is an entry's row, counted within the tile, then its column and its value's place in shared memory.
constexpr int PLACE_BITS = 16;
DEVICE u64 key_of(u32 row, u32 column, u32 place) { return (u64(row) << 32 | column) << PLACE_BITS | place; }

// A thread sorts ITEMS consecutive places of a tile. Those from `count` on are one more row, whose results are dropped.
template <class Payload, class Stored> struct RowJoiner {
  static constexpr bool KEEPS_PLACES = is_same<Payload, Places>;
  using Value = Choose<KEEPS_PLACES, u32, Payload>;
  using Kind = TermKind<Value, Value, Value, int, true>;
  using Sum = typename Kind::Joined;
  static constexpr int PACK = PACK_SIZE<Value>, STEP = THREADS + THREADS / WARP;  // THREADS places, spaced
  static constexpr int RESIDENT_BLOCKS = sizeof(Value) > 4 ? 4 : 6;  // that shared memory has room for

  // Which of a thread's places end a run, and how many runs end earlier.
  struct alignas(4) RunEnds { u16 mask, before; };

  struct Storage {
    alignas(PACK_BYTES) Value values[spaced(TILE)];  // as stored, and then sorted
    union {
      NearSort<ITEMS, THREADS> sorter;
      struct {
        u32 columns[spaced(TILE)];  // as stored, and then of the runs
        Value sums[spaced(TILE)];
      } runs;
    };
    u16 run_begins[TILE + 1];  // only of the runs that follow a thread's last
    u32 row_begins[THREADS + 1];  // a bit per place
    RunEnds run_ends[THREADS + 1];
    WarpTotals<u32, THREADS> totals;
    u32 flags;
    bool is_in_vain;  // another block has refused its rows
  };

  const Assembly& a;
  Storage& shared;
  Index first_row, end_row;
  int begin, count;  // of its rows' entries

  DEVICE static int first_place() { return threadIdx.x * ITEMS; }
  DEVICE static Unsigned<Stored> pointer(const Assembly& a, i64 row) {
    return __ldg(static_cast<const Stored*>(a.pointers) + row);
  }

  // The result may overwrite these arrays, so a block reads no entry but its own.
  DEVICE void load() const {
    const Stored* columns = static_cast<const Stored*>(a.columns) + begin + threadIdx.x;
    const Value* values = static_cast<const Value*>(a.values) + begin + threadIdx.x;
    const int left = count - threadIdx.x;
    Unsigned<Stored> column[ITEMS], largest = 0;
    Value value[ITEMS];
    UNROLL for (int i = 0; i < ITEMS; i++) column[i] = i * THREADS < left ? columns[i * THREADS] : 0;
    if (KEEPS_PLACES && !a.values) {
      if constexpr (KEEPS_PLACES) UNROLL for (int i = 0; i < ITEMS; i++) value[i] = begin + threadIdx.x + i * THREADS;
    } else {
      UNROLL for (int i = 0; i < ITEMS; i++) value[i] = i * THREADS < left ? load_value(values + i * THREADS) : Value{};
    }
    UNROLL for (int i = 0; i < ITEMS; i++) {
      largest = max(largest, column[i]);
      shared.runs.columns[spaced(threadIdx.x) + i * STEP] = column[i];
      shared.values[spaced(threadIdx.x) + i * STEP] = value[i];
    }
    if (largest >= u32(a.column_count)) atomicOr(&shared.flags, 1u);
  }

  DEVICE void mark_rows() const {
    for (Index row = first_row + threadIdx.x; row < end_row; row += THREADS) {
      const Unsigned<Stored> start = pointer(a, row) - begin, end = pointer(a, row + 1) - begin;
      if (start > end | end > u32(count)) atomicOr(&shared.flags, 1u);
      else if (start < end) atomicOr(&shared.row_begins[u32(end) / ITEMS], 1u << u32(end) % ITEMS);
    }
  }

  // It has a barrier inside, after its last read of the columns.
  DEVICE void make_keys(u64 (&key)[ITEMS]) const {
    u32 column[ITEMS];
    UNROLL for (int i = 0; i < ITEMS; i++) column[i] = shared.runs.columns[spaced(first_place()) + i];
    const u32 row_begins = shared.row_begins[threadIdx.x];
    u32 row = block_prefix_sum(u32(__popc(row_begins)), shared.totals).before;
    UNROLL for (int i = 0; i < ITEMS; i++) {
      row += row_begins >> i & 1;
      key[i] = key_of(row, column[i], spaced(first_place()) + i);
    }
  }

  // A bit for each of this thread's sorted keys that is the last of its entry. `next` follows them.
  DEVICE u32 find_run_ends(const u64 (&key)[ITEMS], u64 next) const {
    u32 ends = 0;
    UNROLL for (int i = 0; i < ITEMS; i++)
      if ((key[i] ^ (i + 1 < ITEMS ? key[i + 1] : next)) >> PLACE_BITS) ends |= 1u << i;
    return ends & (1u << clamp(count - first_place(), 0, ITEMS)) - 1;
  }

  // Leaves each run's column and sum in shared memory, and gives their count. It has barriers, and ends with one.
  DEVICE int join_runs(const u64 (&key)[ITEMS], u32 ends) const {
    Value sorted[ITEMS];
    UNROLL for (int i = 0; i < ITEMS; i++) sorted[i] = shared.values[u16(key[i])];
    const auto [first_run, distinct] = block_prefix_sum(u32(__popc(ends)), shared.totals);
    shared.run_ends[threadIdx.x] = {u16(ends), u16(first_run)};
    if (threadIdx.x == 0) shared.run_ends[THREADS] = {0, u16(distinct)};
    if constexpr (KEEPS_PLACES) {
      u32 run = first_run;
      UNROLL for (int i = 0; i < ITEMS; i++) {
        shared.values[spaced(first_place()) + i] = sorted[i];
        if (ends >> i & 1) keep_run(spaced(run++), key[i], begin + first_place() + i + 1);
      }
    } else if (distinct == count) {
      UNROLL for (int i = 0; i < ITEMS; i++) keep_run(spaced(first_place()) + i, key[i], sorted[i]);
    } else {
      sum_runs(key, sorted, ends, first_run);
    }
    __syncthreads();
    return distinct;
  }

  DEVICE void keep_run(u32 slot, u64 key, Value sum) const {
    shared.runs.columns[slot] = key >> PLACE_BITS;
    shared.runs.sums[slot] = sum;
  }

  // A thread sums the runs that end among its places, in a planned sum's order.
  DEVICE void sum_runs(const u64 (&key)[ITEMS], const Value (&sorted)[ITEMS], u32 ends, u32 first_run) const {
    UNROLL for (int i = 0; i < ITEMS; i += PACK) {
      Pack<Value, PACK> pack;
      UNROLL for (int j = 0; j < PACK; j++) pack.of[j] = sorted[i + j];
      store_pack<true>(shared.values + first_place() + i, pack);
    }
    u32 run = first_run;
    Sum sum = nothing<Sum>();
    UNROLL for (int i = 0; i < ITEMS; i++) {
      sum = add(sum, convert<Sum>(sorted[i]));
      if (!(ends >> i & 1)) continue;
      keep_run(spaced(run++), key[i], convert<Value>(sum));
      sum = nothing<Sum>();
    }
    if (ends) shared.run_begins[run] = first_place() + WARP - __clz(ends);
    if (threadIdx.x == 0) shared.run_begins[0] = 0;
    __syncthreads();
    sum_first_run(first_run, ends);
  }

  // It may have begun among an earlier thread's places, so it is summed anew.
  DEVICE void sum_first_run(u32 run, u32 ends) const {
    SumTerm term{};
    term.values = shared.values;
    const int first = ends ? shared.run_begins[run] : 0, last = ends ? first_place() + __ffs(ends) : 0;
    const Sum sum = TermReader<Kind, true>(term, 1).add_rest(convert<Sum>(shared.values[first]), first + 1, last, 0);
    if (ends) shared.runs.sums[spaced(run)] = convert<Value>(sum);
  }

  template <class To, class From> DEVICE void write_each(void* array, const From* from, int length) const {
    To* to = static_cast<To*>(array) + begin + threadIdx.x;
    const int left = length - threadIdx.x;
    UNROLL for (int i = 0; i < ITEMS; i++)
      if (i * THREADS < left) to[i * THREADS] = from[spaced(threadIdx.x) + i * STEP];
  }

  // The first pointer is left to the block that ends last.
  DEVICE void write(int distinct) const {
    if (a.index_bytes == 4) write_each<u32>(a.joined_columns, shared.runs.columns, distinct);
    else write_each<u64>(a.joined_columns, shared.runs.columns, distinct);
    write_each<Value>(a.sums, shared.runs.sums, distinct);
    if (KEEPS_PLACES) write_each<Value>(a.order, shared.values, count);
    ROLLED for (Index row = max(first_row, 1) + threadIdx.x; row < end_row; row += THREADS) {
      const u32 place = pointer(a, row) - begin;
      const RunEnds ends = shared.run_ends[place / ITEMS];
      const u32 before = ends.before + __popc(ends.mask & ((1u << place % ITEMS) - 1));
      write_index(a.joined_pointers, a.index_bytes, row, begin + before);
    }
  }

  // Gives the count of duplicates.
  DEVICE Findings join(u32 earlier_flags) const {
    shared.row_begins[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.flags = 0, shared.is_in_vain = earlier_flags;
    __syncthreads();
    if (shared.is_in_vain) return {};
    load();
    mark_rows();
    __syncthreads();
    if (shared.flags) return {0, shared.flags};
    u64 key[ITEMS];
    make_keys(key);
    const u64 next = shared.sorter.sort(key);
    const int distinct = join_runs(key, find_run_ends(key, next));
    write(distinct);
    if (threadIdx.x == 0) {
      a.joined[blockIdx.x] = {first_row, begin};
      a.counts[blockIdx.x] = distinct;
    }
    return {u32(count - distinct), 0};
  }
};

// A block takes the rows that start within its OWN_ENTRIES, and gives up if they overrun a tile. Its joined entries
// start where its rows did, so without duplicates the result is whole. Otherwise its first pointer is -1.
template <class Payload, class Stored>
__global__ void __launch_bounds__(THREADS, RowJoiner<Payload, Stored>::RESIDENT_BLOCKS) join_rows(Assembly a) {
  using Joiner = RowJoiner<Payload, Stored>;
  __shared__ typename Joiner::Storage shared;
  const u32 earlier_flags = threadIdx.x == 0 ? Findings::flags_so_far(a.tickets) : 0;
  const u32 tile = blockIdx.x + lane_id() / (WARP / 2), entries = a.entries;
  const Index bound = GroupSearch<WARP / 2>{}(0, a.rows, [&](Index row) {
    return tile == gridDim.x || Joiner::pointer(a, row) < tile * OWN_ENTRIES;
  });
  const Index first_row = __shfl_sync(ALL_LANES, bound, 0), end_row = __shfl_sync(ALL_LANES, bound, WARP - 1);
  const Unsigned<Stored> begin = Joiner::pointer(a, first_row), end = Joiner::pointer(a, end_row);
  Findings found{};
  const bool is_sound = first_row <= end_row && begin <= end && end <= entries;
  if (!is_sound || end - begin > TILE || end_row - first_row > MOST_ROWS) found.flags = 1;
  else found = Joiner{a, shared, first_row, end_row, int(begin), int(end - begin)}.join(earlier_flags);
  if (threadIdx.x > 0 || !found.gather(a.tickets)) return;
  if (Joiner::pointer(a, 0) != 0 || Joiner::pointer(a, a.rows) != entries) found.flags = 1;
  *static_cast<Findings*>(a.report) = found;
  write_index(a.joined_pointers, a.index_bytes, 0, found.count | found.flags ? -1 : 0);
  write_index(a.joined_pointers, a.index_bytes, a.rows, entries);
  if (Joiner::KEEPS_PLACES) static_cast<u32*>(a.sums)[-1] = 0;
}

// Moves the joined entries of a stripe of tiles to new arrays, and mends their pointers.
template <class Word>
__global__ void __launch_bounds__(THREADS)
close_gaps(Assembly a, int tiles, int stripe_tiles, void* indices, Word* sums) {
  __shared__ WarpTotals<u32, THREADS> totals;
  const int first = blockIdx.x * stripe_tiles, end = min(first + stripe_tiles, tiles);
  u32 next = 0;
  _Pragma("unroll 4") for (int tile = threadIdx.x; tile < first; tile += THREADS) next += a.counts[tile];
  __syncwarp();
  next = block_reduce(next, totals);
  // Indices are below 2^31, so the low word is the whole of one.
  auto low_word = [&](const void* array, i64 place) {
    return static_cast<const u32*>(array)[place * (a.index_bytes / 4)];
  };
  for (int tile = first; tile < end; tile++) {
    const auto [first_row, begin] = a.joined[tile];
    const int distinct = a.counts[tile];
    const Index end_row = tile + 1 < tiles ? a.joined[tile + 1].first_row : a.rows;
    for (int entry = threadIdx.x; entry < distinct; entry += THREADS) {
      const u32 column = low_word(a.joined_columns, begin + entry);
      const Word sum = static_cast<const Word*>(a.sums)[begin + entry];
      write_index(indices, a.index_bytes, next + entry, column);
      sums[next + entry] = sum;
    }
    for (Index row = first_row + threadIdx.x; row < end_row; row += THREADS)
      write_index(a.joined_pointers, a.index_bytes, row, row ? low_word(a.joined_pointers, row) - begin + next : 0);
    next += distinct;
  }
  if (end < tiles || threadIdx.x > 0) return;
  write_index(a.joined_pointers, a.index_bytes, a.rows, next);
  if (a.order) sums[-1] = 0;
}
