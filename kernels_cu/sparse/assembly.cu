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
struct Addend { ADDEND_FIELDS; };
struct Addends { ADDENDS_FIELDS; };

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
    union {
      u16 run_begins[TILE + 1];  // only of the runs that follow a thread's last
      alignas(PACK_BYTES) u16 places[TILE];  // of several terms' entries: row by row, and then sorted
    };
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
      if constexpr (KEEPS_PLACES) {
        UNROLL for (int i = 0; i < ITEMS; i++) value[i] = begin + threadIdx.x + i * THREADS;
      }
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
  template <class Place> DEVICE void make_keys(u64 (&key)[ITEMS], Place place) const {
    u32 column[ITEMS];
    UNROLL for (int i = 0; i < ITEMS; i++) column[i] = shared.runs.columns[place(i)];
    const u32 row_begins = shared.row_begins[threadIdx.x];
    u32 row = block_prefix_sum(u32(__popc(row_begins)), shared.totals).before;
    UNROLL for (int i = 0; i < ITEMS; i++) {
      row += row_begins >> i & 1;
      key[i] = key_of(row, column[i], place(i));
    }
  }

  // A bit for each of this thread's sorted keys that is the last of its entry. `next` follows them.
  DEVICE u32 find_run_ends(const u64 (&key)[ITEMS], u64 next) const {
    u32 ends = 0;
    UNROLL for (int i = 0; i < ITEMS; i++)
      if ((key[i] ^ (i + 1 < ITEMS ? key[i + 1] : next)) >> PLACE_BITS) ends |= 1u << i;
    return ends & (1u << clamp(count - first_place(), 0, ITEMS)) - 1;
  }

  // Gives the runs that end before this thread's places, and all of them. It has a barrier before it writes.
  DEVICE auto count_runs(u32 ends) const {
    const auto runs = block_prefix_sum(u32(__popc(ends)), shared.totals);
    const auto [first_run, distinct] = runs;
    shared.run_ends[threadIdx.x] = {u16(ends), u16(first_run)};
    if (threadIdx.x == 0) shared.run_ends[THREADS] = {0, u16(distinct)};
    return runs;
  }

  // Leaves each run's column and sum in shared memory, and gives their count. It has barriers, and ends with one.
  DEVICE int join_runs(const u64 (&key)[ITEMS], u32 ends) const {
    Value sorted[ITEMS];
    UNROLL for (int i = 0; i < ITEMS; i++) sorted[i] = shared.values[u16(key[i])];
    const auto [first_run, distinct] = count_runs(ends);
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

  // Gives the count of duplicates. The first pointer is left to the block that ends last.
  template <class Start> DEVICE Findings write(int distinct, Start start_of) const {
    if (a.index_bytes == 4) write_each<u32>(a.joined_columns, shared.runs.columns, distinct);
    else write_each<u64>(a.joined_columns, shared.runs.columns, distinct);
    write_each<Value>(a.sums, shared.runs.sums, distinct);
    if (KEEPS_PLACES) write_each<Value>(a.order, shared.values, count);
    ROLLED for (Index row = max(first_row, 1) + threadIdx.x; row < end_row; row += THREADS) {
      const u32 place = start_of(row) - begin;
      const RunEnds ends = shared.run_ends[place / ITEMS];
      const u32 before = ends.before + __popc(ends.mask & ((1u << place % ITEMS) - 1));
      write_index(a.joined_pointers, a.index_bytes, row, begin + before);
    }
    if (threadIdx.x == 0) {
      a.joined[blockIdx.x] = {first_row, begin};
      a.counts[blockIdx.x] = distinct;
    }
    return {u32(count - distinct), 0};
  }

  // Whether to go on. It ends with a barrier.
  DEVICE bool start(u32 earlier_flags) const {
    shared.row_begins[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.flags = 0, shared.is_in_vain = earlier_flags;
    __syncthreads();
    return !shared.is_in_vain;
  }

  DEVICE Findings join(u32 earlier_flags) const {
    if (!start(earlier_flags)) return {};
    load();
    mark_rows();
    __syncthreads();
    if (shared.flags) return {0, shared.flags};
    u64 key[ITEMS];
    make_keys(key, [](int i) { return spaced(first_place()) + i; });
    const u64 next = shared.sorter.sort(key);
    const int distinct = join_runs(key, find_run_ends(key, next));
    return write(distinct, [&](Index row) { return pointer(a, row); });
  }
};

struct RowRange { Index first, end; };

// The rows that start within this block's OWN_ENTRIES.
template <class Start> DEVICE RowRange own_rows(const Assembly& a, Start start_of) {
  const u32 tile = blockIdx.x + lane_id() / (WARP / 2);
  const Index bound = GroupSearch<WARP / 2>{}(0, a.rows, [&](Index row) {
    return tile == gridDim.x || start_of(row) < tile * OWN_ENTRIES;
  });
  return {__shfl_sync(ALL_LANES, bound, 0), __shfl_sync(ALL_LANES, bound, WARP - 1)};
}

DEVICE void finish(const Assembly& a, Findings found) {
  *static_cast<Findings*>(a.report) = found;
  write_index(a.joined_pointers, a.index_bytes, 0, found.count | found.flags ? -1 : 0);
  write_index(a.joined_pointers, a.index_bytes, a.rows, a.entries);
}

// A block takes the rows that start within its OWN_ENTRIES, and gives up if they overrun a tile. Its joined entries
// start where its rows did, so without duplicates the result is whole. Otherwise its first pointer is -1.
template <class Payload, class Stored>
__global__ void __launch_bounds__(THREADS, RowJoiner<Payload, Stored>::RESIDENT_BLOCKS) join_rows(Assembly a) {
  using Joiner = RowJoiner<Payload, Stored>;
  __shared__ typename Joiner::Storage shared;
  const u32 earlier_flags = threadIdx.x == 0 ? Findings::flags_so_far(a.tickets) : 0;
  const u32 entries = a.entries;
  const auto [first_row, end_row] = own_rows(a, [&](Index row) { return Joiner::pointer(a, row); });
  const Unsigned<Stored> begin = Joiner::pointer(a, first_row), end = Joiner::pointer(a, end_row);
  Findings found{};
  const bool is_sound = first_row <= end_row && begin <= end && end <= entries;
  if (!is_sound || end - begin > TILE || end_row - first_row > MOST_ROWS) found.flags = 1;
  else found = Joiner{a, shared, first_row, end_row, int(begin), int(end - begin)}.join(earlier_flags);
  if (threadIdx.x > 0 || !found.gather(a.tickets)) return;
  if (Joiner::pointer(a, 0) != 0 || Joiner::pointer(a, a.rows) != entries) found.flags = 1;
  finish(a, found);
  if (Joiner::KEEPS_PLACES) static_cast<u32*>(a.sums)[-1] = 0;
}

// An index of either width. One that does not fit 32 bits stays out of range.
DEVICE u32 saturated(const void* indices, int bytes, i64 place) {
  const u32* words = static_cast<const u32*>(indices) + place * (bytes / 4);
  const u32 low = __ldg(words), high = bytes == 8 ? __ldg(words + 1) : 0;
  return high ? ~0u : low;
}

// An absent term has no pointers, and its rows are empty.
DEVICE u32 start_in(const Addend& term, i64 row) {
  return term.pointers ? saturated(term.pointers, term.pointer_bytes, row) : 0;
}

DEVICE u32 start_in(const Addends& terms, i64 row) {
  u32 start = 0;
  UNROLL for (int t = 0; t < MOST_ADDENDS; t++) start += start_in(terms.of[t], row);
  return start;
}

// Joins the same rows of several terms. Their entries lie term after term in shared memory, so the sort leaves a run
// in the order of its terms, and each term's duplicates as they were stored.
template <class Value> struct TermJoiner {
  using Joiner = RowJoiner<Value, int>;
  using PlacePack = Pack<u16, PACK_SIZE<u16>>;
  static constexpr int PACK = PACK_SIZE<u16>, LONGEST_RUN = WARP + 1;  // that term.cuh adds in stored order

  // A term's part of the tile.
  struct Part {
    const void* columns;
    const Value* values;
    Value factor;
    u32 begin, count, first_place, column_bytes;
  };

  const Joiner tile;
  const Addends& terms;
  Part (&parts)[MOST_ADDENDS];
  u32 later_begins[MOST_ADDENDS - 1];  // the spaced places at which the terms after the first begin

  DEVICE int term_at(u32 place) const {
    int term = 0;
    UNROLL for (int t = 0; t < MOST_ADDENDS - 1; t++) term += place >= later_begins[t];
    return term;
  }

  DEVICE void load() const {
    u32 column[ITEMS], largest = 0;
    Value value[ITEMS];
    UNROLL for (int i = 0; i < ITEMS; i++) {
      const int place = threadIdx.x + i * THREADS;
      const Part& part = parts[term_at(spaced(threadIdx.x) + i * Joiner::STEP)];
      const u32 entry = part.begin + place - part.first_place;
      column[i] = place < tile.count ? saturated(part.columns, part.column_bytes, entry) : 0;
      value[i] = place < tile.count ? load_value(part.values + entry) : Value{};
    }
    UNROLL for (int i = 0; i < ITEMS; i++) {
      largest = max(largest, column[i]);
      tile.shared.runs.columns[spaced(threadIdx.x) + i * Joiner::STEP] = column[i];
      tile.shared.values[spaced(threadIdx.x) + i * Joiner::STEP] = value[i];
    }
    if (largest >= u32(tile.a.column_count)) atomicOr(&tile.shared.flags, 1u);
  }

  // Lists the entries' places row by row, and marks the rows.
  DEVICE void list_rows() const {
    for (int place = tile.count + threadIdx.x; place < TILE; place += THREADS)
      tile.shared.places[place] = spaced(place);
    for (Index row = tile.first_row + threadIdx.x; row < tile.end_row; row += THREADS) {
      u32 start[MOST_ADDENDS], end[MOST_ADDENDS], first = 0;
      bool is_sound = true;
      UNROLL for (int t = 0; t < MOST_ADDENDS; t++) {
        start[t] = start_in(terms.of[t], row) - parts[t].begin;
        end[t] = start_in(terms.of[t], row + 1) - parts[t].begin;
        is_sound &= start[t] <= end[t] & end[t] <= parts[t].count;
        first += start[t];
      }
      if (!is_sound) {
        atomicOr(&tile.shared.flags, 1u);
        continue;
      }
      u32 next = first;
      UNROLL for (int t = 0; t < MOST_ADDENDS; t++) {
        const u32 offset = parts[t].first_place;
        ROLLED for (u32 place = offset + start[t]; place < offset + end[t]; place++)
          tile.shared.places[next++] = spaced(place);
      }
      if (first < next) atomicOr(&tile.shared.row_begins[next / ITEMS], 1u << next % ITEMS);
    }
  }

  // Of a run so far. A term's duplicates are summed before it is scaled.
  struct RunSum {
    Value total = nothing<Value>(), earlier_terms = {}, duplicates = {};
    int term = -1, length = 0;
  };

  // Whether the term's duplicates are still few enough.
  DEVICE bool extend(RunSum& sum, u32 place) const {
    if (const int term = term_at(place); term != sum.term) sum = {sum.total, sum.total, nothing<Value>(), term, 0};
    sum.duplicates = add(sum.duplicates, tile.shared.values[place]);
    sum.total = add(sum.earlier_terms, scale(parts[sum.term].factor, sum.duplicates));
    return ++sum.length <= LONGEST_RUN;
  }

  // A thread sums the runs that end among its places. The first may have begun among an earlier thread's.
  DEVICE void sum_runs(const u64 (&key)[ITEMS], u32 ends, u32 run) const {
    int owner = threadIdx.x;
    while (ends && owner > 0 && !tile.shared.run_ends[owner - 1].mask) owner--;
    const int first = owner ? (owner - 1) * ITEMS + WARP - __clz(u32(tile.shared.run_ends[owner - 1].mask)) : 0;
    RunSum sum;
    bool are_short = true;
    ROLLED for (int sorted = first; ends && sorted < tile.first_place(); sorted++)
      are_short &= extend(sum, tile.shared.places[sorted]);
    __syncwarp();
    UNROLL for (int i = 0; i < ITEMS; i++) {
      are_short &= extend(sum, u16(key[i]));
      if (!(ends >> i & 1)) continue;
      tile.keep_run(spaced(run++), key[i], sum.total);
      sum.total = nothing<Value>(), sum.term = -1;
    }
    if (!are_short) atomicOr(&tile.shared.flags, 1u);
  }

  DEVICE Findings join(u32 earlier_flags) const {
    auto& shared = tile.shared;
    if (!tile.start(earlier_flags)) return {};
    load();
    list_rows();
    __syncthreads();
    if (shared.flags) return {0, shared.flags};
    PlacePack *own = reinterpret_cast<PlacePack*>(shared.places + tile.first_place()), places[ITEMS / PACK];
    UNROLL for (int i = 0; i < ITEMS / PACK; i++) places[i] = own[i];
    u64 key[ITEMS];
    tile.make_keys(key, [&](int i) { return places[i / PACK].of[i % PACK]; });
    const u64 next = shared.sorter.sort(key);
    UNROLL for (int i = 0; i < ITEMS; i++) places[i / PACK].of[i % PACK] = key[i];
    UNROLL for (int i = 0; i < ITEMS / PACK; i++) own[i] = places[i];
    const u32 ends = tile.find_run_ends(key, next);
    const auto [first_run, distinct] = tile.count_runs(ends);
    __syncthreads();
    sum_runs(key, ends, first_run);
    __syncthreads();
    if (shared.flags) return {0, shared.flags};
    return tile.write(distinct, [&](Index row) { return start_in(terms, row); });
  }
};

// As `join_rows`, for the sum of several matrices. It also gives up if a term has many duplicates of one entry.
template <class Value>
__global__ void __launch_bounds__(THREADS, RowJoiner<Value, int>::RESIDENT_BLOCKS)
join_terms(Assembly a, Addends terms) {
  using Joiner = TermJoiner<Value>;
  __shared__ typename Joiner::Joiner::Storage shared;
  __shared__ typename Joiner::Part parts[MOST_ADDENDS];
  const u32 earlier_flags = threadIdx.x == 0 ? Findings::flags_so_far(a.tickets) : 0;
  const auto [first_row, end_row] = own_rows(a, [&](Index row) { return start_in(terms, row); });
  bool is_sound = first_row <= end_row && end_row - first_row <= MOST_ROWS;
  u32 begin = 0, count = 0, first_places[MOST_ADDENDS];
  UNROLL for (int t = 0; t < MOST_ADDENDS; t++) {
    const Addend& term = terms.of[t];
    const u32 first = start_in(term, first_row), end = start_in(term, end_row);
    is_sound &= first <= end & end <= u32(term.entries);
    if (threadIdx.x == t)
      parts[t] = {term.columns, static_cast<const Value*>(term.values), term.factor.as<Value>(), first, end - first,
                  count, u32(term.column_bytes)};
    first_places[t] = spaced(count), begin += first, count += end - first;
  }
  Findings found{0, 1};
  if (is_sound && count <= TILE) {
    Joiner joiner{{a, shared, first_row, end_row, int(begin), int(count)}, terms, parts, {}};
    UNROLL for (int t = 1; t < MOST_ADDENDS; t++) joiner.later_begins[t - 1] = first_places[t];
    found = joiner.join(earlier_flags);
  }
  if (threadIdx.x > 0 || !found.gather(a.tickets)) return;
  UNROLL for (int t = 0; t < MOST_ADDENDS; t++)
    if (start_in(terms.of[t], 0) != 0 || start_in(terms.of[t], a.rows) != u32(terms.of[t].entries)) found.flags = 1;
  finish(a, found);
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
